//! What created each blob of an image, as the image's history records it.
//!
//! The label of a build step is stored in every image, so its form must stay readable. Only this file
//! parses it.

use crate::format::oci::{History, Image};

/// Other builders record whole commands, which can be very long.
const MAX_TEXT_LENGTH: usize = 100;

/// The build step or the command that created a blob.
#[derive(Clone)]
pub struct CreatedBy {
    /// The text to show: our step's label, the start of another builder's command, or else the
    /// blob's digest.
    pub text: String,
    step: Option<StepLabel>,
}

/// The label of a step of a layer: `LAYER: KIND`, or `LAYER: build KIND`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepLabel {
    pub layer: String,
    pub kind: StepKind,
    /// Whether the step's output is used only for building, and stays out of the image.
    pub for_build: bool,
}

/// What a step of a layer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepKind {
    Deb,
    Conda,
    Pypi,
    Script,
}

impl StepLabel {
    /// Returns `None` for a step that belongs to no layer, and for another builder's command.
    pub fn parse(label: &str) -> Option<Self> {
        let (layer, action) = label.rsplit_once(": ")?;
        let build_action = action.strip_prefix("build ");
        let kind = match build_action.unwrap_or(action) {
            "deb" => StepKind::Deb,
            "conda" => StepKind::Conda,
            "pypi" => StepKind::Pypi,
            "script" => StepKind::Script,
            _ => return None,
        };
        Some(Self { layer: layer.into(), kind, for_build: build_action.is_some() })
    }
}

impl CreatedBy {
    pub fn new(text: String) -> Self {
        Self { step: StepLabel::parse(&text), text }
    }

    /// Returns one entry for each blob of `image`.
    pub fn from_history(image: &Image) -> Vec<Self> {
        let blobs = image.config.history_of_layers().into_iter().zip(&image.manifest.layers);
        blobs
            .map(|(history, blob)| match history.created_by.trim_start_matches(History::OURS) {
                "" => blob.digest.short(),
                command => command.replace('\n', " ").chars().take(MAX_TEXT_LENGTH).collect(),
            })
            .map(Self::new)
            .collect()
    }

    /// The name of the layer, if the step ran that layer's script.
    pub fn script_layer(&self) -> Option<&str> {
        match &self.step {
            Some(StepLabel { layer, kind: StepKind::Script, for_build: false }) => Some(layer),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_labels_are_parsed() {
        let label = |kind, for_build| Some(StepLabel { layer: "tool".into(), kind, for_build });
        assert_eq!(StepLabel::parse("tool: script"), label(StepKind::Script, false));
        assert_eq!(StepLabel::parse("tool: build deb"), label(StepKind::Deb, true));
        assert_eq!(StepLabel::parse("finish"), None);
        assert_eq!(StepLabel::parse("RUN echo done: all"), None);
    }
}
