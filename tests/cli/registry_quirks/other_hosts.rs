//! No password or token goes to a server that a registry merely points at.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::harness::registry::Registry;
use crate::harness::server::{Request, Server, response};
use crate::harness::{Project, Run};

fn as_alice(project: &Project, arguments: &str) -> Command {
    let mut command = project.imgbuild(arguments);
    command.env("APPTAINER_DOCKER_USERNAME", "alice").env("APPTAINER_DOCKER_PASSWORD", "hunter2");
    command
}

fn basic_challenge() -> Vec<u8> {
    response(401, &[("WWW-Authenticate", "Basic realm=\"test\"")], b"")
}

fn bearer_challenge(request: &Request) -> Vec<u8> {
    let realm = format!(r#"Bearer realm="http://{}/token""#, request.header("host").unwrap());
    response(401, &[("WWW-Authenticate", &realm)], b"")
}

#[track_caller]
fn assert_asked_without_credentials(server: &Server) {
    let requests = server.requests();
    assert!(!requests.is_empty());
    for request in requests {
        assert_eq!(request.header("authorization"), None, "{} {}", request.method, request.path);
    }
}

/// reqwest before 0.13.6 drops the header at the first redirect, and sends it again at the second.
#[test]
fn a_second_redirect_within_the_other_host_brings_no_password_back() {
    let registry = Registry::start();
    let address = registry.address.clone();
    let storage = Server::start(move |request, _| match request.path.strip_prefix("/moved") {
        Some(path) => response(307, &[("Location", path)], b""),
        None => request.forward(&address),
    });
    let moved = format!("{}/moved", storage.url);
    let front = Server::start(move |request, _| match request.header("authorization") {
        Some(_) => response(307, &[("Location", &format!("{moved}{}", request.path))], b""),
        None => basic_challenge(),
    });
    let image = format!("docker://{}/app", front.address());
    as_alice(&Project::new(), &format!("push oci:base {image}")).succeeds();
    as_alice(&Project::empty(), &format!("pull {image}")).succeeds();
    assert_asked_without_credentials(&storage);
}

#[test]
fn only_the_registry_itself_names_a_token_service() {
    let other = Server::start(|request, _| bearer_challenge(request));
    let elsewhere = other.url.clone();
    let front = Server::start(move |request, _| {
        response(307, &[("Location", &format!("{elsewhere}{}", request.path))], b"")
    });
    for command in ["pull", "push oci:base"] {
        as_alice(&Project::new(), &format!("{command} docker://{}/app", front.address()))
            .fails(1, "401");
    }
    assert_asked_without_credentials(&other);
}

#[test]
fn a_refresh_token_follows_no_redirect() {
    let other = Server::start(|_, _| response(200, &[], br#"{"access_token": "t"}"#));
    let elsewhere = other.url.clone();
    let front = Server::start(move |request, _| match request.path.as_str() {
        "/token" => response(307, &[("Location", &elsewhere)], b""),
        _ => bearer_challenge(request),
    });
    let project = Project::empty();
    // An editor has left a byte order mark.
    let login = format!(r#"{{"auths": {{"{}": {{"identitytoken": "secret"}}}}}}"#, front.address());
    project.write("auth.json", format!("\u{feff}{login}"));
    let mut pull = project.imgbuild(&format!("pull docker://{}/app", front.address()));
    pull.env("REGISTRY_AUTH_FILE", project.path("auth.json")).fails(1, "307");
    assert!(other.requests().is_empty());
    pull.env("REGISTRY_AUTH_FILE", &project.root).fails(1, "Is a directory");
}

#[test]
fn the_next_page_of_a_list_gets_no_password_on_another_host() {
    let registry = Registry::start();
    let other = Server::start(|_, _| response(200, &[], br#"{"tags": null}"#));
    let link = format!(r#"<{}/tags>; rel="next""#, other.url);
    let was_linked = AtomicBool::new(false);
    let front = registry.behind(move |request, forward| match request.header("authorization") {
        Some(_) if request.path.ends_with("/tags/list") && !was_linked.swap(true, SeqCst) => {
            response(200, &[("Link", &link)], br#"{"tags": []}"#)
        }
        Some(_) => forward(),
        None => basic_challenge(),
    });
    as_alice(&Project::new(), &format!("push oci:base docker://{}/app", front.address()))
        .succeeds();
    assert_asked_without_credentials(&other);
}
