//! Nothing is done twice, and `plan` says what will be done and why.

use std::os::unix::fs::MetadataExt;

use crate::harness::{Project, Run, remove};

/// `top` needs `low`. `apart` needs neither.
fn three_layers() -> Project {
    let project = Project::new();
    project.spec("layers = ['top', 'apart']");
    project.layer("low", "build.run = 'echo 1 > /low'");
    project.layer("top", "needs = ['low']\nbuild.run = 'cp /low /top'");
    project.layer("apart", "build.run = 'touch /apart'");
    project.make();
    project
}

#[test]
fn a_second_make_runs_and_writes_nothing() {
    let project = three_layers();
    let stamps = || {
        project.sh("find out store/v1/blobs specs -type f -printf '%p %i %C@\n' | sort").succeeds()
    };
    let before = stamps();
    assert!(project.make().is_empty());
    assert_eq!(stamps(), before);
}

#[test]
fn an_edit_runs_its_layer_and_what_needs_it() {
    let project = three_layers();
    project.layer("low", "build.run = 'echo 2 > /low'");
    insta::assert_snapshot!(project.imgbuild("plan app").succeeds());
    assert_eq!(project.make(), ["low: script", "top: script", "finish"]);
    assert_eq!(project.cat("top"), "2\n");
}

#[test]
fn an_edit_with_the_same_output_stops_there() {
    let project = three_layers();
    project.layer("low", "build.run = 'echo 1 | cat > /low'");
    assert_eq!(project.make(), ["low: script", "finish"]);
}

#[test]
fn descriptions_names_and_jobs_are_in_no_key() {
    let project = three_layers();
    project
        .spec("layers = ['top', 'aside']")
        .layer("aside", "description = 'x'\nbuild.run = 'touch /apart'");
    assert_eq!(
        project.imgbuild("make app --jobs 7 --json").json()["ran"],
        serde_json::json!(["finish"])
    );
}

#[test]
fn plan_names_each_kind_of_change() {
    let project = Project::new();
    let layer = "vars.v = '1'\nsources.code.path = 'code'\nbuild.run = 'echo $v > /v'";
    project.spec("layers = ['a']").layer("a", layer).layer("b", "build.run = 'touch /b'");
    project.write("layers/code/file", "1").make();
    project.layer("a", &format!("needs = ['b']\n{layer}")).write("layers/code/file", "2");
    insta::assert_snapshot!(project.imgbuild("plan app --set v=2").succeeds());
}

#[test]
fn variants_share_the_steps_that_are_not_told_the_target() {
    let project = Project::new();
    project.spec("layers = ['shared']\ngpus = ['gfx90a']\nbuild = { per_gpu = true, run = 'echo $GPU_TARGET > /t' }");
    project.layer("shared", "build.run = 'test -z \"$GPU_TARGET\" && touch /shared'").make();
    let made = project.imgbuild("make app --gpu A100 --json").json();
    assert_eq!(made["ran"], serde_json::json!(["spec: script", "finish"]));
    assert_eq!(made["images"][0]["sif"]["path"], "out/app-sm_80.sif");
}

#[test]
fn a_lost_or_damaged_file_is_made_again() {
    let project = three_layers();
    let first = project.imgbuild("make app").succeeds();
    for damage in [
        "printf damaged | dd of=out/app.sif bs=1 seek=40000 conv=notrunc",
        "rm -rf out",
        "rm -f store/v1/indexes/* out/app.sif",
        "rm -f store/v1/blobs/*",
        "for result in store/v1/results/*; do rm -f $result; echo '{' > $result; done",
    ] {
        project.sh(damage).succeeds();
        assert_eq!(project.imgbuild("make app").succeeds(), first, "{damage}");
        let sif = std::fs::read(project.path("out/app.sif")).unwrap();
        assert!(first.contains(&crate::harness::sha256(sif)), "{damage}");
    }
}

