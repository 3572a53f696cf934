//! The labels and annotations that imgbuild sets.

pub use oci_spec::image::{ANNOTATION_DESCRIPTION as DESCRIPTION, ANNOTATION_TITLE as TITLE};

pub const TARGET: &str = "imgbuild.target";
pub const RECIPE: &str = "imgbuild.recipe";
pub const RESUMED: &str = "imgbuild.resumed";
pub const TESTS: &str = "imgbuild.tests";
pub const THIN: &str = "imgbuild.thin";
pub const VERSION: &str = "imgbuild.version";
pub const WAIVERS: &str = "imgbuild.waivers";
