//! What the user wrote, the lock, and the plan of steps that follows from both.

pub mod lock;
pub mod plan;
pub mod spec;
