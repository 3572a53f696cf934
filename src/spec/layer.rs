//! A layer as it holds for one variant: every value concrete and checked.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use url::Url;

use super::recipe::{self, EnvValue, Recipe};
use super::settings::{Environment, Settings};
use super::text::{Location, Text, Written};
use super::variables::Scope;
use super::waiver::{Waiver, path_pattern};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::shell::is_identifier;
use crate::target::Target;

type Result<T> = std::result::Result<T, Diagnostic>;

/// The repositories whose address comes from the machine, and so stands in no recipe or lock.
const DEBIAN_REPOS: [&str; 2] = ["debian", "debian-security"];

#[derive(Debug, Default)]
pub struct Layer {
    pub name: String,
    /// Every layer beneath it in the image, directly or not.
    pub needs: BTreeSet<String>,
    /// Every layer that its script sees: its needs, and those for the build only.
    pub sees: BTreeSet<String>,
    /// The length of the longest chain of layers beneath it.
    pub depth: usize,
    pub deb: Asks,
    pub conda: Asks,
    /// conda's virtual packages, such as `__cuda=12.6`.
    pub virtual_packages: Vec<String>,
    pub repos: BTreeMap<String, Repo>,
    pub script: Option<Script>,
    pub tests: Vec<Test>,
    /// Patterns of the files that belong to the GPU which their path names.
    pub kernel_files: Vec<String>,
    pub waivers: Vec<Waiver>,
    pub settings: Settings,
}

/// The packages that a layer asks one ecosystem for.
#[derive(Debug, Default)]
pub struct Asks {
    pub image: Vec<Text>,
    pub build: Vec<Text>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repo {
    pub address: Option<Url>,
    pub suites: Vec<String>,
    pub components: Vec<String>,
    /// The path of its OpenPGP key.
    pub key: Text,
    pub accept_expired: bool,
}

#[derive(Debug, Default)]
pub struct Script {
    pub run: String,
    pub is_per_gpu: bool,
    /// The layer's variables, and the target's if it is `per_gpu`.
    pub variables: BTreeMap<String, String>,
    pub env: Environment,
    pub sources: BTreeMap<String, Source>,
}

pub type Source = Written<SourceAddress>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourceAddress {
    /// `path` is as it was written.
    Path {
        path: String,
        location: Location,
        exclude: Vec<String>,
    },
    Url {
        url: Url,
        sha256: Option<Digest>,
    },
}

/// Also the form in which an image carries its tests.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Test {
    pub name: String,
    pub run: String,
    pub env: BTreeMap<String, String>,
}

impl Layer {
    /// Everything but the layer's place among the others.
    pub(super) fn evaluate(
        name: &str,
        recipe: &Recipe,
        scope: &Scope,
        target: Option<&Target>,
    ) -> Result<Self> {
        let mut variables = BTreeMap::new();
        for name in recipe.vars.keys() {
            variables.insert(identifier(name)?, scope.values[&name.value].clone());
        }
        let asks = |image, build| {
            Ok(Asks { image: packages(image, scope)?, build: packages(build, scope)? })
        };
        let repos = recipe
            .repos
            .iter()
            .map(|(name, keys)| Ok((plain_name(name)?, repo(name, keys, scope)?)));
        let kernel_files = recipe.kernel_files.iter().map(|it| path_pattern(it, scope));
        let waivers = recipe.waive.iter().map(|it| Waiver::evaluate(it, scope));
        Ok(Self {
            name: name.into(),
            deb: asks(&recipe.deb, &recipe.build.deb)?,
            conda: asks(&recipe.conda, &recipe.build.conda)?,
            virtual_packages: virtual_packages(&scope.expand_all(&recipe.supplies)?)?,
            repos: repos.collect::<Result<_>>()?,
            script: script(recipe, scope, variables.clone(), target)?,
            tests: tests(name, recipe, variables, target),
            kernel_files: kernel_files.collect::<Result<_>>()?,
            waivers: waivers.collect::<Result<_>>()?,
            settings: settings(recipe, scope)?,
            ..Self::default()
        })
    }

    pub fn sources(&self) -> impl Iterator<Item = (&String, &Source)> {
        self.script.iter().flat_map(|script| &script.sources)
    }
}

