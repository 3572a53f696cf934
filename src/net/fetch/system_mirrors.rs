//! Finds the mirrors that this machine's own apt, conda and pip are set up with.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rattler_conda_types::ChannelConfig;
use serde::{Deserialize, Deserializer};
use url::Url;

use super::urls::join;
use crate::base::diagnostic::Diagnostic;
use crate::system::host;

/// Anaconda's own channel, which is used only if a project names it.
const DEFAULTS: &str = "defaults";
const DEFAULTS_URL: &str = "https://repo.anaconda.com/pkgs/main";

/// Returns the URLs of `debian` and `debian-security`, as far as the machine's apt has them.
pub fn debian() -> BTreeMap<&'static str, Url> {
    let os_release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    // apt knows the origin only of an index that it has downloaded. The others are recognised by
    // the machine's own codename.
    let configured = apt_index_targets(&["--no-release-info"]);
    let mut mirrors = parse_index_targets(&configured, debian_codename(&os_release));
    mirrors.extend(parse_index_targets(&apt_index_targets(&[]), None));
    mirrors
}

/// Returns the codename in an `os-release` file, if the file is Debian's.
pub fn debian_codename(os_release: &str) -> Option<&str> {
    let value =
        |key| Some(os_release.lines().find_map(|line| line.strip_prefix(key))?.trim_matches('"'));
    if value("ID=")? == "debian" { value("VERSION_CODENAME=") } else { None }
}

/// Lists the indexes of the machine's apt, one on each line. The list is empty if there is no apt.
fn apt_index_targets(options: &[&str]) -> String {
    let format = "$(REPO_URI)|$(RELEASE)|$(COMPONENT)|$(ORIGIN)";
    Command::new("apt-get")
        .args(["indextargets", "--format", format])
        .args(options)
        .output()
        .map(|output| String::from_utf8_lossy(&output.stdout).into_owned())
        .unwrap_or_default()
}

fn parse_index_targets(targets: &str, host_codename: Option<&str>) -> BTreeMap<&'static str, Url> {
    let mut mirrors = BTreeMap::new();
    for line in targets.lines() {
        let fields: Vec<_> = line.split('|').collect();
        let [uri, suite, "main", origin] = fields[..] else { continue };
        let (codename, name) = match suite.strip_suffix("-security") {
            Some(codename) => (codename, "debian-security"),
            None => (suite, "debian"),
        };
        let is_debian =
            origin == "Debian" || (host_codename == Some(codename) && uri.contains("debian"));
        if is_debian && let Some(url) = parse_apt_uri(uri) {
            mirrors.entry(name).or_insert(url);
        }
    }
    mirrors
}

/// Returns a URL that imgbuild can download from.
fn parse_apt_uri(uri: &str) -> Option<Url> {
    // Cloud images name a file that lists their mirrors.
    if let Some(path) = uri.strip_prefix("mirror+file:") {
        let list = std::fs::read_to_string(path.trim_end_matches('/')).ok()?;
        return list.split_whitespace().find_map(parse_apt_uri);
    }
    Url::parse(uri).ok().filter(|url| ["http", "https", "file"].contains(&url.scheme()))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condarc {
    #[serde(deserialize_with = "null_as_empty")]
    mirrored_channels: BTreeMap<String, Vec<String>>,
    #[serde(deserialize_with = "null_as_empty")]
    custom_channels: BTreeMap<String, String>,
    #[serde(deserialize_with = "null_as_empty")]
    channels: Vec<String>,
    #[serde(deserialize_with = "null_as_empty")]
    default_channels: Vec<String>,
    channel_alias: Option<String>,
}

/// A key with no value, such as a list whose items are commented out, must not spoil the file.
fn null_as_empty<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

impl Condarc {
    fn read(path: &Path) -> Result<Self> {
        let parsed: Option<Option<Self>> = serde_saphyr::from_str(&read_settings(path)?).ok();
        // The parser's message is dropped, since it quotes the file, which may hold a password.
        Ok(parsed.with_context(|| unusable(&format!("`{}`", path.display())))?.unwrap_or_default())
    }

    fn channel(&self, name: &str) -> Option<Url> {
        let mirrored = self.mirrored_channels.get(name).into_iter().flatten();
        let suffix = format!("/{name}");
        let listed =
            self.channels.iter().filter(|url| url.trim_end_matches('/').ends_with(&suffix));
        if let Some(url) = mirrored.chain(listed).find_map(|url| url.parse().ok()) {
            return Some(url);
        }
        if let Some(base) = self.custom_channels.get(name)
            && let Ok(base) = base.parse()
        {
            return Some(join(&base, name));
        }
        if name == DEFAULTS {
            return self.default_channels.first()?.parse().ok();
        }
        Some(join(&self.channel_alias.as_ref()?.parse().ok()?, name))
    }
}

/// Returns the URL of a conda channel, from conda's and mamba's settings or else by default.
pub fn conda_channel(name: &str) -> Result<Url> {
    let channel_alias =
        host::text_variable("CONDA_CHANNEL_ALIAS").or(host::text_variable("MAMBA_CHANNEL_ALIAS"));
    let from_variables = Condarc { channel_alias, ..Condarc::default() };
    let from_files = condarc_paths().into_iter().map(|path| Condarc::read(&path));
    for condarc in std::iter::once(Ok(from_variables)).chain(from_files) {
        let condarc = condarc?;
        if let Some(url) = condarc.channel(name) {
            return Ok(url);
        }
        ensure!(
            name == DEFAULTS || condarc.channel_alias.is_none(),
            unusable("conda's `channel_alias`")
        );
    }
    if name == DEFAULTS {
        return Ok(DEFAULTS_URL.parse()?);
    }
    Ok(join(&ChannelConfig::default_with_root_dir("/".into()).channel_alias, name))
}

/// Lists conda's and mamba's files of settings, in order of precedence.
fn condarc_paths() -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        ["MAMBARC", "CONDARC"].into_iter().filter_map(host::path_variable).collect();
    if let Some(home) = host::path_variable("HOME") {
        let names = [".mambarc", ".condarc", ".conda/.condarc", ".config/conda/.condarc"];
        paths.extend(names.map(|name| home.join(name)));
    }
    paths.extend(["/etc/conda/.condarc", "/etc/conda/condarc"].map(PathBuf::from));
    paths
}

