//! Marks the findings that a layer's `[[waive]]` tables cover, so that they fail nothing.

use anyhow::Result;

use super::finding::Finding;
use crate::recipe::spec::{PathPatterns, Waiver};

pub fn apply(waivers: &[Waiver], findings: &mut [Finding]) -> Result<()> {
    for Waiver { check, path, reason } in waivers {
        let pattern = PathPatterns::new(std::slice::from_ref(path))?;
        for finding in findings.iter_mut() {
            if finding.check == *check && pattern.matches(finding.path.as_bytes()) {
                finding.waived = Some(reason.clone());
            }
        }
    }
    Ok(())
}