fn identifier(name: &Text) -> Result<String> {
    if is_identifier(name) {
        return Ok(name.value.clone());
    }
    Err(name
        .error(format!("`{name}` cannot name a variable"))
        .hint("use letters, digits and `_`, and no digit first"))
}

/// A name that is safe as one component of a path.
pub(super) fn plain_name(name: &Text) -> Result<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.+".contains(c);
    if name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_plain) {
        return Ok(name.value.clone());
    }
    Err(name
        .error(format!("`{name}` is not a valid name"))
        .hint("start with a letter or a digit, and go on with those or `-_.+`"))
}

fn packages(written: &[Text], scope: &Scope) -> Result<Vec<Text>> {
    let package = |text: &Text| match scope.expand(text)?.trim() {
        ask if ask.is_empty() || ask.starts_with('-') || ask.contains('\n') => {
            Err(text.error(format!("`{ask}` does not name a package")))
        }
        ask => Ok(text.with(ask.to_owned())),
    };
    written.iter().map(package).collect()
}

fn virtual_packages(supplies: &[Text]) -> Result<Vec<String>> {
    let package = |text: &Text| match text.strip_prefix("conda:") {
        Some(package) if package.starts_with("__") && package.contains('=') => {
            Ok(package.replace("==", "="))
        }
        _ => Err(text
            .error(format!("a layer cannot supply `{text}`"))
            .hint("`supplies` takes conda's virtual packages, such as `conda:__cuda=12.6`")),
    };
    supplies.iter().map(package).collect()
}

fn url(text: &Text) -> Result<Url> {
    let url = Url::parse(text.trim())
        .ok()
        .filter(|url| ["http", "https", "file"].contains(&url.scheme()));
    match url {
        None => Err(text
            .error(format!("`{text}` is not an address that can be fetched"))
            .hint("it starts with `https://`, `http://` or `file://`")),
        // No place: an excerpt would print the secret.
        Some(url) if url.password().is_some() || !url.username().is_empty() => {
            Err(Diagnostic::bad_input(format!(
                "an address in `{}` holds credentials",
                text.place().file
            ))
            .hint("they would reach the lock and the image; put them in a `[mirrors]` entry"))
        }
        Some(url) => Ok(url),
    }
}

fn repo(name: &Text, keys: &recipe::Repo, scope: &Scope) -> Result<Repo> {
    let lacks = |key: &str| name.error(format!("the repository `{name}` has no `{key}`"));
    let address = scope.expand_option(keys.deb.as_ref())?.as_ref().map(url).transpose()?;
    if address.is_none() && !DEBIAN_REPOS.contains(&&name[..]) {
        return Err(lacks("deb").hint("give its address: `deb = \"https://…\"`"));
    }
    let words = |texts: &[Text]| {
        let word = |text: Text| {
            if text.contains(char::is_whitespace) || text.is_empty() {
                return Err(text.error(format!("`{text}` is not one word")));
            }
            Ok(text.value)
        };
        scope.expand_all(texts)?.into_iter().map(word).collect::<Result<Vec<_>>>()
    };
    let (suites, mut components) = (words(&keys.suites)?, words(&keys.components)?);
    if suites.is_empty() {
        return Err(lacks("suites").hint("name a release, such as `suites = [\"trixie\"]`"));
    }
    // A suite that ends in a slash is a flat repository, which has no components.
    if components.is_empty() && !suites[0].ends_with('/') {
        components.push("main".into());
    }
    let key = scope.expand_option(keys.key.as_ref())?;
    let key = key.ok_or_else(|| lacks("key").hint("give the path of its OpenPGP public key"))?;
    Ok(Repo { address, suites, components, key, accept_expired: keys.accept_expired == Some(true) })
}

