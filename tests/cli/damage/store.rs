//! Damaged downloads, layers, results, layouts, shared caches and bundles.

use super::{Fault, Made, STAMP, check_layout, name};
use crate::harness::registry::Registry;
use crate::harness::{Project, Run, sha256};

const FLIPS: [Fault; 2] = [Fault::FlipBit, Fault::Rot];

#[test]
fn a_damaged_download_is_fetched_again() {
    let made = Made::new();
    let warning = format!("{}` is damaged", made.download().display());
    for fault in FLIPS {
        let requests = made.server.requests().len();
        fault.apply(&made.download());
        made.project.sh("rm store/v1/results/*").succeeds();
        let stderr = made.assert_makes_the_right_image("");
        assert!(stderr.contains(&warning), "{fault:?}: {stderr}");
        assert_eq!(made.server.requests().len(), requests + 1);

        fault.apply(&made.download());
        made.project.imgbuild("bundle app --offline").fails(1, &warning);
        made.project.imgbuild("bundle app").succeeds();
    }
}

#[test]
fn a_stated_digest_is_not_locked_with_the_size_of_a_download_that_is_cut_short() {
    let made = Made::new();
    let hex = made.project.digest_of("www/file");
    let spec = format!("{}\nsources.s.sha256 = '{hex}'", made.project.read("specs/app.toml"));
    Fault::CutShort.apply(&made.download());
    made.project
        .write("specs/app.toml", spec)
        .sh("rm specs/app.lock store/v1/results/*")
        .succeeds();
    made.project.make();
    assert!(made.project.cat("data").starts_with("60000\n"));
}

#[test]
fn verify_does_not_reproduce_what_was_made_of_a_damaged_download() {
    let made = Made::new();
    // Another store builds from the wrong bytes, and its result is put under the right key.
    let wrong = Project::new();
    wrong.spec("build.run = 'seq 60000 | sed s/30000/30001/ | tac > /data'").make();
    let result = |project: &Project, layer: &str| {
        project.path(project.sh(&format!("grep -l {layer} store/v1/results/*")).succeeds().trim())
    };
    let manifest = wrong.sh("skopeo inspect --raw oci:out/app.oci").json();
    let from = result(&wrong, manifest["layers"][1]["digest"].as_str().unwrap());
    let to = result(&made.project, name(&made.layer()));
    let blobs = wrong.path("store/v1/blobs/.");
    let plant = format!(
        "cp -f {} {}; cp -rf {} store/v1/blobs",
        from.display(),
        to.display(),
        blobs.display()
    );
    made.project.sh(&plant).succeeds();
    let mut download = made.project.read("www/file").replace("30000", "30001").into_bytes();
    *download.last_mut().unwrap() ^= 1;
    std::fs::remove_file(made.download()).unwrap();
    std::fs::write(made.download(), &download).unwrap();
    // This flips the last byte back, and hides all that was done.
    Fault::Rot.apply_at(&made.download(), download.len() as u64 - 1, 0);

    let outcome = made.project.imgbuild("verify app").outcome();
    assert!(outcome.status == 1 && outcome.stdout.contains("/data"), "{}", outcome.stdout);
}

#[test]
fn a_damaged_layer_is_built_or_fetched_again_and_never_sent() {
    let made = Made::new();
    let layer = made.layer();
    for fault in FLIPS {
        // A registry that had the blob would mount it, and nothing would be read.
        let registry = Registry::start();
        let proxy = registry.watched();
        let address = format!("docker://{}/app", proxy.address());
        let push = || made.project.imgbuild(&format!("push app {address}"));
        fault.apply(&layer);
        let before = proxy.requests().len();
        push().fails(1, &format!("{}` is damaged", name(&layer)));
        let size = usize::try_from(layer.metadata().unwrap().len()).unwrap();
        assert!(proxy.requests()[before..].iter().all(|request| request.length != size));

        made.assert_makes_the_right_image("");
        fault.apply(&layer);
        made.assert_makes_the_right_image("");
        push().succeeds();

        fault.apply(&layer);
        let pull = format!("imgbuild pull {address} -o new.sif; cmp new.sif right.sif; rm new.sif");
        made.project.sh(&pull).succeeds();
        // The layout still links to the damaged file, and the store has a sound one.
        let empty = Registry::start();
        made.project.imgbuild(&format!("push app {}", empty.docker("again"))).succeeds();
        made.assert_makes_the_right_image("");
    }
}

#[test]
fn a_stored_sif_that_is_damaged_is_pulled_again() {
    let made = Made::new();
    let registry = Registry::start();
    let address = format!("oras://{}/app:1", registry.address);
    let pull = format!("imgbuild pull {address} -o new.sif; cmp new.sif right.sif; rm new.sif");
    made.project.sh(&format!("imgbuild push app {address}; {pull}")).succeeds();
    for fault in FLIPS {
        fault.apply(&made.blob(&made.project.digest_of("right.sif")));
        made.project.sh(&pull).succeeds();
    }
}

