//! Chooses one image among those that a reference points at: by tag, by platform, and by GPU.

use anyhow::{Context, Result, bail, ensure};

use super::Artifact;
use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::digest::Digest;
use crate::base::target::Target;
use crate::format::oci::{Descriptor, INDEX_TYPES, Index, Platform, label, layout};
use crate::image::Source;
use crate::storage::store::Store;

/// Indexes can nest, and a hostile one could fan out for ever.
const MAX_INDEXES: usize = 32;

#[derive(Clone)]
pub struct Candidate {
    pub digest: Digest,
    pub target: Option<Target>,
}

pub enum Selector<'a> {
    /// The user or the spec named it. An image for another GPU is refused.
    Target(&'a Target),
    /// Where there is a choice, it is made for the GPUs that this finds.
    Detected(&'a dyn Fn() -> Vec<Target>),
    /// There must be no choice.
    Only,
}

impl<'a> Selector<'a> {
    /// `target`, or else the only image there is.
    pub fn exactly(target: Option<&'a Target>) -> Self {
        target.map_or(Self::Only, Self::Target)
    }
}

/// What a layout's index has under `tag`, or else its one image.
pub(super) fn tagged(store: &Store, index: &[u8], tag: Option<&str>) -> Result<Digest> {
    let mut entries = Index::entries_of(Some(index))?;
    let tag_of = |entry: &Descriptor| entry.annotations.get(layout::TAG_ANNOTATION).cloned();
    let tags: Vec<_> = entries.iter().filter_map(tag_of).collect();
    if let Some(tag) = tag {
        entries.retain(|entry| tag_of(entry).as_deref() == Some(tag));
        ensure!(!entries.is_empty(), Diagnostic::unknown("tag", tag, &tags));
    }
    match &entries[..] {
        [first, rest @ ..] if rest.iter().all(|it| it.digest == first.digest) => Ok(first.digest),
        // They are the platforms or the variants of one image.
        [first, rest @ ..] if rest.iter().all(|it| tag_of(it) == tag_of(first)) => {
            store.add_bytes(&serde_json::to_vec(&Index::new(entries))?)
        }
        _ => bail!(
            Diagnostic::bad_input(format!("it holds {} images", entries.len()))
                .hint(format!("add `:TAG` to the reference; the tags are {}", quoted_list(&tags)))
        ),
    }
}

impl Source<'_> {
    /// The images for x86-64 Linux: one for each target, or else the first. Attestations are for no platform.
    pub fn candidates(&self) -> Result<Vec<Candidate>> {
        let Some(root) = self.index(self.root)? else {
            return Ok(vec![Candidate {
                digest: self.root,
                target: self.artifact(self.root)?.target(),
            }]);
        };
        let mut pending = root.manifests;
        let mut indexes = 1;
        let mut candidates = Vec::<Candidate>::new();
        pending.reverse();
        while let Some(entry) = pending.pop() {
            if entry.platform.as_ref().is_some_and(|platform| *platform != Platform::default()) {
                continue;
            }
            if INDEX_TYPES.contains(&entry.media_type.as_str()) {
                indexes += 1;
                ensure!(indexes <= MAX_INDEXES, "it has more than {MAX_INDEXES} indexes");
                pending.extend(
                    self.index(entry.digest)?
                        .context("bad image index")?
                        .manifests
                        .into_iter()
                        .rev(),
                );
                continue;
            }
            // A target that this version does not know is no choice, and no image for all GPUs either.
            if let Ok(target) =
                entry.annotations.get(label::TARGET).map(|it| it.parse()).transpose()
                && candidates.iter().all(|known| known.target != target)
            {
                candidates.push(Candidate { digest: entry.digest, target });
            }
        }
        ensure!(!candidates.is_empty(), Diagnostic::bad_input("it has no image for x86-64 Linux"));
        Ok(candidates)
    }

    pub fn choose(&self, want: &Selector<'_>) -> Result<(Digest, Artifact)> {
        let candidates = self.candidates()?;
        let devices = match want {
            Selector::Target(target) => vec![(*target).clone()],
            Selector::Detected(detect) if candidates.len() > 1 => detect(),
            Selector::Detected(_) | Selector::Only => Vec::new(),
        };
        let best_for = |device: &Target| {
            let fit = |it: &Candidate| {
                let rank = it.target.as_ref()?.rank_on(device);
                rank.filter(|&(is_native, _)| is_native || !matches!(want, Selector::Target(_)))
            };
            candidates.iter().filter(|it| fit(it).is_some()).max_by_key(|it| fit(it))
        };
        let for_any = candidates
            .iter()
            .find(|it| it.target.is_none() || devices.is_empty() && candidates.len() == 1);
        let Some(chosen) = devices.iter().find_map(best_for).or(for_any) else {
            let problem = match (want, &devices[..]) {
                (Selector::Only, _) => "it has several variants".into(),
                (_, []) => {
                    "it has several variants, and this machine has no GPU to choose by".into()
                }
                (Selector::Target(_), _) => {
                    format!("it has no variant for {}", quoted_list(&devices))
                }
                _ => format!("it has no variant for this machine's {}", quoted_list(&devices)),
            };
            let choices = quoted_list(candidates.iter().filter_map(|it| it.target.as_ref()));
            let site = if matches!(want, Selector::Only) { "" } else { " or `--site`" };
            bail!(
                Diagnostic::bad_input(problem)
                    .hint(format!("choose with `--gpu`{site}: {choices}"))
            );
        };
        let artifact = self.artifact(chosen.digest)?;
        // An index can be changed without touching the manifests, and so without breaking their signatures.
        if let Some((listed, own)) = chosen.target.as_ref().zip(artifact.target()) {
            ensure!(
                *listed == own,
                "its index lists an image for `{own}` as the one for `{listed}`"
            );
        }
        Ok((chosen.digest, artifact))
    }
}
