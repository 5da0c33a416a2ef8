//! Certificates made for one test.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::process::Folder;

pub struct Authority {
    pub issuer: CertifiedIssuer<'static, KeyPair>,
    folder: Folder,
    /// The path of the CA's own certificate.
    pub ca: String,
}

/// The paths of a certificate and its key, in PEM. They last as long as the authority.
pub struct Identity {
    pub cert: String,
    pub key: String,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut parameters = subject(name, &[]);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        let folder = Folder::new();
        Self { ca: folder.write("ca.crt", issuer.pem()), issuer, folder }
    }

    /// For a server with these host names or IP addresses, or with none for a client.
    pub fn issue(&self, common_name: &str, hosts: &[&str]) -> Identity {
        self.sign(&subject(common_name, hosts))
    }

    pub fn sign(&self, parameters: &CertificateParams) -> Identity {
        let (key, file) = (KeyPair::generate().unwrap(), fastrand::u64(..));
        let cert = parameters.signed_by(&key, &self.issuer).unwrap();
        Identity {
            cert: self.folder.write(&format!("{file}.crt"), cert.pem()),
            key: self.folder.write(&format!("{file}.key"), key.serialize_pem()),
        }
    }
}

pub fn subject(common_name: &str, hosts: &[&str]) -> CertificateParams {
    let mut parameters = CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters
}
