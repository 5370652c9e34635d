//! A Mellanox ConnectX-3 in software, at the level of registers and DMA.
//!
//! A [`Card`] sees only config accesses, BAR accesses and memory by IOVA. It answers as firmware
//! would, carries messages between its ports as packets, and records each rule that the driver
//! breaks as a [`Violation`]. It is written from what Linux's driver expects of a card.
//!
//! ```
//! use mlx4_model::Card;
//!
//! let card = Card::new(&"card=cx3,clock=virtual".parse()?);
//! let mut ids = [0; 4];
//! card.config_read(0, &mut ids);
//! assert_eq!(u32::from_le_bytes(ids), 0x1003_15b3);
//!
//! // The command register does not answer until config space enables the BARs.
//! card.bar_write(0, 0x80680, &[0; 4]);
//! assert_eq!(card.violations()[0].rule, "memory-decode-off");
//! # Ok::<(), mlx4_model::OptionError>(())
//! ```

#![forbid(unsafe_code)]
#![warn(
    missing_debug_implementations,
    unnameable_types,
    clippy::missing_errors_doc,
    clippy::missing_panics_doc
)]

// Each module uses only those above it.
#[doc(hidden)]
pub mod layout;

mod rules;
mod table;

mod bus;
mod observer;
mod options;
mod packet;

mod ip;

mod host;
mod wire;

mod figures;

mod port;

mod hca;

mod qp;

mod firmware;

mod device;

mod administrator;

mod fabric;

mod engine;

mod replay;
mod script;

mod card;

#[cfg(feature = "serve")]
pub mod serve;

pub use bus::{DmaError, HostMemory};
pub use card::{Card, Census};
pub use observer::{Event, Observer, Sent, Tap};
pub use options::{Fault, OptionError, Options, Output, Request};
pub use rules::Violation;

// What is hidden serves the other packages of this workspace, which ask for this exact version. It may change.
#[doc(hidden)]
pub use {
    hca::Segment,
    host::HostFaults,
    qp::SendWqe,
    replay::{Replay, Verdict},
    rules::{RULES, Rule},
    script::{Script, ScriptError},
};
