//! Image references, as skopeo spells them.

use std::path::PathBuf;
use std::str::FromStr;

use crate::diagnostic::Diagnostic;

/// `oci:DIR` or `oci:DIR:TAG`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayoutReference {
    pub folder: PathBuf,
    pub tag: Option<String>,
}

impl FromStr for LayoutReference {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let Some(rest) = text.strip_prefix("oci:") else {
            let quoted = crate::shell::quote_if_needed(text);
            return Err(Diagnostic::bad_input(format!("`{text}` is not a local OCI image"))
                .hint(format!("copy it with `skopeo copy {quoted} oci:DIR`, and name `oci:DIR`")));
        };
        let (folder, tag) = rest.split_once(':').unwrap_or((rest, ""));
        Ok(Self { folder: folder.into(), tag: (!tag.is_empty()).then(|| tag.into()) })
    }
}