#[test]
fn a_sif_that_differs_from_what_was_written_is_not_pushed() {
    let made = Made::new();
    let registry = Registry::start();
    // The file cannot change and keep its ctime, so its note changes, and loses its checksum.
    let sif = made.project.digest_of("right.sif");
    let zeros = "0".repeat(64);
    let damage = format!(
        "note=$(grep -l {sif} store/v1/notes/*); head -c -32 $note | sed s/{sif}/{zeros}/ > note; mv -f note $note"
    );
    made.project.sh(&damage).succeeds();
    let push = format!("push app oras://{}/app:1", registry.address);
    made.project.imgbuild(&push).fails(1, "app.sif` is damaged");
}

#[test]
fn a_new_layout_gets_no_damage_that_a_sif_would_not_show() {
    let made = Made::new();
    // The header of a gzip member is not copied into a SIF.
    Fault::Rot.apply_at(&made.layer(), 4, 0);
    made.project
        .sh(&format!("imgbuild make app -o new; {}", check_layout("new/app.oci")))
        .succeeds();
}

#[test]
fn an_edit_hashes_no_blob_that_is_unchanged() {
    let made = Made::new();
    let compare = format!(
        "for blob in store/v1/blobs/*; do stat -c '{STAMP}' $blob | cmp - ${{blob/blobs/verified}}; done"
    );
    made.project.sh(&format!("{compare}; imgbuild make app -o other; {compare}")).succeeds();
    // Only a hash would find this, and would then empty the record.
    let layer = made.layer();
    Fault::Rot.apply_at(&layer, 4, 0);
    let spec = format!("description = 'edited'\n{}", made.project.read("specs/app.toml"));
    assert_eq!(made.project.write("specs/app.toml", spec).make(), ["finish"]);
    assert_ne!(made.project.read(&format!("store/v1/verified/{}", name(&layer))), "");
    // A store of an earlier release has no records.
    made.project.sh("rm -r store/v1/verified").succeeds();
    assert_eq!(made.project.make(), ["spec: script"]);
}

#[test]
fn a_result_or_a_note_that_is_wrong_and_still_parses_is_not_believed() {
    let made = Made::new();
    let sif = made.project.digest_of("right.sif");
    let zeros = "0".repeat(64);
    for damage in [
        format!("sed -i s/{sif}/{zeros}/ $(grep -l {sif} store/v1/notes/*)"),
        "sed -i 's/\"is_whole\":false/\"is_whole\":true/' store/v1/results/*".into(),
    ] {
        let remade = made.project.sh(&format!("{damage}; imgbuild make app")).succeeds();
        assert_eq!(remade, made.printed, "{damage}");
    }
}

#[test]
fn a_layouts_damaged_copy_on_another_file_system_is_refused_and_replaced() {
    let made = Made::new();
    let elsewhere = tempfile::tempdir_in("/dev/shm").unwrap();
    let make = format!("make app --format oci -o {}", elsewhere.path().display());
    made.project.imgbuild(&make).succeeds();
    let layer = made.layer();
    let layout = elsewhere.path().join("app.oci");
    let copy = layout.join("blobs/sha256").join(name(&layer));
    Fault::FlipBit.apply(&copy);
    Project::empty()
        .imgbuild(&format!("pull oci:{}", layout.display()))
        .fails(1, copy.to_str().unwrap());
    made.project.imgbuild(&make).succeeds();
    assert_eq!(sha256(std::fs::read(copy).unwrap()), name(&layer));

    Fault::CutShort.apply(&layout.join("index.json"));
    made.project.imgbuild(&make).fails(1, "app.oci/index.json");
}

#[test]
fn a_shared_cache_gets_no_damaged_blob_and_is_mended_by_the_next_writer() {
    let made = Made::new();
    let layer = made.layer();
    let cached = made.project.path("cache/v1/blobs").join(name(&layer));
    let is_sound = || sha256(std::fs::read(&cached).unwrap()) == name(&layer);
    for fault in FLIPS {
        fault.apply(&layer);
        made.project.sh("rm -rf cache; imgbuild make app --cache cache --cache-write").succeeds();
        assert!(is_sound(), "{fault:?}");

        fault.apply(&cached);
        made.project.sh("rm -r store").succeeds();
        made.assert_makes_the_right_image("--cache cache --cache-write");
        assert!(is_sound(), "{fault:?}");
    }
}

#[test]
fn a_bundle_mends_an_offline_store_and_is_refused_if_a_recipe_in_it_is_damaged() {
    let made = Made::new();
    made.project.sh("imgbuild bundle app; rm store/v1/results/* out/app.sif").succeeds();
    Fault::Rot.apply(&made.download());
    made.project.sh("imgbuild make app.bundle --offline; cmp out/app.sif right.sif").succeeds();

    let found = made.project.sh("grep -abo 'tac s/file > /data' app.bundle | tail -1").succeeds();
    let script: u64 = found.split(':').next().unwrap().parse().unwrap();
    Fault::FlipBit.apply_at(&made.project.path("app.bundle"), script + 17, 1);
    made.project.imgbuild("make app.bundle --offline").fails(2, "`app.bundle`: it is damaged");
}
