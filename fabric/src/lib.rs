//! What an InfiniBand cluster expects of a host, on the public API of [`mlx4_vfio`].
//!
//! | Service | Gives |
//! |---|---|
//! | [`sa::SubnetAdmin`] | Paths to other ports, and membership of multicast groups |
//! | [`cm::ConnectionManager`] | RC and XRC connections, with no TCP exchange |
//! | [`ipoib::Interface`] | An IP interface for the host |
//! | [`rdma_cm::Server`] | All three, for programs that use librdmacm |
//! | [`umad::Server`] | Management datagrams, for programs that use libibumad |
//!
//! All but rdma_cm run one thread until they are dropped. Each needs a subnet manager to reach another host on InfiniBand,
//! and a device that was opened with [`management`](mlx4_vfio::OpenOptions::management).
//!
//! ```
//! use std::time::Duration;
//!
//! use mlx4_fabric::sa::{DEFAULT_PKEY, SubnetAdmin};
//! use mlx4_vfio::{OpenOptions, PortState};
//!
//! let device = OpenOptions::new().management(true).open(&"model:manager=on".parse()?)?;
//! let port = device.port(1)?;
//! let lid = port.wait_for(PortState::Active, Duration::from_secs(30))?.lid;
//!
//! let admin = SubnetAdmin::new(&device, 1)?;
//! assert_eq!(admin.path(port.gid(0)?, DEFAULT_PKEY)?.destination_lid, lid);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(
    missing_debug_implementations,
    unnameable_types,
    clippy::missing_errors_doc,
    clippy::missing_panics_doc
)]

// Each module imports only from those above it.
mod channel;
mod error;
mod wire;

mod service;
mod tun;

mod ethernet;

pub mod sa;

pub mod cm;

pub mod ipoib;

pub mod rdma_cm;
pub mod umad;

pub use error::{Error, Result};

/// The same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
