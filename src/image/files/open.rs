//! Makes a subject of an image, a SIF, a folder or a file.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bstr::{BString, ByteSlice};
use rustix::fs::Access;

use super::{Contents, located};
use crate::base::byte_range::ByteRange;
use crate::base::diagnostic::Diagnostic;
use crate::base::image_path::join;
use crate::format::binary::{FACTS_VERSION, Facts};
use crate::format::oci::{Blob, Image, Runtime, label};
use crate::format::tree::{Entry, Kind, Origin, Tree};
use crate::format::{sif, squashfs};
use crate::image::files::environment;
use crate::image::{Depth, Files};
use crate::recipe::spec::{DEFAULT_PATH, Waiver};
use crate::storage::store::Store;
use crate::system::host;

/// A folder with one of these is a root file system, and uses nothing of the host's.
const ROOT_MARKS: [&str; 3] = ["etc/os-release", "usr/lib/os-release", ".singularity.d"];
const LONGEST_MAKER: usize = 100;

impl Files {
    pub fn of_image(store: &Store, image: &Image, depth: Depth) -> Result<Self> {
        let mut subject = Self::of_blobs(store, &image.blobs(), depth)?;
        subject.makers = makers(image);
        subject.configure(&image.config.runtime)?;
        Ok(subject)
    }

    pub fn of_output(
        store: &Store,
        blobs: &[Blob],
        maker: &str,
        waivers: Vec<Waiver>,
    ) -> Result<Self> {
        Ok(Self {
            makers: vec![maker.into(); blobs.len()],
            waivers,
            ..Self::of_blobs(store, blobs, Depth::Whole)?
        })
    }

    /// This machine, for a program with this `LD_LIBRARY_PATH`.
    pub fn of_host(library_path: String) -> Self {
        let tree = Tree::of([]).expect("there is no layer to be wrong");
        Self {
            env: [("LD_LIBRARY_PATH".into(), library_path)].into(),
            is_on_host: true,
            ..Self::new(tree, Contents::Disk(Vec::new()), Vec::new())
        }
    }

    pub fn at(path: &Path, depth: Depth) -> Result<Self> {
        if path.is_dir() {
            return Self::on_disk(path);
        }
        let mut file = fs_err::File::open(path)?;
        let size = file.metadata()?.len();
        let head = ByteRange::new(&file, size).head(64)?;
        if head.starts_with(b"hsqs") {
            let mut subject = Self::of_squashfs(file, (0, size), depth)?;
            subject.env = environment::of_scripts(&subject);
            return Ok(subject);
        } else if !sif::is_sif(&head) {
            return Self::on_disk(path);
        }
        let sif = sif::describe(&mut file)?;
        let place = sif.squashfs.with_context(|| {
            Diagnostic::bad_input("its root file system is not a plain squashfs")
                .hint("unpack it with `apptainer build --sandbox`, and name the folder")
        })?;
        let mut subject = Self::of_squashfs(file, place, depth)?;
        subject.configure(&sif.runtime)?;
        if let Some(image) = &sif.image {
            let layers =
                sif.layer_runs.iter().flat_map(|&(it, count)| std::iter::repeat_n(it, count));
            subject.layers = Some(subject.tree.walk().map(|it| it.1.origin).zip(layers).collect());
            subject.makers = makers(image);
        } else {
            subject.env = environment::of_scripts(&subject);
        }
        Ok(subject)
    }

    fn new(tree: Tree, contents: Contents, facts: Vec<(Origin, Facts)>) -> Self {
        let facts: BTreeMap<_, _> = facts.into_iter().map(|(at, it)| (at, Arc::new(it))).collect();
        let binaries = tree
            .walk()
            .filter_map(|(path, node)| Some((path, facts.get(&located(node)?.0)?.clone())));
        Self {
            binaries: binaries.collect(),
            tree,
            env: [("PATH".into(), DEFAULT_PATH.into())].into(),
            target: None,
            waivers: Vec::new(),
            is_on_host: false,
            is_one_file: false,
            depth: Depth::Whole,
            closed: Vec::new(),
            contents,
            makers: Vec::new(),
            layers: None,
            owners: std::cell::OnceCell::new(),
        }
    }

    fn configure(&mut self, runtime: &Runtime) -> Result<()> {
        self.env.extend(runtime.variables());
        self.target = runtime.labels.get(label::TARGET).and_then(|it| it.parse().ok());
        self.waivers = runtime.waivers()?;
        Ok(())
    }

