//! No secret reaches a file that imgbuild writes, a message that it prints, or a registry.

use std::io::Read;
use std::path::Path;
use std::sync::{Arc, Mutex};

use base64::Engine;
use memchr::memmem;

use crate::harness::registry::Registry;
use crate::harness::server::{Request, Server, response};
use crate::harness::{Project, Run, peers, sha256};

/// Every planted secret has this in it.
const MARK: &str = "plantedmark";

/// `alice:plantedmark` as a request's header has it.
fn encoded_login() -> String {
    base64::prelude::BASE64_STANDARD.encode(format!("alice:{MARK}"))
}

/// Searches `bytes`, and every gzip and zstd stream in them, however deep.
fn has_mark(bytes: &[u8]) -> bool {
    let inflates_to_mark = |decoder: &mut dyn Read| {
        let mut inflated = Vec::new();
        // What follows a stream is no part of it, and ends the reading with an error.
        decoder.read_to_end(&mut inflated).ok();
        has_mark(&inflated)
    };
    [MARK, &encoded_login()].iter().any(|mark| memmem::find(bytes, mark.as_bytes()).is_some())
        || memmem::find_iter(bytes, b"\x1f\x8b\x08")
            .any(|at| inflates_to_mark(&mut flate2::read::GzDecoder::new(&bytes[at..])))
        || memmem::find_iter(bytes, b"\x28\xb5\x2f\xfd")
            .any(|at| inflates_to_mark(&mut zstd::Decoder::new(&bytes[at..]).unwrap()))
}

fn has_mark_under(path: &Path) -> bool {
    if path.is_symlink() {
        has_mark(path.read_link().unwrap().as_os_str().as_encoded_bytes())
    } else if path.is_dir() {
        path.read_dir().unwrap().any(|entry| has_mark_under(&entry.unwrap().path()))
    } else {
        has_mark(&std::fs::read(path).unwrap())
    }
}

/// Makes, bundles and pushes `app`. Returns the places that have the mark.
fn places_with_mark(project: &Project) -> Vec<&'static str> {
    let registry = Registry::start();
    let sent = Arc::<Mutex<Vec<u8>>>::default();
    let log = sent.clone();
    let proxy = registry.behind(move |request, forward| {
        let head = format!("{} {:?}", request.path, request.headers);
        log.lock().unwrap().extend([head.as_bytes(), &request.body].concat());
        forward()
    });
    let script = format!(
        "exec 2>&1; imgbuild make app; imgbuild bundle app; imgbuild inspect out/app.sif --json
        imgbuild push app docker://{}/app",
        proxy.address()
    );
    let mut commands = project.sh(&script);
    commands.env("NETRC", project.path("logins")).env("INDEX_TOKEN", MARK).env("HF_TOKEN", MARK);
    let printed = commands.succeeds();
    let unpacked = project.path("unpacked");
    peers::unsquashfs(&project.path("out/app.sif"), &["-q", "-d", unpacked.to_str().unwrap()])
        .succeeds();

    let places = [
        ("messages", has_mark(printed.as_bytes())),
        ("lock", has_mark_under(&project.path("specs/app.lock"))),
        ("store", has_mark_under(&project.path("store"))),
        ("out", has_mark_under(&project.path("out"))),
        ("SIF", has_mark_under(&unpacked)),
        ("bundle", has_mark_under(&project.path("app.bundle"))),
        ("requests", has_mark(&sent.lock().unwrap())),
        ("registry", has_mark_under(&registry.folder.path("data"))),
    ];
    places.into_iter().filter_map(|(place, is_found)| is_found.then_some(place)).collect()
}

/// Serves the project's `www` to a request that has the mark in its login, its path or its query.
fn private_server(project: &Project) -> Server {
    let www = project.path("www");
    Server::start(move |request, _| {
        let login = request.header("authorization").unwrap_or_default();
        if !has_mark(format!("{} {login}", request.path).as_bytes()) {
            return response(401, &[("WWW-Authenticate", "Basic realm=\"a\"")], b"");
        }
        let path = www.join(request.path.split('?').next().unwrap()[1..].replace(MARK, "."));
        let file = std::fs::read(path.join("index.html")).or_else(|_| std::fs::read(path));
        file.map_or_else(|_| response(404, &[], b""), |content| response(200, &[], &content))
    })
}

