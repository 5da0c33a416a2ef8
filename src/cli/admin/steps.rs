//! What `setup` and `teardown` have done: told line by line, or as one JSON document at the end.

use std::fmt::Display;

use serde::Serialize;

use crate::cli::print;
use crate::failure::Result;

pub struct Steps {
    json: bool,
    taken: Vec<Step>,
}

#[derive(Serialize)]
struct Step {
    /// A name that scripts can rely on.
    subject: &'static str,
    changed: bool,
    text: String,
}

impl Steps {
    pub fn new(json: bool) -> Self {
        Self { json, taken: Vec::new() }
    }

    pub fn changed(&mut self, subject: &'static str, text: impl Display) -> Result<()> {
        self.add(Step { subject, changed: true, text: text.to_string() })
    }

    pub fn left(&mut self, subject: &'static str, text: impl Display) -> Result<()> {
        self.add(Step { subject, changed: false, text: text.to_string() })
    }

    fn add(&mut self, step: Step) -> Result<()> {
        if !self.json {
            print(&step.text)?;
        }
        self.taken.push(step);
        Ok(())
    }

    /// The document is printed after a failure too, since the steps before it stand.
    pub fn conclude(self, outcome: Result<&str>) -> Result<()> {
        if !self.json {
            return print(outcome?);
        }
        let changed = self.taken.iter().any(|step| step.changed);
        print(serde_json::json!({ "ok": outcome.is_ok(), "changed": changed, "steps": self.taken }))?;
        outcome.map(drop)
    }
}
