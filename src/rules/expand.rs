//! Fills a template with one version of a row.

use std::io::Write;
use std::ops::Range;

use super::column::ColumnType;
use super::template::{Part, Route, Source};
use super::{MAX_KEY_BYTES, MAX_KEYS_PER_ROW, MAX_ROW_BYTES, array, json};

/// The longest text that a filter takes. It is more than a key can hold, since a hash shortens it.
pub const MAX_VALUE_BYTES: usize = 1 << 20;
/// Room for the old and the new row's keys, and the values that they are made of.
const MAX_SCRATCH_BYTES: usize = 4 * MAX_ROW_BYTES;
/// What stays allocated from row to row. There is a scratch for each relation, so it is little.
const KEPT_SCRATCH_BYTES: usize = 16 << 10;

/// Why a template's keys cannot be given. Numbers are indexes into the template's columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    NoSuchColumn(usize),
    NoOldValue(usize),
    ToastedValue(usize),
    Misfit(usize, &'static str),
    Unreadable,
    LongValue,
    LongKey,
    ManyKeys,
    ManyBytes,
}

impl Obstacle {
    pub fn cause(self, columns: &[String]) -> String {
        match self {
            Self::NoSuchColumn(at) => format!("PostgreSQL sends no column {}", columns[at]),
            Self::NoOldValue(at) => {
                format!("PostgreSQL sent no old value of {}, which is outside the replica identity", columns[at])
            }
            Self::ToastedValue(at) => format!(
                "PostgreSQL did not send {}, an unchanged TOAST value outside the replica identity",
                columns[at]
            ),
            Self::Misfit(at, cause) => format!("the type of column {} does not fit: {cause}", columns[at]),
            Self::Unreadable => "a row's array or JSON value cannot be read".into(),
            Self::LongValue => format!("a row has a value of more than {} MiB for its key", MAX_VALUE_BYTES >> 20),
            Self::LongKey => format!("a row's key is longer than {MAX_KEY_BYTES} bytes"),
            Self::ManyKeys => format!("a row has more than {MAX_KEYS_PER_ROW} keys"),
            Self::ManyBytes => format!("a row has more than {} MiB of keys", MAX_ROW_BYTES >> 20),
        }
    }
}

/// One version of a row: a template's column, by its index, with its type. `None` is NULL.
pub trait Row<'a>: Fn(usize) -> Result<(Option<&'a [u8]>, ColumnType), Obstacle> {}
impl<'a, F: Fn(usize) -> Result<(Option<&'a [u8]>, ColumnType), Obstacle>> Row<'a> for F {}

/// A stack of texts. Each part of a template pushes its values as a group; then the groups are replaced by every
/// combination of them. Between two calls of `add` it holds only finished keys.
#[derive(Default)]
pub struct Scratch {
    bytes: Vec<u8>,
    /// Places in `bytes`; `None` is NULL.
    texts: Vec<Option<Range<usize>>>,
    /// Places in `texts`.
    groups: Vec<Range<usize>>,
}

