//! The rules without a server. Values are written as pgoutput sends them.

mod changes;
mod patterns;
mod properties;
mod templates;

use super::*;

const fn scalar(base: u32) -> ColumnType {
    ColumnType { base, array: false }
}

const fn array(of: ColumnType) -> ColumnType {
    ColumnType { array: true, ..of }
}

const BOOL: ColumnType = scalar(16);
const CHAR: ColumnType = scalar(1042);
const INT: ColumnType = scalar(23);
const JSON: ColumnType = scalar(114);
const NUMERIC: ColumnType = scalar(1700);
const TEXT: ColumnType = ColumnType::TEXT;
const TIMESTAMPTZ: ColumnType = scalar(1184);
const UUID: ColumnType = scalar(2950);

#[derive(Debug, Default)]
struct Outcome {
    keys: Vec<Vec<u8>>,
    unknowable: Vec<(usize, String)>,
}

impl Sink for Outcome {
    fn key(&mut self, _: usize, key: &[u8]) {
        self.keys.push(key.to_vec());
    }

    fn unknowable(&mut self, rule: usize, cause: &str) {
        self.unknowable.push((rule, cause.to_owned()));
    }
}

impl Outcome {
    fn of(rules: &[Rule], columns: &[Column], change: Change) -> Self {
        let mut outcome = Self::default();
        Bound::new(rules, columns).keys(change, &mut outcome);
        outcome
    }

    /// Of inserting a row whose one column is `c`.
    fn of_value(template: &str, ty: ColumnType, value: Value) -> Self {
        Self::of(&[rule(template)], &[Column { name: "c", ty, in_identity: true }], Change::Insert { new: &[value] })
    }

    /// The sorted keys, and a `?` for each unknowable rule.
    fn shown(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.keys.iter().map(|key| String::from_utf8_lossy(key).into()).collect();
        keys.sort();
        keys.extend(self.unknowable.iter().map(|_| "?".into()));
        keys
    }
}

#[track_caller]
fn rule(template: &str) -> Rule {
    Rule::new(template).unwrap()
}

fn text(text: &str) -> Value<'_> {
    Value::Text(text.as_bytes())
}
