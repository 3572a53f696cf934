//! Checks folders of kernel files, from which a library loads those for the GPU that it finds.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BStr, BString, ByteSlice};

use super::finding::{Finding, Level};
use super::gpu_coverage::{best_fit, join_codes};
use crate::base::image_path::{is_inside, split};
use crate::base::target::{Fit, GpuCode, Target, gpus_named_in};
use crate::image::Files;
use crate::recipe::spec::Check;

/// A library that is known to keep its kernels in a folder.
struct Library {
    name: &'static str,
    /// A part of the path of that folder.
    path_contains: &'static str,
    folder_name: &'static str,
    /// Whether the library needs Tensile's index for a GPU to find that GPU's kernels.
    has_index: bool,
    /// How severe it is to have no files for a GPU.
    level_if_missing: Level,
    effect_if_missing: &'static str,
}

const LIBRARIES: [Library; 4] = [
    Library {
        name: "rocBLAS",
        path_contains: "/rocblas/",
        folder_name: "library",
        has_index: true,
        level_if_missing: Level::Error,
        effect_if_missing: "so the first matrix product aborts the program",
    },
    Library {
        name: "hipBLASLt",
        path_contains: "/hipblaslt/",
        folder_name: "library",
        has_index: true,
        level_if_missing: Level::Warning,
        effect_if_missing: "so its callers fail, or fall back on rocBLAS",
    },
    Library {
        name: "aotriton",
        path_contains: "/",
        folder_name: "aotriton.images",
        has_index: false,
        level_if_missing: Level::Warning,
        effect_if_missing: "so torch has no flash attention",
    },
    Library {
        name: "MIOpen",
        path_contains: "/miopen/",
        folder_name: "db",
        has_index: false,
        level_if_missing: Level::Note,
        effect_if_missing: "so it searches and compiles on first use",
    },
];

#[derive(Default)]
struct Folder {
    /// The binaries in the folder. They are not listed for a known library.
    binaries: Vec<BString>,
    library: Option<&'static Library>,
    codes: BTreeSet<GpuCode>,
    /// The GPUs that have an index. It is `None` if the library needs no index, or if one index is for all.
    indexed: Option<BTreeSet<GpuCode>>,
}

/// What the files of a group have in common, once the names of GPUs are taken out.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum GroupKey {
    /// Bare kernel files are grouped by their folder.
    KernelFiles(Vec<u8>),
    /// Shared libraries are grouped only if their paths differ in nothing but the GPU.
    Libraries(Vec<u8>),
}

pub struct KernelFolders<'a> {
    files: &'a Files,
    folders: BTreeMap<BString, Folder>,
    /// The binaries that are checked as part of a folder, and not one by one.
    kernel_files: BTreeSet<&'a BStr>,
}

impl<'a> KernelFolders<'a> {
    pub fn new(files: &'a Files) -> Self {
        let mut found =
            Self { files, folders: known_library_folders(files), kernel_files: BTreeSet::new() };
        if !files.is_one_file {
            found.group_binaries();
        }
        found
    }

    /// Groups the binaries that are builds of the same thing for different GPUs.
    fn group_binaries(&mut self) {
        let binaries = &self.files.binaries;
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (path, binary_info) in
            binaries.iter().filter(|(_, binary_info)| !binary_info.units.is_empty())
        {
            if binary_info.linkage.is_some() {
                groups.entry(GroupKey::Libraries(without_gpu_names(path))).or_default().push(path);
            } else if self.folders.keys().any(|folder| is_inside(path, folder)) {
                self.kernel_files.insert(path.as_bstr());
            } else {
                let (folder, _) = split(path);
                groups
                    .entry(GroupKey::KernelFiles(without_gpu_names(folder)))
                    .or_default()
                    .push(path);
            }
        }
        for (key, paths) in groups {
            let name = match key {
                GroupKey::KernelFiles(_) => split(paths[0]).0,
                GroupKey::Libraries(_) if paths.len() > 1 => paths[0].as_bstr(),
                GroupKey::Libraries(_) => continue,
            };
            let codes = paths.iter().flat_map(|path| binaries[*path].codes()).cloned().collect();
            self.kernel_files.extend(paths.iter().map(|path| path.as_bstr()));
            let binaries = paths.into_iter().cloned().collect();
            self.folders.insert(name.into(), Folder { binaries, codes, ..Folder::default() });
        }
    }

    pub fn contains(&self, path: &BStr) -> bool {
        self.kernel_files.contains(path)
    }

