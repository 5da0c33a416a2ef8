//! PostgreSQL's errors as failures. Their DETAIL is left out, since it can quote a row.

use std::error::Error;
use std::io;
use std::time::Duration;

use crate::failure::{Failure, Result};

const PATIENCE: Duration = Duration::from_secs(10);

/// Gives up on work that should be quick.
pub async fn timely<T, E: Into<Failure>>(work: impl Future<Output = Result<T, E>>) -> Result<T> {
    within(PATIENCE, work).await
}

pub(super) async fn within<T, E: Into<Failure>>(
    limit: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    match tokio::time::timeout(limit, work).await {
        Ok(outcome) => outcome.map_err(Into::into),
        Err(_) => Err(Failure::passing(format!("PostgreSQL did not answer within {} s", limit.as_secs()))),
    }
}

/// Reads the body of an ErrorResponse or a NoticeResponse.
pub fn server_failure(body: &[u8]) -> Failure {
    let field = |tag: u8| {
        let text = body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(&[tag]))?;
        Some(String::from_utf8_lossy(text).into_owned())
    };
    let cause = field(b'M').unwrap_or_else(|| "PostgreSQL reported an error with no text".to_owned());
    Failure { code: field(b'C'), fix: field(b'H'), ..Failure::passing(cause) }
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        match (error.as_db_error(), error.source()) {
            (Some(error), _) => Self { fix: error.hint().map(str::to_owned), ..Self::passing(error.message()) }
                .with_code(error.code().code()),
            (None, Some(source)) => Self::passing(format!("PostgreSQL: {error}: {source}")),
            (None, None) => Self::passing(format!("PostgreSQL: {error}")),
        }
    }
}

pub(super) fn broken(error: io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Failure::passing("PostgreSQL closed the connection"),
        _ => Failure::passing(format!("the connection to PostgreSQL broke: {error}")),
    }
}

pub(super) fn malformed() -> Failure {
    Failure::passing("the server's answer is not in PostgreSQL's protocol")
}

pub(super) fn pooler() -> Failure {
    Failure::passing("this is a connection pooler, and pgsqueal needs sessions of its own")
        .fix("use the database's direct endpoint")
}
