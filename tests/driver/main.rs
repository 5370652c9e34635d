//! The driver, through its public API.
//!
//! A test that starts from `Rig::new` runs on the card that `MLX4_TEST_DEVICE` names, and without that on
//! the model. A test that starts from `Rig::model` scripts or breaks the card, so it always has the model.

mod bring_up;
mod connections;
mod limits;
mod ownership;
mod ports;
mod properties;
mod rig;
mod sends;
mod xrc;
mod xrc_bugs;
