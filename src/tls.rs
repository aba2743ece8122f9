//! TLS settings from PEM files.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};

use crate::model::{Error, Reason, Result};

/// The PEM files with which a server speaks TLS.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// The server's certificate, followed by any intermediate ones.
    pub certificate: PathBuf,
    /// The certificate's private key.
    pub key: PathBuf,
    /// If set, every client needs a certificate from one of these authorities.
    pub client_authority: Option<PathBuf>,
}

/// What the [`TlsFiles`] held when they were read.
#[derive(Clone, PartialEq)]
pub struct TlsContents {
    certificate: Pem,
    key: Pem,
    client_authority: Option<Pem>,
}

impl TlsFiles {
    pub(crate) fn read(&self) -> Result<TlsContents> {
        Ok(TlsContents {
            certificate: Pem::read(&self.certificate)?,
            key: Pem::read(&self.key)?,
            client_authority: self.client_authority.as_deref().map(Pem::read).transpose()?,
        })
    }
}

impl TlsContents {
    /// It has a session cache of its own, so no client resumes a session that other authorities admitted.
    pub fn server_config(&self) -> Result<Arc<ServerConfig>> {
        let verifier = match &self.client_authority {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(pem) => WebPkiClientVerifier::builder_with_provider(Arc::new(pem.roots()?), provider())
                .build()
                .map_err(unusable(&pem.path))?,
        };
        let (key, chain) = (self.key.private_key()?, self.certificate.certificates()?);
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_client_cert_verifier(verifier).with_single_cert(chain, key))
            .map_err(|error| match error {
                rustls::Error::InconsistentKeys(_) => {
                    unusable(&self.key.path)(format!("it is not the key of {:?}", self.certificate.path))
                }
                rustls::Error::InvalidCertificate(_) => unusable(&self.certificate.path)(error),
                _ => unusable(&self.key.path)(error),
            })?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config))
    }
}

#[derive(Clone, PartialEq)]
struct Pem {
    path: PathBuf,
    text: String,
}

impl Pem {
    fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(unusable(path))?;
        Ok(Self { path: path.to_owned(), text: encoding_rs::UTF_8.decode(&bytes).0.into_owned() })
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        for certificate in self.certificates()? {
            roots.add(certificate).map_err(unusable(&self.path))?;
        }
        Ok(roots)
    }

    fn private_key(&self) -> Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_slice(self.text.as_bytes()).map_err(unusable(&self.path))
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(self.text.as_bytes()).collect();
        let found = found.map_err(unusable(&self.path))?;
        if found.is_empty() {
            return Err(unusable(&self.path)("it holds no PEM certificate"));
        }
        Ok(found)
    }
}

/// Named, so that it does not depend on which providers an embedding program has enabled.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds and tonic's client uses it")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A PEM file as UTF-8, whatever its byte-order mark says.
pub fn text(path: &Path) -> Result<String> {
    Ok(Pem::read(path)?.text)
}

pub fn roots(path: &Path) -> Result<RootCertStore> {
    Pem::read(path)?.roots()
}

pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    Pem::read(path)?.private_key()
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    Pem::read(path)?.certificates()
}

pub fn unusable<E: Display>(path: &Path) -> impl Fn(E) -> Error {
    move |error| Error::new(Reason::InvalidConfiguration, format!("the TLS file {path:?} cannot be used: {error}"))
}
