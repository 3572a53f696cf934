//! Each folder of `src/` imports only from the folders before it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The folders of `src/`, lowest first.
const FOLDERS: [&str; 11] = [
    "base", "recipe", "format", "system", "storage", "net", "packages", "sources", "image", "ops",
    "cli",
];

fn source_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The later folders that `code` names. `file` is its path below `src/`.
fn upward_imports(file: &Path, code: &str) -> Vec<&'static str> {
    let depth = file.components().count() - usize::from(file.ends_with("mod.rs"));
    let mut names = BTreeSet::new();
    find_paths(code.parse().unwrap(), depth, &mut names);
    let later = FOLDERS.into_iter().skip_while(|folder| !file.starts_with(folder)).skip(1);
    later.filter(|folder| names.contains(*folder) || names.contains("*")).collect()
}

/// Collects the names that paths in `code` take from the crate's root, which is `depth` modules up.
fn find_paths(code: TokenStream, depth: usize, names: &mut BTreeSet<String>) {
    let tokens: Vec<_> = code.into_iter().collect();
    for (index, token) in tokens.iter().enumerate() {
        match (token, &tokens[..index]) {
            (TokenTree::Group(body), [.., TokenTree::Ident(keyword), TokenTree::Ident(_)])
                if keyword == "mod" =>
            {
                find_paths(body.stream(), depth + 1, names);
            }
            (TokenTree::Group(group), _) => find_paths(group.stream(), depth, names),
            (TokenTree::Ident(start), _) if start == "crate" || start == "super" => {
                follow_path(&tokens[index..], depth, names);
            }
            _ => {}
        }
    }
}

/// Follows the path at the start of `tokens` from a module that is `depth` below the crate's root.
fn follow_path(tokens: &[TokenTree], depth: usize, names: &mut BTreeSet<String>) {
    let is_punctuation = |token: &TokenTree, text| token.to_string() == text;
    match tokens {
        [TokenTree::Ident(start), colon, _, rest @ ..] if is_punctuation(colon, ":") => {
            if start == "crate" {
                follow_path(rest, 0, names);
            } else if start == "super" {
                follow_path(rest, depth.saturating_sub(1), names);
            } else if depth == 0 {
                names.insert(start.to_string());
            }
        }
        [TokenTree::Group(group), ..] if group.delimiter() == Delimiter::Brace => {
            let members: Vec<_> = group.stream().into_iter().collect();
            for member in members.split(|token| is_punctuation(token, ",")) {
                follow_path(member, depth, names);
            }
        }
        [last, ..] if depth == 0 => {
            names.insert(last.to_string());
        }
        _ => {}
    }
}

#[test]
fn src_holds_only_the_entry_points_and_the_known_folders() {
    let entries = std::fs::read_dir(source_root()).unwrap();
    let found: BTreeSet<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
    let expected = FOLDERS.into_iter().chain(["lib.rs", "main.rs"]).map(Into::into).collect();
    assert_eq!(found, expected);
}

#[test]
fn no_file_imports_from_a_later_folder() {
    let root = source_root();
    let mut violations = Vec::new();
    for entry in ignore::WalkBuilder::new(&root).standard_filters(false).build() {
        let path = entry.unwrap().into_path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            let file = path.strip_prefix(&root).unwrap();
            for folder in upward_imports(file, &std::fs::read_to_string(&path).unwrap()) {
                violations.push(format!("src/{} imports from `{folder}`", file.display()));
            }
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn an_upward_import_is_found_in_each_spelling() {
    for (file, code) in [
        ("image/a.rs", "use crate::ops::Context;"),
        ("image/a.rs", "pub use crate::ops;"),
        ("image/a.rs", "use crate::ops as operations;"),
        ("image/a.rs", "use crate::{base::{digest, event}, ops::{self, Context}};"),
        ("image/a.rs", "use crate::{\n    base,\n    {ops},\n};"),
        ("image/a.rs", "use {crate::ops::Context, std::fs};"),
        ("image/a.rs", "fn f() { g(&crate::ops::Context::new()); }"),
        ("image/a.rs", "macro_rules! m { () => { $crate::ops::f() }; }"),
        ("image/mod.rs", "use super::ops::Context;"),
        ("image/a.rs", "use super::super::ops::Context;"),
        ("image/a.rs", "use super::super::{base, ops};"),
        ("image/a.rs", "use super::{b, super::ops};"),
        ("image/a/b.rs", "type T = super::super::super::ops::Context;"),
        ("image/a.rs", "mod tests { use super::super::super::ops; }"),
    ] {
        assert_eq!(upward_imports(Path::new(file), code), ["ops"], "{file}: {code}");
    }
    assert_eq!(upward_imports(Path::new("image/a.rs"), "use crate::*;"), ["ops", "cli"]);
}

#[test]
fn other_paths_and_mere_text_are_allowed() {
    for code in [
        "use crate::{base::digest, image::files};",
        "use crate::base::{cli, ops};",
        "use super::ops;",
        "use super::*;",
        "mod tests { use super::super::ops; }",
        "pub(crate) fn ops() {}",
        "/// See [`crate::ops`].\nconst TEXT: &str = \"crate::ops\"; // crate::cli",
    ] {
        assert!(upward_imports(Path::new("image/a.rs"), code).is_empty(), "{code}");
    }
}
