//! A public index never stands in for a private one.

use crate::harness::Run;
use crate::harness::server::{Request, Server, response};
use crate::stacks::indexes::{Indexes, PYTHON_LOCK};

/// `alice:hunter2` as a request's header has it.
const LOGIN: &str = "Basic YWxpY2U6aHVudGVyMg==";

/// The public index has a higher version of the private package `inner`, which `outer` requires.
fn indexes() -> Indexes {
    let indexes = Indexes::new();
    indexes.add("main", "outer", "1.0", &["inner"]);
    indexes.add("main", "inner", "9.0", &[]);
    indexes.add("lab", "inner", "1.0", &[]);
    indexes
}

/// Puts a server in front of the indexes, which gives the answer of `refusal` if there is one.
fn guarded(
    indexes: &Indexes,
    refusal: impl Fn(&Request) -> Option<Vec<u8>> + Send + Sync + 'static,
) -> Server {
    let address = indexes.server.address().to_owned();
    Server::start(move |request, _| refusal(request).unwrap_or_else(|| request.forward(&address)))
}

#[test]
fn an_index_with_credentials_wins_for_what_it_has() {
    let indexes = indexes();
    let project = &indexes.project;
    let lab = guarded(&indexes, |request| {
        (request.header("authorization") != Some(LOGIN)).then(|| response(401, &[], b""))
    });
    let (public, settings) = (&indexes.server.url, project.read("config.toml"));
    let by_name = lab.url.replace("127.0.0.1", "localhost");
    let mirror =
        format!("mirrors.'https://lab.invalid' = 'http://alice:hunter2@{}'", lab.address());
    project.write("config.toml", format!("{settings}\n{mirror}"));
    project.write("logins", "machine localhost login alice password hunter2");
    indexes.spec("requirements = 'requirements.txt'");
    for options in [
        "--extra-index-url https://lab.invalid/lab".into(),
        format!("--index-url {public}/main\n--extra-index-url {by_name}/lab"),
        "--find-links https://lab.invalid/lab/inner/".into(),
    ] {
        project.write("specs/requirements.txt", format!("{options}\nouter"));
        project.write("specs/app.lock", &*PYTHON_LOCK);
        project.imgbuild("lock app").env("NETRC", project.path("logins")).succeeds();
        assert_eq!(project.locked_versions("inner"), ["1.0"], "{options}");
        assert!(!project.read("specs/app.lock").contains("hunter2"));
    }
}

#[test]
fn an_index_that_refuses_access_is_an_error() {
    let indexes = indexes();
    let form = b"<html><form><input type=\"password\"></form></html>";
    for (status, page) in [(401, &b""[..]), (403, b""), (200, form)] {
        let lab = guarded(&indexes, move |_| {
            Some(response(status, &[("Content-Type", "text/html")], page))
        });
        for package in ["inner", "only-in-lab"] {
            let spec = format!("pypi = ['{package}']\nrepos.lab.pypi = '{}/lab'", lab.url);
            indexes.spec(&spec).imgbuild("lock app").fails(1, "the index `lab` refuses access");
        }
    }
    assert!(indexes.project.locked_versions("inner").is_empty());
}

#[test]
fn a_public_object_store_may_answer_403_for_what_it_lacks() {
    let indexes = indexes();
    indexes.project.write("www/lab/index.html", "<a href='inner/'>inner</a>");
    let lab = guarded(&indexes, |request| {
        request.path.contains("outer").then(|| response(403, &[], b""))
    });
    let spec = format!("pypi = ['outer']\nrepos.lab.pypi = '{}/lab'", lab.url);
    indexes.spec(&spec).imgbuild("lock app").succeeds();
    assert_eq!(indexes.project.locked_versions("inner"), ["9.0"]);
}

