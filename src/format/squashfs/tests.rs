//! Tests the writer against the reference reader, unsquashfs.

use std::process::Command;

use bstr::ByteSlice;

use super::*;
use crate::base::digest::Digest;
use crate::format::blob::IndexedBlob;
use crate::format::blob::tests::{file, noise, without_content};
use crate::format::blob::{BLOCK_SIZE, BlobStack};
use crate::format::tree::{Entry, Kind, Meta};

fn squash(blobs: &[Vec<(Entry, Vec<u8>)>]) -> Vec<u8> {
    let blobs =
        blobs.iter().map(|entries| IndexedBlob::in_memory(entries).unwrap().into()).collect();
    let mut image = Vec::new();
    Squashfs::new(&BlobStack::new(blobs).unwrap()).unwrap().write(&mut image).unwrap();
    image
}

fn unsquashfs(image: &[u8], options: &[&str], paths: &[&str]) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, image).unwrap();
    let mut command = Command::new("unsquashfs");
    let output = command.env("TZ", "UTC").args(options).arg(file.path()).args(paths).output();
    let output = output.expect("unsquashfs is installed by tests/run");
    assert!(output.status.success(), "{}", output.stderr.as_bstr());
    output.stdout
}

#[test]
fn every_kind_of_inode_is_listed() {
    let mut entries = without_content("dir/ dir/empty/ link->dir/text");
    entries.push(file("dir/text", "text\n".repeat(60_000).into()));
    entries.extend(without_content("hard=>dir/text"));
    let meta = Meta { mode: 0o4750, uid: 42, gid: 70_000, mtime: 1_000_000_000 };
    for (path, kind) in [
        ("block", Kind::BlockDevice { major: 8, minor: 1 }),
        ("char", Kind::CharDevice { major: 1, minor: 3 }),
        ("fifo", Kind::Fifo),
    ] {
        entries.push((Entry { path: path.into(), meta, kind }, Vec::new()));
    }
    let image = squash(&[entries]);
    let listing = unsquashfs(&image, &["-lln"], &[]);
    insta::assert_snapshot!(format!("{}\n{}", Digest::from_content(&image), listing.as_bstr()));
}

#[test]
fn files_of_every_size_read_back() {
    let sizes = [0, 1, BLOCK_SIZE - 1, BLOCK_SIZE, BLOCK_SIZE + 1, 3 * BLOCK_SIZE + 77];
    let contents = sizes.iter().flat_map(|&size| [noise(size, size), vec![b'x'; size]]);
    let files: Vec<_> = contents
        .enumerate()
        .map(|(number, content)| file(&format!("f{number}"), content))
        .collect();
    let image = squash(&[files[..5].to_vec(), files[5..].to_vec()]);
    for (entry, content) in files {
        assert!(
            unsquashfs(&image, &["-cat"], &[&entry.path.to_string()]) == content,
            "{}",
            entry.path
        );
    }
}

#[test]
fn a_large_folder_spans_many_runs_and_blocks() {
    let names: Vec<_> = (0..40_000).map(|number| format!("name-{number:05}")).collect();
    let mut files: Vec<_> = names.iter().map(|name| file(name, name.clone().into())).collect();
    // Its inode number is too far from its neighbours' for one run.
    files.extend(without_content("name-39998-link=>name-00000"));
    let image = squash(&[files]);
    assert_eq!(unsquashfs(&image, &["-l"], &[]).lines().count(), names.len() + 2);
    assert_eq!(unsquashfs(&image, &["-cat"], &["name-39999"]), b"name-39999");
    assert_eq!(unsquashfs(&image, &["-cat"], &["name-39998-link"]), b"name-00000");
}

#[test]
fn deleted_bytes_do_not_survive() {
    // Noise does not compress, so an image that held a block or a tail of it would be larger.
    let kept = noise(1, 60_000);
    let lower = vec![file("secret", noise(2, BLOCK_SIZE + 60_000)), file("kept", kept.clone())];
    for upper in [without_content("-secret"), vec![file("secret", "new".into())]] {
        let image = squash(&[lower.clone(), upper]);
        assert!(image.len() < kept.len() + 4096);
        assert!(unsquashfs(&image, &["-cat"], &["kept"]) == kept);
    }
}
