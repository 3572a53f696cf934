//! Shows what oci-client cannot do alone, and so why `src/net/registry` has code of its own.
//!
//! If one of these tests fails after an upgrade, the code for that gap may be ready to delete.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};

use super::is_chunk;
use super::protocol_variants::bearer_challenge;
use crate::harness::registry::Registry;
use crate::harness::server::{Server, response};
use crate::harness::{Run, sha256};

/// Runs `operation` with a plain oci-client and the image `app:latest` on `server`.
fn with_oci_client<T>(server: &Server, operation: impl AsyncFnOnce(&Client, &Reference) -> T) -> T {
    let client = Client::new(ClientConfig {
        protocol: ClientProtocol::Http,
        // This makes it ignore the machine's proxy variables.
        http_proxy: Some(server.url.clone()),
        no_proxy: Some("127.0.0.1".into()),
        ..ClientConfig::default()
    });
    let image = format!("{}/app:latest", server.address()).parse().unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(operation(&client, &image))
}

fn pull_manifest(server: &Server) -> Result<usize, OciDistributionError> {
    with_oci_client(server, async |client, image| {
        let (json, _) = client.pull_manifest_raw(image, &RegistryAuth::Anonymous, &[]).await?;
        Ok(json.len())
    })
}

/// Pushes a blob that takes two of oci-client's chunks.
fn push_blob(server: &Server) -> Result<String, OciDistributionError> {
    let blob = vec![0; 5 << 20];
    let digest = format!("sha256:{}", sha256(&blob));
    with_oci_client(server, async |client, image| client.push_blob(image, blob, &digest).await)
}

#[test]
fn oci_client_does_not_retry() {
    let server = Server::start(|_, _| response(429, &[("Retry-After", "0")], b""));
    assert!(pull_manifest(&server).is_err());
    let requests = server.requests();
    assert_eq!(requests.iter().filter(|request| request.path.contains("/manifests/")).count(), 1);
}

#[test]
fn oci_client_keeps_a_rejected_token() {
    let issued = AtomicUsize::new(0);
    let server = Server::start(move |request, _| match request.header("authorization") {
        _ if request.path.starts_with("/token") => {
            let token = format!(r#"{{"token": "t{}"}}"#, issued.fetch_add(1, SeqCst));
            response(200, &[], token.as_bytes())
        }
        None | Some("Bearer t0") => bearer_challenge(request),
        Some(_) => response(200, &[], b"{}"),
    });
    assert!(matches!(pull_manifest(&server), Err(OciDistributionError::UnauthorizedError { .. })));
    // A new client gets the second token, which is accepted.
    assert!(pull_manifest(&server).is_ok());
}

#[test]
fn oci_client_sees_no_challenge_but_that_of_the_root() {
    let server = Server::start(|request, _| match request.path.as_str() {
        "/v2/" => response(200, &[], b""),
        _ => bearer_challenge(request),
    });
    let token = with_oci_client(&server, async |client, image| {
        client.auth(image, &RegistryAuth::Anonymous, RegistryOperation::Push).await.unwrap()
    });
    assert_eq!(token, None);
}

#[test]
fn oci_client_does_not_resume_an_upload() {
    let registry = Registry::start();
    let chunks = AtomicUsize::new(0);
    let proxy = registry.behind(move |request, forward| {
        if is_chunk(request) && chunks.fetch_add(1, SeqCst) == 1 { Vec::new() } else { forward() }
    });
    assert!(push_blob(&proxy).is_err());
    push_blob(&proxy).unwrap();
    let sent: usize = proxy.requests().iter().map(|request| request.length).sum();
    assert_eq!(sent, 2 * (5 << 20));
}

#[test]
fn oci_client_does_not_make_its_chunks_smaller() {
    let registry = Registry::start();
    let proxy =
        registry.behind(
            |request, forward| {
                if request.length > 1 << 20 { response(413, &[], b"") } else { forward() }
            },
        );
    assert!(matches!(push_blob(&proxy), Err(OciDistributionError::ServerError { code: 413, .. })));
}

#[test]
fn oci_client_inflates_a_blob_that_is_marked_as_gzip() {
    let blob = Command::new("sh").args(["-c", "echo tar | gzip"]).output().unwrap().stdout;
    let digest = format!("sha256:{}", sha256(&blob));
    let server = Server::start(move |_, _| response(200, &[("Content-Encoding", "gzip")], &blob));
    let pulled = with_oci_client(&server, async |client, image| {
        client.pull_blob(image, digest.as_str(), Vec::new()).await
    });
    assert!(matches!(pulled, Err(OciDistributionError::DigestError(_))), "{pulled:?}");
}

#[test]
fn oci_client_reads_a_manifest_of_any_size() {
    let server = Server::start(|_, _| response(200, &[], &vec![b' '; 17 << 20]));
    assert_eq!(pull_manifest(&server).unwrap(), 17 << 20);
}

#[test]
fn oci_client_panics_if_a_private_ca_is_the_only_one() {
    // The test runs itself again, in a process that has no CA certificates.
    if let Some(path) = std::env::var_os("PRIVATE_CA") {
        let data = std::fs::read(path).unwrap();
        let extra_root_certificates =
            vec![Certificate { encoding: CertificateEncoding::Pem, data }];
        Client::try_from(ClientConfig { extra_root_certificates, ..ClientConfig::default() }).ok();
        return;
    }
    let registry = Registry::secure();
    Command::new(std::env::current_exe().unwrap())
        .args(["oci_client_panics_if_a_private_ca_is_the_only_one", "--nocapture"])
        .env("PRIVATE_CA", registry.folder.path("ca.crt"))
        .env("SSL_CERT_FILE", "/dev/null")
        .env_remove("SSL_CERT_DIR")
        .fails(101, "No CA certificates");
}
