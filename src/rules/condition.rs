//! `when`: comparing a column with the values of a rule. It only saves deletes, so a doubt counts as a match.

use super::column::{ColumnType, Kind, whole_match};

/// Holds if the column is any of these.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub column: String,
    pub any_of: Vec<Wanted>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Wanted {
    Null,
    NotNull,
    /// As text; it is read by the column's type.
    Value(String),
}

impl Condition {
    /// Names a value that a column of this type can never have.
    pub(super) fn misfit(&self, ty: ColumnType) -> Option<String> {
        self.any_of.iter().find_map(|wanted| match wanted {
            Wanted::Value(value) if Test::for_value(value, ty.kind()).is_none() => {
                let (column, (_, example)) = (&self.column, ty.kind().form()?);
                Some(format!("`when` can never match: column {column} holds values like {example:?}, not {value:?}"))
            }
            _ => None,
        })
    }

    pub(super) fn tests(&self, ty: ColumnType) -> Vec<Test> {
        let test = |wanted: &Wanted| match wanted {
            Wanted::Null => Test::Null,
            Wanted::NotNull => Test::NotNull,
            // The column's type has changed under the rule.
            Wanted::Value(value) => Test::for_value(value, ty.kind()).unwrap_or(Test::NotNull),
        };
        self.any_of.iter().map(test).collect()
    }
}

/// A wanted value, ready to compare with values of one type.
pub enum Test {
    Null,
    NotNull,
    Text(Kind, Vec<u8>),
    AnyCase(String),
    Number(f64),
}

impl Test {
    fn for_value(value: &str, kind: Kind) -> Option<Self> {
        let text = match kind {
            Kind::Integer => return value.trim().parse().ok().filter(|n: &f64| n.fract() == 0.0).map(Self::Number),
            Kind::Numeric | Kind::Float => return value.trim().parse().ok().map(Self::Number),
            // It may be citext.
            Kind::UserDefined => return Some(Self::AnyCase(value.to_lowercase())),
            Kind::Boolean => match value.to_ascii_lowercase().as_str() {
                "t" | "true" | "y" | "yes" | "on" | "1" => "true".into(),
                "f" | "false" | "n" | "no" | "off" | "0" => "false".into(),
                _ => return None,
            },
            Kind::Uuid | Kind::Bytea | Kind::NetworkAddress => value.to_ascii_lowercase(),
            _ => value.to_owned(),
        };
        let possible = kind.form().is_none_or(|(form, _)| whole_match(&form).is_match(text.as_bytes()));
        possible.then(|| Self::Text(kind, kind.spell(text.as_bytes()).to_vec()))
    }

    pub fn passes(&self, value: Option<&[u8]>) -> bool {
        let Some(value) = value else { return matches!(self, Self::Null) };
        match self {
            Self::Null => false,
            Self::NotNull => true,
            Self::Text(kind, wanted) => kind.spell(value) == wanted,
            Self::AnyCase(wanted) if value.is_ascii() => value.eq_ignore_ascii_case(wanted.as_bytes()),
            // Lower case is at least a third as long, and a huge value should not be copied.
            Self::AnyCase(wanted) => {
                value.len() <= 3 * wanted.len() && String::from_utf8_lossy(value).to_lowercase() == *wanted
            }
            Self::Number(wanted) => match str::from_utf8(value).map(str::parse::<f64>) {
                Ok(Ok(number)) => number == *wanted || number.is_nan() && wanted.is_nan(),
                _ => true,
            },
        }
    }
}
