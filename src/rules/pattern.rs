//! The keys that one template can produce. A purge removes these, so a pattern must miss none of them, and should
//! take in as few others as the columns' types allow.

use std::sync::OnceLock;

use regex::bytes::Regex;

use super::Rule;
use super::column::{ColumnType, Kind, whole_match};
use super::filter::Filter;
use super::template::{Part, Route, Source, Step};

const ANY: &str = ".*";
/// Up to this many combinations of fixed texts are listed, so that a hash of them is known exactly.
const MAX_LISTED: usize = 64;

/// The keys of one template under one of a region's prefixes.
#[derive(Clone, Debug)]
pub struct Pattern {
    /// The fixed texts of a key, with a placeholder between each two. The first starts with the prefix.
    fixed: Vec<String>,
    prefix_len: usize,
    /// For what follows the prefix.
    expression: String,
    /// Most of a thousand patterns never meet a key with their head.
    compiled: OnceLock<Regex>,
}

impl Pattern {
    /// `types` gives every type that a column has or had; with none it counts as text.
    pub fn of_rule(rule: &Rule, prefix: &str, types: &dyn Fn(&str) -> Vec<ColumnType>) -> Self {
        let template = &rule.template;
        let mut fixed = vec![prefix.to_owned()];
        for part in &template.parts {
            match (part, fixed.last_mut()) {
                (Part::Literal(text), Some(last)) => last.push_str(text),
                _ => fixed.push(String::new()),
            }
        }
        let types: Vec<_> = template.columns.iter().map(|column| types(column)).collect();
        let expression = Shape::of_parts(&template.parts, &types).expression();
        Self { fixed, prefix_len: prefix.len(), expression, compiled: OnceLock::new() }
    }

    /// Every key under an outbox prefix.
    pub fn of_outbox(region_prefix: &str, prefix: &str) -> Self {
        Self {
            fixed: vec![format!("{region_prefix}{prefix}"), String::new()],
            prefix_len: region_prefix.len(),
            expression: escape(prefix.as_bytes()) + ANY,
            compiled: OnceLock::new(),
        }
    }

    /// For SCAN's MATCH: it takes in every owned key, and others too.
    pub fn glob(&self) -> Vec<u8> {
        let mut glob = escape_glob(self.head());
        for (index, text) in self.fixed.iter().enumerate().skip(1) {
            if index == 1 || !self.fixed[index - 1].is_empty() {
                glob.push(b'*');
            }
            glob.extend(escape_glob(text.as_bytes()));
        }
        glob
    }

    pub fn owns(&self, key: &[u8]) -> bool {
        key.starts_with(self.head())
            && self.compiled.get_or_init(|| whole_match(&self.expression)).is_match(self.without_prefix(key))
    }

    /// A made-up key with this text for every placeholder; `None` if the template has none.
    pub fn filled(&self, text: &str) -> Option<String> {
        (self.fixed.len() > 1).then(|| self.fixed.join(text))
    }

    /// What every owned key starts with.
    pub fn head(&self) -> &[u8] {
        self.fixed[0].as_bytes()
    }

    pub(super) fn without_prefix<'k>(&self, owned_key: &'k [u8]) -> &'k [u8] {
        &owned_key[self.prefix_len..]
    }
}

/// The values that a piece of a template can have.
#[derive(Default)]
struct Shape {
    listed: Vec<Vec<u8>>,
    /// Expressions for the other values. Their letters stand for themselves, except in `\xHH`.
    open: Vec<String>,
    /// Whether an open value can hold a character that `trim` or `urlencode` would touch.
    rough: bool,
}

impl Shape {
    fn listed(text: &str) -> Self {
        Self { listed: vec![text.into()], ..Self::default() }
    }

    fn open(expression: impl Into<String>, rough: bool) -> Self {
        Self { listed: Vec::new(), open: vec![expression.into()], rough }
    }

    fn or(mut self, other: Self) -> Self {
        self.listed.extend(other.listed);
        self.open.extend(other.open);
        self.rough |= other.rough;
        self
    }

    fn then(self, next: Self) -> Self {
        if self.open.is_empty() && next.open.is_empty() && self.listed.len() * next.listed.len() <= MAX_LISTED {
            let pairs = self.listed.iter().flat_map(|a| next.listed.iter().map(move |b| [&a[..], b].concat()));
            return Self { listed: pairs.collect(), ..Self::default() };
        }
        let reserved = |byte: &u8| !byte.is_ascii_alphanumeric() && !b"-._~".contains(byte);
        let rough = self.rough || next.rough || self.listed.iter().chain(&next.listed).flatten().any(reserved);
        Self::open(self.expression() + &next.expression(), rough)
    }