impl Scratch {
    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.texts.iter().flatten().map(|key| &self.bytes[key.clone()])
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.texts.clear();
        if self.bytes.capacity() + self.texts.capacity() * size_of::<Option<Range<usize>>>() > KEPT_SCRATCH_BYTES {
            *self = Self::default();
        }
    }

    pub fn remove_duplicates(&mut self) {
        let text = |place: &Option<Range<usize>>| place.clone().map(|place| &self.bytes[place]);
        self.texts.sort_unstable_by_key(text);
        self.texts.dedup_by(|a, b| text(a) == text(b));
    }

    /// Adds all of the row's keys, or none.
    pub fn add<'a>(&mut self, parts: &[Part], row: &impl Row<'a>) -> Result<(), Obstacle> {
        let (bytes, texts) = (self.bytes.len(), self.texts.len());
        let outcome = self.push_parts(parts, row).and_then(|()| {
            let too_long = self.texts[texts..].iter().flatten().any(|key| key.len() > MAX_KEY_BYTES);
            if too_long { Err(Obstacle::LongKey) } else { Ok(()) }
        });
        if outcome.is_err() {
            self.bytes.truncate(bytes);
            self.texts.truncate(texts);
            self.groups.clear();
        }
        outcome
    }

    fn push_parts<'a>(&mut self, parts: &[Part], row: &impl Row<'a>) -> Result<(), Obstacle> {
        let (first_text, first_group) = (self.texts.len(), self.groups.len());
        let (mut combinations, mut any_null, mut any_empty) = (1_usize, false, false);
        for part in parts {
            let start = self.texts.len();
            self.push_part(part, row)?;
            any_empty |= self.texts.len() == start;
            any_null |= self.drop_nulls(start);
            combinations = combinations.saturating_mul(self.texts.len() - start);
            self.groups.push(start..self.texts.len());
        }
        if combinations > MAX_KEYS_PER_ROW {
            return Err(Obstacle::ManyKeys);
        }
        let values = first_text..self.texts.len();
        for combination in 0..combinations {
            self.push_combination(first_group, combination)?;
        }
        self.texts.drain(values);
        self.groups.truncate(first_group);
        // Text with a NULL in it is NULL, which an outer `default` can replace.
        if any_null && !any_empty {
            self.texts.push(None);
        }
        Ok(())
    }

    fn push_combination(&mut self, first_group: usize, mut combination: usize) -> Result<(), Obstacle> {
        let start = self.bytes.len();
        for group in &self.groups[first_group..] {
            let mut pick = group.start;
            if group.len() > 1 {
                pick += combination % group.len();
                combination /= group.len();
            }
            self.bytes.extend_from_within(self.texts[pick].clone().unwrap_or_default());
            self.check_size(self.bytes.len() - start)?;
        }
        self.texts.push(Some(start..self.bytes.len()));
        Ok(())
    }

    fn push_part<'a>(&mut self, part: &Part, row: &impl Row<'a>) -> Result<(), Obstacle> {
        let (source, filters) = match part {
            Part::Literal(text) => return self.push(Some(text.as_bytes())),
            Part::Placeholder(source, filters) => (source, filters),
        };
        let start = self.texts.len();
        self.push_source(source, row)?;
        for filter in filters {
            for at in start..self.texts.len() {
                self.texts[at] = filter.apply(&mut self.bytes, self.texts[at].take());
                self.check_size(self.texts[at].as_ref().map_or(0, Range::len))?;
            }
        }
        Ok(())
    }

    fn push_source<'a>(&mut self, source: &Source, row: &impl Row<'a>) -> Result<(), Obstacle> {
        match source {
            Source::Column(index, steps) => {
                let (value, ty) = row(*index)?;
                let route = Route::new(ty, steps).map_err(|cause| Obstacle::Misfit(*index, cause))?;
                let most = self.texts.len() + MAX_KEYS_PER_ROW;
                let mut push = |value: Option<&[u8]>| {
                    if self.texts.len() < most { self.push(value) } else { Err(Obstacle::ManyKeys) }
                };
                let mut read = |value: Option<&[u8]>| match value {
                    Some(document) if !route.json.is_empty() => json::values(document, route.json, &mut push),
                    _ => push(value.map(|text| route.kind.spell(text))),
                };
                match value {
                    Some(text) if route.split => array::elements(text, route.kind.delimiter(), read),
                    _ => read(value),
                }
            }
            &Source::Range { from, to, width } => (from..=to).try_for_each(|number| {
                let start = self.bytes.len();
                write!(self.bytes, "{number:0width$}").expect("a vector takes every write");
                self.texts.push(Some(start..self.bytes.len()));
                self.check_size(0)
            }),
            Source::Alternatives(nested) => nested.iter().try_for_each(|parts| self.push_parts(parts, row)),
        }
    }

    fn push(&mut self, value: Option<&[u8]>) -> Result<(), Obstacle> {
        self.check_size(value.map_or(0, <[u8]>::len))?;
        let start = self.bytes.len();
        self.bytes.extend_from_slice(value.unwrap_or_default());
        self.texts.push(value.map(|_| start..self.bytes.len()));
        Ok(())
    }

    /// Says whether there were any from `start` on.
    fn drop_nulls(&mut self, start: usize) -> bool {
        self.texts[start..].contains(&None) && self.texts.extract_if(start.., |text| text.is_none()).count() > 0
    }

    fn check_size(&self, value_bytes: usize) -> Result<(), Obstacle> {
        if value_bytes > MAX_VALUE_BYTES {
            Err(Obstacle::LongValue)
        } else if self.bytes.len() + size_of_val(self.texts.as_slice()) > MAX_SCRATCH_BYTES {
            Err(Obstacle::ManyBytes)
        } else {
            Ok(())
        }
    }
}