    /// The store keeps each layer's facts, so only a new layer is read.
    pub fn of_blobs(store: &Store, blobs: &[Blob], depth: Depth) -> Result<Self> {
        let stack = store.stack(blobs)?;
        let contents = Contents::Layers(stack.layers.clone());
        let mut facts = Vec::new();
        for (number, layer) in stack.layers.iter().enumerate().filter(|_| depth == Depth::Whole) {
            let origin = |entry| Origin { layer: number, entry };
            let by_entry: Vec<(usize, Facts)> =
                store.derived(layer, ("facts", FACTS_VERSION), || {
                    let sizes = layer.index.entries.iter().map(Entry::size).enumerate();
                    let files: Vec<_> =
                        sizes.filter(|it| it.1 > 0).map(|it| (origin(it.0), it.1)).collect();
                    Ok(contents.scan(&files)?.into_iter().map(|(at, it)| (at.entry, it)).collect())
                })?;
            facts.extend(by_entry.into_iter().map(|(entry, it)| (origin(entry), it)));
        }
        Ok(Self { depth, ..Self::new(stack.tree, contents, facts) })
    }

    fn of_squashfs(file: fs_err::File, place: (u64, u64), depth: Depth) -> Result<Self> {
        let image = ByteRange::new(&file, file.metadata()?.len()).part(place.0, place.1)?;
        let squashfs::Listing { entries, contents } = squashfs::Listing::of(image)?;
        let tree = Tree::of([&entries[..]])?;
        let mut files = if depth == Depth::Whole { files_of(&tree) } else { Vec::new() };
        let contents = Contents::Squashfs { file, place, contents };
        files.sort_by_key(|&(origin, _)| contents.position(origin));
        let facts = contents.scan(&files)?;
        Ok(Self { depth, ..Self::new(tree, contents, facts) })
    }

    fn on_disk(path: &Path) -> Result<Self> {
        let path = fs_err::canonicalize(path)?;
        let is_root = ROOT_MARKS.iter().any(|mark| path.join(mark).symlink_metadata().is_ok());
        let top: BString =
            if is_root { "".into() } else { path.as_os_str().as_bytes()[1..].into() };
        let (entries, paths) = list(&path, &top)?;
        let closed = entries.iter().zip(&paths).filter(|(entry, place)| is_closed(entry, place));
        let closed = closed.map(|(entry, _)| entry.path.clone()).collect();
        let tree = Tree::of([&entries[..]])?;
        let contents = Contents::Disk(paths);
        let facts = contents.scan(&files_of(&tree))?;
        let mut subject = Self {
            closed,
            is_on_host: !is_root,
            is_one_file: !path.is_dir(),
            ..Self::new(tree, contents, facts)
        };
        ensure!(
            path.is_dir() || !subject.binaries.is_empty(),
            Diagnostic::bad_input(
                "it is no image, no dynamically linked x86-64 file and no GPU code"
            )
            .hint("for an archive of an image, put `oci-archive:` or `docker-archive:` in front")
        );
        subject.env =
            if is_root { environment::of_scripts(&subject) } else { environment::on_host(&path) };
        Ok(subject)
    }
}

fn is_closed(entry: &Entry, place: &Path) -> bool {
    match entry.kind {
        Kind::Directory => rustix::fs::access(place, Access::READ_OK | Access::EXEC_OK).is_err(),
        Kind::File { .. } => rustix::fs::access(place, Access::READ_OK).is_err(),
        _ => false,
    }
}

fn files_of(tree: &Tree) -> Vec<(Origin, u64)> {
    tree.walk().filter_map(|(_, node)| located(node)).collect()
}

/// Everything at and under `place`, which is called `path` in the tree, with where it lies.
fn list(place: &Path, path: &[u8]) -> Result<(Vec<Entry>, Vec<PathBuf>)> {
    let mut entries = Vec::new();
    let mut places = Vec::new();
    let mut pending = vec![(place.to_owned(), BString::from(path))];
    while let Some((place, path)) = pending.pop() {
        let found = fs_err::symlink_metadata(&place)?;
        let kind = if found.is_dir() {
            let is_mounted = ["dev", "proc", "sys"].iter().any(|it| path == *it);
            let is_open = !is_mounted
                && rustix::fs::access(&place, Access::READ_OK | Access::EXEC_OK).is_ok();
            for name in is_open.then(|| host::list(&place)).transpose()?.unwrap_or_default() {
                pending.push((place.join(&name), join(&path, name.as_bytes())));
            }
            Kind::Directory
        } else if found.is_symlink() {
            Kind::Symlink(fs_err::read_link(&place)?.as_os_str().as_bytes().into())
        } else if found.is_file() {
            Kind::unhashed_file(found.len())
        } else {
            continue;
        };
        entries.push(Entry::new(path.as_bstr(), found.mode(), kind));
        places.push(place);
    }
    Ok((entries, places))
}

/// Our step's name, or the start of another builder's command, or else the layer's digest.
fn makers(image: &Image) -> Vec<String> {
    let layers = image.config.history_of_layers().into_iter().zip(&image.manifest.layers);
    let maker = layers.map(|(history, layer)| {
        match history.created_by.trim_start_matches(crate::format::oci::History::OURS) {
            "" => layer.digest.short(),
            command => command.replace('\n', " ").chars().take(LONGEST_MAKER).collect(),
        }
    });
    maker.collect()
}
