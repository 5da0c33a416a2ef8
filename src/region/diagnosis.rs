//! Turns the client's errors into a cause and a mend, with no key in them.

use std::io;

use redis::RedisError;
use rustls::{AlertDescription, CertificateError};

use crate::failure::Failure;

pub(super) fn explain(error: &RedisError) -> Failure {
    if let Some(code) = error.code() {
        return refusal(code, error.detail().unwrap_or_default());
    }
    match causes(error).find_map(|cause| cause.downcast_ref::<rustls::Error>()) {
        Some(error) => tls_failure(error),
        None if error.is_connection_refusal() => Failure::passing(format!("cannot connect: {error}")),
        None if error.is_connection_dropped() => Failure::passing(format!("the connection failed: {error}")),
        None => Failure::passing(error.to_string()),
    }
}

/// A server that speaks TLS to a client that does not, or the reverse, only hangs up or stays silent.
pub(super) fn unanswered_greeting(failure: Failure, encrypted: bool) -> Failure {
    match (&failure.code, &failure.fix) {
        (None, None) if encrypted => failure.fix("check that this port speaks TLS, and whether it wants `tls.cert`"),
        (None, None) => failure.fix("check that this port is Redis; if it speaks TLS, use rediss://"),
        _ => failure,
    }
}

fn refusal(code: &str, detail: &str) -> Failure {
    // An unknown command is quoted with its arguments, which are keys.
    let detail = detail.split(", with args").next().unwrap_or_default();
    let failure = |cause: &str| Failure::passing(format!("{cause} ({code})")).with_code(code);
    match code {
        "WRONGPASS" => failure("wrong password, or the user is unknown or disabled")
            .fix("correct the user name and the password in the URL, or in `username` and `password_file`"),
        "NOAUTH" => failure("the server requires a password").fix("give it in the URL or in `password_file`"),
        "NOPERM" if detail.contains("command") && !detail.contains(" key") => {
            failure(detail).fix("allow the command with ACL SETUSER; docs/redis.md has the smallest ACL")
        }
        "NOPERM" => failure("the user's ACL does not cover one of the keys")
            .fix("allow each rule's prefix and ~pgsqueal:* with ACL SETUSER"),
        "READONLY" => failure("the server is a read-only replica"),
        _ => Failure::passing(format!("{code} {detail}")).with_code(code),
    }
}

fn tls_failure(error: &rustls::Error) -> Failure {
    use rustls::Error::{AlertReceived, InvalidCertificate};
    match error {
        InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            Failure::passing("the server's certificate is not trusted")
                .fix("set `tls.ca` to the authority that signed it")
        }
        InvalidCertificate(
            why @ (CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. }),
        ) => Failure::passing(format!("the server's certificate is for another host name: {why}"))
            .fix("connect by a name that the certificate lists"),
        AlertReceived(AlertDescription::CertificateRequired) => {
            Failure::passing("the server requires a client certificate").fix("set `tls.cert` and `tls.key`")
        }
        AlertReceived(AlertDescription::UnknownCA | AlertDescription::BadCertificate) => {
            Failure::passing("the server does not trust the client certificate")
                .fix("set `tls.cert` to one that the server's tls-ca-cert-file has signed")
        }
        _ => Failure::passing(format!("TLS failed: {error}")),
    }
}

/// The chain of sources, also through the two wrappers whose `source` skips what they hold.
fn causes(error: &RedisError) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    type Shared = std::sync::Arc<dyn std::error::Error + Send + Sync>;
    std::iter::successors(Some(error as &(dyn std::error::Error + 'static)), |&error| {
        match (error.downcast_ref::<Shared>(), error.downcast_ref::<io::Error>()) {
            (Some(shared), _) => Some(&**shared as _),
            (_, Some(io)) => io.get_ref().map(|inner| inner as _),
            _ => error.source(),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::refusal;

    #[test]
    fn a_refusal_keeps_its_code_and_loses_the_keys() {
        for (code, detail) in [
            ("ERR", "unknown command 'DEL', with args beginning with: 'user:alice' "),
            ("NOPERM", "User app has no permissions to access the 'command:alice' key"),
        ] {
            let failure = refusal(code, detail);
            assert!(failure.has_code(code) && !failure.to_string().contains("alice"), "{failure}");
        }
    }
}
