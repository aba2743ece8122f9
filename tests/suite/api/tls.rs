//! TLS and client certificates.

use std::{fs, path::Path};

use lapsedb::{Config, ManualClock, Server, TlsFiles, proto::*};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tempfile::TempDir;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};

use super::*;

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap())
    }

    /// A certificate and its key.
    fn issue(&self) -> (String, String) {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &self.0).unwrap();
        (certificate.pem(), key.serialize_pem())
    }

    fn files(&self, directory: &Path, for_clients: bool) -> TlsFiles {
        let save = |name: &str, pem: String| {
            fs::write(directory.join(name), pem).unwrap();
            directory.join(name)
        };
        let (certificate, key) = self.issue();
        let client_authority = for_clients.then(|| save("authority.pem", self.0.pem()));
        TlsFiles { certificate: save("certificate.pem", certificate), key: save("key.pem", key), client_authority }
    }
}

async fn reaches(node: &Node, trusted: &Authority, issuer: Option<&Authority>) -> bool {
    answers(&connect(node.server.endpoint(), trusted, issuer)).await
}

async fn answers(client: &Client) -> bool {
    client.admin().list_containers(ListContainersRequest::default()).await.is_ok()
}

fn connect(endpoint: String, trusted: &Authority, issuer: Option<&Authority>) -> Client {
    let mut tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(trusted.0.pem()));
    if let Some((certificate, key)) = issuer.map(Authority::issue) {
        tls = tls.identity(Identity::from_pem(certificate, key));
    }
    let channel = Channel::from_shared(endpoint).unwrap().tls_config(tls).unwrap().connect_lazy();
    Client { channel, container: String::new() }
}

#[tokio::test]
async fn a_server_with_a_certificate_speaks_only_tls() {
    let (directory, authority) = (TempDir::new().unwrap(), Authority::new());
    let node = Node::start_with(|config| config.tls = Some(authority.files(directory.path(), false))).await;
    assert!(reaches(&node, &authority, None).await);
    assert!(!reaches(&node, &Authority::new(), None).await);
    let plaintext = Client::new(&format!("http://{}", node.server.address()));
    assert!(plaintext.admin().list_containers(ListContainersRequest::default()).await.is_err());
}

#[tokio::test]
async fn a_client_authority_admits_only_its_own_certificates() {
    let (directory, authority) = (TempDir::new().unwrap(), Authority::new());
    let node = Node::start_with(|config| config.tls = Some(authority.files(directory.path(), true))).await;
    assert!(reaches(&node, &authority, Some(&authority)).await);
    assert!(!reaches(&node, &authority, None).await);
    assert!(!reaches(&node, &authority, Some(&Authority::new())).await);
}

#[tokio::test]
async fn renewed_files_serve_new_connections_and_open_ones_go_on() {
    let (directory, old, new) = (TempDir::new().unwrap(), Authority::new(), Authority::new());
    // As Kubernetes mounts a secret: the paths lead through a link, which is swapped.
    let link = directory.path().join("current");
    let mount = |name: &str, authority: &Authority| {
        let (folder, draft) = (directory.path().join(name), directory.path().join("draft"));
        fs::create_dir(&folder).unwrap();
        authority.files(&folder, true);
        std::os::unix::fs::symlink(folder, &draft).and_then(|()| fs::rename(draft, &link)).unwrap();
    };
    mount("old", &old);
    let node = Node::start_with(|config| config.tls = Some(old.files(&link, true))).await;
    let open = connect(node.server.endpoint(), &old, Some(&old));
    assert!(answers(&open).await);

    mount("new", &new);
    eventually("the new certificate", async || reaches(&node, &new, Some(&new)).await.then_some(())).await;
    assert!(!reaches(&node, &old, Some(&new)).await && !reaches(&node, &new, Some(&old)).await);
    assert!(answers(&open).await);
}

#[tokio::test]
async fn a_bad_file_keeps_the_last_certificate_and_is_logged() {
    let (directory, old, new) = (TempDir::new().unwrap(), Authority::new(), Authority::new());
    let TlsFiles { certificate, key, .. } = old.files(directory.path(), false);
    let mut server = Process::spawn(
        Process::command().arg("--test-clock").arg("--tls-cert").arg(&certificate).arg("--tls-key").arg(&key),
    );
    let endpoint = format!("https://{}", server.address("grpc").await);
    let is_trusted_by = async |authority| answers(&connect(endpoint.clone(), authority, None)).await;
    let (new_certificate, new_key) = new.issue();
    for (text, why) in
        [(Some(&*new_certificate), "it is not the key of"), (Some(""), "no PEM certificate"), (None, "No such file")]
    {
        text.map_or_else(|| fs::remove_file(&certificate), |text| fs::write(&certificate, text)).unwrap();
        let says_so = |line: &str| line.contains(why) && line.contains("stay in force");
        eventually(why, async || server.log().lines().any(says_so).then_some(())).await;
        assert!(is_trusted_by(&old).await);
    }

    // As editors on Windows save them.
    fs::write(&certificate, format!("\u{feff}{}", new_certificate.replace('\n', "\r\n"))).unwrap();
    fs::write(&key, format!("\u{feff}{new_key}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
        .unwrap();
    eventually("the new certificate", async || is_trusted_by(&new).await.then_some(())).await;
}

#[tokio::test]
async fn a_bad_file_is_named() {
    let directory = TempDir::new().unwrap();
    for (name, text) in
        [("key.pem", Authority::new().issue().1), ("certificate.pem", String::new()), ("authority.pem", "text".into())]
    {
        let mut config = Config::for_test(&ManualClock::default());
        config.tls = Some(Authority::new().files(directory.path(), true));
        fs::write(directory.path().join(name), text).unwrap();
        assert!(Server::start(config).await.err().unwrap().to_string().contains(name));
    }
}
