//! A parsed template.

use std::ops::Range;

use super::column::{ColumnType, Kind};
use super::filter::Filter;

#[derive(Debug, PartialEq)]
pub struct Template {
    pub text: String,
    pub parts: Vec<Part>,
    /// Each column once, in the order of first use.
    pub columns: Vec<String>,
    /// Where in the text that use is.
    pub column_spans: Vec<Range<usize>>,
}

#[derive(Debug, PartialEq)]
pub enum Part {
    Literal(String),
    Placeholder(Source, Vec<Filter>),
}

#[derive(Debug, PartialEq)]
pub enum Source {
    /// An index into [`Template::columns`], and the way into its value.
    Column(usize, Vec<Step>),
    /// Ends included, padded with zeros to `width`.
    Range {
        from: u64,
        to: u64,
        width: usize,
    },
    Alternatives(Vec<Vec<Part>>),
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// `[]`
    Each,
    /// `->name`
    Field(String),
}

/// How a column of some type is read along some steps.
pub struct Route<'a> {
    /// Whether an SQL array is split first.
    pub split: bool,
    /// The type of the column, or of its elements if it is split.
    pub kind: Kind,
    /// The steps left to take inside a JSON document.
    pub json: &'a [Step],
}

impl<'a> Route<'a> {
    pub fn new(ty: ColumnType, steps: &'a [Step]) -> Result<Self, &'static str> {
        let route = match steps {
            [Step::Each, json @ ..] if ty.array => Self { split: true, kind: ty.element_kind(), json },
            json => Self { split: false, kind: ty.kind(), json },
        };
        match (route.kind, route.json.first()) {
            (Kind::Json, _) | (_, None) => Ok(route),
            (_, Some(Step::Each)) if route.split => Err("one `[]` already gives the elements of every dimension"),
            (_, Some(Step::Each)) => Err("`[]` needs an array, json or jsonb column"),
            (_, Some(Step::Field(_))) => Err("`->` needs a json or jsonb column"),
        }
    }
}

impl Template {
    pub fn has_default(&self, column: &str) -> bool {
        let index = self.columns.iter().position(|name| name == column);
        index.is_none_or(|index| !passes_null(&self.parts, index))
    }

    pub fn misfit(&self, column: &str, ty: ColumnType) -> Option<String> {
        let index = self.columns.iter().position(|name| name == column)?;
        misfit(&self.parts, index, ty).map(|cause| format!("the type of column {column} does not fit: {cause}"))
    }
}

fn passes_null(parts: &[Part], column: usize) -> bool {
    parts.iter().any(|part| match part {
        Part::Placeholder(_, filters) if filters.iter().any(|filter| matches!(filter, Filter::Default(_))) => false,
        Part::Placeholder(Source::Column(index, _), _) => *index == column,
        Part::Placeholder(Source::Alternatives(nested), _) => nested.iter().any(|parts| passes_null(parts, column)),
        _ => false,
    })
}

fn misfit(parts: &[Part], column: usize, ty: ColumnType) -> Option<&'static str> {
    parts.iter().find_map(|part| match part {
        Part::Placeholder(Source::Column(index, steps), _) if *index == column => Route::new(ty, steps).err(),
        Part::Placeholder(Source::Alternatives(nested), _) => nested.iter().find_map(|parts| misfit(parts, column, ty)),
        _ => None,
    })
}

/// Whether every key shows some text that stands in the template.
pub fn has_own_text(parts: &[Part]) -> bool {
    parts.iter().any(|part| match part {
        Part::Literal(text) => !text.trim().is_empty(),
        Part::Placeholder(Source::Alternatives(nested), filters) => {
            !filters.iter().any(Filter::hides_its_input) && nested.iter().all(|parts| has_own_text(parts))
        }
        Part::Placeholder(..) => false,
    })
}

/// How many keys come of a row whose arrays hold one element each.
pub fn key_count(parts: &[Part]) -> u64 {
    let count = |part: &Part| match part {
        Part::Placeholder(Source::Range { from, to, .. }, _) => (to - from).saturating_add(1),
        Part::Placeholder(Source::Alternatives(nested), _) => {
            nested.iter().map(|parts| key_count(parts)).fold(0, u64::saturating_add)
        }
        _ => 1,
    };
    parts.iter().map(count).fold(1, u64::saturating_mul)
}
