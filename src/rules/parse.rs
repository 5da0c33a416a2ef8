//! Reads a template.
//!
//! ```text
//! template    = { text | "{{" | "}}" | "{" source { "|" filter } "}" }
//! source      = name { "[]" | "->" name } | number ".." number | quoted { "," quoted }
//! quoted      = "'" template "'"        ; '' is a quote
//! name        = bare text | '"' text '"' ; "" is a quote
//! ```

use std::ops::Range;

use super::MAX_KEYS_PER_ROW;
use super::filter::Filter;
use super::template::{self, Part, Source, Step, Template};

const MAX_TEMPLATE_BYTES: usize = 2048;
const MAX_DEPTH: usize = 8;

#[derive(Debug, PartialEq)]
pub struct TemplateError {
    /// Bytes of the template.
    pub span: Range<usize>,
    pub cause: String,
    /// If the span holds a misspelled name: the names that are valid there.
    pub valid: &'static [&'static str],
}

type Result<T> = std::result::Result<T, TemplateError>;

fn error<T>(span: Range<usize>, cause: impl Into<String>) -> Result<T> {
    Err(TemplateError { span, cause: cause.into(), valid: &[] })
}

/// The template text that stands for exactly this text.
pub fn literal(text: &str) -> String {
    text.replace('{', "{{").replace('}', "}}")
}

/// The template text that stands for this column's value.
pub fn placeholder(column: &str) -> String {
    if column.chars().all(|c| c.is_alphanumeric() || c == '_') {
        format!("{{{column}}}")
    } else {
        format!("{{\"{}\"}}", column.replace('"', "\"\""))
    }
}

pub fn template(text: &str) -> Result<Template> {
    let whole = 0..text.len();
    if text.len() > MAX_TEMPLATE_BYTES {
        return error(whole, format!("a template can be at most {MAX_TEMPLATE_BYTES} bytes long"));
    }
    let mut parser = Parser { text, at: 0, columns: Vec::new(), column_spans: Vec::new() };
    let parts = parser.parts(0)?;
    if !template::has_own_text(&parts) {
        let cause = "a template needs literal text, such as the `user:` of `user:{id}`, or a purge could match any key";
        return error(whole, cause);
    }
    if template::key_count(&parts) > MAX_KEYS_PER_ROW as u64 {
        return error(whole, format!("this template makes more than {MAX_KEYS_PER_ROW} keys of every row"));
    }
    Ok(Template { text: text.to_owned(), parts, columns: parser.columns, column_spans: parser.column_spans })
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    columns: Vec<String>,
    column_spans: Vec<Range<usize>>,
}

