//! `cache info`, `gc` and `check`, and a store that a group shares.

use crate::harness::{Project, Run, is_root};

const AGE_EVERYTHING: &str = "find store -type f -exec touch -d '40 days ago' {} +";

fn two_specs() -> Project {
    let project = Project::new();
    project.spec("build.run = 'seq 100000 > /numbers'").make();
    project
        .write("specs/other.toml", "base = 'oci:../base'\nbuild.run = 'seq 2 900000 > /numbers'");
    project.imgbuild("make other").succeeds();
    project
}

fn store_size(project: &Project) -> u64 {
    project.imgbuild("cache info --json").json()["size"].as_u64().unwrap()
}

fn steps_to_run(project: &Project, spec: &str) -> usize {
    project.imgbuild(&format!("make {spec} --json")).json()["ran"].as_array().unwrap().len()
}

#[test]
fn gc_by_age_keeps_what_was_used_however_long_ago_it_was_made() {
    let project = two_specs();
    let sizes =
        project.sh("find store/v1/*/ -type f -not -path '*/uses/*' -printf '%s\n'").succeeds();
    let before = store_size(&project);
    assert_eq!(before, sizes.lines().map(|size| size.parse::<u64>().unwrap()).sum::<u64>());
    project.sh(&format!("{AGE_EVERYTHING}; imgbuild make app; imgbuild cache check")).succeeds();

    let dry_run = project.imgbuild("cache gc --dry-run --json").json();
    assert_eq!(store_size(&project), before);
    assert_eq!(project.imgbuild("cache gc --older-than 6w --json").json()["removed"]["files"], 0);
    assert_eq!(project.imgbuild("cache gc --json").json()["removed"], dry_run["removed"]);
    assert_eq!(dry_run["kept"]["size"], store_size(&project));
    assert_eq!(["app", "other"].map(|spec| steps_to_run(&project, spec)), [0, 2]);
    for unclear in ["soon", "6m"] {
        project.imgbuild(&format!("cache gc --older-than {unclear}")).fails(2, "such as `12h`");
    }
}