    /// How each folder of code fits `target`. MIOpen's tuning database is not code, and is left out.
    pub fn required_fits(&self, target: &Target) -> impl Iterator<Item = Fit> {
        self.folders
            .values()
            .filter(|folder| {
                folder.library.is_none_or(|library| library.level_if_missing != Level::Note)
            })
            .map(|folder| folder.fit(target))
    }

    pub fn codes_by_path(&self) -> impl Iterator<Item = (&BStr, BTreeSet<&GpuCode>)> {
        self.folders.iter().map(|(path, folder)| (path.as_bstr(), folder.codes.iter().collect()))
    }

    pub fn check(&self, target: &Target) -> impl Iterator<Item = Finding> {
        self.folders
            .iter()
            .filter(|(_, folder)| folder.fit(target) == Fit::No)
            .map(|(path, folder)| self.missing_kernels(path.as_bstr(), folder, target))
    }

    fn missing_kernels(&self, path: &BStr, folder: &Folder, target: &Target) -> Finding {
        let others = join_codes(folder.codes.iter().filter(|code| code.fit(target) == Fit::No));
        let list_others =
            |lead_in| if others.is_empty() { String::new() } else { format!("{lead_in} {others}") };
        let (level, message) = if let Some(library) = folder.library {
            let Library { name, effect_if_missing: effect, .. } = library;
            let others = list_others("; it has them for");
            (
                library.level_if_missing,
                format!("lacks {name}'s kernel files for {target}, {effect}{others}"),
            )
        } else {
            let is_from_vendor = folder.binaries.iter().all(|path| self.files.is_from_vendor(path));
            let level = if is_from_vendor { Level::Warning } else { Level::Error };
            let others = list_others(", only for");
            let example = &folder.binaries[0];
            (level, format!("offers nothing for {target}{others}, in `/{example}` and its like"))
        };
        let remedy = format!("take a build that is for {target}, or choose a target that it has");
        Finding::new(self.files, level, Check::KernelFiles, path, message, remedy)
    }
}

fn known_library_folders(files: &Files) -> BTreeMap<BString, Folder> {
    let mut folders = BTreeMap::<BString, Folder>::new();
    // The walk lists all that is inside a folder right after the folder itself.
    let mut current: Option<BString> = None;
    for (path, node) in files.tree.walk() {
        if let Some(current) = &current
            && is_inside(&path, current)
            && let Some(folder) = folders.get_mut(current)
        {
            folder.add_file(files, &path);
        } else if node.is_directory()
            && let Some(library) = LIBRARIES.iter().find(|library| library.owns(&path))
        {
            let indexed = library.has_index.then(BTreeSet::new);
            folders.insert(
                path.clone(),
                Folder { library: Some(library), indexed, ..Folder::default() },
            );
            current = Some(path);
        }
    }
    folders
}

impl Library {
    fn owns(&self, path: &[u8]) -> bool {
        let (_, name) = split(path);
        name == self.folder_name && [b"/", path].concat().contains_str(self.path_contains)
    }
}

impl Folder {
    /// A library opens files by their names, so the GPUs in a file's name count. If the file can be
    /// parsed, the code in it counts instead.
    fn add_file(&mut self, files: &Files, path: &BString) {
        let (_, name) = split(path);
        let named: Vec<_> = gpus_named_in(name).into_iter().map(|(_, code)| code).collect();
        let has_index_suffix =
            [".dat", ".yaml", ".zlib"].iter().any(|suffix| name.ends_with(suffix.as_bytes()));
        if has_index_suffix && let Some(rest) = name.strip_prefix(b"TensileLibrary") {
            let is_for_all_gpus = rest.starts_with(b".");
            let is_main_index = rest.starts_with(b"_lazy_") || rest.starts_with(b"_gfx");
            if is_for_all_gpus {
                self.indexed = None;
            } else if is_main_index && let Some(indexed) = &mut self.indexed {
                indexed.extend(named);
            }
        } else if !named.is_empty() {
            match files.binaries.get(path) {
                Some(binary_info) => self.codes.extend(binary_info.codes().into_iter().cloned()),
                None => self.codes.extend(named),
            }
        }
    }

    fn fit(&self, target: &Target) -> Fit {
        let indexed = self.indexed.as_ref().map_or(Fit::Native, |codes| best_fit(codes, target));
        best_fit(&self.codes, target).min(indexed)
    }
}

fn without_gpu_names(path: &[u8]) -> Vec<u8> {
    let named = gpus_named_in(path);
    let is_in_a_name = |index: &usize| named.iter().any(|(range, _)| range.contains(index));
    (0..path.len()).filter(|index| !is_in_a_name(index)).map(|index| path[index]).collect()
}
