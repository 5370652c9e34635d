//! The files that a run writes beside its output.

pub mod capture;
pub mod dump;
pub mod output;
pub mod trace;
