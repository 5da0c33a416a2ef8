//! From the start-up message to the first ReadyForQuery.

use std::io;

use bytes::Buf;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use postgres_protocol::message::frontend;
use secrecy::ExposeSecret;

use super::errors::{malformed, server_failure};
use super::password::Password;
use super::settings::{Demand, Method, Settings};
use super::wire::Wire;
use crate::failure::{Failure, Result};

const OK: i32 = 0;
const CLEARTEXT: i32 = 3;
const MD5: i32 = 5;
const SASL: i32 = 10;
const SASL_CONTINUE: i32 = 11;
const SASL_FINAL: i32 = 12;

/// `binding` is the hash of the server's certificate. `password` is called only if the server asks.
pub async fn log_in(
    wire: &mut Wire,
    settings: &Settings,
    binding: Option<Vec<u8>>,
    password: impl FnOnce() -> Result<Password>,
) -> Result<()> {
    let (request, data) = next_request(wire).await?;
    let offers = |mechanism: &str| data.split(|byte| *byte == 0).any(|offered| offered == mechanism.as_bytes());
    let method = match request {
        OK => Method::None,
        CLEARTEXT => Method::Password,
        MD5 => Method::Md5,
        SASL if offers(SCRAM_SHA_256) || offers(SCRAM_SHA_256_PLUS) => Method::Scram,
        _ => {
            return Err(Failure::passing("the server asks for GSSAPI, SSPI or OAuth, which pgsqueal does not speak")
                .fix("give this role a line in pg_hba.conf with scram-sha-256 or cert"));
        }
    };
    if !settings.methods.contains(&method) {
        return Err(Failure::passing("the server chose a way to authenticate that require_auth rules out"));
    }
    let (mechanism, binding) = match binding.filter(|_| settings.channel_binding != Demand::Disable) {
        Some(hash) if method == Method::Scram && offers(SCRAM_SHA_256_PLUS) => {
            (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash))
        }
        _ if settings.channel_binding == Demand::Require => {
            return Err(Failure::passing("channel_binding=require, but the server does not bind this connection")
                .fix("it takes TLS with an RSA or ECDSA certificate, and scram-sha-256 in pg_hba.conf"));
        }
        // Saying that we could have bound it lets the server notice an offer that was stripped on the way.
        Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
        None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
    };
    if method != Method::None {
        let password = password()?;
        let secret = password.secret.expose_secret().as_bytes();
        let exchange = async {
            match method {
                Method::Scram => scram(wire, mechanism, ScramSha256::new(secret, binding)).await?,
                Method::Md5 => {
                    let hash = md5_hash(settings.user.as_bytes(), secret, *data.first_chunk().ok_or_else(malformed)?);
                    wire.send_encoded(|message| frontend::password_message(hash.as_bytes(), message)).await?;
                }
                _ => wire.send_encoded(|message| frontend::password_message(secret, message)).await?,
            }
            expect(wire, OK).await
        };
        exchange.await.map_err(|failure| match failure.has_code("28P01") {
            true => failure.fix(format!("correct the password in {}", password.source)),
            false => failure,
        })?;
    }
    until_ready(wire).await
}

async fn scram(wire: &mut Wire, mechanism: &str, mut scram: ScramSha256) -> Result<()> {
    let failed = |error: io::Error| Failure::passing(format!("the server failed its side of SCRAM: {error}"));
    wire.send_encoded(|message| frontend::sasl_initial_response(mechanism, scram.message(), message)).await?;
    scram.update(&expect(wire, SASL_CONTINUE).await?).map_err(failed)?;
    wire.send_encoded(|message| frontend::sasl_response(scram.message(), message)).await?;
    scram.finish(&expect(wire, SASL_FINAL).await?).map_err(failed)
}

async fn next_request(wire: &mut Wire) -> Result<(i32, Vec<u8>)> {
    loop {
        match wire.receive_short().await? {
            (b'R', mut body) => return Ok((body.try_get_i32().map_err(|_| malformed())?, body.to_vec())),
            (b'E', body) => return Err(server_failure(body)),
            (b'N', _) => {}
            _ => return Err(malformed()),
        }
    }
}

async fn expect(wire: &mut Wire, wanted: i32) -> Result<Vec<u8>> {
    let (request, data) = next_request(wire).await?;
    if request == wanted { Ok(data) } else { Err(malformed()) }
}

async fn until_ready(wire: &mut Wire) -> Result<()> {
    loop {
        match wire.receive_short().await? {
            (b'K', mut body) => wire.backend_pid = body.try_get_i32().map_err(|_| malformed())?,
            (b'E', body) => return Err(server_failure(body)),
            (b'Z', _) => return Ok(()),
            (b'S' | b'N', _) => {}
            _ => return Err(malformed()),
        }
    }
}
