//! The real registry, behind a server that misbehaves.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use bstr::ByteSlice;

use crate::harness::registry::Registry;
use crate::harness::server::{Request, Server, response};
use crate::harness::{Project, Run};

/// More than two of the chunks in which a blob is sent.
const LARGE: usize = 140 << 20;

/// `large.sif`, whose tail of zeros makes it large.
fn with_large_sif() -> Project {
    let project = Project::new();
    project
        .sh(&format!("imgbuild pull oci:base -o large.sif; truncate -s {LARGE} large.sif"))
        .succeeds();
    project
}

fn push(project: &Project, front: &Server) -> std::process::Command {
    project.imgbuild(&format!("push large.sif oras://{}/large", front.address()))
}

#[track_caller]
fn assert_arrived(project: &Project, registry: &Registry) {
    let user = Project::empty();
    user.imgbuild(&format!("pull oras://{}/large", registry.address)).succeeds();
    assert_eq!(user.digest_of("large.sif"), project.digest_of("large.sif"));
}

/// The bytes of the large blob that reached the server, whether it took them or not.
fn sent(front: &Server) -> usize {
    front.requests().iter().map(|request| request.length).filter(|&length| length > 100_000).sum()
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
    let front = registry.behind(move |request, pass_on| {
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
        pass_on()
    });
    push(&project, &front).succeeds();
    assert!(issued.load(SeqCst) >= 2);
    assert_eq!(sent(&front), LARGE);
    assert_arrived(&project, &registry);
}

#[test]
fn odd_answers_to_a_chunk_do_not_stop_a_push() {
    type Meddler = fn(&Request, &dyn Fn() -> Vec<u8>) -> Vec<u8>;
    let meddlers: [Meddler; 4] = [
        |request, pass_on| {
            if is_chunk(request) { pass_on().replacen(" 202 ", " 201 ", 1) } else { pass_on() }
        },
        |request, pass_on| if is_chunk(request) { response(416, &[], b"") } else { pass_on() },
        |request, pass_on| {
            if request.length > 20 << 20 { response(413, &[], b"") } else { pass_on() }
        },
        // This one cannot say how far an upload has come.
        |request, pass_on| {
            if request.method == "GET" && request.path.contains("/uploads/") {
                response(405, &[], b"")
            } else {
                pass_on()
            }
        },
    ];
    let project = with_large_sif();
    for meddler in meddlers {
        let registry = Registry::start();
        push(&project, &registry.behind(meddler)).succeeds();
        assert_arrived(&project, &registry);
    }
}

#[test]
fn a_cap_on_blob_size_is_explained() {
    let project = with_large_sif();
    let registry = Registry::start();
    let front =
        registry.behind(
            |request, pass_on| {
                if request.length > 100_000 { response(413, &[], b"") } else { pass_on() }
            },
        );
    project.configure(&format!("registries.'{}'.max_blob_size = '100 MB'", front.address()));
    push(&project, &front).fails(1, &format!("a blob has {LARGE} bytes"));
    assert!(front.requests().iter().all(|request| request.length == 0));
    project.configure("");
    push(&project, &front).fails(1, &format!("does not take a blob of {LARGE} bytes"));
}

