//! Anyone's image becomes the tree that the OCI specification gives, and stays inside its root.

use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, json};
use tar::EntryType;

use crate::harness::peers::{self, assert_same_tree};
use crate::harness::{Project, Run, sha256};

#[derive(Clone, Debug)]
struct TarEntry {
    path: String,
    kind: EntryType,
    mode: u32,
    link: String,
    size: usize,
    owner: u64,
}

fn tar_entry(path: &str, kind: EntryType, link: &str) -> TarEntry {
    TarEntry {
        path: path.into(),
        kind,
        mode: 0o755,
        link: link.into(),
        size: usize::from(kind.is_file()),
        owner: 0,
    }
}

fn tar(entries: &[TarEntry]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (number, entry) in entries.iter().enumerate() {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..entry.path.len()].copy_from_slice(entry.path.as_bytes());
        header.set_link_name_literal(&entry.link).unwrap();
        header.set_entry_type(entry.kind);
        header.set_mode(entry.mode);
        header.set_uid(entry.owner);
        header.set_gid(entry.owner / 6);
        header.set_mtime(1_000_000 + number as u64);
        header.set_size(entry.size as u64);
        header.set_cksum();
        let text = sha256(format!("{entries:?} {number}"));
        tar.append(&header, &text.bytes().cycle().take(entry.size).collect::<Vec<_>>()[..])
            .unwrap();
    }
    tar.into_inner().unwrap()
}

fn add_blob(project: &Project, media_type: &str, bytes: &[u8]) -> Value {
    project.write(&format!("image/blobs/sha256/{}", sha256(bytes)), bytes);
    json!({ "mediaType": format!("application/vnd.{media_type}"), "digest": format!("sha256:{}", sha256(bytes)), "size": bytes.len() })
}

fn write_index(project: &Project, mut entry: Value) {
    entry["annotations"] = json!({ "org.opencontainers.image.ref.name": "latest" });
    project
        .write("image/index.json", json!({ "schemaVersion": 2, "manifests": [entry] }).to_string());
    project.write("image/oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
}

/// Writes the layout `image/`, and returns its manifest's descriptor.
fn write_image(project: &Project, layers: &[Vec<TarEntry>]) -> Value {
    let tars: Vec<_> = layers.iter().map(|entries| tar(entries)).collect();
    let diff_ids: Vec<_> = tars.iter().map(|tar| format!("sha256:{}", sha256(tar))).collect();
    let config = json!({ "architecture": "amd64", "os": "linux", "rootfs": { "type": "layers", "diff_ids": diff_ids } });
    let gzip = |tar: &Vec<u8>| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(tar).unwrap();
        add_blob(project, "oci.image.layer.v1.tar+gzip", &encoder.finish().unwrap())
    };
    let manifest = json!({
        "schemaVersion": 2,
        "config": add_blob(project, "oci.image.config.v1+json", config.to_string().as_bytes()),
        "layers": tars.iter().map(gzip).collect::<Vec<_>>(),
    });
    let descriptor =
        add_blob(project, "oci.image.manifest.v1+json", manifest.to_string().as_bytes());
    write_index(project, descriptor.clone());
    descriptor
}

fn any_entry() -> impl Strategy<Value = TarEntry> {
    let path = || "[abc](/[ab]){0,2}";
    let mode = prop::sample::select(vec![0o755, 0o644, 0o700, 0, 0o4711, 0o1777]);
    let size = prop::sample::select(vec![0, 1, 700, 131_072, 300_000]);
    let kind = prop_oneof![
        4 => (path(), size).prop_map(|(path, size)| TarEntry { size, ..tar_entry(&path, EntryType::Regular, "") }),
        4 => path().prop_map(|path| tar_entry(&path, EntryType::Directory, "")),
        2 => (path(), "(/|\\.\\./|\\.\\./\\.\\./)?[abc](/[ab])?").prop_map(|(path, to)| tar_entry(&path, EntryType::Symlink, &to)),
        2 => (path(), path()).prop_map(|(path, to)| tar_entry(&path, EntryType::Link, &to)),
        1 => path().prop_map(|path| tar_entry(&path, EntryType::Fifo, "")),
        3 => "([abc]/)?([ab]/)?\\.wh\\.([ab]|\\.wh\\.\\.opq)".prop_map(|path| TarEntry { size: 0, ..tar_entry(&path, EntryType::Regular, "") }),
    ];
    (kind, mode).prop_map(|(entry, mode)| TarEntry { mode, ..entry })
}

