//! `path` and `url` sources, as a script finds them.

use crate::harness::server::Server;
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
