//! Tests the downloader against servers that misbehave.

use std::sync::Barrier;

use crate::harness::server::{Request, Server, ranged, response};
use crate::harness::{Project, Run, remove, sha256};

fn content() -> Vec<u8> {
    (0..50_000).flat_map(|number: u32| format!("{number}\n").into_bytes()).collect()
}

/// Returns a locked project with an empty store, and the server that its source now comes from.
fn locked_project(
    answer: impl Fn(&Request, usize) -> Vec<u8> + Send + Sync + 'static,
) -> (Project, Server) {
    let project = Project::new();
    project
        .write("www/data", content())
        .spec("sources.a.url = 'https://example.invalid/data'\nbuild.run = 'cp a/data /'");
    let mirror =
        |url: &str| project.configure(&format!("mirrors.'https://example.invalid' = '{url}'"));
    mirror(&format!("file://{}", project.path("www").display()));
    project.imgbuild("lock app").succeeds();
    remove(&project.path("store"));
    let server = Server::start(answer);
    mirror(&server.url.replace("://", "://user:hunter2@"));
    (project, server)
}

fn cut(mut response: Vec<u8>, missing: usize) -> Vec<u8> {
    response.truncate(response.len() - missing);
    response
}

fn range_starts(server: &Server) -> Vec<Option<usize>> {
    server.requests().iter().map(Request::range_start).collect()
}

#[test]
fn a_cut_download_resumes() {
    let (project, server) = locked_project(|request, number| {
        cut(ranged(request, &content()), if number == 0 { 1000 } else { 0 })
    });
    project.make();
    assert_eq!(range_starts(&server), [None, Some(content().len() - 1000)]);
    assert!(project.cat("data").as_bytes() == content());
    assert!(project.make().is_empty());
    assert_eq!(server.requests().len(), 2);
}

#[test]
fn a_server_that_ignores_the_range_is_read_from_the_start() {
    let (project, _server) = locked_project(|_, number| {
        cut(response(200, &[], &content()), if number == 0 { 1000 } else { 0 })
    });
    project.make();
    assert!(project.cat("data").as_bytes() == content());
}

#[test]
fn the_next_run_goes_on_where_a_failed_one_stopped() {
    let (project, server) = locked_project(|request, number| match number {
        0 => cut(ranged(request, &content()), 1000),
        1 => response(401, &[], b""),
        _ => ranged(request, &content()),
    });
    project.imgbuild("make app").fails(1, "401");
    project.make();
    assert_eq!(range_starts(&server)[2], Some(content().len() - 1000));
}

#[test]
fn a_bad_leftover_is_thrown_away() {
    let (project, server) = locked_project(|request, _| ranged(request, &content()));
    let node = project.sh("uname -n").succeeds();
    let part = sha256(format!("{}@{}", sha256(content()), node.trim()));
    project.write(&format!("store/v1/partial/{part}"), "junk").make();
    assert!(!project.path("store/v1/partial").join(part).exists());
    assert_eq!(range_starts(&server), [Some(4), None]);
}

#[test]
fn a_busy_server_is_asked_again_but_not_for_ever() {
    let busy = |status| response(status, &[("Retry-After", "0")], b"");
    let (project, _server) = locked_project(move |request, number| match number {
        0 => busy(429),
        1 => busy(503),
        _ => ranged(request, &content()),
    });
    project.make();

    let (project, server) = locked_project(move |_, _| busy(503));
    assert!(!project.imgbuild("make app").fails(1, "failed 5 times").contains("hunter2"));
    let methods: Vec<_> = server.requests().into_iter().map(|request| request.method).collect();
    assert_eq!(methods, ["GET"; 5]);
    assert!(server.requests()[0].header("authorization").is_some());
}

#[test]
fn changed_bytes_are_named_and_never_stored() {
    let (project, _server) = locked_project(|_, _| response(200, &[], b"other bytes"));
    let stderr = project.imgbuild("make app").fails(1, "cannot fetch `a`");
    assert!(stderr.contains(&sha256(content())) && stderr.contains(&sha256("other bytes")));
    assert!(!project.path(&format!("store/v1/blobs/{}", sha256(content()))).exists());
}

#[test]
fn offline_makes_no_request() {
    let (project, server) = locked_project(|request, _| ranged(request, &content()));
    project.imgbuild("make app --offline").fails(1, "`--offline` is set");
    assert!(server.requests().is_empty());
}

#[test]
fn downloads_run_in_parallel() {
    // No answer comes until three requests are open at once.
    let all_open = Barrier::new(3);
    let server = Server::start(move |request, number| {
        if number >= 3 {
            all_open.wait();
        }
        response(200, &[], request.path.as_bytes())
    });
    let project = Project::new();
    let sources =
        ["a", "b", "c"].map(|name| format!("sources.{name}.url = '{}/{name}'\n", server.url));
    project
        .spec(&format!("{}build.run = 'cat ?/? > /all'", sources.concat()))
        .imgbuild("lock app")
        .succeeds();
    project.sh("rm -rf store; timeout 60 imgbuild make app").succeeds();
    assert_eq!(project.cat("all"), "/a/b/c");
}

#[test]
fn a_host_out_of_reach_stops_the_build_before_any_step_and_all_hosts_are_listed() {
    let project = Project::new();
    let server =
        Server::from_folder(project.write("www/near", "1").write("www/far", "2").path("www"));
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    project.layer(
        "long",
        &format!("sources.near.url = '{}/near'\nbuild.run = 'touch /long'", server.url),
    );
    project
        .spec("layers = ['long']\nsources.far.url = 'https://far.invalid/far'\nbuild.run = 'true'");
    let assert_unreachable = || {
        project.configure(&format!("mirrors.'https://far.invalid' = 'http://{closed}'"));
        let stderr = project.imgbuild("make app").fails(1, &format!("NO ANSWER  {closed}"));
        let expected = [
            server.address(),
            "for far",
            "for near",
            "https_proxy",
            "[mirrors]",
            "imgbuild bundle",
        ];
        assert!(
            expected.iter().all(|text| stderr.contains(text)) && !stderr.contains("long: script"),
            "{stderr}"
        );
    };
    assert_unreachable();
    project.configure(&format!("mirrors.'https://far.invalid' = '{}'", server.url));
    project.sh("imgbuild lock app; rm -r store").succeeds();
    assert_unreachable();
}

#[test]
fn an_sdist_must_have_the_hash_that_its_index_states_in_json_or_in_html() {
    let json: fn(&str) -> String =
        |hash| format!(r#"{{"files":[{{"url":"a-1.tar.gz","hashes":{{"sha256":"{hash}"}}}}]}}"#);
    let html: fn(&str) -> String = |hash| format!("<a href='a-1.tar.gz#sha256={hash}'>a</a>");
    for (content_type, page) in [("application/vnd.pypi.simple.v1+json", json), ("text/html", html)]
    {
        let lock = |stated: &str| {
            let page = page(&sha256(stated));
            let server = Server::start(move |request, _| match request.path.as_str() {
                "/a/" => response(200, &[("Content-Type", content_type)], page.as_bytes()),
                _ => response(200, &[], b"sdist"),
            });
            let project = Project::new();
            project.configure(&format!("mirrors.pypi = '{}'", server.url));
            project.spec("sources.a.pypi = 'a==1'\nbuild.run = 'true'");
            project.imgbuild("lock app").outcome()
        };
        let right = lock("sdist");
        assert_eq!(right.status, 0, "{}", right.stderr);
        assert!(lock("other").stderr.contains("does not match the hash that its index states"));
    }
}