impl<'a> Parser<'a> {
    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.rest().starts_with(token);
        if found {
            self.at += token.len();
        }
        found
    }

    /// Like `eat`, inside a placeholder, where spaces do not count.
    fn eat_token(&mut self, token: &str) -> bool {
        self.skip_spaces();
        self.eat(token)
    }

    fn skip_spaces(&mut self) {
        self.at = self.text.len() - self.rest().trim_start().len();
    }

    fn next_char(&mut self) -> Option<char> {
        self.rest().chars().next().inspect(|c| self.at += c.len_utf8())
    }

    /// Takes the text up to the first place where `ends` holds, without the spaces around it.
    fn word(&mut self, ends: impl Fn(&str) -> bool) -> (&'a str, Range<usize>) {
        self.skip_spaces();
        let start = self.at;
        while !ends(self.rest()) && self.next_char().is_some() {}
        let word = self.text[start..self.at].trim_end();
        (word, start..start + word.len())
    }

    /// Reads to the end of the text or, below the top level, through the closing quote.
    fn parts(&mut self, depth: usize) -> Result<Vec<Part>> {
        let opened = self.at.saturating_sub(1);
        let mut parts = Vec::new();
        loop {
            let start = self.at;
            let c = match self.next_char() {
                None if depth == 0 => return Ok(parts),
                None => return error(opened..start, "this quote is never closed"),
                Some('\'') if depth > 0 && !self.eat("'") => return Ok(parts),
                Some('{') if !self.eat("{") => {
                    parts.push(self.placeholder(start, depth)?);
                    continue;
                }
                Some('}') if !self.eat("}") => {
                    return match depth {
                        0 => error(start..self.at, "this `}` closes nothing; write `}}` for a literal brace"),
                        _ => error(opened..start, "this quote is never closed"),
                    };
                }
                Some(c) => c,
            };
            match parts.last_mut() {
                Some(Part::Literal(text)) => text.push(c),
                _ => parts.push(Part::Literal(c.into())),
            }
        }
    }

    fn placeholder(&mut self, start: usize, depth: usize) -> Result<Part> {
        let source = if self.eat_token("'") { self.alternatives(start, depth + 1)? } else { self.column_or_range()? };
        let mut filters = Vec::new();
        while self.eat_token("|") {
            filters.push(self.filter()?);
        }
        let here = self.at;
        match self.next_char() {
            Some('}') => Ok(Part::Placeholder(source, filters)),
            None => error(start..here, "this `{` is never closed; write `{{` for a literal brace"),
            Some(',') => error(here..self.at, "alternatives go in quotes, as in `{'v3','v4'}`"),
            Some('[') => error(here..self.at, "write `[]`, with nothing inside, for each element of an array"),
            Some(_) => error(here..self.at, "expected `|` and a filter, or `}`"),
        }
    }

    fn alternatives(&mut self, start: usize, depth: usize) -> Result<Source> {
        if depth > MAX_DEPTH {
            return error(start..self.at, format!("templates nest at most {MAX_DEPTH} deep"));
        }
        let mut nested = vec![self.parts(depth)?];
        while self.eat_token(",") {
            if !self.eat_token("'") {
                return error(self.at..self.at, "expected a quoted alternative after the comma");
            }
            nested.push(self.parts(depth)?);
        }
        Ok(Source::Alternatives(nested))
    }

    fn column_or_range(&mut self) -> Result<Source> {
        let (start, quoted) = (self.at, self.rest().starts_with('"'));
        let name = self.name("expected a column's name; write `{{` and `}}` for literal braces")?;
        let span = start..self.at;
        if let Some((from, to)) = name.split_once("..").filter(|_| !quoted) {
            return range(from.trim(), to.trim(), span);
        }
        let mut steps = Vec::new();
        loop {
            if self.eat_token("[]") {
                steps.push(Step::Each);
            } else if self.eat("->>") || self.eat("->") {
                // SQL puts a field's name in single quotes.
                let field = match self.eat_token("'") {
                    true => self.quoted('\'')?,
                    false => self.name("expected the name of a field after `->`")?,
                };
                steps.push(Step::Field(field));
            } else {
                break;
            }
        }
        let index = self.columns.iter().position(|known| *known == name).unwrap_or_else(|| {
            self.columns.push(name);
            self.column_spans.push(span);
            self.columns.len() - 1
        });
        Ok(Source::Column(index, steps))
    }

    fn name(&mut self, if_empty: &str) -> Result<String> {
        let start = self.at;
        let ends = |rest: &str| rest.starts_with(['{', '}', '|', '[', ']', ',', '\'', '"']) || rest.starts_with("->");
        let name = if self.eat("\"") { self.quoted('"')? } else { self.word(ends).0.to_owned() };
        if name.is_empty() { error(start..self.at, if_empty) } else { Ok(name) }
    }

    /// Plain text through its closing quote.
    fn quoted(&mut self, quote: char) -> Result<String> {
        let opened = self.at - 1;
        let mut text = String::new();
        loop {
            match self.next_char() {
                None => return error(opened..self.at, "this quote is never closed"),
                Some(c) if c == quote && !self.eat(quote.encode_utf8(&mut [0; 4])) => return Ok(text),
                Some(c) => text.push(c),
            }
        }
    }

    fn filter(&mut self) -> Result<Filter> {
        let (name, span) = self.word(|rest| rest.starts_with(['{', '}', '|', ':']));
        if name == "default" {
            if !self.eat(":") {
                return error(span, "`default` needs its text, as in `default:none`");
            }
            return Ok(Filter::Default(match self.eat_token("'") {
                true => self.quoted('\'')?,
                false => self.word(|rest| rest.starts_with(['{', '}', '|'])).0.to_owned(),
            }));
        }
        Filter::named(name).ok_or_else(|| TemplateError {
            span,
            cause: format!("unknown filter `{name}`"),
            valid: Filter::NAMES,
        })
    }
}

fn range(from: &str, to: &str, span: Range<usize>) -> Result<Source> {
    let number = |text: &str| text.parse::<u32>().ok().filter(|_| !text.starts_with('+')).map(u64::from);
    let width = if from.starts_with('0') && from.len() > 1 { from.len() } else { 1 };
    match (number(from), number(to)) {
        (Some(from), Some(to)) if from <= to => Ok(Source::Range { from, to, width }),
        (Some(_), Some(_)) => error(span, "a range goes from the lower number to the higher, as in `{0..7}`"),
        _ => error(span, "a range has a whole number from 0 to 4294967295 at each end, as in `{0..7}`"),
    }
}
