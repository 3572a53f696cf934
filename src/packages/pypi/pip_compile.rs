//! One run of `uv pip compile`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail};
use bstr::ByteSlice;
use serde::Deserialize;
use url::Url;

use super::index::Index;
use super::interpreter::REFUSAL;
use super::locked_file::Chosen;
use super::{Hold, NeedsMetadata, Pypi};
use crate::base::diagnostic::Diagnostic;
use crate::packages::Unsolvable;
use crate::recipe::lock::PYPI;
use crate::recipe::spec::Ecosystem;
use crate::recipe::spec::python::PypiEntry;

const ANSWER: &str = "pylock.toml";

#[derive(Default)]
pub struct Question {
    pub asks: BTreeSet<String>,
    /// More constraints.
    pub pins: Vec<String>,
    /// The present packages that count.
    pub present: BTreeSet<String>,
    /// Those of them that stay as they are.
    pub fixed: BTreeSet<String>,
    /// By name, the version that is taken where it fits.
    pub preferred: BTreeMap<String, String>,
    /// Whether the image's options hold. They do not for the tools of a build.
    pub is_for_image: bool,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(default)]
    packages: Vec<Chosen>,
}

impl Question {
    /// The first preference for a package stands.
    pub fn prefer(&mut self, name: &str, version: &str) {
        self.preferred.entry(name.into()).or_insert_with(|| version.into());
    }
}

fn address_of(path: &Path) -> Result<Url> {
    Url::from_file_path(path).map_err(|()| anyhow!("the scratch space has no absolute path"))
}