#[test]
fn no_planted_secret_is_in_any_byte_that_is_written_or_sent() {
    let project = Project::new();
    project.write(".gitignore", ".venv/\ncheckpoints/\n*.secret\n");
    for path in [
        "code/.env",
        "code/.env.local",
        "code/.venv/pip.conf",
        "code/checkpoints/1.pt",
        "code/deploy/.aws/credentials",
        "code/deploy/id_ed25519",
        "layers/tool/.env",
        "layers/tool/key.secret",
        "layers/unnamed/notes",
        "specs/.env",
        "checkout/.env",
    ] {
        project.write(path, MARK);
    }
    for path in ["code/file", "layers/tool/file", "checkout/file", "www/file", "top/file"] {
        project.write(path, "public\n");
    }
    project.write(
        "www/simple/lib/index.html",
        format!("<a href='../../lib-1.tar.gz?token={MARK}'>a</a>"),
    );
    project
        .sh("git init -q; ln -s ../checkout layers/src; tar -czf www/lib-1.tar.gz top
        cd top; git init -qb main; git add file; git -c user.name=a -c user.email=a@example.com commit -qm a
        git clone -q --bare . ../www/top; git -C ../www/top update-server-info")
        .succeeds();

    let server = private_server(&project);
    let (url, address) = (&server.url, server.address());
    let by_name = url.replace("127.0.0.1", "localhost");
    project.write("logins", format!("machine localhost login alice password {MARK}"));
    project.configure(&format!(
        "[mirrors]
        'https://login.invalid' = 'http://alice:{MARK}@{address}'
        'https://query.invalid' = '{url}?private_token={MARK}'
        'https://path.invalid' = '{url}/${{INDEX_TOKEN}}'
        pypi = '{url}/public'"
    ));
    project.sh("cp config.toml code").succeeds();
    project.layer(
        "tool",
        &format!(
            "repos.private.pypi = 'https://path.invalid/simple'
            build.run = 'cp -a /build /opt/all; cat /build/*/file > /files; env'
            [sources]
            code = {{ path = '../code', include = ['deploy/*'] }}
            beside.path = 'tool'
            linked.path = 'src'
            login.url = 'https://login.invalid/file'
            query.url = 'https://query.invalid/file?ref=main'
            netrc.url = '{by_name}/file'
            sdist.pypi = 'lib==1'
            git = {{ git = 'https://login.invalid/top', rev = 'main' }}"
        ),
    );
    project.spec("layers = ['tool']");

    assert_eq!(places_with_mark(&project), [""; 0]);
    assert_eq!(project.cat("files"), "public\n".repeat(8));
}

#[test]
fn the_search_finds_a_secret_that_include_names() {
    let project = Project::new();
    project.write("code/.gitignore", ".env").write("code/.env", format!("A={MARK}\n").repeat(50));
    project.spec(
        "sources.code = { path = '../code', include = ['.env'] }\nbuild.run = 'cp code/.env /'",
    );
    assert_eq!(
        places_with_mark(&project),
        ["store", "out", "SIF", "bundle", "requests", "registry"]
    );
    // Only the search inside compressed data has found it there.
    project.sh(&format!("grep -r {MARK} out")).fails(1, "");
}

#[test]
fn a_checkout_that_is_linked_among_the_layers_is_not_carried() {
    let project = Project::new();
    project
        .write("checkout/main.c", "")
        .write("layers/tool/build.sh", "")
        .write("layers/tool/.env", "");
    project.sh("ln -s ../checkout layers/src").succeeds();
    project.layer(
        "tool",
        "sources = { a.path = 'src', b.path = 'tool' }\nbuild.run = 'cp a/main.c /'",
    );
    let made = project.spec("layers = ['tool']").imgbuild("make app").outcome();
    assert!(
        made.stderr.contains("`b` leaves out files for credentials: `.env`"),
        "{}",
        made.stderr
    );
    let paths = project.paths();
    let carried =
        paths.iter().filter_map(|path| path.strip_prefix("/usr/share/imgbuild/recipe/layers/"));
    assert_eq!(carried.collect::<Vec<_>>(), ["tool", "tool/build.sh", "tool.toml"]);

    let bundled = project
        .sh("imgbuild bundle app >&2; rm -r checkout out; imgbuild make app.bundle")
        .succeeds();
    assert_eq!(bundled, made.stdout);
}

#[test]
fn a_recipe_or_a_variable_with_a_credential_is_refused_and_not_repeated() {
    let project = Project::new();
    let source = |keys: &str| format!("sources.a = {{ {keys} }}\nbuild.run = 'true'");
    let wheel = "https://a.invalid/a-1-py3-none-any.whl";
    let random = "x7Kq2mZp9RtB4vNc";
    let hex = &sha256(MARK)[..40];
    let known = format!("ghp_{random}{random}");
    project.write("specs/requirements.txt", format!("{wheel}?X-Amz-Signature={MARK}"));
    project.write("specs/site.toml", format!("env.API_TOKEN = '{MARK}'"));
    for (spec, arguments) in [
        (source(&format!("url = 'https://a.invalid/a?private_token={MARK}'")), String::new()),
        (
            source(&format!("git = 'https://{MARK}-{random}@a.invalid/a', rev = 'v1'")),
            String::new(),
        ),
        (source(&format!("git = 'ssh://me:{MARK}@a.invalid/a', rev = 'v1'")), String::new()),
        (format!("pypi = ['a @ {wheel}?token={MARK}']"), String::new()),
        ("requirements = 'requirements.txt'".into(), String::new()),
        ("site = './site.toml'".into(), String::new()),
        (format!("repos.a.pypi = 'https://a.invalid/{random}/simple'"), String::new()),
        (format!("when.rocm.repos.a.pypi = 'https://a.invalid/{random}/simple'"), String::new()),
        (format!("channels = ['https://a.invalid/t/{MARK}/lab']"), String::new()),
        (format!("env.HF_TOKEN = '{MARK}'"), String::new()),
        (format!("when.rocm.labels.api-key = '{MARK}'"), String::new()),
        (format!("# {known}"), String::new()),
        (format!("# WANDB_API_KEY={hex}"), String::new()),
        (format!("build.run = 'export WANDB_API_KEY={hex}'"), String::new()),
        (format!("cmd = ['jupyter', '--NotebookApp.token={MARK}']"), String::new()),
        (format!("cmd = ['serve', '--api-key', '{random}']"), String::new()),
        ("vars.a = ''\ncmd = ['serve', '--token={{a}}']".into(), format!("--set a={MARK}")),
        (format!("env.WANDB_KEY = '{hex}'"), String::new()),
        (format!("# -----BEGIN PRIVATE KEY-----\n# {random}{random}"), String::new()),
        ("vars.token = ''\nenv.A = '{{token}}'".into(), format!("--set token={MARK}")),
        ("vars.a = ''\nenv.A = '{{a}}'".into(), format!("--set a={known}")),
        ("vars.a = ''\nenv.A = '{{a}}'".into(), format!("--set a=https://me:{MARK}@a.invalid")),
        ("vars.a = ''\nenv.PASSWORD = '{{a}}'".into(), format!("--set a={MARK}")),
        (
            format!("vars.a = ''\n{}", source("url = 'https://a.invalid/a?token={{a}}'")),
            format!("--set a={MARK}"),
        ),
    ] {
        project.spec(&spec);
        let error =
            project.imgbuild(&format!("make app --offline {arguments}")).fails(2, "`~/.netrc`");
        assert!(!error.contains(MARK) && !error.contains(random), "{error}");
    }
    assert!(!project.path("specs/app.lock").exists() && !project.path("out").exists());
}

#[test]
fn a_failed_download_does_not_show_the_token_of_its_mirror() {
    let project = Project::new();
    let server = Server::start(|_, _| response(403, &[], b""));
    project.configure(&format!("mirrors.'https://a.invalid' = '{}/${{A_TOKEN}}'", server.url));
    for keys in ["url = 'https://a.invalid/a'", "git = 'https://a.invalid/a', rev = 'v1'"] {
        project.spec(&format!("sources.a = {{ {keys} }}\nbuild.run = 'true'"));
        let error = project.imgbuild("lock app").env("A_TOKEN", MARK).outcome().stderr;
        assert!(
            error.contains("403") && error.contains("netrc") && !error.contains(MARK),
            "{error}"
        );
    }
    assert!(server.requests().iter().all(|request| request.path.contains(MARK)));
    project.imgbuild("lock app").fails(2, "needs the variable `A_TOKEN`");
}

#[test]
fn a_login_does_not_follow_a_redirect_to_another_host() {
    let project = Project::new();
    let other = Server::start(|_, _| response(200, &[], b"content"));
    let target = other.url.clone();
    let first = Server::start(move |_, _| response(302, &[("Location", &target)], b""));
    let url = first.url.replace("127.0.0.1", "localhost");
    project.write(
        "logins",
        format!("machine localhost login alice password {MARK}\ndefault login a password b"),
    );
    project.spec(&format!(
        "sources = {{ a.url = '{url}/a', b.url = '{}/b' }}\nbuild.run = 'true'",
        other.url
    ));
    project.imgbuild("lock app").env("NETRC", project.path("logins")).succeeds();
    let has_login = |request: &Request| request.header("authorization").is_some();
    assert_eq!(first.requests().iter().map(has_login).collect::<Vec<_>>(), [true]);
    assert_eq!(other.requests().iter().map(has_login).collect::<Vec<_>>(), [false, false]);
}

#[test]
fn keys_and_settings_with_credentials_are_withheld_but_tracked_fixtures_are_not() {
    let project = Project::new();
    let key = format!("-----BEGIN ENCRYPTED SIGSTORE PRIVATE KEY-----\r\n{MARK}\r\n");
    let token = format!("ghp_{}", "x7Kq2mZp9RtB4vNc".repeat(2));
    for (path, content) in [
        ("cosign.key", key.clone()),
        ("deploy_key", key.clone()),
        ("id_dsa", MARK.into()),
        ("prod.env", format!("DB_PASSWORD={MARK}")),
        (".env-local", format!("export A={token}")),
        (".npmrc", format!("//a.invalid/:_authToken={MARK}")),
        (".docker/config.json", format!(r#"{{"auths":{{"a":{{"auth":"{}"}}}}}}"#, encoded_login())),
        (".huggingface/token", token.clone()),
        (".streamlit/secrets.toml", format!("github = '{token}'")),
        ("config.toml", format!("[db]\npassword = \"{MARK}\"")),
        ("tests/server.key", key.clone()),
        ("plain/.npmrc", "//a.invalid/:_authToken=${NPM_TOKEN}".into()),
        ("plain/config.toml", "pad_token = 'eos'\npassword = '' # none\nkey = 'name'".into()),
        ("plain/cosign.pub", "-----BEGIN PUBLIC KEY-----".into()),
        ("plain/train.env", "MAX_TOKEN=512".into()),
    ] {
        project.write(&format!("code/{path}"), content);
    }
    project.sh("git init -q; git add code").succeeds();
    project.write("code/tests/mine.pem", &key);
    project.spec("sources.code.path = '../code'\nbuild.run = 'find code -type f | sort > /seen'");
    let warnings = project.imgbuild("make app").outcome().stderr;
    assert!(warnings.contains("files for credentials: `.docker/config.json`"), "{warnings}");
    assert_eq!(
        project.cat("seen"),
        "code/plain/.npmrc\ncode/plain/config.toml\ncode/plain/cosign.pub\ncode/plain/train.env\n\
         code/tests/server.key\n"
    );
    project.sh("rm -rf .git code/tests/mine.pem; imgbuild make app --locked").succeeds();
    project
        .spec("sources.code = { path = '../code', include = ['deploy_key'] }\nbuild.run = 'test -f code/deploy_key'")
        .make();
}

#[test]
fn a_recipe_that_only_looks_as_if_it_had_secrets_is_built() {
    let project = Project::new();
    project
        .sh("git init -qb main top; cd top; touch file; git add file
        git -c user.name=a -c user.email=a@example.com commit -qm a
        git clone -q --bare . ../www/top; git -C ../www/top update-server-info")
        .succeeds();
    let www = project.path("www");
    let server = Server::start(move |request, _| {
        let file = std::fs::read(www.join(&request.path.split('?').next().unwrap()[1..]));
        file.map_or_else(|_| response(404, &[], b""), |content| response(200, &[], &content))
    });
    project.spec(&format!(
        r#"# https://example.com/t/pep-668-2021/10302
        vars.eos_token = ''
        env = {{ EOS = '{{{{eos_token}}}}', BYTES_PER_TOKEN = '2', GOOGLE_APPLICATION_CREDENTIALS = 'key.json' }}
        sources.a = {{ git = 'http://alice@{}/top', rev = 'main' }}
        build.run = "! grep 'BEGIN PRIVATE KEY-----' a/file; cp a/file /""#,
        server.address()
    ));
    let shown =
        project.imgbuild("shell app --set eos_token=EOS -- sh -c 'ls /file; echo $EOS'").succeeds();
    assert_eq!(shown, "/file\nEOS\n");
}
