//! Reads TOML values by type. Unlike serde's, these failures never quote a value, which may be a password.

use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use toml::Spanned;
use toml::de::DeValue;

use super::keys::{self, Keys};
use super::source::Source;
use super::{spelling, variables};
use crate::failure::{Failure, Result};

/// A value, with the key that it stands under.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    source: &'a Source,
    pub key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
}

/// A table whose keys are all valid. One that the file leaves out is empty.
pub struct Section<'a> {
    pub source: &'a Source,
    node: Option<Node<'a>>,
    keys: Keys,
}

impl<'a> Node<'a> {
    pub fn root(source: &'a Source, value: &'a Spanned<DeValue<'a>>) -> Self {
        Self { source, key: "", value }
    }

    pub fn value(self) -> &'a DeValue<'a> {
        self.value.get_ref()
    }

    pub fn span(self) -> Range<usize> {
        self.value.span()
    }

    pub fn mistake(self, cause: impl AsRef<str>) -> Failure {
        self.source.mistake(self.span(), cause.as_ref())
    }

    /// The place of some bytes of a string, or of all of it if escapes have moved them.
    pub fn span_of(self, part: &Range<usize>) -> Range<usize> {
        let (span, text) = (self.span(), self.value().as_str().unwrap_or_default());
        let start = span.start + 1;
        let verbatim = self.source.text.get(start..span.end - 1) == Some(text) && part.len() < text.len();
        if verbatim { start + part.start..start + part.end } else { span }
    }

    pub fn mistake_within(self, part: &Range<usize>, cause: &str) -> Failure {
        self.source.mistake(self.span_of(part), cause)
    }

    /// Gives another module's failure this value's place.
    pub fn blame(self, failure: Failure) -> Failure {
        Failure { fix: failure.fix, ..self.mistake(failure.cause) }
    }

    pub fn must_be(self, wanted: &str) -> Failure {
        self.mistake(format!("`{}` must be {wanted}", self.key))
    }

    /// The items of a list. A lone value counts as a list of one.
    pub fn items(self) -> Vec<Self> {
        match self.value().as_array() {
            Some(items) => items.iter().map(|value| Self { value, ..self }).collect(),
            None => vec![self],
        }
    }

    /// Reads each item of a list that must have some.
    pub fn some<T>(self, read: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        match self.items() {
            items if items.is_empty() => Err(self.mistake(format!("`{}` is an empty list", self.key))),
            items => items.into_iter().map(read).collect(),
        }
    }

    /// The entries of a table in the file's order, each with the place of its key.
    pub fn entries(self, wanted: &str) -> Result<Vec<(Range<usize>, Self)>> {
        let table = self.value().as_table().ok_or_else(|| self.must_be(wanted))?;
        let mut entries: Vec<_> =
            table.iter().map(|(key, value)| (key.span(), Self { key: key.get_ref(), value, ..self })).collect();
        entries.sort_by_key(|(span, _)| span.start);
        Ok(entries)
    }

