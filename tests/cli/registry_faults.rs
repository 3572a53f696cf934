//! Tests `push` and `pull` against the real registry, behind a proxy that misbehaves.

mod oci_client_gaps;
mod protocol_variants;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use bstr::ByteSlice;

use crate::harness::registry::Registry;
use crate::harness::server::{Request, Server, response};
use crate::harness::{Project, Run};

/// A blob of this size is sent in three chunks.
const LARGE: usize = 140 << 20;

/// Returns a project with `large.sif`, which is padded with zeros.
fn with_large_sif() -> Project {
    let project = Project::new();
    project
        .sh(&format!("imgbuild pull oci:base -o large.sif; truncate -s {LARGE} large.sif"))
        .succeeds();
    project
}

fn push(project: &Project, proxy: &Server) -> std::process::Command {
    project.imgbuild(&format!("push large.sif oras://{}/large", proxy.address()))
}

#[track_caller]
fn assert_arrived(project: &Project, registry: &Registry) {
    let user = Project::empty();
    user.imgbuild(&format!("pull oras://{}/large", registry.address)).succeeds();
    assert_eq!(user.digest_of("large.sif"), project.digest_of("large.sif"));
}

/// Counts the bytes of the large blob that reached the proxy, whether they were accepted or not.
fn sent(proxy: &Server) -> usize {
    proxy.requests().iter().map(|request| request.length).filter(|&length| length > 100_000).sum()
}

fn is_chunk(request: &Request) -> bool {
    request.method == "PATCH"
}