impl Pypi<'_> {
    pub(super) fn ask_uv(&self, question: &Question) -> Result<Vec<Chosen>> {
        let mut uv = self.uv.compile();
        self.write_requirements(question, &mut uv)?;
        self.write_preferences(question)?;
        self.name_indexes(question, &mut uv)?;
        let metadata = self.setting.sdists.iter().map(|sdist| {
            serde_json::json!({ "name": sdist.name, "version": sdist.version, "requires-dist": sdist.requires })
        });
        let settings = BTreeMap::from([("dependency-metadata", metadata.collect::<Vec<_>>())]);
        fs_err::write(self.work.path.join("uv.toml"), toml::to_string(&settings)?)?;
        uv.args(["--config-file", "uv.toml", "-o", ANSWER]);
        let output = uv.current_dir(&self.work.path).output().context("cannot run uv")?;
        if !output.status.success() {
            return Err(self.failure(&output.stderr.to_str_lossy()));
        }
        Ok(toml::from_str::<Answer>(&fs_err::read_to_string(self.work.path.join(ANSWER))?)?
            .packages)
    }

    /// `text` as uv is to see it: with no hash, and with any address redirected to its mirror.
    fn line(&self, text: &str) -> Result<String> {
        if text.contains("git+") {
            bail!(
                Diagnostic::bad_input(format!(
                    "`{text}` cannot be a constraint, an override or a build's requirement"
                ))
                .hint("list a repository among the requirements themselves")
            );
        }
        let word = |word: &str| match Url::parse(word) {
            Ok(address) if address.has_host() => self.fetcher.mirrors.redirect(&address).into(),
            _ => word.to_owned(),
        };
        let text = text.split(" --hash").next().unwrap_or_default().replace("@http", "@ http");
        Ok(text.split(' ').map(word).collect::<Vec<_>>().join(" "))
    }

    fn write_requirements(&self, question: &Question, uv: &mut Command) -> Result<()> {
        let [mut asks, mut constraints, mut overrides, mut excludes] = Default::default();
        let add =
            |list: &mut String, text: &str| anyhow::Ok(writeln!(list, "{}", self.line(text)?)?);
        let options = self.options.iter().filter(|option| {
            question.is_for_image
                || matches!(
                    PypiEntry::parse(option),
                    PypiEntry::Exclude(_) | PypiEntry::ExcludeNewer(_) | PypiEntry::NoIndex
                )
        });
        let mut all: Vec<_> =
            question.asks.iter().chain(options).collect::<BTreeSet<_>>().into_iter().collect();
        all.sort_by_cached_key(|ask| {
            self.setting.order.iter().position(|written| written == *ask).unwrap_or(usize::MAX)
        });
        for ask in all {
            match PypiEntry::parse(ask) {
                PypiEntry::Requirement(text) => add(&mut asks, text)?,
                PypiEntry::Constraint(text) => add(&mut constraints, text)?,
                PypiEntry::Override(text) => add(&mut overrides, text)?,
                PypiEntry::Exclude(name) => add(&mut excludes, name)?,
                PypiEntry::NoBinary(name) if question.fixed.contains(name) => {}
                PypiEntry::NoBinary(name) => drop(uv.arg(format!("--no-binary={name}"))),
                PypiEntry::OnlyBinary(name) => drop(uv.arg(format!("--only-binary={name}"))),
                PypiEntry::ExcludeNewer(time) => drop(uv.arg(format!("--exclude-newer={time}"))),
                PypiEntry::NoIndex => drop(uv.arg("--no-index")),
                PypiEntry::Pre => drop(uv.arg("--prerelease=allow")),
            }
        }
        question.pins.iter().try_for_each(|pin| add(&mut constraints, pin))?;
        for name in &question.fixed {
            add(&mut constraints, &format!("{name} @ {}", address_of(&self.stand_ins[name])?))?;
        }
        if question.is_for_image && self.options.contains(&PypiEntry::NoBinary(":all:").to_string())
        {
            uv.args(question.present.iter().map(|name| format!("--only-binary={name}")));
        }
        for (name, text) in [
            ("asks", asks),
            ("constraints", constraints),
            ("overrides", overrides),
            ("excludes", excludes),
        ] {
            fs_err::write::<_, String>(self.work.path.join(name), text)?;
        }
        uv.args([
            "asks",
            "--constraints=constraints",
            "--overrides=overrides",
            "--excludes=excludes",
        ]);
        Ok(())
    }

    /// uv keeps the versions that it finds in its output file.
    fn write_preferences(&self, question: &Question) -> Result<()> {
        let packages = question
            .preferred
            .iter()
            .map(|(name, version)| serde_json::json!({ "name": name, "version": version }));
        let answer = serde_json::json!({ "lock-version": "1.0", "created-by": "uv", "packages": packages.collect::<Vec<_>>() });
        Ok(fs_err::write(self.work.path.join(ANSWER), toml::to_string(&answer)?)?)
    }

    fn name_indexes(&self, question: &Question, uv: &mut Command) -> Result<()> {
        let has_tied = self.repos.values().any(|repo| !repo.packages.is_empty());
        let mut indexes: Vec<String> = Vec::new();
        if has_tied {
            indexes.push(address_of(&self.work.path.join("tied"))?.into());
        }
        // The packages that may move lie in a folder that is searched beside the indexes.
        let movable: Vec<_> = question.present.difference(&question.fixed).collect();
        let folder = self.work.path.join(crate::base::digest::Digest::of_value(&movable).short());
        if !folder.exists() {
            fs_err::create_dir(&folder)?;
            for wheel in movable.iter().map(|name| &self.stand_ins[*name]) {
                fs_err::copy(wheel, folder.join(wheel.file_name().unwrap_or_default()))?;
            }
        }
        let mut flat: Vec<String> = vec![address_of(&folder)?.into()];
        for index in Index::general(&self.repos) {
            if index.is_flat { &mut flat } else { &mut indexes }
                .push(index.root(self.fetcher)?.into());
        }
        let default = Index::new(PYPI, None).root(self.fetcher)?;
        self.fetcher.permit(&default).context("cannot choose wheels")?;
        // An address may hold a password, which other users could read on a command line.
        let addresses = [
            ("UV_DEFAULT_INDEX", default.into()),
            ("UV_INDEX", indexes.join(" ")),
            ("UV_FIND_LINKS", flat.join(",")),
        ];
        uv.envs(addresses.into_iter().filter(|(_, value)| !value.is_empty()));
        // With an extra index pip takes the best version of all, and people's files count on that.
        let is_ordered = has_tied || self.repos.values().any(|repo| repo.first);
        uv.args((!is_ordered).then_some("--index-strategy=unsafe-best-match"));
        Ok(())
    }

    fn failure(&self, said: &str) -> anyhow::Error {
        let unread =
            said.split("build `").nth(1).and_then(|rest| rest.split('`').next()?.split_once("=="));
        if let Some((name, version)) = unread.filter(|_| said.contains(REFUSAL)) {
            return NeedsMetadata { name: name.into(), version: version.into() }.into();
        } else if !["No solution found", "parse", "conflicting URLs"]
            .iter()
            .any(|words| said.contains(words))
        {
            return Diagnostic::failure("uv cannot read the indexes")
                .quote(said)
                .hint("check the network, or name a mirror of `pypi` under `[mirrors]`")
                .into();
        }
        let mut lines: Vec<_> =
            said.lines().filter(|line| !line.is_empty()).map(String::from).collect();
        let words = said
            .split_whitespace()
            .map(|word| Ecosystem::Pypi.package_in(word.trim_start_matches('`')));
        let words: BTreeSet<_> = words.collect();
        let fixed = self
            .setting
            .present
            .iter()
            .filter(|(name, package)| package.hold != Hold::Preferred && words.contains(*name));
        lines.extend(fixed.map(|(name, package)| {
            let remedy = if package.hold == Hold::Fixed {
                ", unless the spec's own `pypi` names it"
            } else {
                ""
            };
            format!(
                "{name} {} comes with {}, and no wheel may replace it{remedy}",
                package.version, package.bringer
            )
        }));
        Unsolvable(lines.join("\n")).into()
    }
}
