//! Asks uv which wheels an installation needs, for the image's Python and never the host's.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;
use std::io::Write as _;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bstr::ByteSlice;
use serde::Deserialize;
use url::Url;

use super::index::{Index, file_name};
use super::uv::Uv;
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::fetch::Fetcher;
use crate::lock::{BY_URL, PYPI, Package, RepoRequest};
use crate::scratch::Work;
use crate::source::{Candidates, Problem, Solver, Unsolvable};
use crate::spec::Ecosystem;

const ANSWER: &str = "pylock.toml";

/// What wheels must fit.
pub struct Interpreter {
    pub version: String,
    /// The minor version of the image's glibc.
    pub glibc: u32,
    /// By name, each package's version and who brought it.
    pub present: BTreeMap<String, (String, String)>,
}

pub struct Pypi<'a> {
    fetcher: &'a Fetcher<'a>,
    uv: Uv,
    work: Work,
    python: Interpreter,
    repos: BTreeMap<String, RepoRequest>,
    /// Every package that is known with its hash, by its path.
    known: BTreeMap<String, Package>,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(default)]
    packages: Vec<Chosen>,
}

#[derive(Deserialize)]
struct Chosen {
    name: String,
    #[serde(default)]
    version: String,
    #[serde(default)]
    wheels: Vec<Wheel>,
}

#[derive(Deserialize)]
struct Wheel {
    #[serde(alias = "path")]
    url: String,
    size: Option<u64>,
    #[serde(default)]
    hashes: BTreeMap<String, String>,
}

impl<'a> Pypi<'a> {
    pub fn open(
        fetcher: &'a Fetcher<'a>,
        work: Work,
        python: Interpreter,
        repos: BTreeMap<String, RepoRequest>,
    ) -> Result<Self> {
        let pypi =
            Self { fetcher, uv: Uv::open(fetcher)?, work, python, repos, known: BTreeMap::new() };
        // uv has no way to be told what is there, so each such package gets a wheel with no content.
        for (name, (version, _)) in &pypi.python.present {
            pypi.write_stand_in(name, version)?;
        }
        // Nor can it tie a dependency's dependency to an index. A first index with just those pages does.
        for (name, repo) in &pypi.repos {
            for project in &repo.packages {
                let (base, page) = Index::new(name, Some(repo)).page(fetcher, project)?;
                ensure!(
                    !page.is_empty(),
                    Diagnostic::bad_input(format!("the index `{name}` has no `{project}`"))
                        .hint("check its address and its `packages`")
                );
                let folder = pypi.work.path.join("tied").join(project);
                fs_err::create_dir_all(&folder)?;
                fs_err::write(
                    folder.join("index.html"),
                    format!("<base href=\"{base}\">\n{page}"),
                )?;
            }
        }
        Ok(pypi)
    }

    fn local(&self, name: &str) -> Result<Url> {
        Url::from_file_path(self.work.path.join(name))
            .map_err(|()| anyhow!("the scratch space has no absolute path"))
    }

    fn write_stand_in(&self, name: &str, version: &str) -> Result<()> {
        let file = stand_in(name, version);
        let mut wheel = zip::ZipWriter::new(fs_err::File::create(self.work.path.join(&file))?);
        let folder = format!("{}.dist-info", file.trim_end_matches("-py3-none-any.whl"));
        let metadata = format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n");
        for (part, text) in
            [("METADATA", &*metadata), ("RECORD", ""), ("WHEEL", "Wheel-Version: 1.0\n")]
        {
            wheel
                .start_file(format!("{folder}/{part}"), zip::write::SimpleFileOptions::default())?;
            wheel.write_all(text.as_bytes())?;
        }
        Ok(wheel.finish().map(drop)?)
    }

    fn write_problem(&self, problem: &Problem<'_>) -> Result<()> {
        let (mut asks, mut constraints) = (String::new(), String::new());
        let mut preferences = "lock-version = '1.0'\ncreated-by = 'uv'\n".to_owned();
        let exactly = |it: &Package| match it.repo.as_str() {
            BY_URL => format!("{} @ {}", it.name, it.path),
            _ => format!("{}=={}", it.name, it.version),
        };
        let redirected = |ask: &str| {
            let word = |word: &str| {
                Url::parse(word)
                    .ok()
                    .filter(Url::has_host)
                    .map_or(word.into(), |it| self.fetcher.mirrors.redirect(&it).to_string())
            };
            Vec::from_iter(ask.replace("@http", "@ http").split(' ').map(word)).join(" ")
        };
        for ask in problem.asks.iter().cloned().chain(problem.pinned.iter().map(exactly)) {
            let ask = redirected(ask.split(" --hash").next().unwrap_or_default());
            match ask.strip_prefix("-c ") {
                Some(constraint) => writeln!(constraints, "{constraint}")?,
                None if ask == "--pre" => {}
                None => writeln!(asks, "{ask}")?,
            }
        }
        for (name, (version, _)) in &self.python.present {
            writeln!(constraints, "{name} @ {}", self.local(&stand_in(name, version))?)?;
        }
        match problem.candidates {
            Candidates::Only(packages) => {
                packages
                    .iter()
                    .try_for_each(|it| writeln!(constraints, "{}", redirected(&exactly(it))))?;
            }
            Candidates::Preferring(packages) => {
                for Package { name, version, .. } in packages {
                    writeln!(preferences, "[[packages]]\nname = '{name}'\nversion = '{version}'")?;
                }
            }
        }
        if !preferences.contains("[[") {
            preferences.push_str("packages = []\n");
        }
        let files = [("asks", asks), ("constraints", constraints), (ANSWER, preferences)];
        Ok(files
            .into_iter()
            .try_for_each(|(name, text)| fs_err::write(self.work.path.join(name), text))?)
    }