    /// An expression that can be joined to others as it is.
    fn expression(&self) -> String {
        let choices: Vec<_> = self.listed.iter().map(|text| escape(text)).chain(self.open.iter().cloned()).collect();
        match choices.as_slice() {
            [only] => only.clone(),
            _ => format!("(?:{})", choices.join("|")),
        }
    }

    fn of_parts(parts: &[Part], types: &[Vec<ColumnType>]) -> Self {
        let of_part = |part: &Part| match part {
            Part::Literal(text) => Self::listed(text),
            Part::Placeholder(source, filters) => filters.iter().fold(Self::of_source(source, types), Self::filtered),
        };
        parts.iter().map(of_part).fold(Self::listed(""), Self::then)
    }

    fn of_source(source: &Source, types: &[Vec<ColumnType>]) -> Self {
        match source {
            Source::Column(index, steps) => {
                let shapes = types[*index].iter().map(|ty| Self::of_column(*ty, steps));
                shapes.reduce(Self::or).unwrap_or_else(|| Self::open(ANY, true))
            }
            &Source::Range { from, to, width } => Self::of_range(from, to, width),
            Source::Alternatives(nested) => {
                nested.iter().map(|parts| Self::of_parts(parts, types)).fold(Self::default(), Self::or)
            }
        }
    }

    fn of_column(ty: ColumnType, steps: &[Step]) -> Self {
        let kind = Route::new(ty, steps).map_or(Kind::Text, |route| route.kind);
        let rough = !matches!(kind, Kind::Boolean | Kind::Integer | Kind::Numeric | Kind::Uuid);
        Self::open(kind.form().map_or(ANY.into(), |(form, _)| format!("(?:{form})")), rough)
    }

    /// Covers the range with blocks such as 120 to 129 and 200 to 299.
    fn of_range(mut from: u64, to: u64, width: usize) -> Self {
        let mut shape = Self::default();
        while from <= to {
            let fits = |digits: &u32| {
                let block = 10_u64.pow(*digits);
                from.is_multiple_of(block) && from + block - 1 <= to && (from > 0 || (*digits as usize) < width)
            };
            let digits = (1..).take_while(fits).last().unwrap_or(0);
            let (block, lead_width) = (10_u64.pow(digits), width.saturating_sub(digits as usize));
            let lead = format!("{:0lead_width$}", from / block);
            shape = shape.or(match digits {
                0 => Self::listed(&lead),
                _ => Self::open(format!("{lead}[0-9]{{{digits}}}"), false),
            });
            from += block;
        }
        shape
    }

    fn filtered(mut self, filter: &Filter) -> Self {
        for text in &mut self.listed {
            let whole = 0..text.len();
            let result = filter.apply(text, Some(whole)).unwrap_or_default();
            *text = text[result].to_vec();
        }
        let hash = |digits: u32| format!("[0-9a-f]{{{digits}}}");
        for open in &mut self.open {
            *open = match filter {
                Filter::Lower | Filter::Upper if open.contains(r"\x") => ANY.into(),
                Filter::Lower => open.to_ascii_lowercase(),
                Filter::Upper => open.to_ascii_uppercase(),
                Filter::Trim if self.rough => ANY.into(),
                Filter::Urlencode if self.rough => "(?:[A-Za-z0-9._~-]|%[0-9A-F]{2})*".into(),
                Filter::Md5 => hash(32),
                Filter::Sha1 => hash(40),
                Filter::Sha256 => hash(64),
                Filter::Trim | Filter::Urlencode | Filter::Default(_) => continue,
            };
        }
        match filter {
            Filter::Default(text) => self.or(Self::listed(text)),
            Filter::Md5 | Filter::Sha1 | Filter::Sha256 => Self { rough: false, ..self },
            _ => self,
        }
    }
}

/// An expression that matches exactly these bytes.
pub fn escape(text: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b' '..=b'~' => regex::escape(char::from(byte).encode_utf8(&mut [0; 4])),
        _ => format!(r"\x{byte:02x}"),
    };
    text.iter().map(escape).collect()
}

/// A Redis glob that matches exactly these bytes.
pub fn escape_glob(text: &[u8]) -> Vec<u8> {
    text.iter().flat_map(|&byte| br"*?[]\".contains(&byte).then_some(b'\\').into_iter().chain([byte])).collect()
}
