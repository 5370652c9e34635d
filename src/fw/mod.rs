//! The firmware: what it says about itself, the card and the ports, and the memory that it is lent.
//!
//! Linux: `fw.c`. Notes: `docs/hw-notes.md#commands`.

mod capabilities;
mod clock;
mod firmware;
mod identity;
mod port;
pub(crate) mod smp;

pub(crate) use capabilities::STATIC_RATE_OFFSET;
pub(crate) use capabilities::{BlueFlameShape, EntrySizes, Reserved};
pub use capabilities::{Capabilities, Features};
pub(crate) use clock::Clock;
pub use clock::ClockReading;
pub(crate) use firmware::Firmware;
pub(crate) use identity::FirmwareInfo;
pub use identity::{FirmwareVersion, Identity};
pub(crate) use port::{QueryPort, wrong_link_layer};
