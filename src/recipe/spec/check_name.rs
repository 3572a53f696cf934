//! The names of the checks that `imgbuild check` runs, as waivers and reports spell them.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    GpuCode,
    KernelFiles,
    MissingLibrary,
    SymbolVersion,
    MissingSymbol,
    TorchAbi,
    RuntimeCopies,
    Permissions,
    NoCompiler,
    Damaged,
    HostGlibc,
    HostMpi,
    HostLibrary,
    NetworkPlugin,
    RocmFlag,
    Requirements,
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
