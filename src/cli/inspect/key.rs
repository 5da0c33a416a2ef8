//! Keys are bytes that rows supply, so they are escaped before a terminal or a script sees them.

use std::fmt::{self, Write};

use serde::ser::{Serialize, SerializeMap, Serializer};

/// In JSON it is the field `key`, or `key_hex` if it is not UTF-8.
pub struct Key<'a>(pub &'a [u8]);

impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for letter in chunk.valid().chars() {
                if letter.is_control() || letter == '\\' {
                    write!(f, "{}", letter.encode_utf8(&mut [0; 4]).as_bytes().escape_ascii())?;
                } else {
                    f.write_char(letter)?;
                }
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

impl Serialize for Key<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_map(Some(1))?;
        match str::from_utf8(self.0) {
            Ok(text) => fields.serialize_entry("key", text)?,
            Err(_) => fields.serialize_entry("key_hex", &hex::encode(self.0))?,
        }
        fields.end()
    }
}

#[cfg(test)]
mod tests {
    use super::Key;

    #[test]
    fn odd_bytes_are_shown_without_loss() {
        assert_eq!(Key(b"caf\xc3\xa9 \"\n\x1b[2J\\\xff").to_string(), r#"café "\n\x1b[2J\\\xff"#);
        assert_eq!(serde_json::to_string(&Key(b"a\n")).unwrap(), r#"{"key":"a\n"}"#);
        assert_eq!(serde_json::to_string(&Key(b"a\xff")).unwrap(), r#"{"key_hex":"61ff"}"#);
    }
}