#[test]
fn the_tokens_of_an_index_and_of_a_wheel_stay_out_of_the_image() {
    let indexes = indexes();
    indexes.add("forge", "direct", "3.0", &[]);
    let address = indexes.server.address().to_owned();
    let lab = Server::start(move |request, _| {
        let path = request
            .path
            .strip_prefix("/hunter2")
            .or_else(|| request.path.strip_suffix("?token=hunter2"));
        let Some(path) = path else { return response(401, &[], b"") };
        Request { path: path.into(), ..request.clone() }.forward(&address)
    });
    let project = indexes.spec(
        "pypi = ['outer', 'https://forge.invalid/files/forge/direct-3.0-py3-none-any.whl']
        repos.lab.pypi = 'https://lab.invalid/lab'",
    );
    let mirrors = format!(
        "mirrors.'https://lab.invalid' = '{0}/${{TOKEN}}'\nmirrors.'https://forge.invalid' = '{0}?token=${{TOKEN}}'",
        lab.url
    );
    project.write("config.toml", format!("{}\n{mirrors}", project.read("config.toml")));
    let script = "inner; direct; cd /opt/env/lib/python3.11/site-packages
        grep -rl hunter2 /usr/share/imgbuild inner* direct* || test $? = 1";
    let outcome = project
        .imgbuild(&format!("shell app -- sh -ec '{script}'"))
        .env("TOKEN", "hunter2")
        .outcome();
    assert_eq!(
        (outcome.status, &*outcome.stdout),
        (0, "1.0 lab\n3.0 forge\n"),
        "{}",
        outcome.stderr
    );
    assert!(!outcome.stderr.contains("hunter2"));
}

#[test]
fn an_extra_index_of_the_machine_is_not_passed_over_in_silence() {
    let indexes = indexes();
    let project = indexes.spec("pypi = ['outer']");
    let url = |index| format!("http://alice:hunter2@{}/{index}", indexes.server.address());
    let conf = format!("[global]\r\nextra-index-url =\r\n  /a\r\n  {}\r\ntimeout = 5", url("lab"));
    project.write("pip.conf", conf);
    for (variable, value) in [
        ("PIP_EXTRA_INDEX_URL", url("lab")),
        ("UV_EXTRA_INDEX_URL", url("lab")),
        ("UV_INDEX", format!("lab={}", url("lab"))),
        ("PIP_CONFIG_FILE", "pip.conf".into()),
    ] {
        let error = project
            .imgbuild("lock app")
            .env(variable, value)
            .fails(2, "`inner` would come from PyPI");
        assert!(!error.contains("hunter2"), "{error}");
    }

    // A wheelhouse for everyone stops nothing, and neither does a private copy of PyPI.
    project.sh("cp -r www/main www/copy").succeeds();
    let harmless = format!("{}/lab {}", indexes.server.url, url("copy"));
    let locked = project.imgbuild("lock app").env("PIP_EXTRA_INDEX_URL", harmless).outcome();
    assert!(locked.stderr.contains("extra index in `PIP_EXTRA_INDEX_URL`"), "{}", locked.stderr);
    assert_eq!(project.locked_versions("inner"), ["9.0"]);

    indexes.spec(&format!("pypi = ['inner==1.0']\nrepos.lab.pypi = '{}/lab'", indexes.server.url));
    let locked = project.imgbuild("lock app").env("PIP_EXTRA_INDEX_URL", url("lab")).outcome();
    assert!(locked.status == 0 && !locked.stderr.contains("extra index"), "{}", locked.stderr);
}

#[test]
fn an_index_that_answers_404_to_everything_is_reported() {
    let indexes = indexes();
    let lab = Server::start(|_, _| response(404, &[], b""));
    let url = lab.url.replace("127.0.0.1", "localhost");
    let project = indexes.spec(&format!("pypi = ['outer']\nrepos.lab.pypi = '{url}'"));
    project.write("logins", "machine localhost login alice password expired");
    let message = "the index `lab` has no page at its address";
    project.imgbuild("lock app").env("NETRC", project.path("logins")).fails(1, message);
    let public = project.imgbuild("lock app").outcome();
    assert!(public.status == 0 && public.stderr.contains(message), "{}", public.stderr);
}
