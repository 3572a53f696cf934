//! Finds libraries as glibc's loader does.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use bstr::{BStr, BString, ByteSlice};

use crate::base::byte_range::number;
use crate::base::image_path::{join, split};
use crate::format::binary::{Facts, Linkage, glibc_minor};
use crate::image::Files;

const SYSTEM_FOLDERS: [&str; 6] =
    ["lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu", "lib64", "usr/lib64", "lib", "usr/lib"];
const MUSL_LOADER: &[u8] = b"lib/ld-musl-x86_64.so.1";
const CACHE_MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const CACHE_X86_64: u64 = 0x303;
/// NVIDIA's driver, which `--nv` brings from the host.
const DRIVER_LIBRARIES: [&str; 4] = ["libcuda.so", "libnvcuvid.so", "libnvidia-", "libnvoptix.so"];

/// A program or a library.
pub struct Object {
    /// Its real path.
    pub path: BString,
    facts: Arc<Facts>,
    rpath: Vec<BString>,
    runpath: Option<Vec<BString>>,
}

impl Object {
    pub fn linkage(&self) -> &Linkage {
        self.facts.linkage.as_ref().expect("an object is linked dynamically")
    }
}

#[derive(Clone, Default)]
pub struct Process {
    /// Each object, with the position of the one that brought it in.
    pub objects: Vec<(Rc<Object>, usize)>,
    /// By the names under which they were asked for, and by their own.
    names: BTreeMap<BString, usize>,
    /// The position of an object, and the library that it needs in vain.
    pub missing: Vec<(usize, BString)>,
}

impl Process {
    pub fn named(&self, name: &BString) -> Option<&Object> {
        Some(&self.objects[*self.names.get(name)?].0)
    }

    pub fn shared(&self, name: &BString) -> Option<Rc<Object>> {
        Some(self.objects[*self.names.get(name)?].0.clone())
    }

    fn add(&mut self, object: Rc<Object>, parent: usize) -> usize {
        if let Some(known) = self.objects.iter().position(|(it, _)| it.path == object.path) {
            return known;
        }
        if let Some(soname) = &object.linkage().soname {
            self.names.entry(soname.clone()).or_insert(self.objects.len());
        }
        self.objects.push((object, parent));
        self.objects.len() - 1
    }
}

pub struct Loader<'a> {
    subject: &'a Files,
    library_path: Vec<BString>,
    cache: BTreeMap<BString, BString>,
    system_folders: Vec<BString>,
    opened: RefCell<BTreeMap<BString, Option<Rc<Object>>>>,
}

impl<'a> Loader<'a> {
    pub fn new(subject: &'a Files) -> Self {
        let mut system_folders = Vec::from(SYSTEM_FOLDERS.map(BString::from));
        if subject.find_file(MUSL_LOADER).is_some() {
            let listed = subject.text("etc/ld-musl-x86_64.path");
            system_folders
                .extend(listed.lines().flat_map(|it| it.split_str(":")).map(BString::from));
            system_folders.push("usr/local/lib".into());
        }
        Self {
            subject,
            library_path: subject.folders_in("LD_LIBRARY_PATH"),
            cache: read_cache(&subject.text("etc/ld.so.cache")).unwrap_or_default(),
            system_folders,
            opened: RefCell::default(),
        }
    }

    pub fn open(&self, path: &[u8]) -> Option<Rc<Object>> {
        if let Some(known) = self.opened.borrow().get(path) {
            return known.clone();
        }
        let object = self.read(path).map(Rc::new);
        self.opened.borrow_mut().insert(path.into(), object.clone());
        object
    }

