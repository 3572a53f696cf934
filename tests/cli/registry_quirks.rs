//! Tests what GitLab, GHCR, ECR, Harbor and Docker Hub do, with a proxy before the real registry.

mod concurrent_pushes;
mod other_hosts;
mod uploads;

use std::collections::BTreeSet;
use std::sync::Mutex;

use bstr::ByteSlice;
use serde_json::{Value, json};

use crate::harness::registry::Registry;
use crate::harness::server::{Request, Server, response};
use crate::harness::{Project, Run};

/// Makes the keys `one` and `two`, with `one.pub` and `two.pub`.
const MAKE_KEYS: &str = "for key in one two; do
    openssl ecparam -name prime256v1 -genkey -out $key; openssl ec -in $key -pubout -out $key.pub
done";

fn refusal(status: u16, code: &str, message: &str, detail: &str) -> Vec<u8> {
    let body = json!({"errors": [{"code": code, "message": message, "detail": detail}]});
    response(status, &[], body.to_string().as_bytes())
}

/// Returns the tag or digest under which the request stores a manifest.
fn written_reference(request: &Request) -> Option<&str> {
    let (_, reference) = request.path.split_once("/manifests/")?;
    (request.method == "PUT").then_some(reference)
}

/// Takes the OCI's own media types, and those in `known`.
fn like_gitlab(registry: &Registry, known: &'static [&str]) -> Server {
    registry.behind(move |request, forward| {
        let manifest: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let types = [
            &manifest["artifactType"],
            &manifest["config"]["mediaType"],
            &manifest["layers"][0]["mediaType"],
        ];
        let mut types = types.into_iter().filter_map(Value::as_str);
        match types.find(|name| !name.starts_with("application/vnd.oci.") && !known.contains(name))
        {
            Some(name) => refusal(
                400,
                "MANIFEST_INVALID",
                "manifest invalid",
                &format!("unknown media type: {name}"),
            ),
            None => forward(),
        }
    })
}

#[test]
fn gitlab_takes_the_cache_and_the_sbom_and_its_reasons_are_shown() {
    let registry = Registry::start();
    let gitlab =
        like_gitlab(&registry, &["application/vnd.unknown.config.v1+json", "text/spdx+json"]);
    let project = Project::new();
    project.spec("build.run = 'touch /made'").sh(MAKE_KEYS).succeeds();
    let make = format!("make app --cache docker://{}/cache --json", gitlab.address());
    project.imgbuild(&format!("{make} --cache-write")).succeeds();
    project.sh("rm -rf store").succeeds();
    assert_eq!(project.imgbuild(&make).json()["ran"], json!([]));

    let push = |server: &Server, rest: &str| {
        project.imgbuild(&format!("push app docker://{}/{rest}", server.address()))
    };
    let outcome = push(&gitlab, "app").outcome();
    assert!(outcome.status == 0 && !outcome.stderr.contains("warning"), "{}", outcome.stderr);
    assert!(
        gitlab
            .requests()
            .iter()
            .filter_map(written_reference)
            .any(|tag| tag.starts_with("sha256-"))
    );

    let stricter = like_gitlab(&registry, &[]);
    push(&stricter, "other").fails(0, "unknown media type: text/spdx+json");
    project.imgbuild(&format!("pull {}", registry.docker("other"))).succeeds();
    push(&stricter, "signed --key one")
        .fails(1, "unknown media type: application/vnd.dev.sigstore");
    project
        .imgbuild(&format!("pull {}", registry.docker("signed")))
        .fails(1, "the registry has no");
}

#[test]
fn an_immutable_tag_is_named_before_the_upload_and_the_same_image_needs_no_overwrite() {
    // These are the answers of Harbor, ECR, GitLab and Docker Hub.
    let answers = [
        (412, "PRECONDITION", "'app:latest' configured as immutable."),
        (400, "TAG_INVALID", "it cannot be overwritten because the repository is immutable."),
        (401, "IMMUTABLE_TAG", "tag is immutable"),
        (403, "DENIED", "it cannot be updated due to immutability settings."),
    ];
    let registry = Registry::start();
    let project = Project::new();
    project.spec("gpus = ['gfx90a', 'sm_80']").make();
    project.sh(MAKE_KEYS).succeeds();
    for (status, code, message) in answers {
        let tags = Mutex::new(BTreeSet::new());
        let proxy = registry.behind(move |request, forward| match written_reference(request) {
            Some(tag) if !tag.contains(':') && !tags.lock().unwrap().insert(tag.to_owned()) => {
                refusal(status, code, message, "")
            }
            _ => forward(),
        });
        let push = |image: &str, rest: &str| {
            project
                .imgbuild(&format!("push {image} docker://{}/app{status}{rest}", proxy.address()))
        };
        push("app", " --key one").succeeds();
        push("app", " --key one").succeeds();
        push("app", ":single --gpu sm_80").succeeds();
        let before = proxy.requests().len();
        push("oci:base", "").fails(1, "`latest` exists, and cannot be replaced");
        push("app", ":single --gpu gfx90a").fails(1, "push all variants at once to a new tag");
        assert!(proxy.requests()[before..].iter().all(|request| !request.path.contains("/blobs/")));
    }
}

