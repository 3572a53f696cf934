//! Recognises the locks and the batch scripts that imgbuild writes into a project. Each names the
//! digest of an image or of its sources, so it cannot be part of a source.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use bstr::ByteSlice;

use crate::recipe::lock::Lock;

/// The second line of what `imgbuild job` prints.
pub const JOB_SCRIPT_HEADING: &str = "# Written by `imgbuild job`.";
const JOB_SCRIPT_EXTENSIONS: [&str; 6] = ["batch", "job", "pbs", "sbatch", "sh", "slurm"];

pub fn is_own_output(file: &Path) -> bool {
    let Some(extension) = file.extension() else { return false };
    if extension == "lock" {
        return head(file).starts_with(Lock::HEADING.as_bytes());
    }
    JOB_SCRIPT_EXTENSIONS.iter().any(|known| extension == *known)
        && (head(file).lines().nth(1) == Some(JOB_SCRIPT_HEADING.as_bytes())
            || is_standard_output(file))
}

/// A file that cannot be read is not imgbuild's here. It is reported when the source is hashed.
fn head(file: &Path) -> Vec<u8> {
    let mut head = Vec::new();
    if file.is_file() {
        File::open(file).and_then(|file| file.take(256).read_to_end(&mut head)).ok();
    }
    head
}

/// For `imgbuild job > job.sh`, the shell makes an empty file before imgbuild starts.
fn is_standard_output(file: &Path) -> bool {
    let identity = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
    let output = rustix::fs::fstat(std::io::stdout()).map(identity);
    output.is_ok() && rustix::fs::lstat(file).map(identity) == output
}
