//! Says why a step will run, by comparing it with the last build of the same spec.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::cache_lookup::CacheLookup;
use super::{Build, Progress};
use crate::base::diagnostic::quoted_list;
use crate::base::digest::Digest;
use crate::recipe::plan::{Definition, Step, StepId};

pub enum Explanation {
    Cached,
    /// Its result is known, and its files will be fetched.
    Fetched,
    Runs(Vec<String>),
    /// Nothing of its own changed. It runs if one of these steps gives a new output.
    Follows(Vec<StepId>),
}

/// A step as it was last built.
#[derive(PartialEq, Serialize, Deserialize)]
struct Record {
    definition: Definition,
    /// The names and contents of what it saw.
    saw: Vec<(String, Digest)>,
}

/// By step name. A layer's debs can be on several chains, so one name can have several records.
type History = BTreeMap<String, Vec<Record>>;

impl Build<'_> {
    fn history_subject(&self, variant: usize) -> impl Serialize {
        ("history", &self.naming.identity, &self.variants[variant].variant.target)
    }

    fn history(&self, variant: usize) -> History {
        self.context.store.note(&self.history_subject(variant)).unwrap_or_default()
    }

    fn saw(&self, step: &Step, progress: &Progress) -> Vec<(String, Digest)> {
        let seen = |&id: &StepId| {
            Some((self.plan.steps[id].name.clone(), progress.get(id)?.output.content()))
        };
        step.sees.iter().filter_map(seen).collect()
    }

    pub(super) fn record_history(&self, progress: &Progress) -> Result<()> {
        for variant in 0..self.variants.len() {
            let mut done = History::new();
            for (id, step) in self.plan.steps.iter().enumerate() {
                if step.variants.contains_key(&variant)
                    && progress.get(id).is_some_and(|it| !it.output.is_resumed)
                {
                    let record =
                        Record { definition: Definition::of(step), saw: self.saw(step, progress) };
                    done.entry(step.name.clone()).or_default().push(record);
                }
            }
            let mut history = self.history(variant);
            history.extend(done);
            self.context.store.set_note(&self.history_subject(variant), &history)?;
        }
        Ok(())
    }

    /// One for each step.
    pub fn explain(&self) -> Result<Vec<Explanation>> {
        let CacheLookup { progress: cached, needed } = self.lookup(&self.goals())?;
        let histories: Vec<_> =
            (0..self.variants.len()).map(|variant| self.history(variant)).collect();
        let explain = |(id, step): (StepId, &Step)| {
            if needed.contains(&id) && self.is_away(id, &cached) {
                return Explanation::Fetched;
            } else if cached.get(id).is_some() {
                return Explanation::Cached;
            }
            let records =
                step.variants.keys().filter_map(|&it| histories[it].get(&step.name)).flatten();
            let Some(changes) =
                records.map(|it| self.changes(step, it, &cached)).min_by_key(Vec::len)
            else {
                return Explanation::Runs(vec!["it has not been built".into()]);
            };
            let pending: Vec<_> =
                step.sees.iter().copied().filter(|&it| cached.get(it).is_none()).collect();
            match (changes.is_empty(), pending.is_empty()) {
                (false, _) => Explanation::Runs(changes),
                (true, false) => Explanation::Follows(pending),
                (true, true) => Explanation::Runs(vec!["its result has left the store".into()]),
            }
        };
        Ok(self.plan.steps.iter().enumerate().map(explain).collect())
    }

    fn changes(&self, step: &Step, old: &Record, cached: &Progress) -> Vec<String> {
        let names: Vec<_> = step.sees.iter().map(|&id| &self.plan.steps[id].name).collect();
        let was_seen = |name: &String| old.saw.iter().any(|(seen, _)| seen == name);
        let now = self.saw(step, cached);
        let changed =
            now.iter().filter(|it| was_seen(&it.0) && !old.saw.contains(it)).map(|it| &it.0);
        let lists = [
            ("it now sees", quoted_list(names.iter().filter(|name| !was_seen(name)))),
            (
                "it no longer sees",
                quoted_list(old.saw.iter().map(|it| &it.0).filter(|it| !names.contains(it))),
            ),
            ("it sees a new output of", quoted_list(changed)),
        ];
        let mut changes = Definition::of(step).changes_since(&old.definition);
        changes.extend(
            lists
                .iter()
                .filter(|it| !it.1.is_empty())
                .map(|(what, names)| format!("{what} {names}")),
        );
        changes
    }
}
