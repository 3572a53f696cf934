//! Tests registries that use parts of the protocol which docker-registry does not.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bstr::ByteSlice;

use super::{pull, with_image};
use crate::harness::registry::Registry;
use crate::harness::server::{Request, Server, response};
use crate::harness::{Project, Run};

/// `alice:hunter2`
const BASIC: &str = "Basic YWxpY2U6aHVudGVyMg==";

fn push_as_alice(project: &Project, proxy: &Server) -> std::process::Command {
    let mut command = project.imgbuild(&format!("push oci:base docker://{}/app", proxy.address()));
    command.env("APPTAINER_DOCKER_USERNAME", "alice").env("APPTAINER_DOCKER_PASSWORD", "hunter2");
    command
}

/// Returns a 401 that names `/token` on the same server as the token service.
pub fn bearer_challenge(request: &Request) -> Vec<u8> {
    let challenge = format!(r#"Bearer realm="http://{}/token""#, request.header("host").unwrap());
    response(401, &[("WWW-Authenticate", &challenge)], b"")
}

/// Starts a proxy that wants the token `good`, and answers requests for one with `token_service`.
fn behind_token_service(
    registry: &Registry,
    token_service: impl Fn(&Request) -> Vec<u8> + Send + Sync + 'static,
) -> Server {
    registry.behind(move |request, forward| match request.header("authorization") {
        _ if request.path.starts_with("/token") => token_service(request),
        Some("Bearer good") => forward(),
        _ => bearer_challenge(request),
    })
}

#[test]
fn a_refresh_token_is_exchanged_for_an_access_token() {
    let (registry, _) = with_image();
    let proxy = behind_token_service(&registry, |request| {
        if request.method == "POST" && request.body.contains_str("refresh_token=secret") {
            response(200, &[], br#"{"access_token": "good"}"#)
        } else {
            response(401, &[], b"")
        }
    });
    let user = Project::empty();
    let auths = format!(r#"{{"auths": {{"{}": {{"identitytoken": "secret"}}}}}}"#, proxy.address());
    user.write("auth.json", auths);
    pull(&user, &proxy).env("REGISTRY_AUTH_FILE", user.path("auth.json")).succeeds();
}

#[test]
fn a_busy_token_service_is_asked_again_and_one_token_serves_a_whole_pull() {
    let (registry, _) = with_image();
    let was_busy = AtomicBool::new(false);
    let proxy = behind_token_service(&registry, move |_| {
        if was_busy.swap(true, SeqCst) {
            response(200, &[], br#"{"token": "good"}"#)
        } else {
            response(503, &[], b"")
        }
    });
    pull(&Project::empty(), &proxy).succeeds();
    let requests = proxy.requests();
    assert_eq!(requests.iter().filter(|request| request.path.starts_with("/token")).count(), 2);
}

#[test]
fn a_registry_may_want_a_login_only_for_writes() {
    let registry = Registry::start();
    let proxy = registry.behind(|request, forward| match request.header("authorization") {
        Some(BASIC) if request.path.starts_with("/token") => {
            response(200, &[], br#"{"token": "good"}"#)
        }
        Some("Bearer good") => forward(),
        _ if request.path.starts_with("/v2/") && ["GET", "HEAD"].contains(&&*request.method) => {
            forward()
        }
        _ => bearer_challenge(request),
    });
    push_as_alice(&Project::new(), &proxy).succeeds();
}

#[test]
fn credentials_do_not_follow_an_upload_location_to_another_origin() {
    let registry = Registry::start();
    // It refuses large requests, so that blobs also go in chunks.
    let storage =
        registry.behind(
            |request, forward| {
                if request.length > 600_000 { response(413, &[], b"") } else { forward() }
            },
        );
    let storage_url = storage.url.clone();
    let proxy = registry.behind(move |request, forward| match request.header("authorization") {
        Some(BASIC) if request.method == "POST" => {
            forward().replace(format!("http://{}", request.header("host").unwrap()), &storage_url)
        }
        Some(BASIC) => forward(),
        _ => response(401, &[("WWW-Authenticate", "Basic realm=\"test\"")], b""),
    });
    push_as_alice(&Project::new(), &proxy).succeeds();
    let requests = storage.requests();
    for method in ["PUT", "PATCH"] {
        assert!(requests.iter().any(|request| request.method == method), "{method}");
    }
    assert!(requests.iter().all(|request| request.header("authorization").is_none()));
}

#[test]
fn retry_after_is_obeyed() {
    let (registry, _) = with_image();
    let delay = Duration::from_secs(2);
    let first_request = Mutex::new(None);
    let proxy = registry.behind(move |request, forward| {
        if request.path.ends_with("/manifests/latest")
            && first_request.lock().unwrap().get_or_insert_with(Instant::now).elapsed() < delay
        {
            let body = br#"{"errors": [{"code": "TOOMANYREQUESTS"}]}"#;
            return response(429, &[("Retry-After", "2")], body);
        }
        forward()
    });
    pull(&Project::empty(), &proxy).succeeds();
    let is_manifest_get =
        |request: &&Request| request.method == "GET" && request.path.ends_with("/manifests/latest");
    assert_eq!(proxy.requests().iter().filter(is_manifest_get).count(), 2);
}

#[test]
fn a_push_needs_no_location_for_a_manifest_and_no_known_error_codes() {
    let registry = Registry::start();
    let proxy = registry.behind(|request, forward| {
        if !request.path.contains("/manifests/") {
            return forward();
        }
        forward().replace("Location:", "X-Hidden:").replace("MANIFEST_UNKNOWN", "SOMETHING_CUSTOM")
    });
    let project = Project::new();
    project.spec("").make();
    project.imgbuild(&format!("push app docker://{}/app", proxy.address())).succeeds();
}

#[test]
fn a_registry_with_the_referrers_api_gets_no_fallback_tag() {
    let registry = Registry::start();
    let referrers = Arc::new(Mutex::new(Vec::new()));
    let proxy = registry.behind(move |request, forward| {
        let mut referrers = referrers.lock().unwrap();
        if request.path.contains("/referrers/") {
            let index = serde_json::json!({"schemaVersion": 2, "manifests": *referrers});
            return response(200, &[], index.to_string().as_bytes());
        }
        if request.path.contains("/manifests/") && request.body.contains_str("\"subject\"") {
            referrers.push(serde_json::json!({
                "mediaType": request.header("content-type"),
                "digest": request.path.rsplit('/').next(),
                "size": request.length,
            }));
            return forward().replacen("\r\n", "\r\nOCI-Subject: listed\r\n", 1);
        }
        forward()
    });
    let image = format!("docker://{}/app", proxy.address());
    let script = format!(
        "openssl ecparam -name prime256v1 -genkey -out key; openssl ec -in key -pubout -out key.pub
        imgbuild make app; imgbuild push app {image} --key key; imgbuild pull {image} --key key.pub"
    );
    Project::new().spec("").sh(&script).succeeds();
    assert!(proxy.requests().iter().all(|request| !request.path.contains("/sha256-")));
}

#[test]
fn a_registry_on_loopback_is_reached_without_the_proxy() {
    let (registry, _) = with_image();
    let web_proxy = Server::start(|_, _| response(403, &[], b""));
    let user = Project::empty();
    let mut command = user.imgbuild(&format!("pull {}", registry.docker("app")));
    command.env("http_proxy", &web_proxy.url).env("https_proxy", &web_proxy.url);
    command.env_remove("no_proxy").env_remove("NO_PROXY").succeeds();
    assert!(web_proxy.requests().is_empty());
}

#[test]
fn a_blob_that_is_marked_as_gzip_is_not_inflated() {
    let (registry, digest) = with_image();
    let proxy = registry.behind(|request, forward| {
        if request.path.contains("/blobs/") {
            forward().replacen("\r\n", "\r\nContent-Encoding: gzip\r\n", 1)
        } else {
            forward()
        }
    });
    let user = Project::empty();
    pull(&user, &proxy).succeeds();
    assert_eq!(user.digest_of("app.sif"), digest);
}

#[test]
fn a_repository_may_name_its_own_token_service_whose_tokens_are_opaque() {
    let proxy_for = |registry: &Registry| {
        registry.behind(|request, forward| match request.header("authorization") {
            _ if request.path.starts_with("/token") => response(200, &[], br#"{"token": "root"}"#),
            _ if request.path.starts_with("/own") => response(200, &[], br#"{"token": "a.b.c"}"#),
            Some("Bearer a.b.c") => forward(),
            _ if request.path == "/v2/" => bearer_challenge(request),
            _ => bearer_challenge(request).replace("/token", "/own"),
        })
    };
    let registry = Registry::start();
    push_as_alice(&Project::new(), &proxy_for(&registry)).succeeds();
    pull(&Project::empty(), &proxy_for(&registry)).succeeds();
}
