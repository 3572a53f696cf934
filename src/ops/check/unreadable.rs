//! Findings about a subject's files, with the layer and the package to blame.

use bstr::{BStr, ByteSlice};

use crate::base::image_path::join;
use crate::image::Files;
use crate::ops::check::finding::{Finding, Level};
use crate::recipe::spec::Check;

impl Files {
    /// A finding that is yet to say something.
    pub fn finding(&self, level: Level, check: Check, path: &BStr) -> Finding {
        let inside =
            || self.tree.get(path)?.children.keys().find_map(|it| self.package(&join(path, it)));
        Finding {
            level,
            check,
            path: format!("/{path}"),
            message: String::new(),
            remedy: String::new(),
            layer: self.maker(path).cloned(),
            package: inside()
                .or_else(|| self.package(path))
                .filter(|_| !path.is_empty())
                .map(String::from),
            waived: None,
        }
    }

    /// What is damaged, and what could not be read.
    pub fn unread(&self) -> impl Iterator<Item = Finding> {
        let closed = self.closed.iter().map(|path| {
            let finding = self.finding(Level::NotChecked, Check::Permissions, path.as_bstr());
            finding.says("is closed to you", "ask its owner to check it, or to open it")
        });
        let binaries = self.binaries.iter().filter_map(|(path, facts)| {
            if facts.is_opaque {
                let finding =
                    self.finding(Level::NotChecked, Check::MissingLibrary, path.as_bstr());
                return Some(
                    finding.says("has no section headers", "try it, or take a copy that has them"),
                );
            }
            let damage = facts.damage.as_ref()?;
            // Packages and checkouts hold broken binaries for their own tests.
            let is_for_use = self.is_one_file
                || path.contains_str(".so")
                || self.tree.get(path)?.meta.mode & 0o100 != 0;
            let level = if is_for_use && !self.is_from_vendor(path) {
                Level::Error
            } else {
                Level::Warning
            };
            let finding = self.finding(level, Check::Damaged, path.as_bstr());
            Some(finding.says(format!("is damaged: {damage}"), "build or fetch it again"))
        });
        closed.chain(binaries)
    }
}
