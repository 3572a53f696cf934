//! The part of a batch script that brings the image to every node.

use std::fmt::Write;

use anyhow::Result;

use super::BatchJob;
use crate::base::shell_quoting::quote_if_needed;
use crate::image::outputs::Format;
use crate::ops::launch::LaunchRequest;
use crate::ops::launch::bind::path_as_str;
use crate::recipe::spec::{Runtime, Scheduler};

impl BatchJob<'_> {
    /// Writes the lines that bring the image to the nodes, and leave its path in `$image`.
    pub(super) fn write_image_staging(
        &self,
        script: &mut String,
        scheduler: Scheduler,
    ) -> Result<()> {
        let LaunchRequest { runtime, site, .. } = self.request;
        let path = quote_if_needed(path_as_str(&self.image.path, &[])?);
        if matches!(runtime, Runtime::Podman | Runtime::PodmanHpc) {
            writeln!(script, "\nimage={path}")?;
        }
        if *runtime == Runtime::PodmanHpc {
            let id = self.image.identity.hex();
            let tag = self.image.tag();
            writeln!(
                script,
                r#"# Other nodes see only an image that was migrated. To spare the job this, run it on a login node.
if ! podman-hpc image exists {tag}; then
    podman-hpc load --input "$image"
    podman-hpc tag {id} {tag}
    podman-hpc migrate {tag}
fi"#
            )?;
        } else if *runtime != Runtime::Podman {
            let (job, each_node, copy) = match scheduler {
                Scheduler::Slurm => (
                    "$SLURM_JOB_ID",
                    r#"srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1"#,
                    r#"sbcast --force "$original" "$image""#,
                ),
                Scheduler::Pbs => (
                    "$PBS_JOBID",
                    r#"mpiexec -n "$nodes" --ppn 1"#,
                    r#"on_each_node cp "$original" "$image""#,
                ),
            };
            let disk = match site.scratch.as_deref() {
                None | Some("/tmp") => "/tmp".into(),
                Some(scratch) => format!("\"{scratch}\"\n[ -d \"$disk\" ] || disk=/tmp"),
            };
            let extension = Format::for_runtime(*runtime).extension();
            writeln!(
                script,
                r#"
# Each node starts from a copy on its own disk. A copy that fails can leave a part, so each is checked.
original={path}
disk={disk}
image="$disk/imgbuild-{job}.{extension}"
on_each_node() {{ {each_node} "$@"; }}
trap 'on_each_node rm -f "$image"' EXIT
{copy}
sum=$(sha256sum < "$original")
on_each_node sh -c 'echo "$1  $2" | sha256sum --check --quiet' - "${{sum%% *}}" "$image""#
            )?;
        }
        Ok(())
    }
}
