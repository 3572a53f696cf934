//! Reads the user's own `requirements.txt` and `environment.yml` into a layer.
//!
//! A constraint becomes the ask `-c SPECIFIER`, and `--pre` an ask of its own, so that the lock
//! knows them like any other.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::layer::Layer;
use super::recipe::{EnvValue, Paths, Recipe};
use super::repo::{Index, url};
use super::text::{File, Text};
use super::variables::Scope;
use super::variant::Library;
use crate::diagnostic::Diagnostic;
use crate::shell::is_identifier;

/// A file that includes itself gets this deep.
const MAX_DEPTH: usize = 16;
/// They say how pip goes about its work, and change nothing here.
const IGNORED_OPTIONS: [&str; 10] = [
    "--no-binary",
    "--no-build-isolation",
    "--no-cache-dir",
    "--only-binary",
    "--prefer-binary",
    "--require-hashes",
    "--trusted-host",
    "--upgrade",
    "--use-feature",
    "-U",
];

pub struct Importer<'a> {
    pub layer: &'a mut Layer,
    pub library: &'a dyn Library,
    /// Every file that was read is added.
    pub files: &'a mut Vec<File>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct CondaEnvironment {
    dependencies: Option<Vec<Dependency>>,
    variables: Option<BTreeMap<String, Option<String>>>,
    #[serde(rename = "name")]
    _name: IgnoredAny,
    #[serde(rename = "prefix")]
    _prefix: IgnoredAny,
    #[serde(rename = "channels")]
    _channels: IgnoredAny,
    #[serde(rename = "platforms")]
    _platforms: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a package, or `pip:` and a list")]
enum Dependency {
    Conda(String),
    Pip { pip: Option<Vec<String>> },
}

