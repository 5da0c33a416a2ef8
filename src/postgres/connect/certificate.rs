//! Judging the server's certificate as libpq does.
//!
//! `rustls` follows the web's rules. Those refuse three things that PostgreSQL's own manual tells people to make: a
//! self-signed certificate that is its own CA, a version 1 certificate, and a host name that is only in the subject.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, Error, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};
use x509_cert::der::oid::db::{rfc4519, rfc5912};
use x509_cert::der::{Decode, Encode, EncodeValue};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{NameConstraints, SubjectAltName};
use x509_cert::spki::AlgorithmIdentifierOwned;
use x509_cert::{Certificate, Version};

#[derive(Debug)]
pub struct Verifier {
    /// `None` accepts any certificate.
    pub trust: Option<Trust>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
pub struct Trust {
    pub web: Arc<WebPkiServerVerifier>,
    /// The roots under which libpq's wider rules apply: those of the user's own file.
    pub own_roots: Vec<CertificateDer<'static>>,
    /// Only the web's rules look at revocation lists.
    pub has_revocations: bool,
    pub check_name: bool,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        let Err(refusal) = trust.web.verify_server_cert(der, intermediates, name, ocsp, now) else {
            return Ok(ServerCertVerified::assertion());
        };
        let certificate = parse(der)?;
        match refusal {
            // The name is checked last, so the chain is good.
            Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. })
                if !trust.own_roots.is_empty() => {}
            _ if !trust.has_revocations && trust.own_roots.iter().any(|root| self.vouches(root, &certificate)) => {
                check_dates(&certificate, now)?;
            }
            _ => return Err(refusal),
        }
        let names = names(&certificate, name);
        if trust.check_name && !names.iter().any(|pattern| covers(pattern, name)) {
            return Err(CertificateError::NotValidForNameContext { expected: name.to_owned(), presented: names }.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        if signed_by(&parse(der)?, schemes.flat_map(|(_, algorithms)| *algorithms), message, signed.signature()) {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(der)?.tbs_certificate.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

impl Verifier {
    /// Whether `certificate` is this root itself, or a version 1 certificate that it signed.
    fn vouches(&self, root: &CertificateDer<'_>, certificate: &Certificate) -> bool {
        let (Ok(root), Ok(body)) = (parse(root), certificate.tbs_certificate.to_der()) else { return false };
        let algorithms = self.algorithms.all.iter();
        let algorithms = algorithms.filter(|ours| is(&certificate.signature_algorithm, &ours.signature_alg_id()));
        root == *certificate
            || certificate.tbs_certificate.version == Version::V1
                && certificate.tbs_certificate.issuer == root.tbs_certificate.subject
                && matches!(root.tbs_certificate.get::<NameConstraints>(), Ok(None))
                && signed_by(&root, algorithms, &body, certificate.signature.raw_bytes())
    }
}

/// The `tls-server-end-point` of RFC 5929, if the certificate's signature has a hash that we know.
pub fn channel_binding(der: &CertificateDer<'_>) -> Option<Vec<u8>> {
    match parse(der).ok()?.signature_algorithm.oid {
        rfc5912::SHA_1_WITH_RSA_ENCRYPTION | rfc5912::SHA_256_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_256 => {
            Some(Sha256::digest(der).to_vec())
        }
        rfc5912::SHA_384_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_384 => Some(Sha384::digest(der).to_vec()),
        rfc5912::SHA_512_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_512 => Some(Sha512::digest(der).to_vec()),
        _ => None,
    }
}

fn parse(der: &CertificateDer<'_>) -> Result<Certificate, Error> {
    Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding.into())
}

fn is(algorithm: &AlgorithmIdentifierOwned, contents: &[u8]) -> bool {
    let mut encoded = Vec::new();
    algorithm.encode_value(&mut encoded).is_ok() && encoded == contents
}

fn signed_by<'a>(
    signer: &Certificate,
    algorithms: impl Iterator<Item = &'a &'static dyn SignatureVerificationAlgorithm>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = &signer.tbs_certificate.subject_public_key_info;
    algorithms
        .filter(|algorithm| is(&key.algorithm, &algorithm.public_key_alg_id()))
        .any(|algorithm| algorithm.verify_signature(key.subject_public_key.raw_bytes(), message, signature).is_ok())
}

fn check_dates(certificate: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let validity = &certificate.tbs_certificate.validity;
    if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

/// The alternative names, and the subject's common name unless one of them is of the same kind as `host`.
fn names(certificate: &Certificate, host: &ServerName<'_>) -> Vec<String> {
    let Ok(alternatives) = certificate.tbs_certificate.get::<SubjectAltName>() else { return Vec::new() };
    let (mut domains, mut ips) = (Vec::new(), Vec::new());
    for name in alternatives.into_iter().flat_map(|(_, names)| names.0) {
        match name {
            GeneralName::DnsName(name) => domains.push(name.to_string()),
            GeneralName::IpAddress(octets) => {
                let v4 = <[u8; 4]>::try_from(octets.as_bytes()).map(std::net::IpAddr::from);
                let ip = v4.or_else(|_| <[u8; 16]>::try_from(octets.as_bytes()).map(Into::into));
                ips.extend(ip.map(|ip| ip.to_string()));
            }
            _ => {}
        }
    }
    let same_kind = if matches!(host, ServerName::IpAddress(_)) { &ips } else { &domains };
    let mut subject = certificate.tbs_certificate.subject.0.iter().flat_map(|names| names.0.iter());
    let common = subject.find(|name| name.oid == rfc4519::CN).filter(|_| same_kind.is_empty());
    let common = common.map(|name| String::from_utf8_lossy(name.value.value()).into_owned());
    domains.into_iter().chain(ips).chain(common).collect()
}

/// A leading `*` stands for exactly one label.
fn covers(pattern: &str, host: &ServerName<'_>) -> bool {
    match (pattern.strip_prefix("*."), host) {
        (Some(domain), ServerName::DnsName(host)) => {
            host.as_ref().split_once('.').is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(domain))
        }
        _ => pattern.eq_ignore_ascii_case(&host.to_str()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_stands_for_one_label() {
        let covered = |pattern, host| covers(pattern, &ServerName::try_from(host).unwrap());
        assert!(covered("*.db.example", "One.DB.example") && covered("10.0.0.1", "10.0.0.1"));
        assert!(!covered("*.db.example", "db.example") && !covered("*.db.example", "a.b.db.example"));
        assert!(!covered("*.0.0.1", "10.0.0.1"));
    }
}