    fn ask_uv(&self, problem: &Problem<'_>) -> Result<Answer> {
        let has_tied = self.repos.values().any(|repo| !repo.packages.is_empty());
        let (mut indexes, mut flat) =
            (Vec::from_iter(has_tied.then_some(self.local("tied")?.to_string())), Vec::new());
        for index in Index::general(&self.repos) {
            if index.is_flat { &mut flat } else { &mut indexes }
                .push(index.root(self.fetcher)?.into());
        }
        let default = Index::new(PYPI, None).root(self.fetcher)?;
        self.fetcher.permit(&default).context("cannot choose wheels")?;
        let platform = match self.python.glibc {
            ..28 => 17,
            28..31 => 28,
            minor => minor.min(40),
        };

        let mut uv = self.uv.compile();
        // An address may hold a password, which other users could read on a command line.
        let addresses = [
            ("UV_DEFAULT_INDEX", default.into()),
            ("UV_INDEX", indexes.join(" ")),
            ("UV_FIND_LINKS", flat.join(",")),
        ];
        uv.envs(addresses.into_iter().filter(|(_, value)| !value.is_empty()));
        uv.args([
            "asks",
            "--constraints",
            "constraints",
            "-o",
            ANSWER,
            "--python-version",
            &self.python.version,
        ]);
        uv.arg(format!("--python-platform=x86_64-manylinux_2_{platform}"));
        // With an extra index pip takes the best version of all, and people's files count on that.
        let is_ordered = has_tied || self.repos.values().any(|repo| repo.first);
        uv.args((!is_ordered).then_some("--index-strategy=unsafe-best-match"));
        uv.args(problem.asks.contains("--pre").then_some("--prerelease=allow"));
        let output = uv.current_dir(&self.work.path).output().context("cannot run uv")?;
        if !output.status.success() {
            return Err(self.failure(&output.stderr.to_str_lossy()));
        }
        Ok(toml::from_str(&fs_err::read_to_string(self.work.path.join(ANSWER))?)?)
    }

    fn failure(&self, said: &str) -> anyhow::Error {
        if !["No solution found", "parse", "conflicting URLs"]
            .iter()
            .any(|words| said.contains(words))
        {
            return Diagnostic::failure("uv cannot read the indexes")
                .quote(said)
                .hint("check the network, or name a mirror of `pypi` under `[mirrors]`")
                .into();
        }
        let lines = said.lines().filter(|line| !line.contains("--no-build") && !line.is_empty());
        let mut explanation = Vec::from_iter(lines).join("\n");
        let words: BTreeSet<_> = said
            .split_whitespace()
            .map(|it| Ecosystem::Pypi.package_in(it.trim_start_matches('`')))
            .collect();
        for (name, (version, bringer)) in
            self.python.present.iter().filter(|it| words.contains(it.0))
        {
            write!(
                explanation,
                "\n{name} {version} comes with {bringer}, and no wheel may replace it"
            )
            .ok();
        }
        let lacks_wheel =
            said.split("Wheels are required for `").nth(1).and_then(|rest| rest.split('`').next());
        let sdist = lacks_wheel.map(|name| {
            let links = Index::new(PYPI, None).links(self.fetcher, name).unwrap_or_default();
            let versions = links.iter().filter_map(|link| link.sdist_version(name));
            let newest = versions
                .max_by_key(|it| Vec::from_iter(it.split('.').map(|it| it.parse::<u64>().ok())));
            let asked =
                said.split(&format!("{name}==")).nth(1).and_then(|it| it.split([' ', ',']).next());
            (name.to_owned(), asked.or(newest).unwrap_or("VERSION").to_owned())
        });
        Unsolvable { explanation, sdist }.into()
    }