#[test]
fn a_killed_push_goes_on_from_where_it_was() {
    let project = with_large_sif();
    let registry = Registry::start();
    let chunks = AtomicUsize::new(0);
    let victim = Arc::new(Mutex::new(None::<std::process::Child>));
    let target = victim.clone();
    let front = registry.behind(move |request, pass_on| {
        if is_chunk(request) && chunks.fetch_add(1, SeqCst) == 1 {
            let mut victim = target.lock().unwrap().take().unwrap();
            victim.kill().and_then(|()| victim.wait()).unwrap();
            return Vec::new();
        }
        pass_on()
    });
    *victim.lock().unwrap() = Some(push(&project, &front).arg("--quiet").spawn().unwrap());
    while victim.lock().unwrap().as_mut().is_some_and(|it| it.try_wait().unwrap().is_none()) {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    let before = sent(&front);
    push(&project, &front).succeeds();
    assert_eq!(sent(&front) - before, LARGE - (64 << 20));
    assert_arrived(&project, &registry);
}

#[test]
fn a_blob_that_the_registry_drops_after_a_cut_chunk_is_sent_again() {
    let project = with_large_sif();
    let registry = Registry::start();
    let chunks = AtomicUsize::new(0);
    let address = registry.address.clone();
    let front = registry.behind(move |request, pass_on| {
        if is_chunk(request) && chunks.fetch_add(1, SeqCst) == 0 {
            request.forward_half(&address);
            return Vec::new();
        }
        pass_on()
    });
    let ran = push(&project, &front).outcome();
    assert!(ran.status == 0 && ran.stderr.contains("sending it again"), "{}", ran.stderr);
    assert_arrived(&project, &registry);
}

/// A registry that has `app`, and the digest of the SIF that it must give.
fn with_image() -> (Registry, String) {
    let maker = Project::new();
    let registry = Registry::start();
    maker.spec("").make();
    maker.imgbuild(&format!("push app {}", registry.docker("app"))).succeeds();
    (registry, maker.digest_of("out/app.sif"))
}

fn pull(user: &Project, front: &Server) -> std::process::Command {
    user.imgbuild(&format!("pull docker://{}/app", front.address()))
}

#[test]
fn a_download_cut_at_half_resumes_or_restarts() {
    let (registry, digest) = with_image();
    for honours_range in [true, false] {
        let was_cut = AtomicBool::new(false);
        let address = registry.address.clone();
        let front = Server::start(move |request, _| {
            let mut request = request.clone();
            request.headers.retain(|(name, _)| honours_range || name != "range");
            let mut answer = request.forward(&address);
            if answer.len() > 500_000 && !was_cut.swap(true, SeqCst) {
                answer.truncate(answer.len() / 2);
            }
            answer
        });
        let user = Project::empty();
        pull(&user, &front).succeeds();
        assert_eq!(user.digest_of("app.sif"), digest);
        assert!(front.requests().iter().any(|request| request.range_start() > Some(200_000)));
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
            move |_, pass_on| if count.fetch_add(1, SeqCst) % 4 == 1 { busy() } else { pass_on() },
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
    let front = registry.behind(move |request, pass_on| match request.header("authorization") {
        None => response(401, &[("WWW-Authenticate", "Basic realm=\"test\"")], b""),
        Some(_) if request.path.contains("/blobs/") => {
            response(307, &[("Location", &format!("{elsewhere}{}", request.path))], b"")
        }
        Some(_) => pass_on(),
    });
    let user = Project::empty();
    pull(&user, &front)
        .env("APPTAINER_DOCKER_USERNAME", "alice")
        .env("APPTAINER_DOCKER_PASSWORD", "hunter2")
        .succeeds();
    assert_eq!(user.digest_of("app.sif"), digest);
    assert!(
        storage.requests().len() >= 3
            && storage.requests().iter().all(|it| it.header("authorization").is_none())
    );
}

#[test]
fn what_does_not_match_its_digest_never_enters_the_store() {
    let (registry, _) = with_image();
    let front = registry.behind(|_, pass_on| {
        let mut answer = pass_on();
        if let Some(byte) = answer.get_mut(500_000) {
            *byte ^= 1;
        }
        answer
    });
    let user = Project::empty();
    pull(&user, &front).fails(1, "does not match its digest");
    user.sh("test ! -e app.sif; cd store/v1/blobs; for blob in *; do echo \"$blob  $blob\" | sha256sum -c; done").succeeds();

    let huge = registry.behind(|request, pass_on| {
        if request.path.contains("/manifests/") {
            response(200, &[], &vec![b' '; 17 << 20])
        } else {
            pass_on()
        }
    });
    pull(&user, &huge).fails(1, "larger than 16 MiB");
}

#[test]
fn a_proxy_is_used_and_plain_http_needs_a_flag() {
    let (registry, digest) = with_image();
    let proxy = registry.behind(|request, pass_on| {
        if request.method == "CONNECT" {
            b"HTTP/1.1 200 -\r\n\r\nno TLS here".into()
        } else {
            pass_on()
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
    let maker = Project::new();
    let registry = Registry::start();
    maker.imgbuild(&format!("push oci:base {}", registry.docker("proxied/team/app"))).succeeds();
    maker.configure(&format!("mirrors.'registry.invalid' = 'http://{}/proxied'", registry.address));
    maker.sh("imgbuild pull docker://registry.invalid/team/app; imgbuild pull oci:base; cmp app.sif base.sif").succeeds();
}
