//! A SIF that something has written to since `make`.

use crate::harness::missing_feature::MissingFeature;
use crate::harness::registry::Registry;
use crate::harness::{Project, Run};

const FLIP: &str = "printf damage | dd of=out/app.sif bs=1 seek=500000 conv=notrunc";

#[test]
fn a_damaged_sif_is_made_again_or_refused() {
    let project = Project::with_word("");
    let registry = Registry::start();
    let to = format!("oras://{}/app", registry.address);
    project.make();
    let right = project.digest_of("out/app.sif");
    for (damage, command) in [
        (FLIP, "run app --dry-run"),
        (FLIP, "job app --site ours"),
        // This wipes the table of the SIF's objects.
        ("dd if=/dev/zero of=out/app.sif bs=4096 seek=1 count=2 conv=notrunc", "run app --dry-run"),
        ("truncate -s 40000 out/app.sif", "run app --dry-run"),
    ] {
        project.sh(damage).succeeds();
        project.imgbuild(command).fails(0, "which has changed since it was written");
        assert_eq!(project.digest_of("out/app.sif"), right);
    }

    // With its time restored, the file shows its damage only to those who hash it.
    project.sh(&format!("cp -p out/app.sif old; {FLIP}; touch -r old out/app.sif")).succeeds();
    assert_eq!(project.imgbuild("run app --dry-run").outcome().stderr, "");
    project.sh("rm -r store/v1/notes").succeeds();
    for command in
        [&format!("push app {to}"), &format!("push out/app.sif {to}"), "job app --site ours"]
    {
        project.imgbuild(command).fails(1, "app.sif` is damaged");
    }
    project
        .sh("touch out/app.sif; SLURM_JOB_ID=3 imgbuild run app --dry-run")
        .fails(1, "app.sif` is damaged");

    let pulled = FLIP.replace("out/app", "pulled");
    project
        .sh(&format!("imgbuild pull base -o pulled.sif; {pulled}; imgbuild push pulled.sif {to}"))
        .fails(1, "pulled.sif` is damaged");
}

#[test]
fn a_sif_that_was_only_touched_is_hashed_once() {
    let project = Project::with_word("");
    project.make();
    let run = "imgbuild run app --dry-run 2>&1 > /dev/null";
    let script = format!(
        "touch out/app.sif; {run}; cp -p out/app.sif old; {FLIP} status=none; touch -r old out/app.sif; {run}"
    );
    assert_eq!(project.sh(&script).succeeds(), "");
}

#[test]
fn a_sif_with_an_overlay_is_run_pinned_and_pushed_as_it_is() {
    let project = Project::with_word("");
    let registry = Registry::start();
    project.make();
    project.sh("apptainer overlay create --size 64 out/app.sif").succeeds();
    let theirs = project.digest_of("out/app.sif");
    project.imgbuild("run app --dry-run").succeeds();
    assert!(project.imgbuild("job app --site ours").succeeds().contains(&theirs));
    project.imgbuild(&format!("push app oras://{}/app", registry.address)).succeeds();
    assert_eq!(project.digest_of("out/app.sif"), theirs);
}

#[test]
fn make_and_job_in_turn_keep_one_file() {
    let project = Project::with_word("");
    let round = |before: &str| {
        let script = format!(
            "{before} imgbuild make app > /dev/null; imgbuild job app --site ours > /dev/null
            stat -c '%i %h' out/app.sif; ls out/.imgbuild/jobs | wc -l"
        );
        project.sh(&script).succeeds()
    };
    let first = round("");
    assert!(first.ends_with(" 2\n1\n"), "{first}");
    assert_eq!(round(""), first);
    assert!(round("rm out/app.sif;").ends_with(" 2\n1\n"));
}

#[test]
fn a_job_stops_if_its_image_was_written_to_through_the_link() {
    let project = Project::with_word("");
    project.program("sbcast", r#"cp "$2" "$3""#);
    project.program("srun", r#"while [[ $1 == -* ]]; do shift; done; exec "$@""#);
    let job = "imgbuild job app --site ours -- cat /word > job.sh";
    let submit = || project.sh("SLURM_JOB_ID=5 bash job.sh");
    project
        .sh(&format!("{job}; imgbuild make app --set x=1; cp out/app-x-1.sif out/app.sif"))
        .succeeds();
    submit().fails(1, "is no longer the image that this script was written for");
    project.sh(job).succeeds();
    assert_eq!(submit().succeeds(), "old\n");
}

#[test]
fn with_no_locks_a_make_waits_for_a_live_writer_and_not_for_a_dead_one() {
    let project = Project::with_word("");
    project.make();
    let script = "touch out/.imgbuild/app.busy said; cp out/app.oci/index.json before
        imgbuild make app 2> said & make=$!
        until grep -q 'Waiting for another command' said; do kill -0 $make; sleep 0.05; done
        cmp before out/app.oci/index.json
        touch -d '2 minutes ago' out/.imgbuild/app.busy; wait $make
        test ! -e out/.imgbuild/app.busy";
    MissingFeature::Locks.simulate(|| project.set_word("new").sh(script).succeeds());
    assert_eq!(project.cat("word"), "new\n");
}

#[test]
fn run_and_diff_name_a_file_that_they_cannot_read() {
    let project = Project::with_word("");
    // The only data block of each file system comes straight after its superblock.
    let script = "for file in etc/environment var/lib/dpkg/status; do
            rm -rf root; mkdir -p root/$(dirname $file); seq 5000 > root/$file
            image=$(basename $file).sqsh; mksquashfs root $image -no-fragments
            printf damage | dd of=$image bs=1 seek=96 conv=notrunc
        done";
    project.sh(script).succeeds();
    project
        .imgbuild("run environment.sqsh --dry-run")
        .fails(0, "`/etc/environment` in `environment.sqsh` cannot be read");
    let said = project.imgbuild("diff status.sqsh base").outcome().stderr;
    assert!(said.contains("`/var/lib/dpkg/status` in `status.sqsh` cannot be read"), "{said}");
}