    fn package(
        &mut self,
        Chosen { name, version, wheels }: Chosen,
        asks: &BTreeSet<String>,
    ) -> Result<Package> {
        let asks: Vec<_> =
            asks.iter().filter(|ask| Ecosystem::Pypi.package_in(ask) == name).collect();
        let hashes: Vec<_> = asks
            .iter()
            .flat_map(|ask| ask.split("sha256").skip(1))
            .filter_map(|it| it.get(1..65))
            .collect();
        let is_listed = |hash: &str| hashes.is_empty() || hashes.contains(&hash);
        let wheel = wheels.iter().max_by_key(|it| {
            (it.hashes.get("sha256").is_none_or(|it| is_listed(it)), rank(&file_name(&it.url)))
        });
        let written = asks.iter().find_map(|ask| {
            ask.split_once('@')?.1.split_whitespace().next()?.split(['#', ';']).next()
        });
        let by_url = || {
            self.known
                .values()
                .find(|it| it.name == name && it.repo == BY_URL)
                .map(|it| it.path.as_str())
        };
        let (index, path) = match wheel {
            Some(wheel) => (true, format!("{name}/{}", file_name(&wheel.url))),
            None => (
                false,
                written
                    .or_else(by_url)
                    .with_context(|| format!("uv chose no wheel of `{name}`"))?
                    .into(),
            ),
        };
        let package = if let Some(known) =
            self.known.get(&path).filter(|it| self.may_serve(&it.repo, &name))
        {
            known.clone()
        } else {
            let index = index.then(|| self.index_with(&name, &path)).transpose()?;
            let stated = wheel
                .and_then(|it| Some((it.hashes.get("sha256")?.parse::<Digest>().ok()?, it.size)));
            let (digest, size) = match (stated, &index) {
                (Some((digest, Some(size))), _) => (digest, size),
                (_, Some(index)) => {
                    self.fetcher.fetch_unlocked(&index.address_of(self.fetcher, &path)?)?
                }
                (_, None) => self.fetcher.fetch_unlocked(&path.parse()?)?,
            };
            ensure!(
                stated.is_none_or(|it| it.0 == digest),
                "`{path}` does not match the hash that its index states"
            );
            Package {
                name,
                version,
                repo: index.map_or(BY_URL.into(), |it| it.name),
                path,
                size,
                digest,
            }
        };
        ensure!(
            is_listed(&package.digest.hex()),
            Diagnostic::bad_input(format!(
                "`{}` has none of the hashes that are asked for",
                package.file_name()
            ))
            .hint(format!("if you trust it, add `--hash={}`", package.digest))
        );
        Ok(self.known.entry(package.path.clone()).insert_entry(package).get().clone())
    }

    fn may_serve(&self, repo: &str, project: &str) -> bool {
        repo == BY_URL
            || Index::serving(&self.repos, project).iter().any(|index| index.name == repo)
    }

    /// uv does not say which index a wheel is from.
    fn index_with(&self, project: &str, path: &str) -> Result<Index> {
        let mut indexes = Index::serving(&self.repos, project);
        let last = indexes.pop().context("there is no index")?;
        for index in indexes {
            if index
                .links(self.fetcher, project)?
                .iter()
                .any(|link| path.ends_with(&format!("/{}", link.file)))
            {
                return Ok(index);
            }
        }
        Ok(last)
    }
}

impl Solver for Pypi<'_> {
    fn solve(&mut self, problem: &Problem<'_>) -> Result<Vec<Package>> {
        let (Candidates::Only(old) | Candidates::Preferring(old)) = problem.candidates;
        self.known.extend(old.iter().map(|package| (package.path.clone(), package.clone())));
        self.write_problem(problem)?;
        let mut chosen = self.ask_uv(problem)?.packages;
        chosen.retain(|it| !self.python.present.contains_key(&it.name));
        if let Some(odd) = chosen.iter().find(|it| it.version.is_empty()) {
            bail!("uv gave no version for `{}`", odd.name);
        }
        chosen.into_iter().map(|it| self.package(it, problem.asks)).collect()
    }
}

fn stand_in(name: &str, version: &str) -> String {
    format!("{}-{}-py3-none-any.whl", name.replace('-', "_"), version.replace('-', "_"))
}

/// Among wheels that all fit, pip prefers the one for this very Python, and then the newest platform.
fn rank(file: &str) -> impl Ord + use<> {
    let mut tags = file.trim_end_matches(".whl").rsplit('-');
    let [platform, abi, python] = [(); 3].map(|()| tags.next().unwrap_or_default());
    let number = |text: &str| {
        text.split(|c: char| !c.is_ascii_digit()).next().and_then(|it| it.parse::<u32>().ok())
    };
    let glibc = platform.split("manylinux_2_").skip(1).filter_map(number).max();
    (
        abi.starts_with("cp"),
        abi == "abi3",
        python.strip_prefix("cp3").and_then(number),
        platform != "any",
        glibc,
        file.to_owned(),
    )
}
