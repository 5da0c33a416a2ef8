//! Follows `->field` and `[]` through a JSON document without building it, so its size costs no memory.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::expand::{MAX_VALUE_BYTES, Obstacle};
use super::template::Step;

/// Gives `visit` each value at the end of the steps as SQL's `->>` spells it, with `None` for null or nothing.
pub fn values(
    document: &[u8],
    steps: &[Step],
    visit: &mut impl FnMut(Option<&[u8]>) -> Result<(), Obstacle>,
) -> Result<(), Obstacle> {
    let document = document.trim_ascii();
    let mut reader = Deserializer::from_slice(document);
    match (steps, document.first()) {
        ([], Some(b'"')) if document.len() > MAX_VALUE_BYTES => Err(Obstacle::LongValue),
        ([], Some(b'"')) => Unescaped(|text: &[u8]| visit(Some(text))).deserialize(&mut reader)?,
        ([], _) => visit((document != b"null").then_some(document)),
        ([Step::Each, rest @ ..], Some(b'[')) => {
            reader.deserialize_seq(Elements(|element: &RawValue| values(element.get().as_bytes(), rest, visit)))?
        }
        // As in SQL/JSON's lax mode, a lone value counts as an array of one.
        ([Step::Each, rest @ ..], _) => values(document, rest, visit),
        ([Step::Field(name), rest @ ..], Some(b'{')) => match reader.deserialize_map(Field(name))? {
            Some(field) => values(field.get().as_bytes(), rest, visit),
            None => visit(None),
        },
        ([Step::Field(name), rest @ ..], Some(b'[')) => {
            let wanted = match name.parse::<isize>() {
                // A vector of nothing counts the elements without memory.
                Ok(from_end @ ..0) => {
                    serde_json::from_slice::<Vec<IgnoredAny>>(document)?.len().checked_add_signed(from_end)
                }
                index => index.ok().map(isize::unsigned_abs),
            };
            let (mut index, mut found) = (0, None);
            reader.deserialize_seq(Elements(|element| {
                found = found.or((wanted == Some(index)).then_some(element));
                index += 1;
                Ok(())
            }))??;
            match found.map(RawValue::get) {
                Some(element) => values(element.as_bytes(), rest, visit),
                None => visit(None),
            }
        }
        ([Step::Field(_), ..], _) => visit(None),
    }
}

impl From<serde_json::Error> for Obstacle {
    /// The error's own text may quote the row.
    fn from(_: serde_json::Error) -> Self {
        Self::Unreadable
    }
}

/// Hands a string to a function as bytes, which need not be valid Unicode.
struct Unescaped<F>(F);

impl<'de, T, F: FnOnce(&[u8]) -> T> DeserializeSeed<'de> for Unescaped<F> {
    type Value = T;

    fn deserialize<D: serde::Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        deserializer.deserialize_bytes(self)
    }
}

impl<T, F: FnOnce(&[u8]) -> T> Visitor<'_> for Unescaped<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, text: &[u8]) -> Result<T, E> {
        Ok(self.0(text))
    }
}

/// Finds a field of an object; the last of that name, as PostgreSQL does.
struct Field<'a>(&'a str);

impl<'de> Visitor<'de> for Field<'_> {
    type Value = Option<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some(wanted) = map.next_key_seed(Unescaped(|name: &[u8]| name == self.0.as_bytes()))? {
            let value = map.next_value()?;
            if wanted {
                found = Some(value);
            }
        }
        Ok(found)
    }
}

/// Hands each element of an array to a function, until that fails.
struct Elements<F>(F);

impl<'de, F: FnMut(&'de RawValue) -> Result<(), Obstacle>> Visitor<'de> for Elements<F> {
    type Value = Result<(), Obstacle>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut seq: A) -> Result<Self::Value, A::Error> {
        let mut outcome = Ok(());
        // An array that is not read to its end would count as malformed.
        while let Some(element) = seq.next_element()? {
            outcome = outcome.and_then(|()| self.0(element));
        }
        Ok(outcome)
    }
}
