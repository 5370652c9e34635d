//! The driver, through its public API.
//!
//! A test that starts from `Rig::new` runs on the card that `MLX4_TEST_DEVICE` names, and without that on
//! the model. `MLX4_TEST_RESET` chooses that card's reset, and `MLX4_TEST_LIKE_LINUX` boots it as Linux would.
//! With `MLX4_TEST_AS_CLIENT`, the test is a client of the card's owner.
//! A test that starts from `Rig::model` or `Rig::on` scripts or breaks the card, so it always has the model.

mod batches;
mod blueflame;
mod bring_up;
mod connections;
mod events;
mod fast_registration;
mod faults;
mod field_reports;
mod footprint;
#[path = "../platform/host.rs"]
mod host;
mod inspect;
mod limits;
mod management;
mod ownership;
mod ports;
mod properties;
mod raw;
mod rdma;
mod rig;
mod roce;
mod sends;
mod sharing;
mod soak;
mod srq_buffers;
mod sweep;
mod unreliable;
mod windows;
mod xrc;
mod xrc_bugs;
