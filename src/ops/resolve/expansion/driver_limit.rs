//! Keeps torch and other frameworks at a release that the target and the site's driver can run.

use pep440_rs::Version;

use super::automatic_layers::is_below;
use crate::base::event::Event;
use crate::ops::resolve::expansion::Expander;
use crate::recipe::spec::Release;

impl Expander<'_, '_> {
    /// If the chosen framework is too new for the target's driver, returns a constraint that limits
    /// it to the releases that run there.
    pub(super) fn driver_constraint(&self) -> Option<String> {
        let newest = self.written.newest_runtime();
        let runs = |release: &&Release| {
            newest.as_ref().is_none_or(|newest| {
                release.runtime.parse::<Version>().is_ok_and(|runtime| runtime <= *newest)
            })
        };
        self.triggered_layers()
            .filter(|(_, key)| !self.contents.from_custom_index.contains(*key))
            .find_map(|(layer, key)| {
                let below = &layer.automatic().releases.iter().rfind(runs)?.below;
                let name = key.strip_prefix("pypi:")?;
                (!is_below(&self.contents.versions[key], below)).then(|| format!("{name}<{below}"))
            })
    }

    pub(super) fn warn_about_driver(&self) {
        let (Some(constraint), Some(target)) = (self.driver_constraint(), &self.written.target)
        else {
            return;
        };
        let warning = format!(
            "only `{constraint}` is known to run on {target} and its driver, and the project needs a newer one"
        );
        self.locker.context.observer.notify(Event::Warning(&warning));
    }
}
