//! Cuts the steps that are missing into jobs, and sizes each for a cluster's nodes.
//!
//! Every job waits in the queue, so only a script gets one of its own. The packages that need no script
//! go first in one job, and each variant's finish and tests last. A job also runs whatever else it lacks.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::recipe::plan::{Action, Plan, StepId};
use crate::recipe::spec::Resources;

/// For a job whose layer says nothing of its needs.
const USUAL_CPUS: usize = 8;
const USUAL_MEMORY_PER_CPU: u64 = 1 << 30;
/// For unpacking what a step sees and packing what it made.
const MARGIN: Duration = Duration::from_mins(30);

pub struct Batch {
    pub label: String,
    pub goals: BTreeSet<StepId>,
    /// The positions of the batches that it waits for.
    pub after: Vec<usize>,
    demand: Resources,
}

pub struct Size {
    pub cpus: usize,
    pub memory: u64,
    pub time: Duration,
}

/// Each comes after those that it waits for.
pub fn batches(plan: &Plan, pending: &BTreeSet<StepId>) -> Vec<Batch> {
    let is_script = |id: &StepId| matches!(plan.steps[*id].action, Action::Script { .. });
    // For each step, the pending ones that it rests on.
    let mut beneath: Vec<BTreeSet<StepId>> = Vec::new();
    for step in &plan.steps {
        let seen = step.sees.iter().filter(|id| pending.contains(id));
        beneath.push(seen.flat_map(|&id| beneath[id].iter().copied().chain([id])).collect());
    }

    let mut batches = Vec::<Batch>::new();
    let mut left = pending.clone();
    let mut add = |label: String, mut goals: BTreeSet<StepId>, demand| {
        goals.retain(|id| left.remove(id));
        let needs = |batch: &Batch| goals.iter().any(|&id| !beneath[id].is_disjoint(&batch.goals));
        let after = (0..batches.len()).filter(|&it| needs(&batches[it])).collect();
        batches.extend((!goals.is_empty()).then_some(Batch { label, goals, after, demand }));
    };
    let is_first = |id: &StepId| !is_script(id) && !beneath[*id].iter().any(is_script);
    add(
        "packages".into(),
        pending.iter().copied().filter(is_first).collect(),
        Resources::default(),
    );
    for &id in pending {
        if let Action::Script { demand, .. } = plan.steps[id].action {
            add(plan.label(id), [id].into(), demand);
        }
    }
    for (variant, image) in plan.images.iter().enumerate() {
        let own =
            pending.iter().copied().filter(|&id| plan.steps[id].variants.contains_key(&variant));
        let is_goal = |id: &StepId| {
            image.stack.contains(id) || matches!(plan.steps[*id].action, Action::Test { .. })
        };
        let finish = *image.stack.last().expect("an image ends with its finish");
        add(plan.label(finish), own.filter(is_goal).collect(), Resources::default());
    }
    batches
}

impl Batch {
    /// A long compile takes as much of the node as its memory allows.
    pub fn size(&self, node_cpus: usize, node_memory: u64) -> Size {
        let Resources { memory_per_job, cost } = self.demand;
        let per_cpu = memory_per_job.unwrap_or(USUAL_MEMORY_PER_CPU);
        // One core for each minute of work is plenty.
        let useful = cost.map_or(USUAL_CPUS, |it| {
            USUAL_CPUS.max((it.as_secs() / 60).try_into().unwrap_or(usize::MAX))
        });
        let fitting = (node_memory / per_cpu).try_into().unwrap_or(usize::MAX);
        let cpus = node_cpus.min(useful).min(fitting).max(1);
        Size {
            cpus,
            memory: node_memory.min(per_cpu.saturating_mul(cpus as u64).max(USUAL_MEMORY_PER_CPU)),
            time: MARGIN + cost.unwrap_or(MARGIN) * 2 / cpus.try_into().unwrap_or(u32::MAX),
        }
    }
}
