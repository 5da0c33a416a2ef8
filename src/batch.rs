//! Keys and purges by commit: what the decoder makes, the journal stores and the lanes deliver.
//!
//! These types are the journal's stored format. A change to their fields needs a new format version there.

use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::lsn::Lsn;

/// Microseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    pub fn unix_millis(self) -> u64 {
        self.since(Self(0)).as_millis() as u64
    }

    /// The time from `earlier` to this; zero if it is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0).cast_unsigned())
    }

    #[must_use]
    pub fn minus(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_micros().try_into().unwrap_or(i64::MAX)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as i64)
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        Self::UNIX_EPOCH + time.since(Timestamp(0))
    }
}

/// Where keys come from and where they go.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub table: String,
    /// `None` is every region.
    pub regions: Option<Vec<String>>,
}

impl Source {
    pub fn applies_to(&self, region: &str) -> bool {
        self.regions.as_ref().is_none_or(|regions| regions.iter().any(|name| name == region))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    /// Where the commit record starts.
    pub lsn: Lsn,
    pub time: Timestamp,
}

/// A commit whose keys for one rule cannot be listed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Purge {
    pub commit: Commit,
    pub table: String,
    /// The rule's template, or an outbox prefix.
    pub rule: String,
    pub cause: String,
    /// One row caused it and may do so again at any rate, so such purges are spaced out.
    pub odd_row: bool,
}

/// One key, without any region's prefix.
#[derive(Clone, Copy, Debug)]
pub struct Key<'a> {
    pub commit: Commit,
    pub source: &'a Source,
    pub bytes: &'a [u8],
}

/// Work in commit order. A large transaction spans several batches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    sources: Vec<Arc<Source>>,
    /// Each commit with the number of its keys.
    commits: Vec<(Commit, u32)>,
    /// Each key's length and source.
    keys: Vec<(u32, u32)>,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    purges: Vec<Purge>,
}

impl Batch {
    pub fn push_key(&mut self, commit: Commit, source: &Arc<Source>, key: &[u8]) {
        // The source is nearly always one of the last few, and a repeat only costs its bytes.
        let recent = self.sources.iter().enumerate().rev().take(16);
        let known = recent.into_iter().find(|(_, known)| *known == source).map(|(index, _)| index);
        let index = known.unwrap_or_else(|| {
            self.sources.push(source.clone());
            self.sources.len() - 1
        });
        *self.key_count(commit) += 1;
        self.keys.push((key.len() as u32, index as u32));
        self.bytes.extend_from_slice(key);
    }

    pub fn push_purge(&mut self, purge: Purge) {
        self.key_count(purge.commit);
        self.purges.push(purge);
    }

    fn key_count(&mut self, commit: Commit) -> &mut u32 {
        if self.commits.last().is_none_or(|(last, _)| *last != commit) {
            self.commits.push((commit, 0));
        }
        let last = self.commits.len() - 1;
        &mut self.commits[last].1
    }

    /// Adds those of `other`'s keys and purges whose commits lie in `range`.
    pub fn append(&mut self, other: &Self, range: &impl RangeBounds<Lsn>) {
        let mut purges = other.purges.iter().filter(|purge| range.contains(&purge.commit.lsn)).peekable();
        for (commit, source, key) in other.entries().filter(|(commit, ..)| range.contains(&commit.lsn)) {
            while let Some(purge) = purges.next_if(|purge| purge.commit.lsn <= commit.lsn) {
                self.push_purge(purge.clone());
            }
            self.push_key(commit, source, key);
        }
        purges.for_each(|purge| self.push_purge(purge.clone()));
    }

    fn entries(&self) -> impl Iterator<Item = (Commit, &Arc<Source>, &[u8])> {
        let commits = self.commits.iter().flat_map(|&(commit, keys)| std::iter::repeat_n(commit, keys as usize));
        let mut rest = self.bytes.as_slice();
        commits.zip(&self.keys).map(move |(commit, &(length, source))| {
            let key;
            (key, rest) = rest.split_at(length as usize);
            (commit, &self.sources[source as usize], key)
        })
    }

    pub fn keys(&self) -> impl Iterator<Item = Key<'_>> {
        self.entries().map(|(commit, source, bytes)| Key { commit, source, bytes })
    }

    pub fn purges(&self) -> &[Purge] {
        &self.purges
    }

    pub fn commits(&self) -> impl DoubleEndedIterator<Item = Commit> {
        self.commits.iter().map(|&(commit, _)| commit)
    }

    /// The lowest watermark that covers every commit in here.
    pub fn horizon(&self) -> Lsn {
        self.commits().next_back().map_or(Lsn::ZERO, |commit| commit.lsn.next())
    }

    pub fn is_empty(&self) -> bool {
        self.commits.is_empty()
    }

    /// About the bytes that it holds.
    pub fn size(&self) -> usize {
        const PURGE: usize = 256;
        size_of_val(&*self.commits) + size_of_val(&*self.keys) + self.bytes.len() + self.purges.len() * PURGE
    }

    pub fn shrink_to_fit(&mut self) {
        self.commits.shrink_to_fit();
        self.keys.shrink_to_fit();
        self.bytes.shrink_to_fit();
    }
}

/// A batch's number in the order of decoding. The first of a run is 1, so those of earlier runs are not positive.
pub type Seq = i64;

/// One batch, or several that the journal has joined, with its place in the order.
#[derive(Debug)]
pub struct Entry {
    pub first: Seq,
    pub last: Seq,
    /// Every commit before this is whole in this entry or in earlier ones.
    pub upto: Lsn,
    pub batch: Batch,
}