#[test]
fn random_stacks_of_blobs_give_the_same_tree_as_umoci() {
    let config = ProptestConfig {
        cases: 60,
        max_shrink_iters: 60,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let stacks = prop::collection::vec(prop::collection::vec(any_entry(), 1..6), 1..5);
    let outcome = TestRunner::new(config).run(&stacks, |mut layers| {
        let project = Project::empty();
        layers.last_mut().unwrap().push(tar_entry("always", EntryType::Regular, ""));
        write_image(&project, &layers);
        // A stack that umoci refuses, with a link to nothing say, has no right tree.
        prop_assume!(
            project.sh("umoci raw unpack --rootless --image image unpacked").outcome().status == 0
        );
        project.imgbuild("pull oci:image").succeeds();
        assert_same_tree(&project.path("image"), &project.path("image.sif"));
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn every_form_of_one_image_gives_one_tree() {
    let project = Project::new();
    project.sh("copy='skopeo --insecure-policy copy --quiet'
        umoci unpack --rootless --image base work; rm work/rootfs/bin/vi; echo new > work/rootfs/new; umoci repack --image base:two work
        $copy oci:base:two oci:gzip; $copy --dest-compress-format zstd --dest-compress oci:gzip oci:zstd
        $copy oci:gzip oci-archive:oci.tar; $copy oci:gzip docker-archive:docker.tar:team/app:v1; gzip -k docker.tar
        $copy --dest-decompress oci:gzip dir:bare; $copy --dest-oci-accept-uncompressed-layers dir:bare oci:plain
        $copy --format v2s2 oci:gzip oci:docker").succeeds();
    let forms = [
        "oci:gzip",
        "oci:zstd",
        "oci:plain",
        "oci:docker",
        "oci-archive:oci.tar",
        "docker-archive:docker.tar",
        "docker-archive:docker.tar.gz:team/app:v1",
    ];
    for form in forms {
        project.sh(&format!("rm -rf store; imgbuild pull {form} -o form.sif")).succeeds();
        assert_same_tree(&project.path("gzip"), &project.path("form.sif"));
        project.write(
            "specs/app.toml",
            format!("base = '{}'\nbuild.run = 'cp /new /seen'", form.replacen(':', ":../", 1)),
        );
        project.sh("rm -rf store; imgbuild make app").succeeds();
        assert_eq!(project.cat("seen"), "new\n");
    }
}

#[test]
fn attestations_and_other_platforms_are_passed_over_and_owners_are_kept() {
    let project = Project::empty();
    let entry = |name, architecture: &str, os: &str| {
        let owned = TarEntry { owner: 42, ..tar_entry(name, EntryType::Regular, "") };
        let mut descriptor = write_image(&project, &[vec![owned]]);
        descriptor["platform"] = json!({ "architecture": architecture, "os": os });
        descriptor
    };
    let entries = [
        entry("attestation", "unknown", "unknown"),
        entry("arm", "arm64", "linux"),
        entry("ours", "amd64", "linux"),
    ];
    let index = json!({ "schemaVersion": 2, "manifests": entries });
    write_index(
        &project,
        add_blob(&project, "oci.image.index.v1+json", index.to_string().as_bytes()),
    );
    project.imgbuild("pull oci:image").succeeds();
    assert!(
        peers::unsquashfs(&project.path("image.sif"), &["-lln"])
            .arg("ours")
            .succeeds()
            .contains(" 42/7 ")
    );
}

#[test]
fn no_entry_writes_or_links_outside_the_root() {
    let project = Project::new();
    let host = Project::empty();
    let folder = host.write("victim", "precious").root.display().to_string();
    let hostile = vec![
        tar_entry("up", EntryType::Symlink, "../../../../../../../../../../../.."),
        tar_entry("there", EntryType::Symlink, &folder),
        tar_entry("there/victim", EntryType::Regular, ""),
        tar_entry(&format!("up{folder}/dropped"), EntryType::Regular, ""),
        tar_entry(
            &format!("../../../../../../../../../..{folder}/climbed"),
            EntryType::Regular,
            "",
        ),
        tar_entry("linked", EntryType::Link, &format!("../..{folder}/victim")),
        tar_entry("tmp", EntryType::Symlink, &folder),
        tar_entry("usr/share", EntryType::Symlink, &folder),
    ];
    let deleting =
        vec![TarEntry { size: 0, ..tar_entry("there/.wh.config.toml", EntryType::Regular, "") }];
    write_image(&project, &[hostile, deleting]);
    project.write("specs/app.toml", "base = 'oci:../image'").make();
    assert!(
        ["victim", "dropped", "climbed"]
            .iter()
            .all(|name| project.has(&format!("{folder}/{name}")))
    );
    assert_ne!(project.cat("linked"), "precious");
    assert_eq!(host.sh("ls; cat victim").succeeds(), "config.toml\nvictim\nprecious");

    write_image(&project, &[vec![tar_entry("stolen", EntryType::Link, "../../../../etc/passwd")]]);
    project.imgbuild("pull oci:image").fails(1, "a hard link to a file that is not there");
}

#[test]
fn many_files_need_no_temporary_folder_and_few_descriptors() {
    let project = Project::empty();
    let files = |layer| {
        (0..200)
            .map(move |number| tar_entry(&format!("{layer}/{number}"), EntryType::Regular, ""))
            .collect()
    };
    write_image(&project, &(0..100).map(files).collect::<Vec<_>>());
    project
        .sh("unset IMGBUILD_SCRATCH; ulimit -n 64; TMPDIR=/proc/none imgbuild pull oci:image")
        .succeeds();
    assert!(
        peers::unsquashfs(&project.path("image.sif"), &["-l"]).succeeds().lines().count() > 20_000
    );
}

#[test]
fn the_files_for_enroot_start_the_image_with_its_environment() {
    let project = Project::new();
    project.spec("env = { PLAIN = 'a $b', ODD = '${HOME}' }\nworkdir = '/opt'\nentrypoint = ['sh', '-c', 'echo $ODD $PWD $1', '-']");
    project.imgbuild("make app --format sqsh").succeeds();
    let started = project.sh("unsquashfs -q -n -d root out/app.sqsh; grep PLAIN root/etc/environment; unshare -Ur chroot root sh /etc/rc '$1'").succeeds();
    assert_eq!(started, "PLAIN=a $b\n${HOME} /opt $1\n");
}
