//! Rules bound to the columns of one relation: the path from a changed row to its keys.

use std::sync::Arc;

use super::column::ColumnType;
use super::condition::Test;
use super::expand::{Obstacle, Scratch};
use super::template::Template;
use super::{Events, MAX_ROW_BYTES, Rule};

/// A column as a Relation message describes it.
#[derive(Clone, Copy, Debug)]
pub struct Column<'a> {
    pub name: &'a str,
    pub ty: ColumnType,
    pub in_identity: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Null,
    /// A TOASTed value that the UPDATE left alone, and that is not sent again.
    Unchanged,
    Text(&'a [u8]),
}

/// Old values count only for the columns of the replica identity. An update has no old row if those are unchanged.
#[derive(Clone, Copy, Debug)]
pub enum Change<'r, 'a> {
    Insert { new: &'r [Value<'a>] },
    Update { old: Option<&'r [Value<'a>]>, new: &'r [Value<'a>] },
    Delete { old: &'r [Value<'a>] },
}

/// Takes a row's keys. `rule` is an index into the rules that were bound.
pub trait Sink {
    fn key(&mut self, rule: usize, key: &[u8]);
    /// Some keys of this rule cannot be given, so it has to be purged. The cause holds no row value.
    fn unknowable(&mut self, rule: usize, cause: &str);
}

pub struct Bound {
    rules: Vec<BoundRule>,
    scratch: Scratch,
}

struct BoundRule {
    template: Arc<Template>,
    /// For each column of the template; `None` if the relation lacks it.
    places: Vec<Option<Place>>,
    on: Events,
    /// The columns of which an UPDATE has to change one; `None` if every UPDATE counts.
    watched: Option<Vec<Place>>,
    when: Vec<(Place, Vec<Test>)>,
}

#[derive(Clone, Copy)]
struct Place {
    position: usize,
    ty: ColumnType,
    in_identity: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Version {
    Old,
    New,
}

impl Bound {
    pub fn new(rules: &[Rule], columns: &[Column]) -> Self {
        let place = |name: &str| {
            let (position, column) = columns.iter().enumerate().find(|(_, column)| column.name == name)?;
            Some(Place { position, ty: column.ty, in_identity: column.in_identity })
        };
        // `changed` and `when` cannot rule out a delete by a column that is missing.
        let bind = |rule: &Rule| BoundRule {
            template: Arc::clone(&rule.template),
            places: rule.key_columns().into_iter().map(place).collect(),
            on: rule.on,
            watched: rule.changed.as_ref().and_then(|_| rule.columns().into_iter().map(place).collect()),
            when: (rule.when.iter())
                .filter_map(|condition| place(&condition.column).map(|place| (place, condition.tests(place.ty))))
                .collect(),
        };
        Self { rules: rules.iter().map(bind).collect(), scratch: Scratch::default() }
    }

    /// Gives the keys of the old and the new row. Those that can be made are given even if others are unknowable.
    pub fn keys(&mut self, change: Change, sink: &mut impl Sink) {
        let mut row_bytes = 0;
        for (index, rule) in self.rules.iter().enumerate() {
            let versions = rule.versions(change);
            let mut obstacle = None;
            for &version in versions {
                let row = |column| rule.read(change, version, column);
                obstacle = obstacle.or(self.scratch.add(&rule.template.parts, &row).err());
            }
            if versions.len() > 1 {
                self.scratch.remove_duplicates();
            }
            let (count, bytes) = self.scratch.keys().fold((0, 0), |(count, bytes), key| (count + 1, bytes + key.len()));
            // One rule's huge array must not cost the plain rules beside it a purge.
            if count > 2 && row_bytes + bytes > MAX_ROW_BYTES {
                obstacle = Some(Obstacle::ManyBytes);
            } else {
                row_bytes += bytes;
                self.scratch.keys().for_each(|key| sink.key(index, key));
            }
            if let Some(obstacle) = obstacle {
                sink.unknowable(index, &obstacle.cause(&rule.template.columns));
            }
            self.scratch.clear();
        }
    }
}

impl BoundRule {
    /// The versions of the row whose keys are to be deleted.
    fn versions(&self, change: Change) -> &'static [Version] {
        let may_match = |version| {
            self.when.iter().all(|(place, tests)| {
                change.value(version, *place).is_none_or(|value| tests.iter().any(|test| test.passes(value)))
            })
        };
        let kept = |place: &Place| change.keeps(*place);
        match change {
            Change::Insert { .. } if self.on.insert && may_match(Version::New) => &[Version::New],
            Change::Delete { .. } if self.on.delete && may_match(Version::Old) => &[Version::Old],
            Change::Update { .. } if self.on.update && (may_match(Version::New) || may_match(Version::Old)) => {
                if self.watched.as_ref().is_some_and(|watched| watched.iter().all(kept)) {
                    &[]
                } else if self.places.iter().flatten().all(kept) {
                    &[Version::New]
                } else {
                    &[Version::Old, Version::New]
                }
            }
            _ => &[],
        }
    }

    fn read<'a>(
        &self,
        change: Change<'_, 'a>,
        version: Version,
        column: usize,
    ) -> Result<(Option<&'a [u8]>, ColumnType), Obstacle> {
        let place = self.places[column].ok_or(Obstacle::NoSuchColumn(column))?;
        match (change.value(version, place), version) {
            (Some(value), _) => Ok((value, place.ty)),
            (None, Version::Old) => Err(Obstacle::NoOldValue(column)),
            (None, Version::New) => Err(Obstacle::ToastedValue(column)),
        }
    }
}

impl<'a> Change<'_, 'a> {
    /// `None` if the value is unknown, `Some(None)` if it is NULL.
    fn value(self, version: Version, place: Place) -> Option<Option<&'a [u8]>> {
        let (old, new) = match self {
            Self::Insert { new } => (None, Some(new)),
            Self::Update { old, new } => (Some(old.unwrap_or(new)), Some(new)),
            Self::Delete { old } => (Some(old), None),
        };
        let at = |row: Option<&[Value<'a>]>| row?.get(place.position).copied();
        // Outside the identity an old row has NULLs that stand for "not sent".
        let old = || at(old.filter(|_| place.in_identity));
        let value = match (version, at(new)) {
            (Version::Old, _) | (Version::New, Some(Value::Unchanged)) => old(),
            (Version::New, new) => new,
        };
        match value? {
            Value::Null => Some(None),
            Value::Text(text) => Some(Some(text)),
            Value::Unchanged => None,
        }
    }

    /// Whether this is an update that is known to leave the column as it was.
    fn keeps(self, place: Place) -> bool {
        let Self::Update { old, new } = self else { return false };
        let value = new.get(place.position);
        value == Some(&Value::Unchanged) || place.in_identity && old.is_none_or(|old| old.get(place.position) == value)
    }
}
