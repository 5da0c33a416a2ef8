//! The findings of `check`, as text and as JSON.

use std::fmt;

use serde::Serialize;

use crate::failure::{Failure, Kind, Result};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// `setup` will see to it.
    Todo,
    Warning,
    /// The daemon cannot keep its promise.
    Error,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    subject: String,
    /// A name that scripts can rely on.
    check: &'static str,
    #[serde(flatten)]
    failure: Failure,
}

#[derive(Default)]
pub struct Report {
    /// What the next findings are about.
    subject: String,
    findings: Vec<Finding>,
}

impl Report {
    pub fn turn_to(&mut self, subject: impl Into<String>) {
        self.subject = subject.into();
    }

    pub fn append(&mut self, other: Self) {
        self.findings.extend(other.findings);
    }

    pub fn ok(&mut self, check: &'static str, text: impl Into<String>) {
        self.add(Level::Ok, check, Failure::passing(text));
    }

    pub fn todo(&mut self, check: &'static str, text: impl Into<String>) {
        self.add(Level::Todo, check, Failure::passing(text).fix("pgsqueal setup"));
    }

    pub fn warn(&mut self, check: &'static str, cause: impl Into<String>, fix: impl Into<String>) {
        self.add(Level::Warning, check, Failure::passing(cause).fix(fix));
    }

    pub fn error(&mut self, check: &'static str, failure: Failure) {
        self.add(Level::Error, check, failure);
    }

    /// Notes a failure as an error.
    pub fn attempt<T>(&mut self, check: &'static str, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|failure| self.error(check, failure)).ok()
    }

    fn add(&mut self, level: Level, check: &'static str, failure: Failure) {
        self.findings.push(Finding { level, subject: self.subject.clone(), check, failure });
    }

    fn at(&self, level: Level) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(move |finding| finding.level == level)
    }

    pub fn json(&self) -> serde_json::Value {
        let (errors, warnings) = (self.at(Level::Error).count(), self.at(Level::Warning).count());
        serde_json::json!({ "ok": errors == 0, "errors": errors, "warnings": warnings, "findings": self.findings })
    }

    pub fn verdict(&self) -> Result<()> {
        let cause = format!("check found {}", counted(self.at(Level::Error).count(), "error"));
        match self.at(Level::Error).map(|finding| finding.failure.kind == Kind::Usage).max() {
            None => Ok(()),
            Some(true) => Err(Failure::usage(cause)),
            Some(false) => Err(Failure::refused(cause)),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for group in self.findings.chunk_by(|one, next| one.subject == next.subject) {
            writeln!(f, "{}", group[0].subject)?;
            for finding in group {
                let level = match finding.level {
                    Level::Ok => "ok",
                    Level::Todo => "to do",
                    Level::Warning => "warning",
                    Level::Error => "ERROR",
                };
                writeln!(f, "  {level:<8} {}", finding.failure.to_string().replace('\n', "\n           "))?;
            }
            writeln!(f)?;
        }
        let (errors, warnings) = (self.at(Level::Error).count(), self.at(Level::Warning).count());
        write!(f, "{}, {}.", counted(errors, "error"), counted(warnings, "warning"))
    }
}

pub fn counted(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
