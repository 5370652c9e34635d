//! The model, driven by raw registers. A test fails if it breaks a rule that it did not mean to.

mod boot;
mod completions;
mod host;
mod interrupts;
mod management;
mod nonsense;
mod objects;
mod queues;
mod surprises;
mod transport;
