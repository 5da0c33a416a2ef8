//! Encrypting a connection. Certificates and keys are read each time, so they can be renewed under a running daemon.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use rustls::client::WebPkiServerVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{CertificateError, ClientConfig, RootCertStore};
use tokio::io::BufReader;
use tokio_rustls::TlsConnector;

use super::certificate::{Trust, Verifier, channel_binding};
use super::settings::{Roots, SslMode, Tls, TlsVersion};
use super::socket::{Duplex, Socket};
use crate::failure::{Failure, Result};

/// `rustls` asks for 4 KiB at a time, which would cost a system call each.
const READ_AHEAD: usize = 64 << 10;

/// The encrypted socket, and the hash of the server's certificate for channel binding.
pub async fn encrypt(socket: Socket, tls: &Tls, host: &str) -> Result<(Socket, Option<Vec<u8>>)> {
    let name = ServerName::try_from(host.to_owned())
        .map_err(|_| Failure::passing("TLS needs a host that is a DNS name or an IP address"))?;
    let connector = TlsConnector::from(Arc::new(configure(tls)?));
    let stream = connector.connect(name, BufReader::with_capacity(READ_AHEAD, socket)).await.map_err(explain)?;
    let binding = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).and_then(channel_binding);
    Ok((Box::new(stream), binding))
}

impl Duplex for tokio_rustls::client::TlsStream<BufReader<Socket>> {
    fn mute(&mut self) {
        self.get_mut().0.get_mut().mute();
    }
}

fn configure(tls: &Tls) -> Result<ClientConfig> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with only a C compiler")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let versions = [(TlsVersion::V12, &TLS12), (TlsVersion::V13, &TLS13)].into_iter();
    let versions: Vec<_> = versions.filter(|(name, _)| tls.versions.contains(name)).map(|known| known.1).collect();
    let verifier = Verifier { trust: trust(tls, &provider)?, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions)
        .map_err(|error| Failure::passing(format!("cannot set up TLS: {error}")))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match &tls.cert {
        // Unlike `with_client_auth_cert`, this takes version 1 certificates.
        Some(cert) => builder.with_client_cert_resolver(Arc::new(identity(cert, tls.key.as_deref(), &provider)?)),
        None => builder.with_no_client_auth(),
    };
    config.enable_sni = tls.sni;
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(config)
}

fn trust(tls: &Tls, provider: &Arc<CryptoProvider>) -> Result<Option<Trust>> {
    let mut store = RootCertStore::empty();
    let mut own_roots = Vec::new();
    match &tls.roots {
        Roots::None => return Ok(None),
        Roots::System => store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs),
        Roots::File(path) => {
            own_roots = read_pem("sslrootcert", path)?;
            store.add_parsable_certificates(own_roots.iter().cloned())
        }
    };
    let mut revocations = tls.crl.as_ref().map_or(Ok(Vec::new()), |path| read_pem("sslcrl", path))?;
    if let Some(folder) = &tls.crl_folder {
        for file in fs::read_dir(folder).map_err(|error| unreadable("sslcrldir", folder, error))?.flatten() {
            revocations.extend(read_pem("sslcrldir", &file.path())?);
        }
    }
    let has_revocations = !revocations.is_empty();
    let web = WebPkiServerVerifier::builder_with_provider(Arc::new(store), provider.clone())
        .with_crls(revocations)
        .enforce_revocation_expiration()
        .build()
        .map_err(|error| Failure::passing(format!("cannot use sslrootcert or sslcrl: {error}")))?;
    Ok(Some(Trust { web, own_roots, has_revocations, check_name: tls.mode == SslMode::VerifyFull }))
}

fn identity(cert: &Path, key: Option<&Path>, provider: &CryptoProvider) -> Result<SingleCertAndKey> {
    let chain: Vec<CertificateDer> = read_pem("sslcert", cert)?;
    let path = key.ok_or_else(|| Failure::passing("the client certificate has no key").fix("add sslkey=FILE"))?;
    let file = fs::metadata(path).map_err(|error| unreadable("sslkey", path, error))?;
    // libpq's rule: a group may read a key that root owns, which suits mounted secrets.
    if file.mode() & if file.uid() == 0 { 0o037 } else { 0o077 } != 0 {
        return Err(unreadable("sslkey", path, "others have access to it").fix(format!("chmod 600 {}", path.display())));
    }
    let bytes = fs::read(path).map_err(|error| unreadable("sslkey", path, error))?;
    let key = PrivateKeyDer::from_pem_slice(&bytes).ok().or_else(|| PrivateKeyDer::try_from(bytes).ok());
    let key = key.and_then(|key| provider.key_provider.load_private_key(key).ok()).ok_or_else(|| {
        unreadable("sslkey", path, "it holds no unencrypted RSA, P-256, P-384 or Ed25519 key")
            .fix("if it has a passphrase: openssl pkey -in encrypted.key -out client.key")
    })?;
    Ok(CertifiedKey::new(chain, key).into())
}

fn read_pem<T: PemObject>(parameter: &str, path: &Path) -> Result<Vec<T>> {
    let bytes = fs::read(path).map_err(|error| unreadable(parameter, path, error))?;
    // The parser's own errors quote the file, which may hold a key too.
    let items = T::pem_slice_iter(&bytes).collect::<Result<Vec<_>, _>>().ok().filter(|items| !items.is_empty());
    items.ok_or_else(|| unreadable(parameter, path, "it is not a PEM file of that kind"))
}

fn unreadable(parameter: &str, path: &Path, cause: impl std::fmt::Display) -> Failure {
    Failure::passing(format!("cannot use {parameter} {}: {cause}", path.display()))
}

fn explain(error: io::Error) -> Failure {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext { expected, presented })) => {
            Failure::passing(format!("the server's certificate is for {presented:?}, not for {:?}", expected.to_str()))
                .fix("set host to a name in the certificate; hostaddr can give the IP address to dial")
        }
        Some(rustls::Error::InvalidCertificate(cause)) => {
            Failure::passing(format!("the server's certificate is not trusted ({cause})"))
                .fix("set sslrootcert to the CA that signed it, and see that it is current and not revoked")
        }
        _ => Failure::passing(format!("the TLS handshake failed: {error}")),
    }
}
