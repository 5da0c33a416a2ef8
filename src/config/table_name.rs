//! A table's name as SQL spells it.

use std::fmt;
use std::str::FromStr;

use postgres_protocol::escape::escape_identifier;

use crate::failure::{Failure, Result};

/// PostgreSQL cuts longer names short.
pub const MAX_NAME_BYTES: usize = 63;
const DEFAULT_SCHEMA: &str = "public";

/// Both parts are exact, as the catalog has them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableName {
    pub schema: String,
    pub table: String,
}

impl TableName {
    /// Safe in any statement, whatever the search path.
    pub fn quoted(&self) -> String {
        format!("{}.{}", escape_identifier(&self.schema), escape_identifier(&self.table))
    }
}

impl FromStr for TableName {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = identifier(text).and_then(|(first, rest)| match rest.strip_prefix('.') {
            Some(rest) => identifier(rest).map(|(table, rest)| (first, table, rest)),
            None => Some((DEFAULT_SCHEMA.into(), first, rest)),
        });
        let Some((schema, table, "")) = parsed else {
            return Err(Failure::usage("this is not a table's name as SQL spells it")
                .fix(r#"write users or shop.orders; capitals and punctuation need double quotes: '"Shop"."Order"'"#));
        };
        // The limit is in the database's encoding, where a character can take a single byte.
        if schema.chars().count().max(table.chars().count()) > MAX_NAME_BYTES {
            return Err(Failure::usage(format!("a name in PostgreSQL has at most {MAX_NAME_BYTES} bytes")));
        }
        Ok(Self { schema, table })
    }
}

/// The first identifier, and what follows it.
fn identifier(text: &str) -> Option<(String, &str)> {
    let text = text.trim_start();
    let (name, rest) = match text.strip_prefix('"') {
        Some(mut rest) => {
            let mut pieces = Vec::new();
            loop {
                let (piece, after) = rest.split_once('"')?;
                pieces.push(piece);
                match after.strip_prefix('"') {
                    Some(after) => rest = after,
                    None => break (pieces.join("\""), after),
                }
            }
        }
        None => {
            let in_name =
                |c: char| c.is_ascii_alphanumeric() || "_$".contains(c) || !c.is_ascii() && !c.is_whitespace();
            let (name, rest) = text.split_at(text.find(|c| !in_name(c)).unwrap_or(text.len()));
            (name.to_ascii_lowercase(), rest)
        }
    };
    (!name.is_empty() && !name.contains('\0')).then(|| (name, rest.trim_start()))
}

/// Checkpoints and the journal store this form, so it must not change.
impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spelled = |name: &str| {
            let plain = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
            if plain && !name.starts_with(|c: char| c.is_ascii_digit()) {
                name.to_owned()
            } else {
                escape_identifier(name)
            }
        };
        match self.schema.as_str() {
            DEFAULT_SCHEMA => f.pad(&spelled(&self.table)),
            schema => f.pad(&format!("{}.{}", spelled(schema), spelled(&self.table))),
        }
    }
}
