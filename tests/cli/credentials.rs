//! Tests logins and private CAs, against the real registry with TLS and a password.

use std::path::Path;

use crate::harness::registry::Registry;
use crate::harness::server::{Server, response};
use crate::harness::{Project, Run};

/// `alice:hunter2` in base64.
const RIGHT: &str = "YWxpY2U6aHVudGVyMg==";
/// `alice:wrong` in base64.
const WRONG: &str = "YWxpY2U6d3Jvbmc=";

/// Returns an imgbuild command that finds no logins but those in the project's folder.
fn isolated(project: &Project, arguments: &str) -> std::process::Command {
    let mut command = project.imgbuild(arguments);
    command.env("HOME", &project.root).env("XDG_RUNTIME_DIR", project.path("run"));
    command
        .env_remove("XDG_CONFIG_HOME")
        .env_remove("DOCKER_CONFIG")
        .env_remove("REGISTRY_AUTH_FILE");
    command
}

fn project_trusting(registry: &Registry) -> Project {
    let project = Project::new();
    project.write(
        &format!(".config/containers/certs.d/{}/ca.crt", registry.address),
        registry.folder.read("ca.crt"),
    );
    project
}

fn auths(key: &str, auth: &str) -> String {
    format!(r#""auths": {{"{key}": {{"auth": "{auth}"}}}}"#)
}

#[test]
fn a_private_ca_must_be_known() {
    let registry = Registry::secure();
    let project = Project::new();
    let push = || isolated(&project, &format!("push oci:base {}", registry.docker("app")));
    project.write(".docker/config.json", format!("{{{}}}", auths(&registry.address, RIGHT)));
    push().fails(1, "certificate is not trusted");
    push().env("SSL_CERT_FILE", registry.folder.path("ca.crt")).succeeds();
    project.configure(&format!(
        "registries.'{}'.ca = '{}'",
        registry.address,
        registry.folder.path("ca.crt").display()
    ));
    push().succeeds();
}

#[test]
fn a_machine_with_no_ca_certificates_needs_ssl_cert_file() {
    let registry = Registry::secure();
    let project = project_trusting(&registry);
    project.write(".docker/config.json", format!("{{{}}}", auths(&registry.address, RIGHT)));
    let push = |ca_file: &Path| {
        let mut command = isolated(&project, &format!("push oci:base {}", registry.docker("app")));
        command.env("SSL_CERT_FILE", ca_file).env_remove("SSL_CERT_DIR");
        command
    };
    push(Path::new("/dev/null")).fails(1, "set `SSL_CERT_FILE`");
    push(&registry.folder.path("ca.crt")).succeeds();
}

#[test]
fn the_login_of_every_tool_is_found() {
    let registry = Registry::secure();
    let project = project_trusting(&registry);
    let push = || isolated(&project, &format!("push oci:base {}", registry.docker("team/app")));
    push().fails(1, "log in with");
    for (file, key) in [
        (".docker/config.json", format!("https://{}/v1/", registry.address)),
        (".singularity/docker-config.json", registry.address.clone()),
        (".apptainer/docker-config.json", registry.address.clone()),
        (".config/containers/auth.json", registry.address.clone()),
        ("run/containers/auth.json", format!("{}/team", registry.address)),
    ] {
        project.write(file, format!("{{{}}}", auths(&key, RIGHT)));
        push().succeeds();
        project.write(file, format!("{{{}}}", auths(&key, WRONG)));
        assert!(!push().fails(1, "401").contains(WRONG));
    }
}

#[test]
fn the_helper_for_a_registry_wins_and_its_words_are_never_repeated() {
    let registry = Registry::secure();
    let project = project_trusting(&registry);
    let helper = |name: &str, password: &str, status: u8| {
        let path = format!("bin/docker-credential-{name}");
        let script = format!(
            "#!/bin/sh\nread -r server\necho '{{\"Username\": \"alice\", \"Secret\": \"{password}\"}}'\nexit {status}"
        );
        project.write(&path, script).chmod(&path, 0o755);
    };
    let config = format!(
        r#"{{{}, "credsStore": "general", "credHelpers": {{"{}": "own"}}}}"#,
        auths(&registry.address, WRONG),
        registry.address
    );
    project.write(".docker/config.json", config);
    helper("general", "wrong", 0);
    helper("own", "hunter2", 0);
    isolated(&project, &format!("push oci:base {}", registry.docker("base"))).succeeds();

    project.write("specs/app.toml", format!("base = '{}'", registry.docker("base")));
    let outcome = isolated(&project, "make app").outcome();
    assert!(outcome.status == 0 && !outcome.stderr.contains("hunter2"));
    let search = format!(
        "umoci raw unpack --rootless --image out/app.oci root; ! grep -rq -e hunter2 -e {RIGHT} specs store out root"
    );
    project.sh(&search).succeeds();

    helper("own", "hunter2", 1);
    assert!(
        !isolated(&project, &format!("pull {}", registry.docker("base")))
            .fails(1, "helper")
            .contains("hunter2")
    );
}

#[test]
fn apptainers_variables_go_only_to_the_registry_on_the_command_line() {
    let registry = Registry::start();
    let asking = || {
        registry.behind(|request, forward| match request.header("authorization") {
            _ if request.path.starts_with("/token") => response(200, &[], br#"{"token": "t"}"#),
            Some(_) => forward(),
            None => {
                let realm =
                    format!(r#"Bearer realm="http://{}/token""#, request.header("host").unwrap());
                response(401, &[("WWW-Authenticate", &realm)], b"")
            }
        })
    };
    let has_password = |server: &Server| {
        let password = format!("Basic {RIGHT}");
        server.requests().iter().any(|request| request.header("authorization") == Some(&password))
    };
    let project = Project::new();
    let run = |arguments: &str| {
        isolated(&project, arguments)
            .env("APPTAINER_DOCKER_USERNAME", "alice")
            .env("SINGULARITY_DOCKER_PASSWORD", "hunter2")
            .succeeds();
    };
    let [named, base, cache, mirror, source] = [(); 5].map(|()| asking());
    run(&format!("push oci:base docker://{}/base", named.address()));
    project.write("specs/app.toml", format!("base = 'docker://{}/base'", base.address()));
    run(&format!("make app --cache docker://{}/cache --cache-write", cache.address()));
    run(&format!("push docker://{}/base docker://{}/copy", source.address(), named.address()));
    project.configure(&format!("mirrors.'{}' = '{}'", named.address(), mirror.url));
    run(&format!("pull docker://{}/base", named.address()));

    assert!(has_password(&named));
    for other in [base, cache, mirror, source] {
        assert!(!other.requests().is_empty() && !has_password(&other));
    }
}
