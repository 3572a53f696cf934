//! Finds libraries as glibc's loader does.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use bstr::{BStr, BString, ByteSlice};

use crate::base::byte_range::read_le;
use crate::base::image_path::{join, split};
use crate::format::binary::{BinaryInfo, Linkage, glibc_minor};
use crate::image::Files;

const SYSTEM_FOLDERS: [&str; 6] =
    ["lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu", "lib64", "usr/lib64", "lib", "usr/lib"];
const MUSL_LOADER: &[u8] = b"lib/ld-musl-x86_64.so.1";
const CACHE_MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const CACHE_FLAGS_X86_64: u64 = 0x303;
/// The libraries of NVIDIA's driver, which `--nv` brings from the host.
const DRIVER_LIBRARIES: [&str; 4] = ["libcuda.so", "libnvcuvid.so", "libnvidia-", "libnvoptix.so"];

/// A program or a library.
pub struct Object {
    /// The real path, with all links resolved.
    pub path: BString,
    binary_info: Arc<BinaryInfo>,
    rpath: Vec<BString>,
    runpath: Option<Vec<BString>>,
}

impl Object {
    pub fn linkage(&self) -> &Linkage {
        self.binary_info.linkage.as_ref().expect("an object is linked dynamically")
    }
}

#[derive(Clone)]
pub struct LoadedObject {
    pub object: Rc<Object>,
    /// The index of the object that caused it to be loaded.
    parent: usize,
}

#[derive(Clone)]
pub struct MissingLibrary {
    pub name: BString,
    /// The index of the object that needs it.
    pub needed_by: usize,
}

/// What a simulated process has loaded so far.
#[derive(Clone, Default)]
pub struct Process {
    /// The objects, in the order in which they were loaded.
    pub loaded: Vec<LoadedObject>,
    /// The index of each object, by its soname and by the names under which it was needed.
    by_name: BTreeMap<BString, usize>,
    pub missing: Vec<MissingLibrary>,
}

impl Process {
    /// The loaded library that goes by `name`.
    pub fn library(&self, name: &BString) -> Option<&Rc<Object>> {
        Some(&self.loaded[*self.by_name.get(name)?].object)
    }

    /// The loaded objects from index `first` on.
    pub fn objects_from(&self, first: usize) -> impl Iterator<Item = &Object> {
        self.loaded[first..].iter().map(|loaded| &*loaded.object)
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.objects_from(0)
    }

    /// Adds `object` unless it is loaded already, and returns its index.
    fn add(&mut self, object: Rc<Object>, parent: usize) -> usize {
        if let Some(index) = self.objects().position(|loaded| loaded.path == object.path) {
            return index;
        }
        let index = self.loaded.len();
        if let Some(soname) = &object.linkage().soname {
            self.by_name.entry(soname.clone()).or_insert(index);
        }
        self.loaded.push(LoadedObject { object, parent });
        index
    }
}

pub struct Loader<'a> {
    files: &'a Files,
    library_path: Vec<BString>,
    ld_so_cache: BTreeMap<BString, BString>,
    system_folders: Vec<BString>,
    opened: RefCell<BTreeMap<BString, Option<Rc<Object>>>>,
}

impl<'a> Loader<'a> {
    pub fn new(files: &'a Files) -> Self {
        let mut system_folders = Vec::from(SYSTEM_FOLDERS.map(BString::from));
        if files.find_file(MUSL_LOADER).is_some() {
            let listed = files.read_or_empty("etc/ld-musl-x86_64.path");
            system_folders
                .extend(listed.lines().flat_map(|line| line.split_str(":")).map(BString::from));
            system_folders.push("usr/local/lib".into());
        }
        Self {
            files,
            library_path: files.search_path("LD_LIBRARY_PATH"),
            ld_so_cache: parse_ld_so_cache(&files.read_or_empty("etc/ld.so.cache"))
                .unwrap_or_default(),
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
        let real = self.files.find_file(path)?;
        let binary_info = self.files.binary_info(real.as_bstr())?;
        let linkage = binary_info.linkage.as_ref()?;
        let (folder, _) = split(path);
        let origin = [b"/", folder.as_bytes()].concat();
        let expand = |list: &BString| -> Vec<BString> {
            let list = list.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin);
            list.split_str(":").filter(|entry| entry.starts_with(b"/")).map(BString::from).collect()
        };
        let runpath = linkage.runpath.as_ref().map(expand);
        // The loader ignores the RPATH of an object that has a RUNPATH.
        let rpath = match (&linkage.rpath, &runpath) {
            (Some(list), None) => expand(list),
            _ => Vec::new(),
        };
        Some(Object { path: real, binary_info, rpath, runpath })
    }

