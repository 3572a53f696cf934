//! The mirrors that this machine's own apt, conda and pip are set up with.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use rattler_conda_types::ChannelConfig;
use serde::Deserialize;
use url::Url;

use super::mirrors::join;
use crate::system::host;

/// Anaconda's own channel, which is asked only if a project names it.
const DEFAULTS: &str = "defaults";
const DEFAULTS_ADDRESS: &str = "https://repo.anaconda.com/pkgs/main";

/// The addresses of `debian` and `debian-security`, as far as the machine's apt has them.
pub fn debian() -> BTreeMap<&'static str, Url> {
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let own_suite = debian_codename(&release);
    let targets = |extra: &[&str]| {
        let format = "$(REPO_URI)|$(RELEASE)|$(COMPONENT)|$(ORIGIN)";
        let output =
            Command::new("apt-get").args(["indextargets", "--format", format]).args(extra).output();
        output
            .map(|output| String::from_utf8_lossy(&output.stdout).into_owned())
            .unwrap_or_default()
    };
    // Only an index that has been downloaded tells who made it.
    let mut found = debian_in(&targets(&["--no-release-info"]), own_suite);
    found.extend(debian_in(&targets(&[]), None));
    found
}

/// The release that an `os-release` file names, if it is Debian's.
pub fn debian_codename(os_release: &str) -> Option<&str> {
    let value =
        |key| Some(os_release.lines().find_map(|line| line.strip_prefix(key))?.trim_matches('"'));
    value("VERSION_CODENAME=").filter(|_| value("ID=") == Some("debian"))
}

fn debian_in(targets: &str, own_suite: Option<&str>) -> BTreeMap<&'static str, Url> {
    let mut found = BTreeMap::new();
    for line in targets.lines() {
        let [address, suite, "main", origin] = line.split('|').collect::<Vec<_>>()[..] else {
            continue;
        };
        let (release, name) = match suite.strip_suffix("-security") {
            Some(release) => (release, "debian-security"),
            None => (suite, "debian"),
        };
        let is_own = own_suite == Some(release) && address.contains("debian");
        if let Some(url) = fetchable(address).filter(|_| origin == "Debian" || is_own) {
            found.entry(name).or_insert(url);
        }
    }
    found
}

/// Cloud images name a file that lists their mirrors.
fn fetchable(address: &str) -> Option<Url> {
    if let Some(list) = address.strip_prefix("mirror+file:") {
        let list = std::fs::read_to_string(list.trim_end_matches('/')).ok()?;
        return list.split_whitespace().find_map(fetchable);
    }
    Url::parse(address).ok().filter(|url| ["http", "https", "file"].contains(&url.scheme()))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condarc {
    mirrored_channels: BTreeMap<String, Vec<String>>,
    custom_channels: BTreeMap<String, String>,
    channels: Vec<String>,
    default_channels: Vec<String>,
    channel_alias: Option<String>,
}

impl Condarc {
    fn channel(&self, name: &str) -> Option<Url> {
        let under = |base: &String| Some(join(&base.parse().ok()?, name));
        let mirrored = self.mirrored_channels.get(name).into_iter().flatten();
        let listed = self
            .channels
            .iter()
            .filter(|it| it.trim_end_matches('/').ends_with(&format!("/{name}")));
        (mirrored.chain(listed).find_map(|address| address.parse().ok()))
            .or_else(|| under(self.custom_channels.get(name)?))
            .or_else(|| self.default_channels.first().filter(|_| name == DEFAULTS)?.parse().ok())
            .or_else(|| under(self.channel_alias.as_ref().filter(|_| name != DEFAULTS)?))
    }
}

pub fn pypi() -> Option<Url> {
    let in_file = |path: PathBuf| {
        let text = std::fs::read_to_string(path).ok()?;
        let mut settings = text.lines().filter_map(|line| line.split_once(['=', ':']));
        Some(
            settings
                .find(|(key, _)| key.trim().replace('_', "-") == "index-url")?
                .1
                .trim()
                .to_owned(),
        )
    };
    let files = [
        host::path_variable("PIP_CONFIG_FILE"),
        host::user_folder("XDG_CONFIG_HOME", ".config").map(|it| it.join("pip/pip.conf")),
        host::path_variable("HOME").map(|it| it.join(".pip/pip.conf")),
        Some("/etc/pip.conf".into()),
    ];
    let variables = ["UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"].map(host::text_variable);
    let mut addresses =
        variables.into_iter().flatten().chain(files.into_iter().flatten().filter_map(in_file));
    addresses.find_map(|address| address.parse().ok())
}

pub fn channel(name: &str) -> Url {
    let alias =
        host::text_variable("CONDA_CHANNEL_ALIAS").or(host::text_variable("MAMBA_CHANNEL_ALIAS"));
    let home = host::path_variable("HOME");
    let in_home = [".mambarc", ".condarc", ".conda/.condarc", ".config/conda/.condarc"];
    let files = (["MAMBARC", "CONDARC"].into_iter().filter_map(host::path_variable))
        .chain(in_home.into_iter().filter_map(|name| Some(home.as_ref()?.join(name))))
        .chain(["/etc/conda/.condarc", "/etc/conda/condarc"].map(PathBuf::from));
    let settings = files.filter_map(|path| serde_yaml::from_slice(&std::fs::read(path).ok()?).ok());
    ([Condarc { channel_alias: alias, ..Condarc::default() }].into_iter().chain(settings))
        .find_map(|settings| settings.channel(name))
        .or_else(|| DEFAULTS_ADDRESS.parse().ok().filter(|_| name == DEFAULTS))
        .unwrap_or_else(|| {
            join(&ChannelConfig::default_with_root_dir("/".into()).channel_alias, name)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debian_is_told_from_other_repositories() {
        let targets = "https://vendor.example/linux/debian/|bookworm|stable|$(ORIGIN)\n\
                       https://mirror.example/debian/|bookworm|main|$(ORIGIN)\n\
                       https://mirror.example/security/|trixie-security|main|Debian\n";
        let found = debian_in(targets, Some("bookworm"));
        assert_eq!(found["debian"].as_str(), "https://mirror.example/debian/");
        assert_eq!(found["debian-security"].as_str(), "https://mirror.example/security/");
        assert!(debian_in("https://mirror.example/ubuntu/|noble|main|Ubuntu", None).is_empty());
    }

    #[test]
    fn a_condarc_can_name_the_mirror_in_four_ways() {
        for yaml in [
            "channel_alias: https://mirror.example/c",
            "custom_channels: {conda-forge: 'https://mirror.example/c/'}",
            "mirrored_channels: {conda-forge: ['https://mirror.example/c/conda-forge']}",
            "channels: [defaults, 'https://mirror.example/c/conda-forge']",
        ] {
            let url =
                serde_yaml::from_str::<Condarc>(yaml).unwrap().channel("conda-forge").unwrap();
            assert_eq!(url.as_str(), "https://mirror.example/c/conda-forge", "{yaml}");
        }
    }
}