#[test]
fn a_step_sees_the_same_files_from_the_store_as_just_built() {
    let project = Project::new().with_unprivileged_user();
    project.layer("low", "build.run = '''
        mkdir -p /d/closed; cd /d; echo 1 > closed/f; seq 99999 > big; ln big hard; cp big twin; ln -s big link
        mkfifo fifo; chmod 4751 big; chmod 0 closed/f closed; touch -d 2001-01-01 twin; rm /bin/vi'''");
    let spec = |round| {
        format!("layers = ['low']\nbuild.run = '''# {round}
        find /d /bin | sort | xargs stat -c '%n %A %u %Y %h' | grep -v ' d' > /seen; cat /d/closed/f >> /seen'''")
    };
    project.spec(&spec(0)).make();
    let just_built = project.cat("seen");
    assert!(
        just_built.contains("/d/hard -rwsr-x--x 0 315619200 1") && !just_built.contains("/bin/vi ")
    );

    // A cleaner of temporary folders takes single files, and a reboot takes them all.
    project.sh("rm scratch/*/*/v1/*/*/trees/*/d/twin").succeeds();
    assert_eq!(project.spec(&spec(1)).make(), ["spec: script", "finish"]);
    remove(&project.path("scratch"));
    assert_eq!(project.spec(&spec(2)).make(), ["spec: script", "finish"]);
    assert_eq!(project.cat("seen"), just_built);
}

#[test]
fn independent_steps_run_side_by_side() {
    let project = Project::new();
    // Each waits for the other's sandbox to exist, which only the host can see.
    let waiting = |name| {
        format!("build.run = 'touch /build/{name}; until [ -e /build/go ]; do sleep 0.05; done'")
    };
    project.spec("layers = ['a', 'b']").layer("a", &waiting("a")).layer("b", &waiting("b"));
    let script = "timeout 60 imgbuild make app --jobs 2 & work='scratch/*/*/v1/*/*/work/*/build'
        until ls $work/a $work/b 2>/dev/null; do kill -0 $!; sleep 0.05; done
        for folder in $work; do touch $folder/go; done; wait $!";
    project.sh(script).succeeds();
}

#[test]
fn builders_on_one_store_run_a_step_once() {
    let project = Project::new();
    project.spec("build.run = 'head -c 99 /dev/urandom > /random; sleep 0.3'");
    let all = project.sh("for n in 1 2 3 4; do imgbuild make app -o out$n --json > $n.json & done; wait; cat ?.json").succeeds();
    assert_eq!(all.matches("spec: script").count(), 1);
    let manifests = (1..=4).map(|n| project.read(&format!("out{n}/app.oci/index.json")));
    assert_eq!(manifests.collect::<std::collections::BTreeSet<_>>().len(), 1);
}

#[test]
fn a_layout_holds_only_the_current_image() {
    let project = three_layers();
    project.layer("low", "build.run = 'echo 2 > /low'").make();
    let layers =
        project.imgbuild("inspect out/app.oci --json").json()["layers"].as_array().unwrap().len();
    let blobs: Vec<_> =
        std::fs::read_dir(project.path("out/app.oci/blobs/sha256")).unwrap().collect();
    assert_eq!(blobs.len(), layers + 2);
    assert!(blobs.into_iter().all(|blob| blob.unwrap().metadata().unwrap().size() > 0));
}

#[test]
fn a_script_is_judged_again_when_its_layer_supplies_another_package() {
    let project = Project::new();
    let info = "/usr/lib/python3.11/site-packages/torch-1.dist-info";
    project.layer("low", &format!("build.run = 'mkdir -p {info}; touch {info}/RECORD'"));
    project.spec("build_needs = ['swap']\nbuild.run = 'true'");
    let make = |supply: &str| {
        let layer =
            format!("needs = ['low']\nsupplies = ['pypi:{supply}']\nbuild.run = 'rm -r {info}'");
        project.layer("swap", &layer).imgbuild("make app --json")
    };
    make("torch==2").succeeds();
    assert_eq!(make("torch==3").json()["ran"], serde_json::json!(["finish"]));
    make("other==3").fails(1, "replaced or removed the Python package torch");
}
