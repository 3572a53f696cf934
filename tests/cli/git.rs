//! Git sources, from repositories that the real git makes.

use crate::harness::server::{Server, ranged, response};
use crate::harness::{Project, Run, sha256};

const GIT: &str =
    "export GIT_CONFIG_GLOBAL=/dev/null GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@example.com
    export GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@example.com
    save() { git add -A; git commit -qm \"$1\"; }\n";

/// A project with the repository `top`, whose tag `v1` has a submodule with a submodule.
fn repositories() -> Project {
    let project = Project::new();
    project.sh(&format!("{GIT}
        for name in leaf mid top; do git init -qb main $name; echo $name > $name/file; done
        add() {{ git -c protocol.file.allow=always submodule -q add ../$1 'deps/a b'; }}
        cd leaf; save one; cd ../mid; add leaf; save one; cd ../top; add mid
        printf '#!/bin/sh' > tool; chmod +x tool; ln -s file link; echo 'file export-ignore eol=crlf' > .gitattributes
        save one; git tag -am one v1; git rev-parse HEAD > ../first; echo newer > file; save two")).succeeds();
    project
}

fn with_source(project: &Project, keys: &str) {
    project.spec(&format!("sources.s = {{ {keys} }}\nbuild.run = 'cp -a s /s'"));
}

#[test]
fn a_tag_a_commit_and_a_short_commit_give_one_tree_with_its_submodules() {
    let project = repositories();
    let commit = project.read("first");
    for (number, rev) in ["v1", commit.trim(), &commit[..8]].into_iter().enumerate() {
        with_source(&project, &format!("git = '../top', rev = '{rev}'"));
        assert_eq!(project.make().contains(&"spec: script".into()), number == 0);
        assert!(project.read("specs/app.lock").contains(commit.trim()));
    }
    assert!(project.read("specs/app.lock").contains("\"deps/a b/deps/a b\" = "));
    let seen = project
        .imgbuild(
            "shell app -- sh -c 'cd /s; ./tool; cat link deps/*/file deps/*/deps/*/file; ls -A'",
        )
        .succeeds();
    assert_eq!(seen, "top\nmid\nleaf\n.gitattributes\n.gitmodules\ndeps\nfile\nlink\ntool\n");

    with_source(&project, "git = '../top', rev = 'v1', submodules = false");
    project.make();
    assert!(project.has("/s/deps/a b") && !project.has("/s/deps/a b/file"));
}

#[test]
fn a_branch_stays_at_its_locked_commit_until_it_is_updated() {
    let project = repositories();
    with_source(&project, "git = '../top', rev = 'main'");
    project.make();
    let image = project.digest_of("out/app.sif");
    project.sh(&format!("{GIT} cd top; echo newest > file; save three; cd ..; imgbuild bundle app; rm -r store out")).succeeds();
    project.make();
    assert_eq!(project.digest_of("out/app.sif"), image);
    project
        .sh("rm -r store out; mv top away; imgbuild make app.bundle --offline; mv away top")
        .succeeds();
    assert_eq!(project.digest_of("out/app.sif"), image);

    assert!(project.imgbuild("lock app --update s").succeeds().starts_with("changed  source  s  "));
    project.make();
    assert_eq!(project.cat("s/file"), "newest\n");
}

#[test]
fn a_forge_is_reached_through_its_mirror() {
    let project = repositories();
    project.sh("for name in leaf mid top; do git clone -q --bare $name www/$name; git -C www/$name update-server-info; done").succeeds();
    let www = project.path("www");
    let server = Server::start(move |request, _| {
        let file = std::fs::read(www.join(request.path[1..].split('?').next().unwrap()));
        file.map_or_else(|_| response(404, &[], b""), |content| ranged(request, &content))
    });
    project.configure(&format!("mirrors.'https://forge.invalid/team' = '{}'", server.url));
    with_source(&project, "git = 'https://forge.invalid/team/top', rev = 'v1'");
    project.imgbuild("make app --offline").fails(1, "`--offline` is set");
    project.make();
    assert_eq!(project.cat("s/deps/a b/file"), "mid\n");
    assert!(!project.read("specs/app.lock").contains(&server.url));
}

#[test]
fn what_is_not_there_is_named_with_what_to_write() {
    let project = repositories();
    for (keys, status, message) in [
        ("git = '../top', rev = 'mian'", 2, "such as `rev = \"main\"`"),
        (
            "git = '../top', rev = '0123456789012345678901234567890123456789'",
            2,
            "has no revision `0123",
        ),
        ("git = '../top'", 2, "name a tag, a branch or a commit"),
        ("git = '../top', rev = '--upload-pack=false'", 2, "is not a tag, a branch or a commit"),
        ("git = '../none', rev = 'main'", 1, "check its address"),
    ] {
        with_source(&project, keys);
        project.imgbuild("make app").fails(status, message);
    }
}

#[test]
fn one_relative_path_in_two_folders_names_two_repositories() {
    let project = Project::new();
    project
        .sh(&format!(
            "{GIT} for folder in layers specs; do
        git init -qb main $folder/repo; (cd $folder/repo; echo $folder > file; save one); done"
        ))
        .succeeds();
    let source = "sources.s = { git = 'repo', rev = 'main' }";
    project.layer("a", &format!("{source}\nbuild.run = 'cp s/file /first'"));
    project.spec(&format!("layers = ['a']\n{source}\nbuild.run = 'cp s/file /second'")).make();
    assert_eq!([project.cat("first"), project.cat("second")], ["layers\n", "specs\n"]);
    // Now both are looked up in the lock.
    assert!(project.make().is_empty());
}

#[test]
fn a_link_keeps_its_target_and_what_a_commit_lacks_is_named() {
    let project = Project::new();
    let pointer =
        format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 1\n", sha256("a"));
    project.write("top/model.pt", pointer);
    project
        .sh(&format!(
            "{GIT} cd top; git init -qb main; ln -s a//b/./c odd; ln -s ../data away; save one"
        ))
        .succeeds();
    project.spec(
        "sources.s = { git = '../top', rev = 'main' }\nbuild.run = 'readlink s/odd > /target'",
    );
    let warnings = project.imgbuild("make app").outcome().stderr;
    assert!(warnings.contains(": `away`;") && warnings.contains(": `model.pt`;"), "{warnings}");
    assert_eq!(project.cat("target"), "a//b/./c\n");
    project.sh("rm -r store; imgbuild make app --locked").succeeds();
}

#[test]
fn a_broken_list_of_submodules_is_an_error() {
    let project = repositories();
    project.sh(&format!("{GIT} cd top; git update-index --cacheinfo 100644,$(echo '[broken' | git hash-object -w --stdin),.gitmodules
        tree=$(git write-tree); git branch broken $(git commit-tree -m broken $tree)")).succeeds();
    with_source(&project, "git = '../top', rev = 'broken'");
    project.imgbuild("lock app").fails(1, "its `.gitmodules` cannot be read");
}

#[test]
fn a_lock_from_when_links_were_tidied_still_builds() {
    // Earlier releases locked this digest for a commit of just this link.
    const TIDIED: &str = "72c995b28f2cb329ec4a8d3d1b1f299faf050517a47bb80d96fcb6080e729d13";
    let project = Project::new();
    project
        .sh(&format!("{GIT} git init -qb main top; cd top; ln -s a//b/./c odd; save one"))
        .succeeds();
    project.spec(
        "sources.s = { git = '../top', rev = 'main' }\nbuild.run = 'readlink s/odd > /target'",
    );
    project
        .sh(&format!(
            "imgbuild lock app; rm -r store
        sed -i '/git:/s/size = .*/size = 1536, digest = \"sha256:{TIDIED}\" }},/' specs/app.lock
        imgbuild make app --locked"
        ))
        .succeeds();
    assert_eq!(project.cat("target"), "a/b/c\n");
}
