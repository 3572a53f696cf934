//! A name never leads to a stale image, and no command overwrites what is the user's.

mod batch_jobs;
mod by_name;
mod changed_files;
mod flawed_images;
mod odd_input;
mod overwriting;
mod unrecorded;

use crate::harness::peers::APPTAINERS;
use crate::harness::{Project, Run};

impl Project {
    /// A project whose spec `app` has `keys` and the layer `word`. Its site `ours` has Slurm.
    fn with_word(keys: &str) -> Self {
        let project = Self::new().with_apptainer(APPTAINERS[0]);
        project.write("specs/sites/ours.toml", "job.scheduler = 'slurm'\nscratch = '$PWD/disk'");
        project.write("disk/other", "").spec(&format!("layers = ['word']\n{keys}")).set_word("old");
        project
    }

    /// Edits the layer that writes `word` and the variable `x` to `/word`.
    fn set_word(&self, word: &str) -> &Self {
        self.layer("word", &format!("vars.x = ''\nbuild.run = 'echo {word}$x > /word'"))
    }

    /// What `/word` holds in the image that `run` starts.
    #[track_caller]
    fn word_in(&self, arguments: &str) -> String {
        self.imgbuild(&format!("run {arguments} -- cat /word")).succeeds().trim().into()
    }
}
