//! The file's text, and failures that point into it without showing a secret.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{keys, nearest};
use crate::failure::{Failure, Result};

const MASK: &str = "***";

#[derive(Clone)]
pub struct Source {
    path: PathBuf,
    /// Where relative paths start.
    pub folder: PathBuf,
    pub text: Arc<str>,
}

/// A string, number or other single value of the file.
struct Scalar {
    span: Range<usize>,
    public: bool,
}

impl Source {
    pub fn new(text: &str, path: &Path) -> Result<Self> {
        let mut folder = std::path::absolute(path)
            .map_err(|error| Failure::usage(format!("cannot find the folder of {}: {error}", path.display())))?;
        folder.pop();
        Ok(Self { path: path.to_owned(), folder, text: text.trim_start_matches('\u{feff}').into() })
    }

    pub fn document(&self) -> Result<Spanned<DeValue<'_>>> {
        match DeTable::parse(&self.text) {
            Ok(table) => Ok(Spanned::new(0..0, DeValue::Table(table.into_inner()))),
            // Only the bare message: the error's Display quotes the line.
            Err(error) => {
                let span = error.span().unwrap_or_default();
                Err(Failure { fix: self.paste_damage(span.start), ..self.mistake(span, error.message()) })
            }
        }
    }

    /// The mend for what copying from a web page has left on the line of a syntax error, where it is hard to see.
    fn paste_damage(&self, at: usize) -> Option<String> {
        let line = self.text.lines().nth(self.text.get(..at)?.matches('\n').count())?;
        let fix = if line.starts_with("```") {
            "remove the Markdown code fence"
        } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
            "this line has a no-break or other special space; replace it with a plain one"
        } else if line.contains(['“', '”', '‘', '’']) {
            "this line has curly quotes; replace them with straight ones"
        } else {
            return None;
        };
        Some(fix.into())
    }

    /// A mistake that has no place, such as a missing section.
    pub fn lack(&self, cause: &str) -> Failure {
        Failure::usage(cause).about(self.path.display())
    }

    pub fn mistake(&self, span: Range<usize>, cause: &str) -> Failure {
        // What is missing at the end of the file is shown on its last line.
        let start = span.start.min(self.text.trim_end().len());
        let line_start = self.text[..start].rfind(['\r', '\n']).map_or(0, |at| at + 1);
        let line =
            line_start..line_start + self.text[line_start..].split(['\r', '\n']).next().unwrap_or_default().len();
        let number = self.text[..start].matches('\n').count() + 1;
        let column = self.text[line_start..start].chars().count() + 1;

        let (end, hidden) = match DeTable::parse(&self.text) {
            Ok(table) => self.hide_values(line.clone(), &DeValue::Table(table.into_inner())),
            Err(_) => self.hide_doubtful(line.clone(), start),
        };
        let mut shown = String::new();
        let mut marked = None::<Range<usize>>;
        for (offset, c) in self.text[line.start..end].trim_end().char_indices() {
            let at = line.start + offset;
            let width = match hidden.iter().find(|hidden| hidden.contains(&at)) {
                Some(hidden) if at > hidden.start.max(line.start) => MASK.len(),
                Some(_) => append(&mut shown, MASK),
                None => append(&mut shown, c.encode_utf8(&mut [0; 4])),
            };
            if at == start || (start..span.end).contains(&at) {
                marked = Some(marked.map_or(shown.len() - width, |marked| marked.start)..shown.len());
            }
        }
        let marked = AnnotationKind::Primary.span(marked.unwrap_or(shown.len()..shown.len()));
        let snippet = Snippet::source(&shown).line_start(number).annotation(marked);
        let snippet = Renderer::plain().render(&[Group::with_level(Level::ERROR).element(snippet)]);
        Failure::usage(format!("{}:{number}:{column}: {cause}\n{snippet}", self.path.display()))
    }

    /// For a line of a file that parses: where its comment starts, and the values that may be secret.
    fn hide_values(&self, line: Range<usize>, document: &DeValue) -> (usize, Vec<Range<usize>>) {
        let mut scalars = Vec::new();
        for (key, value) in document.as_table().into_iter().flatten() {
            collect_scalars(value, keys::is_public(key.get_ref()), false, &mut scalars);
        }
        scalars.retain(|scalar| scalar.span.start < line.end && line.start < scalar.span.end);
        let mut hashes = self.text[line.clone()].match_indices('#').map(|(offset, _)| line.start + offset);
        let comment = hashes.find(|at| !scalars.iter().any(|scalar| scalar.span.contains(at)));
        scalars.retain(|scalar| !scalar.public || looks_like_address(&self.text[scalar.span.clone()]));
        (comment.unwrap_or(line.end), scalars.into_iter().map(|scalar| scalar.span).collect())
    }

    /// The same for a file that does not parse. There any line may be the rest of a password, so a line is shown
    /// only if it is plainly something else.
    fn hide_doubtful(&self, line: Range<usize>, error_at: usize) -> (usize, Vec<Range<usize>>) {
        let text = self.text[line.clone()].split('#').next().unwrap_or_default();
        let header = text.trim().strip_prefix('[').map(|name| name.trim_matches(['[', ']', ' ']));
        let is_header = header.is_some_and(|name| nearest(name, keys::FILE.names.iter().copied()).is_some());
        let in_rules = text.trim_start().starts_with(['"', '\'', '{', ']'])
            && self.text[..line.start].lines().rev().find_map(leading_key).is_some_and(|(key, _)| key == "keys");
        let value_start =
            leading_key(text).filter(|(key, _)| keys::places(key).next().is_some()).map_or(0, |(_, at)| at);
        let public = is_header || in_rules || leading_key(text).is_some_and(|(key, _)| keys::is_public(key));
        let end = line.start + text.len();
        let stray_text = value_start > 0 && error_at > line.start + value_start;
        let hidden = match public && !looks_like_address(text) {
            true => stray_text.then_some(error_at..end),
            false => Some(line.start + value_start..end),
        };
        (end, hidden.into_iter().collect())
    }
}

fn append(shown: &mut String, text: &str) -> usize {
    shown.push_str(text);
    text.len()
}

/// The keys below `when` are the user's columns, so there `any_key` holds.
fn collect_scalars(value: &Spanned<DeValue>, public: bool, any_key: bool, scalars: &mut Vec<Scalar>) {
    match value.get_ref() {
        DeValue::Table(table) => table.iter().for_each(|(key, value)| {
            let public = public && (any_key || keys::is_public(key.get_ref()));
            collect_scalars(value, public, any_key || key.get_ref() == "when", scalars);
        }),
        DeValue::Array(items) => items.iter().for_each(|item| collect_scalars(item, public, any_key, scalars)),
        _ => scalars.push(Scalar { span: value.span(), public }),
    }
}

/// The key of a line such as `name = value`, and where its value starts.
fn leading_key(line: &str) -> Option<(&str, usize)> {
    let (key, value) = line.split_once('=')?;
    let key = key.trim();
    let is_bare = key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    is_bare.then(|| (key, line.len() - value.trim_start().len()))
}

/// Catches an address or a login that has landed under a harmless key.
fn looks_like_address(text: &str) -> bool {
    let text = text.to_ascii_lowercase().replace([' ', '\t', '"', '\''], "");
    text.contains("://") || text.contains("password=")
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}
