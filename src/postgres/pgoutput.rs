//! The messages of pgoutput's protocol version 1, over borrowed bytes.

use smallvec::SmallVec;

use super::snapshot::Xid;
use crate::batch::{Commit, Timestamp};
use crate::failure::Failure;
use crate::lsn::Lsn;
use crate::rules::Value;

/// From the Unix epoch to PostgreSQL's, in microseconds.
pub const EPOCH: i64 = 946_684_800_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

impl From<Malformed> for Failure {
    fn from(_: Malformed) -> Self {
        Self::passing("PostgreSQL sent a malformed replication message")
    }
}

#[derive(Debug)]
pub enum Message<'a> {
    Begin {
        commit: Commit,
        xid: Xid,
    },
    Commit {
        end: Lsn,
    },
    Relation(Relation),
    Insert {
        relation: u32,
        new: Tuple<'a>,
    },
    Update {
        relation: u32,
        old: Option<Tuple<'a>>,
        new: Tuple<'a>,
    },
    Delete {
        relation: u32,
        old: Tuple<'a>,
    },
    Truncate {
        relations: Vec<u32>,
    },
    Logical {
        transactional: bool,
        prefix: &'a [u8],
        content: &'a [u8],
    },
    /// No key depends on where a change came from.
    Origin,
    /// Types are taken from the catalog, which also knows the elements of an array of a domain.
    Type,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relation {
    pub oid: u32,
    pub columns: Vec<RelationColumn>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelationColumn {
    pub name: String,
    pub type_oid: u32,
    pub in_identity: bool,
}

/// A row whose framing has been checked.
#[derive(Clone, Copy, Debug)]
pub struct Tuple<'a>(&'a [u8]);

pub type Values<'a> = SmallVec<[Value<'a>; 24]>;

impl<'a> Tuple<'a> {
    pub fn read_into(self, values: &mut Values<'a>) {
        let mut input = Input(self.0);
        while let Ok(value) = input.value() {
            values.push(value);
        }
    }
}

impl<'a> Message<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut input = Input(bytes);
        let message = match input.u8()? {
            b'B' => Self::Begin { commit: Commit { lsn: input.lsn()?, time: input.time()? }, xid: Xid(input.u32()?) },
            b'C' => {
                let (_flags, _start, end, _time) = (input.u8()?, input.lsn()?, input.lsn()?, input.time()?);
                Self::Commit { end }
            }
            b'R' => Self::Relation(input.relation()?),
            b'I' => Self::Insert { relation: input.u32()?, new: input.tuple(b"N")? },
            b'U' => {
                let relation = input.u32()?;
                let old = if input.0.starts_with(b"N") { None } else { Some(input.tuple(b"KO")?) };
                Self::Update { relation, old, new: input.tuple(b"N")? }
            }
            b'D' => Self::Delete { relation: input.u32()?, old: input.tuple(b"KO")? },
            b'T' => {
                let (count, _options) = (input.u32()?, input.u8()?);
                Self::Truncate { relations: (0..count).map(|_| input.u32()).collect::<Result<_, _>>()? }
            }
            b'M' => {
                let (flags, _position) = (input.u8()?, input.lsn()?);
                Self::Logical { transactional: flags & 1 == 1, prefix: input.string()?, content: input.counted()? }
            }
            b'O' => {
                let (_position, _name) = (input.lsn()?, input.string()?);
                Self::Origin
            }
            b'Y' => {
                let (_oid, _schema, _name) = (input.u32()?, input.string()?, input.string()?);
                Self::Type
            }
            _ => return Err(Malformed),
        };
        if input.0.is_empty() { Ok(message) } else { Err(Malformed) }
    }
}

