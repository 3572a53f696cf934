//! `path` and `url` sources, as a script finds them.

use crate::harness::server::{Server, response};
use crate::harness::{Project, Run, sha256};

const LIST: &str = "build.run = 'find code | sort | xargs stat -c \"%N %a\" > /seen'";

#[test]
fn a_folder_brings_names_content_links_and_the_executable_bit() {
    let project = Project::new();
    project.sh("mkdir -p code/empty code/.git code/sub; cd code; touch .git/HEAD a.o sub/b.o sub/file tool
        chmod 600 sub/file; chmod 700 tool; ln -s /etc/passwd link").succeeds();
    project
        .spec(&format!("sources.code = {{ path = '../code', exclude = ['*.o'] }}\n{LIST}"))
        .make();
    insta::assert_snapshot!(project.cat("seen"));
}

#[test]
fn a_project_can_be_its_own_source() {
    let project = Project::new();
    project.spec(&format!("sources.code.path = '..'\n{LIST}")).make();
    assert!(project.make().is_empty());
}

#[test]
fn archives_lose_their_one_top_folder_and_other_files_stay_whole() {
    let project = Project::new();
    project.sh("mkdir -p www pack/v1/sub; cd pack; echo text > v1/sub/file; echo text > ../www/'a b.txt'
        tar -cf t v1; cp t ../www/a.tar
        gzip < t | tee ../www/v1.0 > ../www/a.tar.gz; xz < t > ../www/a.tar.xz; busybox bzip2 < t > ../www/a.tar.bz2
        python3 -m zipfile -c ../www/a.zip v1; tar -C v1/sub -czf ../www/flat.tgz file").succeeds();
    let server = Server::from_folder(project.path("www"));
    let nested = ["a.tar", "a.tar.gz", "a.tar.xz", "a.tar.bz2", "a.zip", "v1.0"]
        .map(|name| (name, "sub/file"));
    for (name, inside) in nested.into_iter().chain([("flat.tgz", "file"), ("a b.txt", "a b.txt")]) {
        for source in [format!("url = '{}/{name}'", server.url), format!("path = '../www/{name}'")]
        {
            project
                .spec(&format!("sources.code.{source}\nbuild.run = 'cp \"code/{inside}\" /seen'"))
                .make();
            assert_eq!(project.cat("seen"), "text\n", "{source}");
        }
    }
}

#[test]
fn a_stated_hash_is_checked_and_the_real_one_is_offered() {
    let project = Project::new();
    let server = Server::from_folder(project.write("www/file", "real").path("www"));
    let spec = |hash| {
        format!("sources.code = {{ url = '{}/file', sha256 = '{hash}' }}\n{LIST}", server.url)
    };
    project
        .spec(&spec(sha256("other")))
        .imgbuild("lock app")
        .fails(2, &format!("sha256 = \"{}\"", sha256("real")));
    project.spec(&spec(sha256("real"))).make();
}

#[test]
fn what_git_ignores_is_no_part_of_a_source() {
    let project = Project::new();
    project
        .write(".gitignore", "checkpoints/\r\n*.log\r\n.env\r\n")
        .write("src/.gitignore", "/build\n");
    for path in
        ["main.c", ".env", "build/main.o", "checkpoints/1.pt", "committed.log", "wanted.log"]
    {
        project.write(&format!("src/{path}"), "");
    }
    project.sh("git init -q; git add -f src/committed.log").succeeds();
    project.spec("sources.src = { path = '../src', include = ['wanted.log'] }\nbuild.run = 'cd src; find . -type f | sort > /files'").make();
    assert_eq!(project.cat("files"), "./.gitignore\n./committed.log\n./main.c\n./wanted.log\n");
    project.write("src/checkpoints/2.pt", "more");
    assert_eq!(
        project.imgbuild("make app --locked --json").json()["ran"].as_array().unwrap().len(),
        0
    );
}

#[test]
fn a_gitignore_that_is_not_utf8_still_counts() {
    let project = Project::new();
    let utf16: Vec<u8> = "\u{feff}*.key\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    project.write(".gitignore", b"# donn\xe9es\ndata/\n").write("code/sub/.gitignore", utf16);
    for path in ["data/a", "sub/a.key", "a.key"] {
        project.write(&format!("code/{path}"), "");
    }
    project.sh("git init -q").succeeds();
    project
        .spec("sources.code.path = '../code'\nbuild.run = 'find code -type f | sort > /seen'")
        .make();
    assert_eq!(project.cat("seen"), "code/a.key\ncode/sub/.gitignore\n");

    project
        .write(".git/index", "damaged")
        .imgbuild("make app")
        .fails(1, "git cannot list the files");
}

#[test]
fn what_a_folder_cannot_bring_is_named_and_data_is_taken_whatever_its_extension() {
    let project = Project::new();
    project.spec("").make();
    let pointer =
        format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 1\n", sha256("a"));
    project
        .write("code/model.pt", pointer)
        .write("code/mesh.sif", "data")
        .write("code/repo.bundle", "data");
    project.sh("cp out/app.sif code/image.sif; ln -s ../data code/out-link; ln -s mesh.sif code/in-link").succeeds();
    project.spec("sources.code.path = '../code'\nbuild.run = 'ls code > /seen'");
    let warnings = project.imgbuild("make app --quiet").outcome().stderr;
    for named in
        ["does not bring: `out-link`;", "in place of files: `model.pt`;", "bundles: `image.sif`;"]
    {
        assert_eq!(warnings.matches(named).count(), 1, "{warnings}");
    }
    assert_eq!(project.cat("seen"), "in-link\nmesh.sif\nmodel.pt\nout-link\nrepo.bundle\n");

    project.spec("sources.code = { path = '../code', include = ['image.sif'] }\nbuild.run = 'test -f code/image.sif'").make();
}

#[test]
fn an_edit_behind_a_file_address_is_noticed() {
    let project = Project::new();
    let spec = |keys: &str| {
        let url = format!("file://{}", project.path("data").display());
        project.spec(&format!("sources.a = {{ url = '{url}'{keys} }}\nbuild.run = 'cp a/data /'"))
    };
    spec("").write("data", "old").make();
    project.write("data", "new").imgbuild("make app --locked").fails(2, "the source `a` changed");
    project.make();
    assert_eq!(project.cat("data"), "new");

    spec(&format!(", sha256 = '{}'", sha256("new"))).write("data", "newer");
    project.imgbuild("make app").fails(2, "does not match its `sha256`");
    // A machine without the file builds with what the store has.
    project.sh("rm data; imgbuild make app --locked").succeeds();
}

#[test]
fn a_login_page_is_not_locked_in_place_of_a_file() {
    const FORM: &str = "\n<!-- a -->\n<!DOCTYPE html><input type='password'>";
    let project = Project::new();
    let server = Server::start(|request, _| match request.path.as_str() {
        "/login" => response(200, &[], FORM.as_bytes()),
        "/manual.html" => response(200, &[], b"<html>text</html>"),
        _ => response(302, &[("Location", "/login")], b""),
    });
    let lock = |name: &str, keys: &str| {
        let source = format!("sources.a = {{ url = '{}/{name}'{keys} }}", server.url);
        project.spec(&format!("{source}\nbuild.run = 'true'")).imgbuild("lock app")
    };
    for name in ["a.tar.gz", "weights", "private.html"] {
        lock(name, "").fails(2, "sent a web page in place of the source `a`");
    }
    lock("manual.html", "").succeeds();
    lock("login", &format!(", sha256 = '{}'", sha256(FORM))).succeeds();
}

#[test]
fn a_script_that_was_saved_with_crlf_runs() {
    let project = Project::new();
    project.write("code/a.sh", "cd /\r\necho a > seen\r\n").write("code/table.csv", "a\r\n");
    project.write("code/b.cmd", "#!/bin/sh\r\necho b >> /seen\r\n").chmod("code/b.cmd", 0o755);
    project.spec("sources.code.path = '../code'\nbuild.run = 'cd code; sh a.sh; ./b.cmd; cat table.csv >> /seen'").make();
    assert_eq!(project.cat("seen"), "a\nb\na\r\n");
}

const FILES: &str =
    "sources.src.path = '../src'\nbuild.run = 'cd src; find . -type f | sort > /seen'";

#[test]
fn the_rules_above_a_folder_count_even_if_they_ignore_it_and_without_git() {
    let project = Project::new();
    for path in ["main.c", "sub/b.c", "a.ckpt", ".venv/python"] {
        project.write(&format!("src/{path}"), "");
    }
    for rule in ["", "src/", "/src/*", "src/**", "*", "*\n!*/\n!*.c", "src/*\n!*.c\n!sub"] {
        project.write(".gitignore", format!("{rule}\n*.ckpt\n.venv\n"));
        project.sh("git init -q").succeeds();
        project.spec(FILES).make();
        assert_eq!(project.cat("seen"), "./main.c\n./sub/b.c\n", "{rule}");
        project.sh("rm -rf .git; imgbuild make app --locked").succeeds();
    }
}

#[test]
fn what_only_the_users_own_rules_ignore_is_named() {
    let project = Project::new();
    for path in ["main.c", "mine.yaml", "notes/a", ".DS_Store", "a.o", "tracked.yaml"] {
        project.write(&format!("src/{path}"), "");
    }
    project.sh("git init -q; git add src/tracked.yaml").succeeds();
    project.write(".gitignore", "*.o").write(".git/info/exclude", "notes/");
    project.write("home/.config/git/ignore", "*.yaml\n*.o\n.DS_Store\n");
    let mut make = project.spec(FILES).imgbuild("make app");
    let warnings =
        make.env("HOME", project.path("home")).env_remove("XDG_CONFIG_HOME").outcome().stderr;
    assert!(warnings.contains("your own git settings ignore: `mine.yaml`, `notes`;"), "{warnings}");
    assert_eq!(project.cat("seen"), "./main.c\n./tracked.yaml\n");
}

#[test]
fn logs_and_batch_scripts_are_no_part_of_a_source() {
    let project = Project::new();
    let script = "#!/bin/bash\r\n#SBATCH --time=5\r\n# Written by `imgbuild job`.\r\n";
    project.write("src/submit", script).write("src/job.sh", script);
    for path in ["model.e100", "run", "app.o4711", "app.e4711", "app.o7.1", "app.e7.1", "47.pbs.OU"]
    {
        project.write(&format!("src/{path}"), "");
    }
    project.spec(FILES).imgbuild("make app > src/log.txt 2> src/errors").succeeds();
    assert_eq!(project.cat("seen"), "./model.e100\n./run\n");
    project.imgbuild("make app --locked >> src/log.txt 2>> src/errors").succeeds();
}

#[test]
fn a_failed_download_is_no_bad_input_and_keeps_its_hints() {
    let project = Project::new();
    let server = Server::start(|request, _| {
        response(request.path[1..].parse().unwrap_or(200), &[("Retry-After", "0")], b"")
    });
    for (status, message) in [(429, "hint: "), (403, "~/.netrc"), (404, "404")] {
        project.spec(&format!("sources.code.url = '{}/{status}'\n{LIST}", server.url));
        let error = project.imgbuild("lock app").fails(1, message);
        assert!(error.contains("source `code`") && error.contains("app.toml:2"), "{error}");
    }
}
