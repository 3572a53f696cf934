//! Folders of kernel files, of which a library loads those for the GPU that it finds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bstr::{BStr, BString, ByteSlice};

use super::finding::{Finding, Level};
use super::gpu_code::{best_fit, listed};
use crate::base::image_path::{is_inside, split};
use crate::base::target::{Code, Fit, Target, gpus_named_in};
use crate::format::binary::Facts;
use crate::image::Files;
use crate::recipe::spec::Check;

struct Library {
    name: &'static str,
    /// A folder that is somewhere in its folder's path, and its folder's own name.
    folder: (&'static str, &'static str),
    /// Whether it needs Tensile's index for a GPU to find that GPU's kernels.
    has_index: bool,
    /// How grave it is to have no files for a GPU, and what happens then.
    lack: (Level, &'static str),
}

const LIBRARIES: [Library; 4] = [
    Library {
        name: "rocBLAS",
        folder: ("/rocblas/", "library"),
        has_index: true,
        lack: (Level::Error, "so the first matrix product aborts the program"),
    },
    Library {
        name: "hipBLASLt",
        folder: ("/hipblaslt/", "library"),
        has_index: true,
        lack: (Level::Warning, "so its callers fail, or fall back on rocBLAS"),
    },
    Library {
        name: "aotriton",
        folder: ("/", "aotriton.images"),
        has_index: false,
        lack: (Level::Warning, "so torch has no flash attention"),
    },
    Library {
        name: "MIOpen",
        folder: ("/miopen/", "db"),
        has_index: false,
        lack: (Level::Note, "so it searches and compiles on first use"),
    },
];

#[derive(Default)]
struct Folder {
    /// Its binaries, unless it is a known library's.
    files: Vec<BString>,
    library: Option<&'static Library>,
    codes: BTreeSet<Code>,
    /// The GPUs that have an index. `None` if the library needs none, or one serves all.
    indexed: Option<BTreeSet<Code>>,
}

pub struct KernelFolders<'a> {
    subject: &'a Files,
    folders: BTreeMap<BString, Folder>,
    files: BTreeSet<&'a BStr>,
}

impl<'a> KernelFolders<'a> {
    pub fn of(subject: &'a Files) -> Self {
        let mut folders = BTreeMap::new();
        let mut open: Option<BString> = None;
        for (path, node) in subject.tree.walk() {
            if let Some(folder) =
                open.as_ref().filter(|it| is_inside(&path, it)).and_then(|it| folders.get_mut(it))
            {
                Folder::add_named(folder, subject, &path);
            } else if let Some(library) =
                LIBRARIES.iter().find(|it| node.is_directory() && it.owns(&path))
            {
                let indexed = library.has_index.then(BTreeSet::new);
                folders.insert(
                    path.clone(),
                    Folder { library: Some(library), indexed, ..Folder::default() },
                );
                open = Some(path);
            }
        }

        let (mut files, mut choices) = (BTreeSet::new(), BTreeMap::<_, Vec<_>>::new());
        let has_choices =
            |(_, facts): &(_, &Arc<Facts>)| !facts.units.is_empty() && !subject.is_one_file;
        for (path, facts) in subject.binaries.iter().filter(has_choices) {
            if facts.linkage.is_some() {
                choices.entry((true, without_gpus(path))).or_default().push(path);
            } else if folders.keys().any(|folder| is_inside(path, folder)) {
                files.insert(path.as_bstr());
            } else {
                choices.entry((false, without_gpus(split(path).0))).or_default().push(path);
            }
        }
        // Libraries are choices only if their paths differ in nothing but the GPU.
        for ((are_libraries, _), paths) in
            choices.into_iter().filter(|((it, _), paths)| !it || paths.len() > 1)
        {
            let name = if are_libraries { paths[0].as_bstr() } else { split(paths[0]).0 };
            let codes =
                paths.iter().flat_map(|path| subject.binaries[*path].codes()).cloned().collect();
            files.extend(paths.iter().map(|path| path.as_bstr()));
            folders.insert(
                name.into(),
                Folder { files: paths.into_iter().cloned().collect(), codes, ..Folder::default() },
            );
        }
        Self { subject, folders, files }
    }

