//! Patches, and `override`, which adds them to a layer that one does not own.

use crate::harness::{Project, Run};

fn patch(file: &str, from: &str, to: &str) -> String {
    format!("--- a/{file}\n+++ b/{file}\n@@ -1 +1 @@\n-{from}\n+{to}\n")
}

#[test]
fn an_override_rebuilds_its_layer_and_what_needs_it() {
    let project = Project::new();
    project.write("layers/low/file", "one\n").write("specs/fix.patch", patch("file", "one", "two"));
    project.layer("low", "sources.s.path = 'low'\nbuild.run = 'cp s/file /low'");
    project
        .layer("top", "needs = ['low']\nbuild.run = 'cp /low /top'")
        .layer("apart", "build.run = 'touch /apart'");
    project
        .write("specs/stock.toml", "base = 'oci:../base'\nlayers = ['top', 'apart']")
        .imgbuild("make stock")
        .succeeds();
    project.write(
        "specs/app.toml",
        "extends = 'stock'\n[override.low]\nsources.s.patches = ['fix.patch']",
    );
    assert_eq!(project.make(), ["low: script", "top: script", "finish"]);
    assert_eq!(project.cat("top"), "two\n");

    let made = project.imgbuild("make app --without apart --name less").succeeds();
    let offline_machine = Project::empty();
    project
        .imgbuild(&format!(
            "bundle app --without apart --name less -o {}",
            offline_machine.path("b.bundle").display()
        ))
        .succeeds();
    assert_eq!(offline_machine.imgbuild("make b.bundle --offline").succeeds(), made);
    project
        .sh("imgbuild shell app --without apart -- test ! -e /apart; imgbuild make app --locked")
        .succeeds();
}

#[test]
fn a_folder_of_patches_from_git_gives_the_same_tree_as_git() {
    let project = Project::new();
    project.sh("export GIT_CONFIG_GLOBAL=/dev/null; git init -q work; cd work; git config user.name a; git config user.email a@example.com
        save() { git add -A; git commit -qm \"$1\"; }
        seq 50 > long; seq 9 > moved; echo x > gone; echo x > tool; printf 'a\\0b' > blob; printf 'a\\r\\nb\\r\\n' > dos; save start
        mkdir ../code; cp * ../code; sed -i '1i drift' ../code/long
        sed -i s/^30$/thirty/ long; mkdir sub; git mv moved sub/moved; rm gone; chmod +x tool; save first
        sed -i s/thirty/THIRTY/ long; printf 'no end' > 'sub/a b'; printf 'c\\0d' > blob; printf 'a\\r\\nc\\r\\n' > dos; touch empty; save second
        git format-patch -q -2 -o ../specs/patches; echo notes > ../specs/patches/README; sed -i '1i drift' long").succeeds();
    project
        .spec("sources.s = { path = '../code', patches = ['patches'] }\nbuild.run = 'cp -a s /s'")
        .make();
    let list =
        "find . -name .git -prune -o -type f -exec stat -c \"%n %a\" {} + -exec md5sum {} + | sort";
    assert_eq!(
        project.imgbuild(&format!("shell app -- sh -c 'cd /s; {list}'")).succeeds(),
        project.sh(&format!("cd work; chmod -R go=rX .; export LC_ALL=C; {list}")).succeeds()
    );
}

#[test]
fn a_patch_that_does_not_apply_says_why_and_what_to_do() {
    let project = Project::new();
    project.write("code/file", "one\n").spec(
        "sources.s = { path = '../code', patches = ['fix.patch'] }\nbuild.run = 'cp s/file /'",
    );
    for (text, cause, remedy) in [
        (
            patch("file", "other", "two"),
            "`file` has other lines than it expects",
            "make it anew against this version",
        ),
        (
            patch("file", "zero", "one"),
            "`file` has this change already",
            "remove it from `patches`",
        ),
        (patch("gone", "one", "two"), "the source has no `gone`", "make it anew"),
        ("notes\n".into(), "it is not a unified diff", "`git diff`"),
    ] {
        let output = project.write("specs/fix.patch", text).imgbuild("make app").fails(1, cause);
        assert!(
            output.contains("the patch `fix.patch` to `s`") && output.contains(remedy),
            "{output}"
        );
    }
    let saved_on_windows = format!("\u{feff}{}", patch("file", "one", "two").replace('\n', "\r\n"));
    for text in
        [saved_on_windows, patch("file", "one", "two").replace(" a/", " ").replace(" b/", " ")]
    {
        project.write("specs/fix.patch", text).make();
        assert_eq!(project.cat("file"), "two\n");
    }
}

#[test]
fn plain_diffs_reach_the_files_that_they_name() {
    let project = Project::new();
    project.spec(
        "sources.s = { path = '../code', patches = ['fix.patch'] }\nbuild.run = 'cp -a s /s'",
    );
    project.sh("mkdir -p code/sub; echo one | tee code/file > code/sub/file; cp -r code new; echo two > new/sub/file; echo new > new/sub/new").succeeds();
    for make in
        ["diff -ruN code new", "diff -ruN code new | sed -E 's,^(---|\\+\\+\\+) [a-z]*/,\\1 ,'"]
    {
        project.sh(&format!("{make} > specs/fix.patch || true")).succeeds();
        project.make();
        assert_eq!(
            ["s/file", "s/sub/file", "s/sub/new"].map(|path| project.cat(path)),
            ["one\n", "two\n", "new\n"]
        );
    }
}

#[test]
fn paths_that_exist_at_two_depths_are_stripped_as_git_does() {
    let project = Project::new();
    project.spec("sources.s = { path = '../code', patches = ['fix.patch'] }\nbuild.run = 'cat s/file s/b/file > /seen'");
    project.write("code/b/file", "one\n");
    let plain = patch("file", "one", "two").replace(" a/", " b/");
    for (text, top, expected) in [
        (&patch("file", "one", "two"), "one\n", "two\none\n"),
        (&plain, "one\n", "two\none\n"),
        (&plain, "other\n", "other\ntwo\n"),
    ] {
        project.write("code/file", top).write("specs/fix.patch", text).make();
        assert_eq!(project.cat("seen"), expected);
    }
}
