//! What one scan of a region removes: the keys of many patterns, less those that are exempt.

use std::collections::{BTreeSet, HashMap};

use regex::bytes::Regex;

use super::column::whole_match;
use super::pattern::{Pattern, escape, escape_glob};
use crate::marker;

pub struct Owned {
    by_head: HashMap<Vec<u8>, Vec<Pattern>>,
    /// A key is looked up once for each of these, however many patterns there are.
    head_lengths: BTreeSet<usize>,
    never_purge: Vec<NeverPurge>,
}

impl Owned {
    pub fn new(patterns: Vec<Pattern>, never_purge: &[String]) -> Self {
        let mut by_head = HashMap::<_, Vec<_>>::new();
        for pattern in patterns {
            by_head.entry(pattern.head().to_vec()).or_default().push(pattern);
        }
        Self {
            head_lengths: by_head.keys().map(Vec::len).collect(),
            by_head,
            never_purge: never_purge.iter().map(|glob| NeverPurge::new(glob)).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_head.is_empty()
    }

    /// One MATCH for all the patterns.
    pub fn glob(&self) -> Vec<u8> {
        let globs: BTreeSet<_> = self.by_head.values().flatten().map(Pattern::glob).collect();
        if let (Some(only), 1) = (globs.first(), globs.len()) {
            return only.clone();
        }
        let heads = self.by_head.keys().map(Vec::as_slice);
        let shared = heads.reduce(|a, b| &a[..a.iter().zip(b).take_while(|(a, b)| a == b).count()]);
        [escape_glob(shared.unwrap_or_default()), vec![b'*']].concat()
    }

    pub fn owns(&self, key: &[u8]) -> bool {
        let exempt = |key| self.never_purge.iter().any(|glob| glob.matches(key));
        let heads = self.head_lengths.iter().map_while(|&length| key.get(..length));
        let mut owners = heads.filter_map(|head| self.by_head.get(head)).flatten().filter(|pattern| pattern.owns(key));
        // Users write a glob like their templates, or like the keys that they see; either spares the key.
        owners.clone().next().is_some()
            && !key.starts_with(marker::PREFIX.as_bytes())
            && !exempt(key)
            && !owners.any(|pattern| exempt(pattern.without_prefix(key)))
    }
}

/// A glob as Redis reads it: `*`, `?`, `[a-z]`, `[^a]`, and `\` before a character that stands for itself.
pub struct NeverPurge(Regex);

impl NeverPurge {
    pub fn new(glob: &str) -> Self {
        let mut expression = String::new();
        let mut rest = glob.as_bytes();
        loop {
            let piece;
            (piece, rest) = match rest {
                [] => return Self(whole_match(&expression)),
                [b'*', rest @ ..] => (".*".into(), rest),
                [b'?', rest @ ..] => (".".into(), rest),
                [b'[', b'^', rest @ ..] => class(rest, true),
                [b'[', rest @ ..] => class(rest, false),
                [b'\\', byte, rest @ ..] | [byte, rest @ ..] => (escape(&[*byte]), rest),
            };
            expression += &piece;
        }
    }

    pub fn matches(&self, key: &[u8]) -> bool {
        self.0.is_match(key)
    }
}

/// The expression for a class whose bracket has just opened, and what follows the class.
fn class(mut rest: &[u8], negated: bool) -> (String, &[u8]) {
    let mut members = String::new();
    loop {
        let (from, to);
        (from, to, rest) = match rest {
            [] | [b']', ..] => break,
            [b'\\', byte, rest @ ..] => (byte, byte, rest),
            [from, b'-', to, rest @ ..] => (from.min(to), from.max(to), rest),
            [byte, rest @ ..] => (byte, byte, rest),
        };
        members += &format!(r"\x{from:02x}-\x{to:02x}");
    }
    // The inner class is empty; it keeps the outer one well-formed when that has no members.
    (format!(r"[{}[^\x00-\xff]{members}]", if negated { "^" } else { "" }), rest.get(1..).unwrap_or_default())
}
