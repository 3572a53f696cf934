//! A file or folder of the host's that a container sees.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::base::diagnostic::Diagnostic;
use crate::recipe::spec::Site;
use crate::system::host;

#[derive(Clone, PartialEq, Eq)]
pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub is_read_only: bool,
}

impl Bind {
    pub fn in_place(path: impl Into<PathBuf>) -> Self {
        let source = path.into();
        Self { target: source.clone(), source, is_read_only: false }
    }

    /// Those that this node has. A login node lacks some.
    pub fn of_site(site: &Site) -> Vec<Self> {
        site.binds.iter().filter_map(|bind| host::expand(bind)?.parse().ok()).collect()
    }

    /// The value of `--mount`. Unlike `--bind` it is CSV, and so can hold commas and colons.
    pub fn as_mount(&self) -> Result<String, Diagnostic> {
        let field = |key: &str, path: &Path| {
            let field = format!("{key}={}", text_of(path, &['\n', '\r'])?);
            let is_plain = !field.contains([',', '"']);
            Ok(if is_plain { field } else { format!("\"{}\"", field.replace('"', "\"\"")) })
        };
        let mode = if self.is_read_only { ",ro" } else { "" };
        Ok(format!(
            "type=bind,{},{}{mode}",
            field("src", &self.source)?,
            field("dst", &self.target)?
        ))
    }
}

/// `path` for a program that takes UTF-8 only, and gives a meaning of its own to the `unfit` characters.
pub fn text_of<'a>(path: &'a Path, unfit: &[char]) -> Result<&'a str, Diagnostic> {
    let refusal = |what: &str| {
        let shown = path.display().to_string();
        Diagnostic::bad_input(format!(
            "the runtime cannot take `{}`, which {what}",
            shown.escape_debug()
        ))
        .hint("rename it, or reach it through a link with a plain name")
    };
    let text = path.to_str().ok_or_else(|| refusal("is not UTF-8"))?;
    match text.chars().find(|it| unfit.contains(it)) {
        Some(found) => Err(refusal(&format!("has `{}` in it", found.escape_debug()))),
        None => Ok(text),
    }
}

impl Display for Bind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.source.display())?;
        if self.target != self.source {
            write!(f, ":{}", self.target.display())?;
        }
        f.write_str(if self.is_read_only { ":ro" } else { "" })
    }
}

/// `SOURCE[:TARGET[:ro|rw]]`. A path that exists is taken whole, whatever is in it.
impl FromStr for Bind {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let read_only = text.strip_suffix(":ro");
        let paths = read_only.or(text.strip_suffix(":rw")).unwrap_or(text);
        let splits =
            paths.match_indices(":/").map(|(at, _)| (&paths[..at], Some(&paths[at + 1..])));
        let mut readings = [(paths, None)].into_iter().chain(splits);
        let found = readings.find_map(|(source, target)| {
            Some((std::path::absolute(source).ok().filter(|it| it.exists())?, target))
        });
        let (source, target) = found.ok_or_else(|| {
            Diagnostic::bad_input(format!("there is nothing to bind at `{}`", text.escape_debug()))
                .hint("write `PATH`, `PATH:/IN/IMAGE` or `PATH:/IN/IMAGE:ro`")
        })?;
        let target = target.map_or_else(|| source.clone(), PathBuf::from);
        Ok(Self { source, target, is_read_only: read_only.is_some() })
    }
}
