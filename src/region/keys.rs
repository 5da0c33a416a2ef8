//! Keys on their way to Redis, packed into one buffer.

#[derive(Clone, Default)]
pub struct Keys {
    data: Vec<u8>,
    ends: Vec<usize>,
}

impl Keys {
    pub fn push(&mut self, prefix: &[u8], key: &[u8]) {
        self.data.extend_from_slice(prefix);
        self.data.extend_from_slice(key);
        self.ends.push(self.data.len());
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn bytes(&self) -> usize {
        self.data.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.ends.iter().scan(0, |start, &end| Some(&self.data[std::mem::replace(start, end)..end]))
    }
}
