//! Applies the rules of a `.gitignore` that is not UTF-8. The `ignore` crate stops reading such a file
//! at the first odd byte, and passes over one that it cannot open, which would let ignored files in.

use std::path::Path;

use anyhow::Result;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::system::host;

#[derive(Default)]
pub struct MisencodedRules(Vec<Gitignore>);

impl MisencodedRules {
    /// Adds the rules of `folder`, unless the crate can read them itself.
    pub fn add(&mut self, folder: &Path) -> Result<()> {
        let file = folder.join(".gitignore");
        let bytes = if file.is_dir() { None } else { host::read_if_present(&file)? };
        let Some(bytes) = bytes.filter(|bytes| str::from_utf8(bytes).is_err()) else {
            return Ok(());
        };
        // `decode` honours the UTF-16 mark that PowerShell writes.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let mut rules = GitignoreBuilder::new(folder);
        for line in text.lines() {
            rules.add_line(None, line)?;
        }
        self.0.push(rules.build()?);
        Ok(())
    }

    pub fn ignore(&self, file: &Path) -> bool {
        let mut above = self.0.iter().filter(|rules| file.starts_with(rules.path()));
        above.any(|rules| rules.matched_path_or_any_parents(file, false).is_ignore())
    }
}
