//! The packages that a layer requires, and those that it supplies itself.

use super::spanned::{Spanned, Text};
use super::variables::Scope;
use crate::base::diagnostic::Diagnostic;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ecosystem {
    Deb,
    Conda,
    Pypi,
}

impl Ecosystem {
    pub const ALL: [Self; 3] = [Self::Deb, Self::Conda, Self::Pypi];

    pub fn name(self) -> &'static str {
        match self {
            Self::Deb => "deb",
            Self::Conda => "conda",
            Self::Pypi => "pypi",
        }
    }

    /// Returns the normalized name of the package that `requirement` starts with. It never fails,
    /// so it also serves for entries that PEP 508 would reject.
    pub fn package_name(self, requirement: &str) -> String {
        let is_in_name = |c: char| c.is_alphanumeric() || "-_.+".contains(c);
        let requirement = match requirement.split_once("::") {
            Some((_channel, rest)) if self == Self::Conda => rest,
            _ => requirement,
        };
        let name = requirement.trim().split(|c| !is_in_name(c)).next().unwrap_or_default();
        if self != Self::Pypi {
            return name.into();
        }
        let words: Vec<_> = name.split(['-', '_', '.']).filter(|word| !word.is_empty()).collect();
        words.join("-").to_lowercase()
    }
}

/// The packages that a layer requires from one ecosystem: for the image, and for its build only.
#[derive(Debug, Default)]
pub struct Requirements {
    pub image: Vec<Text>,
    pub build: Vec<Text>,
}

impl Requirements {
    pub(super) fn evaluate(
        image: &[Text],
        build: &[Text],
        scope: &Scope,
    ) -> Result<Self, Diagnostic> {
        let package = |text: &Text| match scope.expand(text)?.trim() {
            requirement
                if requirement.is_empty()
                    || requirement.starts_with('-')
                    || requirement.contains('\n') =>
            {
                Err(text.error(format!("`{requirement}` does not name a package")))
            }
            requirement => Ok(text.with(requirement.to_owned())),
        };
        let packages = |written: &[Text]| written.iter().map(package).collect::<Result<_, _>>();
        Ok(Self { image: packages(image)?, build: packages(build)? })
    }
}

/// A package that counts as installed because a layer builds it.
#[derive(Clone, Debug)]
pub struct Supply {
    pub ecosystem: Ecosystem,
    pub name: String,
    pub version: String,
}

impl Supply {
    pub(super) fn parse(text: &Text) -> Result<Spanned<Self>, Diagnostic> {
        let parse = || {
            let (prefix, package) = text.trim().split_once(':')?;
            let ecosystem =
                Ecosystem::ALL.into_iter().find(|ecosystem| ecosystem.name() == prefix)?;
            let (name, version) = package.split_once("==").or(package.split_once('='))?;
            let is_plain = |word: &str, others: &str| {
                !word.is_empty()
                    && word.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
            };
            let name = name.trim();
            let version = version.trim();
            (is_plain(name, "-_.+") && is_plain(version, "-_.+~:!=")).then(|| Self {
                ecosystem,
                name: ecosystem.package_name(name),
                version: version.into(),
            })
        };
        parse().map(|supply| text.with(supply)).ok_or_else(|| {
            text.error(format!("a layer cannot supply `{text}`"))
                .hint("write `pypi:NAME==VERSION`, `deb:NAME=VERSION` or `conda:NAME=VERSION`")
        })
    }
}
