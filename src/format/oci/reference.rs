//! Image references, as skopeo spells them.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;

pub const DOCKER_HUB: &str = "docker.io";
const MAX_TAG: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reference {
    /// `docker://`: an image in a registry.
    Docker(Name),
    /// `oras://`: a SIF in a registry.
    Oras(Name),
    /// `oci:DIR[:TAG]`, `oci-archive:FILE[:TAG]` or `docker-archive:FILE[:NAME:TAG]`.
    Local { form: LocalFormat, path: PathBuf, tag: Option<String> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LocalFormat {
    Layout,
    OciArchive,
    DockerArchive,
}

/// `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub registry: String,
    pub repository: String,
    pub tag: Option<String>,
    pub digest: Option<Digest>,
}

impl FromStr for Reference {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let (transport, rest) = text.split_once(':').unwrap_or_default();
        let local = |form| {
            let (path, tag) = rest.split_once(':').unwrap_or((rest, ""));
            Ok(Self::Local { form, path: path.into(), tag: (!tag.is_empty()).then(|| tag.into()) })
        };
        match (transport, rest.strip_prefix("//")) {
            ("docker", Some(name)) => name.parse().map(Self::Docker),
            ("oras", Some(name)) => name.parse().map(Self::Oras),
            ("oci", _) => local(LocalFormat::Layout),
            ("oci-archive", _) => local(LocalFormat::OciArchive),
            ("docker-archive", _) => local(LocalFormat::DockerArchive),
            _ => {
                refuse_credentials(text)?;
                Err(Diagnostic::bad_input(format!("`{text}` is not an image reference"))
                    .hint("start it with `docker://`, `oras://`, `oci:`, `oci-archive:` or `docker-archive:`"))
            }
        }
    }
}

/// The error does not quote the text, which holds a secret.
fn refuse_credentials(text: &str) -> Result<(), Diagnostic> {
    match text.rsplit_once('@') {
        Some((_, after)) if after.contains('/') => {
            Err(Diagnostic::bad_input("a reference cannot hold credentials")
                .hint("log in with `docker login`, `podman login` or `apptainer registry login`"))
        }
        _ => Ok(()),
    }
}

impl FromStr for Name {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        refuse_credentials(text)?;
        let bad = |what: &str| {
            Diagnostic::bad_input(format!("`{text}` has {what}"))
                .hint("write `REGISTRY/REPOSITORY:TAG` or `REGISTRY/REPOSITORY@sha256:…`, with the repository in lower case")
        };
        let (rest, digest) = match text.split_once('@') {
            Some((rest, digest)) => (rest, Some(digest.parse().map_err(|_| bad("a bad digest"))?)),
            None => (text, None),
        };
        let (registry, rest) = match rest.split_once('/') {
            Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => {
                (host.to_lowercase(), rest)
            }
            _ => (DOCKER_HUB.into(), rest),
        };
        let is_hub =
            ["index.docker.io", "registry-1.docker.io", DOCKER_HUB].contains(&registry.as_str());
        let (repository, tag) =
            rest.split_once(':').map_or((rest, None), |(name, tag)| (name, Some(tag)));

        let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let is_component = |part: &str| {
            part.starts_with(is_alphanumeric)
                && part.ends_with(is_alphanumeric)
                && part.chars().all(|c| is_alphanumeric(c) || "._-".contains(c))
        };
        let is_host = registry.chars().all(|c| is_alphanumeric(c) || ".-_:[]".contains(c));
        if !is_host || url::Url::parse(&format!("https://{registry}")).is_err() {
            return Err(bad("a bad registry name"));
        } else if !repository.split('/').all(is_component) {
            return Err(bad("a bad repository name"));
        } else if tag.is_some_and(|tag| !is_tag(tag)) {
            return Err(bad("a bad tag"));
        }
        Ok(Self {
            repository: if is_hub && !repository.contains('/') {
                format!("library/{repository}")
            } else {
                repository.into()
            },
            registry: if is_hub { DOCKER_HUB.into() } else { registry },
            tag: tag.map(String::from),
            digest,
        })
    }
}

pub fn is_tag(text: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.len() <= MAX_TAG
        && text.starts_with(is_word)
        && text.chars().all(|c| is_word(c) || ".-".contains(c))
}

impl Name {
    pub fn tag_or_latest(&self) -> &str {
        self.tag.as_deref().unwrap_or("latest")
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.repository)?;
        match self.digest {
            Some(digest) => write!(f, "@{digest}"),
            None => write!(f, ":{}", self.tag_or_latest()),
        }
    }
}

impl Reference {
    /// What to call a file that is made of this image.
    pub fn file_stem(&self) -> String {
        match self {
            Self::Docker(name) | Self::Oras(name) => {
                let last = name.repository.rsplit('/').next().unwrap_or_default();
                match name.tag_or_latest() {
                    "latest" => last.into(),
                    tag => format!("{last}_{tag}"),
                }
            }
            Self::Local { path, .. } => {
                let name = path.file_name().map_or("image".into(), |name| name.to_string_lossy());
                let endings = [".gz", ".zst", ".xz", ".tgz", ".tar", ".oci"];
                endings
                    .iter()
                    .fold(&*name, |name, ending| name.strip_suffix(ending).unwrap_or(name))
                    .into()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_completed_as_docker_does() {
        for (short, full) in [
            ("debian", "docker.io/library/debian:latest"),
            ("index.docker.io/rocm/pytorch:6.3", "docker.io/rocm/pytorch:6.3"),
            ("localhost/a", "localhost/a:latest"),
            ("[::1]:5000/a/b:T", "[::1]:5000/a/b:T"),
        ] {
            assert_eq!(short.parse::<Name>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn a_registry_may_be_an_ipv6_address_which_oci_spec_refuses() {
        assert!("[::1]:5000/a".parse::<oci_client::Reference>().is_err());
        assert_eq!("[::1]:5000/a".parse::<Name>().unwrap().registry, "[::1]:5000");
    }

    #[test]
    fn nothing_that_could_change_an_address_gets_through() {
        for text in [
            "",
            "a.b/",
            "a.b/../c",
            "a.b/C",
            "a.b/c:",
            "a.b/c:d/e",
            "a.b/c?d",
            "a.b#/c",
            "a.b/c@sha256:1",
            "a.b:x/c",
        ] {
            assert!(text.parse::<Name>().is_err(), "{text}");
        }
        assert!(!"me:hunter2@a.b/c".parse::<Name>().unwrap_err().message.contains("hunter2"));
    }
}
