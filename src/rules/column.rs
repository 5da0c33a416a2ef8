//! What rules need to know of PostgreSQL's types: how their values are spelled.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ColumnType {
    /// The oid of the scalar type, or of an array's element type, below any domains.
    pub base: u32,
    pub array: bool,
}

impl ColumnType {
    pub const TEXT: Self = Self { base: 25, array: false };
    /// Through a domain, an array's element can be an array itself. It is then spelled whole.
    pub const ARRAY_OF_ARRAYS: Self = Self { base: 2277, array: true };

    pub(super) fn kind(self) -> Kind {
        if self.array { Kind::Array } else { self.element_kind() }
    }

    pub(super) fn element_kind(self) -> Kind {
        match self.base {
            16 => Kind::Boolean,
            17 => Kind::Bytea,
            20 | 21 | 23 | 26 => Kind::Integer,
            114 | 3802 => Kind::Json,
            603 => Kind::Box,
            650 | 774 | 829 | 869 => Kind::NetworkAddress,
            700 | 701 => Kind::Float,
            1042 => Kind::PaddedText,
            1082 => Kind::Date,
            1083 => Kind::Time,
            1114 => Kind::Timestamp,
            1184 => Kind::TimestampTz,
            1700 => Kind::Numeric,
            2277 => Kind::Array,
            2950 => Kind::Uuid,
            16384.. => Kind::UserDefined,
            _ => Kind::Text,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Array,
    Boolean,
    Box,
    Bytea,
    Date,
    Float,
    Integer,
    Json,
    NetworkAddress,
    Numeric,
    PaddedText,
    Text,
    Time,
    Timestamp,
    TimestampTz,
    UserDefined,
    Uuid,
}

impl Kind {
    /// A value as keys have it, from its text in the stream.
    pub fn spell(self, text: &[u8]) -> &[u8] {
        match (self, text) {
            (Self::Boolean, b"t") => b"true",
            (Self::Boolean, b"f") => b"false",
            (Self::PaddedText, _) => &text[..text.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)],
            _ => text,
        }
    }

    /// What stands between the elements of an array of this type.
    pub fn delimiter(self) -> u8 {
        if self == Self::Box { b';' } else { b',' }
    }

    /// A regular expression for every spelled value, and an example; `None` if a value can be any text.
    pub fn form(self) -> Option<(String, &'static str)> {
        const DATE: &str = "[0-9]{4,7}-[0-9]{2}-[0-9]{2}";
        const TIME: &str = r"[0-9]{2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]{0,5}[1-9])?";
        const DECIMAL: &str = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?";
        let in_an_era = |moment: &str| format!("{moment}(?: BC)?|-?infinity");
        Some(match self {
            Self::Array => (r"[\[{].*\}".into(), "{a,b}"),
            Self::Boolean => ("true|false".into(), "true"),
            Self::Bytea => (r"\\x(?:[0-9a-f]{2})*".into(), r"\x00ff"),
            Self::Date => (in_an_era(DATE), "2024-12-31"),
            Self::Float => (format!("{DECIMAL}(?:e[+-][0-9]+)?|NaN|-?Infinity"), "1.5"),
            Self::Integer => ("0|-?[1-9][0-9]{0,18}".into(), "42"),
            Self::NetworkAddress => ("[0-9a-f]*[.:][0-9a-f.:]+(?:/[0-9]+)?".into(), "192.0.2.1"),
            Self::Numeric => (format!("{DECIMAL}|NaN|-?Infinity"), "1.50"),
            Self::Time => (TIME.into(), "23:59:00"),
            Self::Timestamp => (in_an_era(&format!("{DATE} {TIME}")), "2024-12-31 23:59:00"),
            Self::TimestampTz => (in_an_era(&format!(r"{DATE} {TIME}\+00")), "2024-12-31 23:59:00+00"),
            Self::Uuid => {
                ("[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}".into(), "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")
            }
            Self::Box | Self::Json | Self::PaddedText | Self::Text | Self::UserDefined => return None,
        })
    }
}

/// Compiles an expression over bytes that has to match a whole text.
pub fn whole_match(expression: &str) -> regex::bytes::Regex {
    regex::bytes::RegexBuilder::new(&format!("^(?:{expression})$"))
        .unicode(false)
        .dot_matches_new_line(true)
        .size_limit(usize::MAX)
        .build()
        .expect("the expression is made of fixed forms and escaped text")
}