#[test]
fn a_token_that_expires_in_a_push_is_renewed_and_nothing_is_sent_twice() {
    let project = with_large_sif();
    let registry = Registry::start();
    let valid = Arc::new(AtomicUsize::new(0));
    let issued = valid.clone();
    let proxy = registry.behind(move |request, forward| {
        let token = valid.load(SeqCst);
        if request.path.starts_with("/token?") {
            assert!(request.path.contains("scope=repository%3Alarge%3Apull%2Cpush"));
            return response(
                200,
                &[],
                format!(r#"{{"token": "t{token}", "expires_in": 3600}}"#).as_bytes(),
            );
        } else if request.header("authorization") != Some(&format!("Bearer t{token}")) {
            let challenge = format!(
                r#"Bearer realm="http://{}/token",service="test""#,
                request.header("host").unwrap()
            );
            return response(401, &[("WWW-Authenticate", &challenge)], b"");
        }
        valid.fetch_add(is_chunk(request).into(), SeqCst);
        forward()
    });
    push(&project, &proxy).succeeds();
    assert!(issued.load(SeqCst) >= 2);
    assert_eq!(sent(&proxy), LARGE);
    assert_arrived(&project, &registry);
}

#[test]
fn odd_answers_to_a_chunk_do_not_stop_a_push() {
    type Handler = fn(&Request, &dyn Fn() -> Vec<u8>) -> Vec<u8>;
    let handlers: [Handler; 4] = [
        |request, forward| {
            if is_chunk(request) { forward().replacen(" 202 ", " 201 ", 1) } else { forward() }
        },
        |request, forward| if is_chunk(request) { response(416, &[], b"") } else { forward() },
        |request, forward| {
            if request.length > 20 << 20 { response(413, &[], b"") } else { forward() }
        },
        // This registry cannot say how far an upload has come.
        |request, forward| {
            if request.method == "GET" && request.path.contains("/uploads/") {
                response(405, &[], b"")
            } else {
                forward()
            }
        },
    ];
    let project = with_large_sif();
    for handler in handlers {
        let registry = Registry::start();
        push(&project, &registry.behind(handler)).succeeds();
        assert_arrived(&project, &registry);
    }
}

#[test]
fn a_cap_on_blob_size_is_explained() {
    let project = with_large_sif();
    let registry = Registry::start();
    let proxy =
        registry.behind(
            |request, forward| {
                if request.length > 100_000 { response(413, &[], b"") } else { forward() }
            },
        );
    project.configure(&format!("registries.'{}'.max_blob_size = '100 MB'", proxy.address()));
    push(&project, &proxy).fails(1, &format!("a blob has {LARGE} bytes"));
    assert!(proxy.requests().iter().all(|request| request.length == 0));
    project.configure("");
    push(&project, &proxy).fails(1, &format!("does not take a blob of {LARGE} bytes"));
}

#[test]
fn a_killed_push_goes_on_from_where_it_was() {
    let project = with_large_sif();
    let registry = Registry::start();
    let chunks = AtomicUsize::new(0);
    let child = Arc::new(Mutex::new(None::<std::process::Child>));
    let shared_child = child.clone();
    let proxy = registry.behind(move |request, forward| {
        if is_chunk(request) && chunks.fetch_add(1, SeqCst) == 1 {
            let mut child = shared_child.lock().unwrap().take().unwrap();
            child.kill().and_then(|()| child.wait()).unwrap();
            return Vec::new();
        }
        forward()
    });
    *child.lock().unwrap() = Some(push(&project, &proxy).arg("--quiet").spawn().unwrap());
    while child.lock().unwrap().as_mut().is_some_and(|child| child.try_wait().unwrap().is_none()) {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    let before = sent(&proxy);
    push(&project, &proxy).succeeds();
    assert_eq!(sent(&proxy) - before, LARGE - (64 << 20));
    assert_arrived(&project, &registry);
}

#[test]
fn a_blob_that_the_registry_drops_after_a_cut_chunk_is_sent_again() {
    let project = with_large_sif();
    let registry = Registry::start();
    let chunks = AtomicUsize::new(0);
    let address = registry.address.clone();
    let proxy = registry.behind(move |request, forward| {
        if is_chunk(request) && chunks.fetch_add(1, SeqCst) == 0 {
            request.forward_half(&address);
            return Vec::new();
        }
        forward()
    });
    let outcome = push(&project, &proxy).outcome();
    assert!(
        outcome.status == 0 && outcome.stderr.contains("sending it again"),
        "{}",
        outcome.stderr
    );
    assert_arrived(&project, &registry);
}

/// Returns a registry that has `app`, and the digest of the SIF that a pull must give.
fn with_image() -> (Registry, String) {
    let publisher = Project::new();
    let registry = Registry::start();
    publisher.spec("").make();
    publisher.imgbuild(&format!("push app {}", registry.docker("app"))).succeeds();
    (registry, publisher.digest_of("out/app.sif"))
}

fn pull(user: &Project, proxy: &Server) -> std::process::Command {
    user.imgbuild(&format!("pull docker://{}/app", proxy.address()))
}

#[test]
fn a_download_cut_at_half_resumes_or_restarts() {
    let (registry, digest) = with_image();
    for honours_range in [true, false] {
        let was_cut = AtomicBool::new(false);
        let address = registry.address.clone();
        let proxy = Server::start(move |request, _| {
            let mut request = request.clone();
            request.headers.retain(|(name, _)| honours_range || name != "range");
            let mut answer = request.forward(&address);
            if answer.len() > 500_000 && !was_cut.swap(true, SeqCst) {
                answer.truncate(answer.len() / 2);
            }
            answer
        });
        let user = Project::empty();
        pull(&user, &proxy).succeeds();
        assert_eq!(user.digest_of("app.sif"), digest);
        assert!(proxy.requests().iter().any(|request| request.range_start() > Some(200_000)));
    }
}

#[test]
fn too_many_requests_means_a_bounded_wait() {
    let (registry, digest) = with_image();
    let count = AtomicUsize::new(0);
    let user = Project::empty();
    let busy = || response(429, &[("Retry-After", "0")], b"");
    pull(
        &user,
        &registry.behind(
            move |_, forward| if count.fetch_add(1, SeqCst) % 4 == 1 { busy() } else { forward() },
        ),
    )
    .succeeds();
    assert_eq!(user.digest_of("app.sif"), digest);
    pull(&user, &registry.behind(move |_, _| busy()))
        .fails(1, "failed 5 times: the server answered 429");
}

#[test]
fn credentials_do_not_follow_a_redirect_to_another_origin() {
    let (registry, digest) = with_image();
    let storage = registry.watched();
    let elsewhere = storage.url.clone();
    let proxy = registry.behind(move |request, forward| match request.header("authorization") {
        None => response(401, &[("WWW-Authenticate", "Basic realm=\"test\"")], b""),
        Some(_) if request.path.contains("/blobs/") => {
            response(307, &[("Location", &format!("{elsewhere}{}", request.path))], b"")
        }
        Some(_) => forward(),
    });
    let user = Project::empty();
    pull(&user, &proxy)
        .env("APPTAINER_DOCKER_USERNAME", "alice")
        .env("APPTAINER_DOCKER_PASSWORD", "hunter2")
        .succeeds();
    assert_eq!(user.digest_of("app.sif"), digest);
    assert!(
        storage.requests().len() >= 3
            && storage.requests().iter().all(|request| request.header("authorization").is_none())
    );
}

#[test]
fn what_does_not_match_its_digest_never_enters_the_store() {
    let (registry, _) = with_image();
    let proxy = registry.behind(|_, forward| {
        let mut answer = forward();
        if let Some(byte) = answer.get_mut(500_000) {
            *byte ^= 1;
        }
        answer
    });
    let user = Project::empty();
    pull(&user, &proxy).fails(1, "does not match its digest");
    user.sh("test ! -e app.sif; cd store/v1/blobs; for blob in *; do echo \"$blob  $blob\" | sha256sum -c; done").succeeds();

    let huge = registry.behind(|request, forward| {
        if request.path.contains("/manifests/") {
            response(200, &[], &vec![b' '; 17 << 20])
        } else {
            forward()
        }
    });
    pull(&user, &huge).fails(1, "larger than 16 MiB");
}

#[test]
fn a_proxy_is_used_and_plain_http_needs_a_flag() {
    let (registry, digest) = with_image();
    let proxy = registry.behind(|request, forward| {
        if request.method == "CONNECT" {
            b"HTTP/1.1 200 -\r\n\r\nno TLS here".into()
        } else {
            forward()
        }
    });
    let user = Project::empty();
    let pull = |flag: &str| {
        let mut command = user.imgbuild(&format!("pull docker://registry.invalid/app {flag}"));
        command.env("https_proxy", &proxy.url).env("http_proxy", &proxy.url);
        command
    };
    pull("").fails(1, "registry.invalid");
    assert!(proxy.requests().iter().all(|request| request.method == "CONNECT"));
    pull("--plain-http").succeeds();
    assert_eq!(user.digest_of("app.sif"), digest);
}

#[test]
fn a_mirror_stands_in_for_a_registry() {
    let publisher = Project::new();
    let registry = Registry::start();
    publisher
        .imgbuild(&format!("push oci:base {}", registry.docker("proxied/team/app")))
        .succeeds();
    publisher
        .configure(&format!("mirrors.'registry.invalid' = 'http://{}/proxied'", registry.address));
    publisher.sh("imgbuild pull docker://registry.invalid/team/app; imgbuild pull oci:base; cmp app.sif base.sif").succeeds();
}