    fn read(&self, path: &[u8]) -> Option<Object> {
        let real = self.subject.find_file(path)?;
        let facts = self.subject.facts(real.as_bstr())?;
        let origin = [b"/", split(path).0.as_bytes()].concat();
        let folders = |list: &BString| {
            let list = list.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin);
            list.split_str(":").filter(|it| it.starts_with(b"/")).map(BString::from).collect()
        };
        let linkage = facts.linkage.as_ref()?;
        let runpath: Option<Vec<_>> = linkage.runpath.as_ref().map(folders);
        let rpath = linkage.rpath.as_ref().filter(|_| runpath.is_none()).map(folders);
        Some(Object { path: real, rpath: rpath.unwrap_or_default(), runpath, facts })
    }

    /// Loads `object` and all that it needs. `otherwise` is asked for what the search does not find.
    pub fn load(
        &self,
        process: &mut Process,
        object: Rc<Object>,
        otherwise: impl Fn(&BStr) -> Option<BString>,
    ) {
        let mut next = process.objects.len();
        process.add(object, 0);
        while let Some((object, _)) = process.objects.get(next).cloned() {
            for name in &object.linkage().needed {
                if process.names.contains_key(name) || is_of_driver(name) {
                    continue;
                }
                let found = self.search(process, next, name);
                match found.or_else(|| self.open(&otherwise(name.as_bstr())?)) {
                    Some(library) => {
                        let position = process.add(library, next);
                        process.names.insert(name.clone(), position);
                    }
                    None => process.missing.push((next, name.clone())),
                }
            }
            next += 1;
        }
    }

    fn search(&self, process: &Process, asker: usize, name: &[u8]) -> Option<Rc<Object>> {
        let object = &process.objects[asker].0;
        if name.contains(&b'/') {
            return self.open(&name.replace("$ORIGIN", split(&object.path).0));
        }
        self.by_rpath(process, asker, name)
            .or_else(|| self.find_with(object.runpath.as_deref(), name))
    }

    /// What the object at position `asker` gets before `LD_LIBRARY_PATH` has a say.
    pub fn by_rpath(&self, process: &Process, asker: usize, name: &[u8]) -> Option<Rc<Object>> {
        // An RPATH holds for all that its object brings in, unless the asker has a RUNPATH.
        let askers =
            std::iter::successors(Some(asker), |&it| (it > 0).then(|| process.objects[it].1));
        let has_runpath = process.objects[asker].0.runpath.is_some();
        let mut rpath = askers.flat_map(|it| &process.objects[it].0.rpath).filter(|_| !has_runpath);
        rpath.find_map(|folder| self.open(&join(folder, name)))
    }

    /// What a program with no search path of its own gets.
    pub fn find(&self, name: &[u8]) -> Option<Rc<Object>> {
        if name.starts_with(b"/") { self.open(name) } else { self.find_with(None, name) }
    }

    fn find_with(&self, runpath: Option<&[BString]>, name: &[u8]) -> Option<Rc<Object>> {
        let in_folder = |folder: &BString| self.open(&join(folder, name));
        (self.library_path.iter().chain(runpath.unwrap_or_default()).find_map(in_folder))
            .or_else(|| self.open(self.cache.get(name)?))
            .or_else(|| self.system_folders.iter().find_map(in_folder))
    }

    /// The minor version.
    pub fn glibc(&self) -> Option<u32> {
        glibc_minor(&self.subject.text(&self.find(b"libc.so.6")?.path))
    }
}

pub fn is_of_driver(name: &[u8]) -> bool {
    DRIVER_LIBRARIES.iter().any(|start| name.starts_with(start.as_bytes()))
}

/// From each library's name to its path. An older table may stand before the one that is read.
fn read_cache(file: &[u8]) -> Option<BTreeMap<BString, BString>> {
    let cache = &file[file.find(CACHE_MAGIC)?..];
    let text = |offset: &[u8]| {
        let rest = cache.get(usize::try_from(number(offset)).ok()?..)?;
        Some(BString::from(&rest[..rest[..rest.len().min(4096)].find_byte(0)?]))
    };
    let count = usize::try_from(number(cache.get(20..24)?)).ok()?.min(1 << 16);
    let entries = cache.get(48..)?.chunks_exact(24).take(count).rev();
    let ours = entries.filter(|entry| number(&entry[..4]) == CACHE_X86_64);
    ours.map(|entry| text(&entry[4..8]).zip(text(&entry[8..12]))).collect()
}
