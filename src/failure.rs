//! The one error type: a cause, the mend, and whether trying again can help.

use std::fmt;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// May pass, or be mended from outside: the daemon retries, a command exits with 1.
    #[default]
    Passing,
    /// Needs a person: exit status 1.
    Refused,
    /// Bad usage or configuration: exit status 2.
    Usage,
}

/// Its text holds no secret and no row value, so it is safe to log and to serve.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    #[serde(skip)]
    pub kind: Kind,
    pub cause: String,
    pub fix: Option<String>,
    /// The server's own name for it: an SQLSTATE, or the first word of a Redis error.
    #[serde(skip)]
    pub code: Option<String>,
}

impl Failure {
    pub fn passing(cause: impl Into<String>) -> Self {
        Self { kind: Kind::Passing, cause: cause.into(), fix: None, code: None }
    }

    pub fn refused(cause: impl Into<String>) -> Self {
        Self { kind: Kind::Refused, ..Self::passing(cause) }
    }

    pub fn usage(cause: impl Into<String>) -> Self {
        Self { kind: Kind::Usage, ..Self::passing(cause) }
    }

    #[must_use]
    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    #[must_use]
    pub fn with_code(self, code: impl Into<String>) -> Self {
        Self { code: Some(code.into()), ..self }
    }

    /// Names the object or the step in front of the cause.
    #[must_use]
    pub fn about(self, subject: impl fmt::Display) -> Self {
        Self { cause: format!("{subject}: {}", self.cause), ..self }
    }

    pub fn has_code(&self, code: &str) -> bool {
        self.code.as_deref() == Some(code)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        match &self.fix {
            Some(fix) => write!(f, "\n  fix: {}", fix.replace('\n', "\n       ")),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Failure {}