fn script(
    recipe: &Recipe,
    scope: &Scope,
    mut env: BTreeMap<String, String>,
    target: Option<&Target>,
) -> Result<Option<Script>> {
    let build = &recipe.build;
    if let Some(per_gpu) = build.per_gpu.as_ref().filter(|per_gpu| per_gpu.value) {
        let target = target.ok_or_else(|| {
            per_gpu
                .error("this layer is built for each GPU, and the spec names none")
                .hint("list targets in the spec, as in `gpus = [\"sm_80\"]`, or pass `--gpu`")
        })?;
        env.extend(target.build_variables());
    }
    let Some(run) = &build.run else {
        let for_script = recipe.sources.keys().chain(&recipe.build_needs).chain(build.env.keys());
        return match for_script.chain(&build.deb).chain(&build.conda).next() {
            Some(unused) => Err(unused
                .error(format!("`{unused}` is for a build script, and the layer has none"))
                .hint("add `run` under `[build]`; only what it writes outside /build is kept")),
            None => Ok(None),
        };
    };
    let sources = recipe
        .sources
        .iter()
        .map(|(name, keys)| Ok((plain_name(name)?, source(name, keys, scope)?)));
    Ok(Some(Script {
        run: run.value.clone(),
        is_per_gpu: build.per_gpu.as_ref().is_some_and(|it| it.value),
        variables: env,
        env: environment(&build.env, scope)?,
        sources: sources.collect::<Result<_>>()?,
    }))
}

fn source(name: &Text, keys: &recipe::Source, scope: &Scope) -> Result<Source> {
    let sha256 = scope.expand_option(keys.sha256.as_ref())?;
    match (scope.expand_option(keys.path.as_ref())?, scope.expand_option(keys.url.as_ref())?) {
        (Some(path), None) if sha256.is_none() => {
            let exclude = scope.expand_strings(&keys.exclude)?;
            Ok(path.with(SourceAddress::Path {
                path: path.value.clone(),
                location: path.locate(&path.value),
                exclude,
            }))
        }
        (None, Some(address)) if keys.exclude.is_empty() => {
            let parse =
                |text: Text| text.trim().parse().map_err(|error| text.error(format!("{error}")));
            let sha256 = sha256.map(parse).transpose()?;
            Ok(address.with(SourceAddress::Url { url: url(&address)?, sha256 }))
        }
        _ => Err(name
            .error(format!("the source `{name}` needs either `path` or `url`"))
            .hint("`exclude` goes with `path`, and `sha256` with `url`")),
    }
}

fn tests(
    layer: &str,
    recipe: &Recipe,
    mut env: BTreeMap<String, String>,
    target: Option<&Target>,
) -> Vec<Test> {
    if let Some(target) = target {
        env.insert("GPU_TARGET".into(), target.to_string());
    }
    let test = |(number, test): (u32, &recipe::Test)| Test {
        name: format!("{layer}: test {number}"),
        run: test.run.value.clone(),
        env: env.clone(),
    };
    (1..).zip(&recipe.test).map(test).collect()
}

fn environment(keys: &BTreeMap<Text, Written<EnvValue>>, scope: &Scope) -> Result<Environment> {
    let mut env = Environment::new();
    for (name, written) in keys {
        let expand = |value: &String| Ok(scope.expand(&written.with(value.clone()))?.value);
        let value = match &written.value {
            EnvValue::Replace(value) if refers_to(value, name) => {
                return Err(written
                    .error(format!("`${name}` would stay as it is: `env` takes values literally"))
                    .hint(format!(
                        "put folders in front with a list: `{name} = [\"/opt/tool/bin\"]`"
                    )));
            }
            EnvValue::Replace(value) => EnvValue::Replace(expand(value)?),
            EnvValue::Prepend(folders) => {
                EnvValue::Prepend(folders.iter().map(expand).collect::<Result<_>>()?)
            }
        };
        env.insert(identifier(name)?, written.with(value));
    }
    Ok(env)
}

fn settings(recipe: &Recipe, scope: &Scope) -> Result<Settings> {
    let mut settings = Settings { env: environment(&recipe.env, scope)?, ..Settings::default() };
    for (name, value) in &recipe.labels {
        if name.starts_with(super::settings::RESERVED_LABELS) {
            return Err(name
                .error(format!("the label `{name}` is imgbuild's own"))
                .hint("rename it"));
        }
        settings.labels.insert(name.value.clone(), scope.expand(value)?);
    }
    let words = |list: &Written<Vec<Text>>| Ok(list.with(scope.expand_strings(&list.value)?));
    settings.entrypoint = recipe.entrypoint.as_ref().map(words).transpose()?;
    settings.cmd = recipe.cmd.as_ref().map(words).transpose()?;
    settings.workdir = scope.expand_option(recipe.workdir.as_ref())?;
    Ok(settings)
}

/// Whether `value` is the shell idiom for extending the search path `name`.
fn refers_to(value: &str, name: &str) -> bool {
    value.split(':').any(|part| part == format!("${name}") || part == format!("${{{name}}}"))
}