    /// Loads `object` and all that it needs. `fallback` may give the path of a library that the
    /// search does not find.
    pub fn load(
        &self,
        process: &mut Process,
        object: Rc<Object>,
        fallback: impl Fn(&BStr) -> Option<BString>,
    ) {
        let mut next = process.loaded.len();
        process.add(object, 0);
        while let Some(LoadedObject { object, .. }) = process.loaded.get(next).cloned() {
            for name in &object.linkage().needed {
                if process.by_name.contains_key(name) || is_driver_library(name) {
                    continue;
                }
                let found = self.search(process, next, name);
                match found.or_else(|| self.open(&fallback(name.as_bstr())?)) {
                    Some(library) => {
                        let index = process.add(library, next);
                        process.by_name.insert(name.clone(), index);
                    }
                    None => {
                        process
                            .missing
                            .push(MissingLibrary { name: name.clone(), needed_by: next });
                    }
                }
            }
            next += 1;
        }
    }

    fn search(&self, process: &Process, needed_by: usize, name: &[u8]) -> Option<Rc<Object>> {
        let object = &process.loaded[needed_by].object;
        if name.contains(&b'/') {
            let (origin, _) = split(&object.path);
            return self.open(&name.replace("$ORIGIN", origin));
        }
        self.find_by_rpath(process, needed_by, name)
            .or_else(|| self.find_with_runpath(object.runpath.as_deref(), name))
    }

    /// Finds the library that the object at index `needed_by` gets before `LD_LIBRARY_PATH` is searched.
    pub fn find_by_rpath(
        &self,
        process: &Process,
        needed_by: usize,
        name: &[u8],
    ) -> Option<Rc<Object>> {
        // An RPATH also applies to all that its object loads, except to objects with a RUNPATH.
        if process.loaded[needed_by].object.runpath.is_some() {
            return None;
        }
        let parent = |&index: &usize| (index > 0).then(|| process.loaded[index].parent);
        std::iter::successors(Some(needed_by), parent)
            .flat_map(|index| &process.loaded[index].object.rpath)
            .find_map(|folder| self.open(&join(folder, name)))
    }

    /// Finds the library that a program with no search path of its own gets.
    pub fn find(&self, name: &[u8]) -> Option<Rc<Object>> {
        if name.starts_with(b"/") { self.open(name) } else { self.find_with_runpath(None, name) }
    }

    fn find_with_runpath(&self, runpath: Option<&[BString]>, name: &[u8]) -> Option<Rc<Object>> {
        let in_folder = |folder: &BString| self.open(&join(folder, name));
        self.library_path
            .iter()
            .chain(runpath.unwrap_or_default())
            .find_map(in_folder)
            .or_else(|| self.open(self.ld_so_cache.get(name)?))
            .or_else(|| self.system_folders.iter().find_map(in_folder))
    }

    /// The minor version of the glibc that programs get.
    pub fn glibc_minor(&self) -> Option<u32> {
        glibc_minor(&self.files.read_or_empty(&self.find(b"libc.so.6")?.path))
    }
}

pub fn is_driver_library(name: &[u8]) -> bool {
    DRIVER_LIBRARIES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}

/// Maps each library's name to its path. A table in an older format may come first, and is skipped.
fn parse_ld_so_cache(file: &[u8]) -> Option<BTreeMap<BString, BString>> {
    let cache = &file[file.find(CACHE_MAGIC)?..];
    let string_at = |offset: &[u8]| {
        let rest = cache.get(usize::try_from(read_le(offset)).ok()?..)?;
        let length = rest[..rest.len().min(4096)].find_byte(0)?;
        Some(BString::from(&rest[..length]))
    };
    let count = usize::try_from(read_le(cache.get(20..24)?)).ok()?.min(1 << 16);
    // The entries are reversed so that the first one of each name wins.
    let entries = cache.get(48..)?.chunks_exact(24).take(count).rev();
    entries
        .filter(|entry| read_le(&entry[..4]) == CACHE_FLAGS_X86_64)
        .map(|entry| string_at(&entry[4..8]).zip(string_at(&entry[8..12])))
        .collect()
}
