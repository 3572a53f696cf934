//! Tests the sizes of chunks, and blobs that are mounted in place of an upload.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bstr::ByteSlice;

use super::refusal;
use crate::harness::registry::Registry;
use crate::harness::server::{Request, Server, response};
use crate::harness::{Outcome, Project, Run};

/// Pushes a SIF of 70 MiB, which is too large for one request. The registry checks its digest.
fn push_large_sif(proxy: &Server) -> Outcome {
    let script = format!(
        "imgbuild pull oci:base -o large.sif; truncate -s 70M large.sif
        imgbuild push large.sif oras://{}/large",
        proxy.address()
    );
    let outcome = Project::new().sh(&script).outcome();
    assert_eq!(outcome.status, 0, "{}", outcome.stderr);
    outcome
}

fn chunks_in_mib(proxy: &Server) -> Vec<usize> {
    let requests = proxy.requests();
    requests
        .iter()
        .filter(|request| request.method == "PATCH")
        .map(|request| request.length >> 20)
        .collect()
}

#[test]
fn ghcr_gets_chunks_of_4_mib_and_an_upload_to_it_resumes() {
    let registry = Registry::start();
    let chunks = AtomicUsize::new(0);
    let ghcr = registry.behind(move |request, forward| match request.method.as_str() {
        "PATCH" if request.length > 4 << 20 => {
            refusal(416, "REQUESTED_RANGE_NOT_SATISFIABLE", "the request body is too large", "")
        }
        "PATCH" if chunks.fetch_add(1, SeqCst) == 10 => Vec::new(),
        "GET" if request.path.contains("/uploads/") => response(303, &[("Location", "/page")], b""),
        "GET" if request.path == "/page" => response(200, &[], b"<html>"),
        _ => forward(),
    });
    let outcome = push_large_sif(&ghcr);
    assert!(!outcome.stderr.contains("warning"), "{}", outcome.stderr);
    // Two chunks were refused, and one was lost.
    assert_eq!(chunks_in_mib(&ghcr).iter().sum::<usize>(), 64 + 16 + 4 + 70);
}

#[test]
fn chunks_keep_the_registrys_minimum_and_grow_again_after_a_failure() {
    let registry = Registry::start();
    let chunks = AtomicUsize::new(0);
    let proxy = registry.behind(move |request, forward| match request.method.as_str() {
        "POST" => {
            forward().replacen("\r\n", format!("\r\nOCI-Chunk-Min-Length: {}\r\n", 20 << 20), 1)
        }
        "PATCH" if chunks.fetch_add(1, SeqCst) == 0 => response(503, &[], b""),
        _ => forward(),
    });
    push_large_sif(&proxy);
    assert_eq!(chunks_in_mib(&proxy), [64, 20, 20, 30]);
}

#[test]
fn an_upload_to_ecr_resumes_though_its_count_lags() {
    let registry = Registry::start();
    let chunks = AtomicUsize::new(0);
    let ecr = registry.behind(move |request, forward| match request.method.as_str() {
        "PATCH" if [0, 3, 4].contains(&chunks.fetch_add(1, SeqCst)) => response(503, &[], b""),
        "GET" if request.path.contains("/uploads/") && chunks.load(SeqCst) > 1 => {
            response(204, &[("Range", &format!("0-{}", (16 << 20) - 1))], b"")
        }
        _ => forward(),
    });
    push_large_sif(&ecr);
    // After two failures in a row, a chunk still has ECR's minimum of 5 MiB.
    assert_eq!(chunks_in_mib(&ecr), [64, 16, 16, 32, 8, 5, 5, 5, 5, 5, 5, 5, 3]);
}

#[test]
fn a_failed_push_does_not_say_uploaded() {
    let registry = Registry::start();
    let proxy = registry.behind(|request, forward| match request.method.as_str() {
        "PUT" if request.path.contains("/uploads/") => refusal(403, "DENIED", "over quota", ""),
        _ => forward(),
    });
    let push = format!(
        "imgbuild pull oci:base -o large.sif; truncate -s 70M large.sif; imgbuild push large.sif oras://{}/app",
        proxy.address()
    );
    let error = Project::new().sh(&push).fails(1, "over quota");
    assert!(!error.contains("Uploaded"), "{error}");
}

/// The token says whether its scope has `first`. Without that, a mount starts an ordinary upload.
fn with_scoped_tokens(registry: &Registry, token_for_mount: fn() -> Vec<u8>) -> Server {
    let address = registry.address.clone();
    Server::start(move |request, _| match request.header("authorization") {
        _ if request.path.contains("scope=repository%3Afirst%3Apull")
            && request.path.contains("second") =>
        {
            token_for_mount()
        }
        _ if request.path.starts_with("/token") => response(200, &[], br#"{"token": "narrow"}"#),
        Some("Bearer wide") => request.forward(&address),
        Some(_) => Request { path: request.path.replace("mount=", "ignored="), ..request.clone() }
            .forward(&address),
        None => {
            let realm =
                format!(r#"Bearer realm="http://{}/token""#, request.header("host").unwrap());
            response(401, &[("WWW-Authenticate", &realm)], b"")
        }
    })
}

#[test]
fn a_blob_in_another_repository_is_mounted_or_else_sent() {
    type TokenService = fn() -> Vec<u8>;
    let cases: [(TokenService, bool); 3] = [
        (|| response(200, &[], br#"{"token": "wide"}"#), true),
        (|| response(200, &[], br#"{"token": "narrow"}"#), false),
        (|| response(403, &[], b""), false),
    ];
    let project = Project::new();
    for (token_for_mount, is_mounted) in cases {
        let registry = Registry::start();
        let proxy = with_scoped_tokens(&registry, token_for_mount);
        let at = format!("docker://{}", proxy.address());
        let is_sent = |source: &Project, image: &str, name: &str| {
            let report = source.imgbuild(&format!("push {image} {at}/{name} --json")).json();
            report["sent"].as_u64().unwrap() > 100_000
        };
        assert!(is_sent(&project, "oci:base", "first"));
        assert_eq!(is_sent(&project, "oci:base", "second"), !is_mounted);
        // This store knows of the blob from a pull.
        assert_eq!(is_sent(&Project::empty(), &format!("{at}/first"), "second-copy"), !is_mounted);
        Project::empty().imgbuild(&format!("pull {at}/second")).succeeds();
    }
}