/// Returns the index that uv's variables, or pip's variable and files, put in place of PyPI.
pub fn pypi() -> Result<Option<Url>> {
    let variables = ["UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"];
    for variable in variables {
        if let Some(index) = host::text_variable(variable) {
            return parse_index(&index)
                .map(Some)
                .with_context(|| unusable(&format!("`{variable}`")));
        }
    }
    for path in pip_conf_paths() {
        if let Some(index) = pip_index_url(&read_settings(&path)?) {
            return parse_index(index)
                .map(Some)
                .with_context(|| unusable(&format!("`{}`", path.display())));
        }
    }
    Ok(None)
}

/// Lists pip's files of settings, in order of precedence.
pub(super) fn pip_conf_paths() -> impl Iterator<Item = PathBuf> {
    let paths = [
        host::path_variable("PIP_CONFIG_FILE"),
        host::user_folder("XDG_CONFIG_HOME", ".config").map(|config| config.join("pip/pip.conf")),
        host::path_variable("HOME").map(|home| home.join(".pip/pip.conf")),
        Some("/etc/pip.conf".into()),
    ];
    paths.into_iter().flatten()
}

fn pip_index_url(pip_conf: &str) -> Option<&str> {
    let (_, url) = pip_conf
        .lines()
        .filter_map(|line| line.split_once(['=', ':']))
        .find(|(key, _)| matches!(key.trim(), "index-url" | "index_url"))?;
    Some(url.trim()).filter(|url| !url.is_empty())
}

/// An index is a URL or a folder. uv also takes `NAME=URL`.
pub(super) fn parse_index(index: &str) -> Option<Url> {
    let named = || index.split_once('=')?.1.parse().ok();
    index.parse().ok().or_else(|| Url::from_file_path(index).ok()).or_else(named)
}

/// A missing file counts as empty.
pub(super) fn read_settings(path: &Path) -> Result<String> {
    if !path.is_file() {
        return Ok(String::new());
    }
    let bytes = std::fs::read(path).with_context(|| unusable(&format!("`{}`", path.display())))?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into())
}

/// To go on without a setting would take packages from the public repository, which it may be there to replace.
fn unusable(setting: &str) -> Diagnostic {
    Diagnostic::bad_input(format!("cannot tell which mirror {setting} names"))
        .hint("mend it, or name the repository under `[mirrors]` in imgbuild's config.toml")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debian_is_told_from_other_repositories() {
        let targets = "https://vendor.example/linux/debian/|bookworm|stable|$(ORIGIN)\n\
                       https://mirror.example/debian/|bookworm|main|$(ORIGIN)\n\
                       https://mirror.example/security/|trixie-security|main|Debian\n";
        let found = parse_index_targets(targets, Some("bookworm"));
        assert_eq!(found["debian"].as_str(), "https://mirror.example/debian/");
        assert_eq!(found["debian-security"].as_str(), "https://mirror.example/security/");
        assert!(
            parse_index_targets("https://mirror.example/ubuntu/|noble|main|Ubuntu", None)
                .is_empty()
        );
    }

    #[test]
    fn an_index_is_a_url_a_folder_or_a_named_url() {
        let parsed = |index| parse_index(index).map(String::from);
        assert_eq!(parsed("lab=https://mirror.example/a").unwrap(), "https://mirror.example/a");
        assert_eq!(parsed("/srv/simple").unwrap(), "file:///srv/simple");
        assert_eq!(parsed("mirror.example/simple"), None);
    }

    #[test]
    fn a_condarc_may_be_empty_or_hold_only_other_settings() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("condarc");
        for yaml in ["", "# Nothing\n", "{}", "\u{feff}ssl_verify: no\r\nenvs_dirs:\r\n  - /a\r\n"]
        {
            fs_err::write(&path, yaml).unwrap();
            assert_eq!(Condarc::read(&path).unwrap().channel("conda-forge"), None, "{yaml}");
        }
    }

    #[test]
    fn a_condarc_can_name_the_mirror_in_four_ways() {
        for yaml in [
            "channel_alias: https://mirror.example/c",
            "# A comment\nssl_verify: no\nchannels:\nchannel_alias: https://mirror.example/c",
            "custom_channels: {conda-forge: 'https://mirror.example/c/'}",
            "mirrored_channels: {conda-forge: ['https://mirror.example/c/conda-forge']}",
            "channels: [defaults, 'https://mirror.example/c/conda-forge']",
        ] {
            let url =
                serde_saphyr::from_str::<Condarc>(yaml).unwrap().channel("conda-forge").unwrap();
            assert_eq!(url.as_str(), "https://mirror.example/c/conda-forge", "{yaml}");
        }
    }
}