impl Importer<'_> {
    pub fn import(&mut self, recipe: &Recipe, scope: &Scope) -> Result<()> {
        if let Some(written) = &recipe.requirements {
            let paths = match &written.value {
                Paths::One(path) => std::slice::from_ref(path),
                Paths::Several(paths) => paths,
            };
            for path in paths {
                self.requirements(&scope.expand(&written.with(path.clone()))?, "", 0)?;
            }
        }
        scope.expand_option(recipe.environment.as_ref())?.map_or(Ok(()), |it| self.environment(&it))
    }

    fn read(&mut self, path: &Text) -> Result<File> {
        let location = path.locate(&path.value);
        let file = self.library.file(&location)?.with_context(|| {
            path.error(format!("there is no file at `{location}`"))
                .hint("a relative path counts from the file that holds it")
        })?;
        if let Some(number) = file.text().lines().position(has_secret) {
            // No place: an excerpt would print the secret.
            bail!(Diagnostic::bad_input(format!("line {} of `{location}` holds a password or a token", number + 1))
                .hint("the file travels in the image, comments too; put credentials in a `[mirrors]` entry"));
        }
        self.files.push(file.clone());
        Ok(file)
    }

    fn environment(&mut self, path: &Text) -> Result<()> {
        let file = self.read(path)?;
        let CondaEnvironment { dependencies, variables, .. } = serde_yaml::from_str(file.text())
            .map_err(|error| {
                let at = error.location().map_or(0, |it| it.index());
                file.text_at(at..at, String::new())
                    .error(format!("it is not a conda environment: {error}"))
            })?;
        let written = |text: &str| {
            let at = file
                .text()
                .find(&format!(" {text}"))
                .map_or(0..0, |at| at + 1..at + 1 + text.len());
            file.text_at(at, text.into())
        };
        for dependency in dependencies.into_iter().flatten() {
            match dependency {
                Dependency::Conda(ask) => self.layer.conda.image.push(written(&ask)),
                Dependency::Pip { pip } => {
                    self.layer.conda.image.push(written("pip"));
                    pip.iter().flatten().try_for_each(|line| self.line(&written(line), "", 0))?;
                }
            }
        }
        for (name, value) in variables.into_iter().flatten() {
            if !is_identifier(&name) {
                bail!(written(&name).error(format!("`{name}` cannot name a variable")));
            }
            let value = written(&name).with(EnvValue::Replace(value.unwrap_or_default()));
            self.layer.settings.env.entry(name).or_insert(value);
        }
        Ok(())
    }

    fn requirements(&mut self, path: &Text, prefix: &str, depth: usize) -> Result<()> {
        if depth == MAX_DEPTH {
            bail!(path.error("these files include each other"));
        }
        let file = self.read(path)?;
        let (mut start, mut end, mut joined) = (0, 0, String::new());
        for line in file.text().split_inclusive('\n').chain([""]) {
            end += line.len();
            let is_comment =
                |&(at, _): &(usize, &str)| at == 0 || line[..at].ends_with(char::is_whitespace);
            let content =
                line.match_indices('#').find(is_comment).map_or(line, |(at, _)| &line[..at]);
            joined.push_str(content.trim_end().trim_end_matches('\\'));
            if !content.trim_end().ends_with('\\') {
                let words: Vec<_> = joined.split_whitespace().collect();
                let span = start..start + file.text()[start..end].trim_end().len();
                self.line(&file.text_at(span, words.join(" ")), prefix, depth)?;
                (start, joined) = (end, String::new());
            }
        }
        Ok(())
    }

    fn line(&mut self, line: &Text, prefix: &str, depth: usize) -> Result<()> {
        if line.contains("${") {
            bail!(
                line.error("variables of the host do not reach a build").hint(
                    "write the value out; credentials belong under `[mirrors]` in config.toml"
                )
            );
        } else if !line.starts_with('-') {
            if !line.is_empty() {
                self.layer.pypi.image.push(line.with(format!("{prefix}{}", requirement(line)?)));
            }
            return Ok(());
        }
        let (option, value) = match line.split_once([' ', '=']) {
            Some(both) if line.starts_with("--") => both,
            _ => line.split_at_checked(2).filter(|_| !line.starts_with("--")).unwrap_or((line, "")),
        };
        let value = line.with(value.trim().trim_matches(['"', '\'']).to_owned());
        match option {
            "-r" | "--requirement" => self.requirements(&value, prefix, depth + 1)?,
            "-c" | "--constraint" => self.requirements(&value, "-c ", depth + 1)?,
            "-i" | "--index-url" | "--extra-index-url" | "-f" | "--find-links" => {
                self.index(&value, option)?
            }
            "--pre" => self.layer.pypi.image.push(line.clone()),
            "-e" | "--editable" => bail!(needs_a_build(&value)),
            _ if IGNORED_OPTIONS.contains(&option) => {}
            _ => bail!(
                line.error(format!("imgbuild does not take pip's option `{option}`"))
                    .hint("remove it")
            ),
        }
        Ok(())
    }

    fn index(&mut self, written: &Text, option: &str) -> Result<()> {
        let (is_flat, is_first) =
            (matches!(option, "-f" | "--find-links"), matches!(option, "-i" | "--index-url"));
        let address = url(written)?;
        let words =
            address[url::Position::BeforeHost..].split(|c: char| !c.is_ascii_alphanumeric());
        let name = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
        self.layer
            .indexes
            .insert(name, written.with(Index { address, is_flat, is_first, packages: Vec::new() }));
        Ok(())
    }
}

/// Whether an address in `line` has a password, or a token as conda writes them.
fn has_secret(line: &str) -> bool {
    let addresses = line.split("://").skip(1).filter_map(|rest| rest.split_whitespace().next());
    addresses.into_iter().any(|address| {
        let login = address.split('/').next().and_then(|it| it.rsplit_once('@')).map(|it| it.0);
        // Forums and file hosts have `/t/` too, before a word.
        let token = address.split_once("/t/").and_then(|(_, rest)| rest.split('/').next());
        login.is_some_and(|it| it != "git" && !it.contains("${"))
            || token.is_some_and(|it| it.bytes().filter(u8::is_ascii_digit).count() >= 6)
    })
}