    pub fn section(self, keys: Keys) -> Result<Section<'a>> {
        let entries = self.entries(&format!("a table with the keys of {}: {}", keys.place, keys.names.join(", ")))?;
        let Some((span, unknown)) = entries.into_iter().find(|(_, entry)| !keys.names.contains(&entry.key)) else {
            return Ok(Section { source: self.source, node: Some(self), keys });
        };
        let advice = spelling::advice(unknown.key, keys.names.iter().copied());
        let elsewhere = keys::places(unknown.key).collect::<Vec<_>>().join(" or ");
        Err(self.source.mistake(span, &format!("unknown key `{}` in {}", unknown.key, keys.place)).fix(match elsewhere
            .as_str()
        {
            "" => advice,
            _ => format!("{advice}\n`{}` is a key of {elsewhere}", unknown.key),
        }))
    }

    pub fn text(self) -> Result<&'a str> {
        self.value().as_str().ok_or_else(|| self.must_be("a string in quotes"))
    }

    /// The text with each `${VAR}` replaced.
    pub fn expanded(self) -> Result<String> {
        variables::expand(self.text()?, |name| std::env::var(name).ok()).map_err(|failure| self.blame(failure))
    }

    pub fn filled(self) -> Result<String> {
        let text = self.expanded()?;
        if text.trim().is_empty() { Err(self.mistake(format!("`{}` is empty", self.key))) } else { Ok(text) }
    }

    pub fn path(self) -> Result<PathBuf> {
        let path = self.filled()?;
        if path.starts_with("~/") {
            return Err(self.mistake("`~` is not expanded in a path").fix("write ${HOME}"));
        }
        Ok(self.source.folder.join(path))
    }

    pub fn flag(self) -> Result<bool> {
        self.value().as_bool().ok_or_else(|| self.must_be("true or false, without quotes"))
    }

    pub fn integer(self) -> Option<i64> {
        self.value().as_integer().and_then(|number| i64::from_str_radix(number.as_str(), number.radix()).ok())
    }

    pub fn number_from(self, least: u32) -> Result<u32> {
        let number = self.integer().and_then(|number| u32::try_from(number).ok()).filter(|number| *number >= least);
        number.ok_or_else(|| self.must_be(&format!("a whole number from {least} to {}, without quotes", u32::MAX)))
    }

    pub fn one_of<T: Copy>(self, what: &str, choices: &[(&str, T)]) -> Result<T> {
        let text = self.text()?;
        let choice = choices.iter().find(|(name, _)| *name == text).map(|(_, choice)| *choice);
        choice.ok_or_else(|| {
            self.mistake(format!("unknown {what}")).fix(spelling::advice(text, choices.iter().map(|(name, _)| *name)))
        })
    }

    pub fn is_off(self) -> bool {
        self.value().as_str().is_some_and(|text| text.eq_ignore_ascii_case("off"))
    }

    pub fn duration(self, allowed: RangeInclusive<Duration>, wanted: &str) -> Result<Duration> {
        let duration = self.value().as_str().and_then(|text| humantime::parse_duration(text).ok());
        duration.filter(|duration| allowed.contains(duration)).ok_or_else(|| self.must_be(wanted))
    }

    pub fn size_from(self, least: ByteSize) -> Result<u64> {
        let size = match self.value().as_str() {
            Some(text) => text.trim().parse().ok().map(|size: ByteSize| size.as_u64()),
            None => self.integer().and_then(|bytes| bytes.try_into().ok()),
        };
        // The upper end keeps sums with WAL positions from overflowing.
        size.filter(|size| (least.as_u64()..=ByteSize::pib(1).as_u64()).contains(size))
            .ok_or_else(|| self.must_be(&format!("a size with its unit, such as \"512MiB\", from {least} to 1 PiB")))
    }
}

impl<'a> Section<'a> {
    pub fn get(&self, key: &'static str) -> Option<Node<'a>> {
        debug_assert!(self.keys.names.contains(&key));
        let value = self.node?.value().get(key)?;
        Some(Node { source: self.source, key, value })
    }

    pub fn required(&self, key: &'static str) -> Result<Node<'a>> {
        self.get(key).ok_or_else(|| self.mistake(&format!("`{key}` is missing from {}", self.keys.place)))
    }

    pub fn optional<T>(&self, key: &'static str, read: impl FnOnce(Node<'a>) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// Reads each item of a list that can be empty or left out.
    pub fn list<T>(&self, key: &'static str, read: impl FnMut(Node<'a>) -> Result<T>) -> Result<Vec<T>> {
        self.get(key).into_iter().flat_map(Node::items).map(read).collect()
    }

    pub fn section(&self, key: &'static str, keys: Keys) -> Result<Self> {
        self.get(key).map_or(Ok(Self { source: self.source, node: None, keys }), |node| node.section(keys))
    }

    pub fn mistake(&self, cause: &str) -> Failure {
        self.node.map_or_else(|| self.source.lack(cause), |node| node.mistake(cause))
    }
}
