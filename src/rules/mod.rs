//! Rules: from a changed row to its keys ([`Bound`]), and from a key to the rule that owns it ([`Pattern`]). No I/O.

mod array;
mod bound;
mod column;
mod condition;
mod expand;
mod filter;
mod json;
mod owned;
mod parse;
mod pattern;
mod template;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

pub use bound::{Bound, Change, Column, Sink, Value};
pub use column::ColumnType;
pub use condition::{Condition, Wanted};
pub use owned::Owned;
pub use parse::{TemplateError, literal, placeholder};
pub use pattern::Pattern;
use template::Template;

/// The longest key, without its region's prefix.
pub const MAX_KEY_BYTES: usize = 16 << 10;
/// The most keys that one template makes of one version of a row.
pub const MAX_KEYS_PER_ROW: usize = 50_000;
/// The most bytes of keys from one row. A rule that gives just an old and a new key is never held to it.
pub const MAX_ROW_BYTES: usize = 4 << 20;

/// The kinds of change that a rule answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Events {
    pub insert: bool,
    pub update: bool,
    pub delete: bool,
}

/// A template, and the changes for which its keys are deleted.
#[derive(Clone, Debug)]
pub struct Rule {
    template: Arc<Template>,
    pub on: Events,
    pub changed: Option<Vec<String>>,
    pub when: Vec<Condition>,
    pub regions: Option<Vec<String>>,
    /// Where the rule stands in the configuration file.
    pub span: Range<usize>,
    /// Where it names each column there.
    pub column_spans: Vec<(String, Range<usize>)>,
}

impl Rule {
    /// A rule for every change, in every region. Its spans start out as places in the template.
    pub fn new(template: &str) -> Result<Self, TemplateError> {
        let template = parse::template(template)?;
        Ok(Self {
            span: 0..template.text.len(),
            column_spans: template.columns.iter().cloned().zip(template.column_spans.clone()).collect(),
            template: Arc::new(template),
            on: Events { insert: true, update: true, delete: true },
            changed: None,
            when: Vec::new(),
            regions: None,
        })
    }

    pub fn text(&self) -> &str {
        &self.template.text
    }

    /// Names what the rule deletes. Checkpoints store it and a new one costs a purge, so its form must never change.
    pub fn digest(&self) -> String {
        let mut facts = vec![serde_json::json!(["on", self.on.insert, self.on.update, self.on.delete])];
        if let Some(changed) = &self.changed {
            facts.push("changed".into());
            facts.extend(changed.iter().map(|column| serde_json::json!(["changed", column])));
        }
        for Condition { column, any_of } in &self.when {
            facts.extend(any_of.iter().map(|wanted| match wanted {
                Wanted::Null => serde_json::json!(["null", column]),
                Wanted::NotNull => serde_json::json!(["not null", column]),
                Wanted::Value(value) => serde_json::json!(["value", column, value]),
            }));
        }
        let mut lines: Vec<String> = facts.iter().map(ToString::to_string).collect();
        lines.sort();
        lines.dedup();
        hex::encode(&Sha256::digest(format!("{}\n{}", lines.concat(), self.text()))[..8])
    }

    /// Every column that the rule names, once each.
    pub fn columns(&self) -> Vec<&str> {
        let mut columns = self.key_columns();
        for column in self.changed.iter().flatten().chain(self.when.iter().map(|condition| &condition.column)) {
            if !columns.contains(&column.as_str()) {
                columns.push(column);
            }
        }
        columns
    }

    pub fn key_columns(&self) -> Vec<&str> {
        self.template.columns.iter().map(String::as_str).collect()
    }

    /// Whether the key columns have to be in the table's replica identity.
    pub fn needs_old_values(&self) -> bool {
        self.on.update || self.on.delete
    }

    /// Whether a NULL in this column still gives a key.
    pub fn has_default(&self, column: &str) -> bool {
        self.template.has_default(column)
    }

    pub fn applies_to(&self, region: &str) -> bool {
        self.regions.as_ref().is_none_or(|regions| regions.iter().any(|name| name == region))
    }

    /// The values that `when` compares this column with.
    pub fn wanted_values(&self, column: &str) -> Vec<&str> {
        let conditions = self.when.iter().filter(|condition| condition.column == column);
        let values = conditions.flat_map(|condition| &condition.any_of).filter_map(|wanted| match wanted {
            Wanted::Value(value) => Some(value.as_str()),
            Wanted::Null | Wanted::NotNull => None,
        });
        values.collect()
    }

    /// Why the rule cannot use this column as it does, if it has this type.
    pub fn misfit(&self, column: &str, ty: ColumnType) -> Option<String> {
        let mut conditions = self.when.iter().filter(|condition| condition.column == column);
        self.template.misfit(column, ty).or_else(|| conditions.find_map(|condition| condition.misfit(ty)))
    }
}