#[test]
fn a_temporary_file_of_another_node_stays_for_as_long_as_a_job_may_run() {
    let left = Project::new()
        .spec("")
        .sh("imgbuild make app > /dev/null; cd store/v1/partial
        touch -d '1 hour ago' .imgbuild-draft-a@$(uname -n) .imgbuild-draft-b@elsewhere
        touch -d '8 days ago' .imgbuild-draft-c@elsewhere; imgbuild cache gc > /dev/null; ls -A")
        .succeeds();
    assert_eq!(left, ".imgbuild-draft-b@elsewhere\n");
}

#[test]
fn gc_by_size_takes_the_longest_unused_first() {
    let project = two_specs();
    project.make();
    let limit = store_size(&project) - 1_800_000;
    project.imgbuild(&format!("cache gc --max-size {limit}")).succeeds();
    assert!(store_size(&project) <= limit);
    assert_eq!(steps_to_run(&project, "app"), 0);
    assert_ne!(steps_to_run(&project, "other"), 0);

    project.imgbuild("cache gc --older-than 0").succeeds();
    assert_eq!(
        project.sh("find store scratch -type f -size +0 -not -name CACHEDIR.TAG").succeeds(),
        ""
    );
}

#[test]
fn gc_leaves_what_a_running_build_uses() {
    let project = two_specs();
    project.layer("low", "build.run = 'seq 3 99999 > /low'");
    project.spec("layers = ['low']\nbuild.run = 'touch waits; until [ -e go ]; do sleep 0.05; done; cp /low /high'");
    project
        .sh("timeout 60 imgbuild make app & build='scratch/*/*/v1/*/*/builds/*/build'
        until waits=$(ls $build/waits 2> /dev/null); do kill -0 $!; sleep 0.05; done
        imgbuild cache gc --max-size 0 > said 2>&1; touch ${waits%waits}go; wait $!")
        .succeeds();
    let output = project.read("said");
    assert!(
        output.contains("running commands use them") && output.contains("Left the scratch"),
        "{output}"
    );
    assert_eq!(["app", "other"].map(|spec| steps_to_run(&project, spec)), [0, 2]);
}

#[test]
fn check_drops_each_kind_of_damage_and_make_mends_it() {
    let project = Project::new();
    let made = project.spec("build.run = 'seq 900000 > /numbers'").imgbuild("make app").succeeds();
    assert!(project.imgbuild("cache check").succeeds().contains("nothing is damaged"));
    for (folder, offset) in [("blobs", 500_000), ("indexes", 99), ("results", 0)] {
        let damage = format!(
            "file=$(ls -S store/v1/{folder}/* | head -1); chmod u+w $file
            printf '\\1\\2\\3' | dd of=$file bs=1 seek={offset} conv=notrunc; echo $file"
        );
        let file = project.sh(&damage).succeeds();
        let checked = project.imgbuild("cache check").outcome();
        assert!(checked.status == 1 && checked.stdout.contains(file.trim()), "{}", checked.stdout);
        assert_eq!(checked.stdout.matches("Dropped").count(), 1);
        assert_eq!(project.imgbuild("make app").succeeds(), made, "{folder}");
        project.sh("imgbuild cache check; cd out/app.oci/blobs/sha256; for file in *; do echo $file $file; done | sha256sum -c").succeeds();
    }
}

#[test]
fn a_group_shares_a_store_whatever_its_members_umasks() {
    assert!(is_root(), "this test needs root, to be two users");
    let project = Project::new().with_unprivileged_user();
    project
        .spec("layers = ['a']\nbuild.run = 'cp /a /b'")
        .layer("a", "build.run = 'seq 9999 > /a'");
    project
        .sh_as_current_user(
            "chmod -R a+rwX .; install -d -m 2770 -g 777 store; install -d -m 1777 scratch",
        )
        .succeeds();
    let member = |user: u32, arguments: &str| {
        let as_member = format!("setpriv --reuid {user} --regid {user} --groups 777");
        project
            .sh_as_current_user(&format!(
                "umask 077; {as_member} ./imgbuild {arguments} --json; chmod a+r specs/*"
            ))
            .json()
    };
    member(54_001, "make app -o one");
    assert_eq!(member(54_002, "make app -o two")["ran"], serde_json::json!([]));
    // The same step again, over the other's log, lock and notes.
    project.sh_as_current_user("rm store/v1/results/*").succeeds();
    assert_eq!(member(54_002, "make app -o two")["cached"], 1);
    member(54_001, "cache check");
    assert_eq!(project.sh_as_current_user("find store -perm /007").succeeds(), "");
    assert_eq!(member(54_001, "cache gc --older-than 0")["kept"]["files"], 0);
}

#[test]
fn an_index_that_is_damaged_or_has_no_checksum_is_made_again_on_use() {
    let project = Project::new();
    let made = project.spec("build.run = 'seq 900000 > /numbers'").imgbuild("make app").succeeds();
    for damage in ["truncate -s -32 $file", "sed -i s/numbers/letters/ $file"] {
        project
            .sh(&format!(
                "rm -r out; for file in store/v1/indexes/*; do chmod u+w $file; {damage}; done"
            ))
            .succeeds();
        assert_eq!(project.imgbuild("make app").succeeds(), made, "{damage}");
    }
}

#[test]
fn only_a_real_gc_takes_what_an_earlier_boot_left() {
    let project = Project::new();
    project.spec("").make();
    project.sh("cd scratch/*/*/v1/*; mkdir earlier; seq 2000000 > earlier/file").succeeds();
    let is_there = || !project.sh("find scratch -name earlier").succeeds().is_empty();
    let size = project.imgbuild("cache info --json").json()["scratch_size"].as_u64().unwrap();
    let dry_run = project.imgbuild("cache gc --dry-run --json").json()["scratch_freed"].clone();
    assert!(is_there() && size > 14_000_000 && dry_run.as_u64().unwrap() > 14_000_000);
    assert_eq!(project.imgbuild("cache gc --json").json()["scratch_freed"], dry_run);
    assert!(!is_there());
}

#[test]
fn reading_a_store_as_a_cache_counts_as_a_use() {
    let project = two_specs();
    let through_cache = |spec: &str| {
        let make =
            format!("rm -rf own; IMGBUILD_STORE=own imgbuild make {spec} --cache store --json");
        project.sh(&make).json()["ran"].as_array().unwrap().len()
    };
    project.sh(AGE_EVERYTHING).succeeds();
    assert_eq!(through_cache("app"), 0);
    project.imgbuild("cache gc").succeeds();
    assert_eq!(["app", "other"].map(through_cache), [0, 2]);
}