    pub fn holds(&self, path: &BStr) -> bool {
        self.files.contains(path)
    }

    pub fn fits(&self, target: &Target) -> impl Iterator<Item = Fit> {
        // A tuning database is not code.
        let needed =
            self.folders.values().filter(|it| it.library.is_none_or(|it| it.lack.0 != Level::Note));
        needed.map(|folder| folder.fit(target))
    }

    pub fn listing(&self) -> impl Iterator<Item = (&BStr, BTreeSet<&Code>)> {
        self.folders.iter().map(|(path, folder)| (path.as_bstr(), folder.codes.iter().collect()))
    }

    pub fn judge(&self, target: &Target) -> impl Iterator<Item = Finding> {
        let lacking = self.folders.iter().filter(|(_, folder)| folder.fit(target) == Fit::No);
        lacking.map(move |(path, folder)| {
            let others = folder.codes.iter().filter(|code| code.fit(target) == Fit::No);
            let only = Some(listed(others)).filter(|it| !it.is_empty());
            let only = only.map(|codes| format!(", only for {codes}")).unwrap_or_default();
            let (level, message) =
                if let Some(Library { name, lack: (level, effect), .. }) = folder.library {
                    (
                        *level,
                        format!(
                            "lacks {name}'s kernel files for {target}, {effect}{}",
                            only.replace(", only", "; it has them")
                        ),
                    )
                } else {
                    let is_from_vendor =
                        folder.files.iter().all(|file| self.subject.is_from_vendor(file));
                    let level = if is_from_vendor { Level::Warning } else { Level::Error };
                    (
                        level,
                        format!(
                            "offers nothing for {target}{only}, in `/{}` and its like",
                            folder.files[0]
                        ),
                    )
                };
            let remedy =
                format!("take a build that is for {target}, or choose a target that it has");
            self.subject.finding(level, Check::KernelFiles, path.as_bstr()).says(message, remedy)
        })
    }
}

impl Library {
    fn owns(&self, path: &[u8]) -> bool {
        let (above, name) = self.folder;
        split(path).1 == name && [b"/", path].concat().contains_str(above)
    }
}

impl Folder {
    /// A library opens files by their names. Where one can be read, its content counts in the name's place.
    fn add_named(&mut self, subject: &Files, path: &BString) {
        let name = split(path).1;
        let named: Vec<_> = gpus_named_in(name).into_iter().map(|(_, code)| code).collect();
        let is_index =
            [".dat", ".yaml", ".zlib"].iter().any(|ending| name.ends_with(ending.as_bytes()));
        let is_main = |rest: &[u8]| rest.starts_with(b"_lazy_") || rest.starts_with(b"_gfx");
        match (name.strip_prefix(b"TensileLibrary").filter(|_| is_index), &mut self.indexed) {
            (Some([b'.', ..]), _) => self.indexed = None,
            (Some(rest), Some(indexed)) if is_main(rest) => indexed.extend(named),
            (Some(_), _) => {}
            (None, _) => match subject.binaries.get(path).filter(|_| !named.is_empty()) {
                Some(facts) => self.codes.extend(facts.codes().into_iter().cloned()),
                None => self.codes.extend(named),
            },
        }
    }

    fn fit(&self, target: &Target) -> Fit {
        let indexed = self.indexed.as_ref().map_or(Fit::Native, |codes| best_fit(codes, target));
        best_fit(&self.codes, target).min(indexed)
    }
}

fn without_gpus(path: &[u8]) -> Vec<u8> {
    let named = gpus_named_in(path);
    let is_in_a_name = |at: &usize| named.iter().any(|(place, _)| place.contains(at));
    (0..path.len()).filter(|at| !is_in_a_name(at)).map(|at| path[at]).collect()
}