#[test]
fn a_signature_is_found_on_any_page_of_the_referrers() {
    let registry = Registry::start();
    let referrers = Mutex::new(Vec::new());
    let proxy = registry.behind(move |request, forward| {
        let mut referrers = referrers.lock().unwrap();
        if request.path.contains("/referrers/") {
            let (path, page) = request.path.split_once("?page=").unwrap_or((&request.path, "0"));
            let page: usize = page.parse().unwrap();
            let entries: Vec<_> = referrers.get(page).into_iter().collect();
            let index = json!({"schemaVersion": 2, "manifests": entries}).to_string();
            let link = format!(r#"<{path}?page={}>; rel="next""#, page + 1);
            let headers = [("Link", link.as_str())];
            let has_next = page + 1 < referrers.len();
            return response(200, if has_next { &headers } else { &[] }, index.as_bytes());
        }
        match written_reference(request).filter(|_| request.body.contains_str("\"subject\"")) {
            Some(digest) => {
                let media_type = request.header("content-type");
                referrers.push(
                    json!({"mediaType": media_type, "digest": digest, "size": request.length}),
                );
                forward().replacen("\r\n", "\r\nOCI-Subject: listed\r\n", 1)
            }
            None => forward(),
        }
    });
    let image = format!("docker://{}/app", proxy.address());
    let script = format!(
        "{MAKE_KEYS}
        for key in one two; do imgbuild push oci:base {image} --key $key; done
        for key in one two; do imgbuild pull {image} --key $key.pub; done"
    );
    Project::new().sh(&script).succeeds();
}

#[test]
fn a_rate_limit_is_named_with_its_wait() {
    let project = Project::new();
    for (wait, message, attempts) in
        [("0", "asks to wait 0 s", 5), ("5400", "asks to wait 90 minutes", 1)]
    {
        let hub = Server::start(move |request, _| {
            if request.path == "/v2/" {
                return response(200, &[], b"");
            }
            let body = br#"{"errors": [{"code": "TOOMANYREQUESTS", "message": "too many pulls"}]}"#;
            response(429, &[("Retry-After", wait), ("RateLimit-Limit", "100;w=21600")], body)
        });
        let error =
            project.imgbuild(&format!("pull docker://{}/app", hub.address())).fails(1, message);
        assert!(
            error.contains("100 requests in 6 hours") && error.contains("too many pulls"),
            "{error}"
        );
        assert!(!error.contains("https_proxy"), "{error}");
        assert_eq!(hub.requests().len(), 1 + attempts);
    }
}

#[test]
fn a_wait_is_announced_and_a_download_names_it_too() {
    let server = Server::start(|request, number| match request.path.as_str() {
        "/v2/" => response(200, &[], b""),
        _ if number == 1 => response(429, &[("Retry-After", "1")], b""),
        _ => response(429, &[("Retry-After", "Fri, 01 Jan 2100 00:00:00 GMT")], b""),
    });
    let project = Project::new();
    let pull = format!("pull docker://{}/app", server.address());
    let stderr = project.imgbuild(&pull).fails(1, "hours");
    assert!(stderr.starts_with("Waiting for") && stderr.contains("wait 1 s"), "{stderr}");
    project.spec(&format!("sources.s.url = '{}/file'\nbuild.run = 'true'", server.url));
    let outcome = project.imgbuild("lock app").outcome();
    assert!(outcome.status != 0 && outcome.stderr.contains("asks to wait"), "{}", outcome.stderr);
}

#[test]
fn odd_answers_are_errors_and_not_panics() {
    let answers = [
        response(200, &[("Link", "<http://[>; rel=next"), ("Location", "http://[")], b"{}"),
        response(202, &[("Location", "http://["), ("Range", "0-18446744073709551615")], b"null"),
        response(201, &[], b""),
        response(401, &[("WWW-Authenticate", "Bearer realm=\"mailto\"")], br#"{"errors": 1}"#),
        response(307, &[], b""),
        response(499, &[], br#"{"errors": [null, {"message": 1, "detail": {"a": "\u001b"}}]}"#),
    ];
    let project = Project::new();
    for answer in answers {
        let server = Server::start(move |request, _| {
            if request.method == "HEAD" { response(404, &[], b"") } else { answer.clone() }
        });
        for command in ["push oci:base", "pull"] {
            project
                .imgbuild(&format!("{command} docker://{}/app", server.address()))
                .fails(1, "error");
        }
    }
}
