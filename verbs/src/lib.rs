//! `libmlx4_verbs.so`, which `mlx4ctl run` preloads. It stands in for the functions of libibverbs, as a client of the
//! card's owner, so that stock programs run on the driver. It has no Rust API: see `docs/run.md`.
//!
//! Every object starts with the structure that programs see, and [`handle`] finds the rest from that. Posting and polling
//! are the driver's own, behind the locks that verbs demands.
//!
//! rdma-core: `libibverbs/verbs.c` and `providers/mlx4/`.
#![allow(rustdoc::private_intra_doc_links)]

// Each module imports only from those above it.
mod abi;
mod errno;
mod lock;

mod handle;
mod wait;

mod channel;
mod context;

mod rdma_cm;
mod umad;

mod mr;
mod query;

mod ah;
mod cq;

mod srq;

mod qp;

mod events;
mod modify;
mod poll;
mod post;

mod exports;
mod files;