/// The unread rest of a message.
pub(super) struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..length).ok_or(Malformed)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (head, rest) = self.0.split_first_chunk().ok_or(Malformed)?;
        self.0 = rest;
        Ok(*head)
    }

    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn lsn(&mut self) -> Result<Lsn, Malformed> {
        self.array().map(|bytes| Lsn(u64::from_be_bytes(bytes)))
    }

    pub fn time(&mut self) -> Result<Timestamp, Malformed> {
        self.array().map(|bytes| Timestamp(i64::from_be_bytes(bytes).saturating_add(EPOCH)))
    }

    pub fn counted(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.u32()?;
        self.take(length as usize)
    }

    fn string(&mut self) -> Result<&'a [u8], Malformed> {
        let text = self.take(memchr::memchr(0, self.0).ok_or(Malformed)?)?;
        self.u8().map(|_| text)
    }

    fn value(&mut self) -> Result<Value<'a>, Malformed> {
        match self.u8()? {
            b'n' => Ok(Value::Null),
            b'u' => Ok(Value::Unchanged),
            b't' => self.counted().map(Value::Text),
            // Binary values are never asked for.
            _ => Err(Malformed),
        }
    }

    fn tuple(&mut self, tags: &[u8]) -> Result<Tuple<'a>, Malformed> {
        if !tags.contains(&self.u8()?) {
            return Err(Malformed);
        }
        let (count, start) = (self.u16()?, self.0);
        (0..count).try_for_each(|_| self.value().map(drop))?;
        Ok(Tuple(&start[..start.len() - self.0.len()]))
    }

    fn relation(&mut self) -> Result<Relation, Malformed> {
        let (oid, _schema, _name, _identity) = (self.u32()?, self.string()?, self.string()?, self.u8()?);
        let columns = (0..self.u16()?).map(|_| {
            let (flags, name, type_oid, _modifier) = (self.u8()?, self.string()?, self.u32()?, self.u32()?);
            let name = String::from_utf8_lossy(name).into_owned();
            Ok(RelationColumn { name, type_oid, in_identity: flags & 1 == 1 })
        });
        Ok(Relation { oid, columns: columns.collect::<Result<_, _>>()? })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const ROW: &[u8] = b"\0\x03t\0\0\0\x0242nu";

    fn samples() -> Vec<Vec<u8>> {
        let eight = &[0, 0, 0, 0, 0, 0, 0, 9][..];
        let parts: [&[&[u8]]; 11] = [
            &[b"B", eight, eight, b"\0\0\0\x07"],
            &[b"C\0", eight, eight, eight],
            &[b"R\0\0\0\x01public\0item\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff"],
            &[b"I\0\0\0\x01N", ROW],
            &[b"U\0\0\0\x01N", ROW],
            &[b"U\0\0\0\x01K", ROW, b"N", ROW],
            &[b"D\0\0\0\x01O", ROW],
            &[b"T\0\0\0\x02\0\0\0\0\x01\0\0\0\x02"],
            &[b"M\x01", eight, b"pgsqueal\0\0\0\0\x03key"],
            &[b"O", eight, b"origin\0"],
            &[b"Y\0\0\0\x01public\0mood\0"],
        ];
        parts.iter().map(|parts| parts.concat()).collect()
    }

    #[test]
    fn a_message_parses_whole_and_no_other_length_does() {
        for sample in samples() {
            assert!(Message::parse(&sample).is_ok(), "{sample:?}");
            assert!((0..sample.len()).all(|length| Message::parse(&sample[..length]).is_err()), "{sample:?}");
            assert!(Message::parse(&[&sample[..], b"\0"].concat()).is_err(), "{sample:?}");
        }
    }

    #[test]
    fn an_update_carries_both_rows() {
        let sample = &samples()[5];
        let Ok(Message::Update { relation: 1, old: Some(old), new }) = Message::parse(sample) else { panic!() };
        for tuple in [old, new] {
            let mut values = Values::new();
            tuple.read_into(&mut values);
            assert!(matches!(values[..], [Value::Text(b"42"), Value::Null, Value::Unchanged]));
        }
    }

    proptest! {
        #![proptest_config(Config { cases: 4096, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_damaged_message_never_panics(mut sample in prop::sample::select(samples()), edits: [(prop::sample::Index, u8); 2]) {
            for (place, byte) in edits {
                *place.get_mut(&mut sample) = byte;
            }
            if let Ok(Message::Insert { new, .. }) = Message::parse(&sample) {
                let mut values = Values::new();
                new.read_into(&mut values);
                prop_assert_eq!(values.len(), usize::from(u16::from_be_bytes([sample[6], sample[7]])));
            }
        }
    }
}