/// The requirement as uv is to see it. What only running its own code could make a wheel of is refused.
pub fn requirement(ask: &Text) -> Result<Text, Diagnostic> {
    let mut options = ask.split(" --").skip(1);
    if let Some(option) = options.find(|it| !it.replace(' ', "=").starts_with("hash=sha256:")) {
        let name = option.split([' ', ':']).next().unwrap_or_default();
        return Err(ask
            .error(format!("`--{name}` cannot follow a requirement"))
            .hint("only `--hash=sha256:…` can; an index has a line of its own"));
    }
    let specifier =
        ask.split(';').next().unwrap_or_default().split(" --").next().unwrap_or_default().trim();
    let file = |address: &str| {
        address
            .split(['#', '?'])
            .next()
            .and_then(|it| it.rsplit('/').next())
            .unwrap_or_default()
            .to_owned()
    };
    let is_wheel =
        |address: &str| std::path::Path::new(&file(address)).extension() == Some("whl".as_ref());
    let is_name =
        |name: &str| !name.contains(['/', ':']) && !name.starts_with('.') && !is_wheel(name);
    let (address, is_named) = match specifier.split_once('@') {
        Some((name, address)) if is_name(name) => (ask.with(address.trim().to_owned()), true),
        _ if is_name(specifier) => return Ok(ask.clone()),
        _ => (ask.with(specifier.to_owned()), false),
    };
    if let Some(plain) =
        address.strip_prefix("git+").or(Some(&address[..])).filter(|it| it.starts_with("http"))
    {
        url(&ask.with(plain.to_owned()))?;
    }
    match (is_wheel(&address), address.starts_with("http")) {
        (true, true) if is_named => Ok(ask.clone()),
        (true, true) => Ok(ask.with(format!("{} @ {ask}", file(&address).split('-').next().unwrap_or_default()))),
        (true, false) => Err(ask
            .error("a wheel on this machine needs an index")
            .hint("ask for it by name, and add `[repos.local]` with `pypi = \"file:///FOLDER\"` and `flat = true`")),
        _ => Err(needs_a_build(&address)),
    }
}

fn needs_a_build(address: &Text) -> Diagnostic {
    let plain = address.split('#').next().unwrap_or_default();
    let source = match plain
        .strip_prefix("git+")
        .map(|it| it.rsplit_once('@').filter(|it| !it.1.contains('/')).unwrap_or((it, "main")))
    {
        Some((repository, rev)) => format!("{{ git = \"{repository}\", rev = \"{rev}\" }}"),
        None if plain.starts_with("http") => format!("{{ url = \"{plain}\" }}"),
        None if plain.starts_with("file:") => {
            return address
                .error("this names a file of the machine on which `pip freeze` ran")
                .hint("write `NAME==VERSION`, as `pip list --format=freeze` does");
        }
        None => format!("{{ path = \"../{}\" }}", plain.trim_start_matches("./")),
    };
    address
        .error("this has to be built, and locking runs no package's code")
        .hint(build_advice("NAME", "VERSION", &source))
}

/// The layer that builds a Python package from `source`.
pub fn build_advice(name: &str, version: &str, source: &str) -> String {
    format!(
        r#"build it in `layers/{name}.toml`, and add that to the spec's `layers`:
    needs = ["python"]
    pypi = []    # what it needs to run
    supplies = ["pypi:{name}=={version}"]
    sources.{name} = {source}
    build.pypi = ["setuptools", "wheel"]
    build.run = "pip install --no-build-isolation --no-deps ./{name}""#
    )
}

#[cfg(test)]
mod tests {
    use super::has_secret;

    #[test]
    fn a_token_is_told_from_an_ordinary_address() {
        assert!(has_secret("- https://example.com/t/ab-0123abcd-4567-89ab/channel"));
        assert!(!has_secret("# see https://example.com/t/a-topic/1234567"));
    }
}
