//! All that the extended reliable connection (XRC) adds to RC.
//!
//! An RC QP delivers to one receive queue, so a host with *n* receivers needs *n* connections from each
//! peer. An XRC connection ends at a *target* that has no receive queue at all. Each message names the SRQ
//! that it is for, so one connection reaches them all.
//!
//! ```text
//! initiator                      target                     SRQ 0x41 ──▶ its CQ ──▶ SRQ table[0x41]
//! WQE: srqn 0x41, payload ─────▶ same domain as the SRQ? ─▶ SRQ 0x42     CQE: QPN with bit 23, srqn 0x41
//! ```
//!
//! In the order in which one would write it:
//!
//! 1. `domain`: a number that SRQs and targets share. The card delivers only if the two match.
//! 2. `srq`: an XRC SRQ's context names its domain, and its own CQ.
//! 3. `target`: a QP of service type 6 with the domain in its context, and bit 23 set in its number.
//! 4. `initiator`: a QP of service type 6 that puts the remote srqn in each WQE.
//! 5. `table`: the poller recognises an XRC receive by that bit 23, and finds the SRQ by the srqn in the CQE.
//!
//! Linux: `mlx4_ib_alloc_xrcd`, and `MLX4_IB_QPT_XRC_TGT` in `qp.c`; rdma-core: `mlx4_find_xsrq`.
//! Notes: `docs/hw-notes.md#xrc`.

mod domain;
mod initiator;
mod srq;
mod table;
mod target;

pub use domain::XrcDomain;
pub(crate) use domain::require_xrc;
pub(crate) use initiator::{INITIATOR, address};
pub use initiator::{XrcBatch, XrcInitiator};
pub(crate) use table::{SrqTable, receiving_srq};
pub use target::XrcTarget;

/// Marks a target's number. This is software's convention, not the card's: the card picks a context by the
/// low bits of a QPN, and echoes all 24 in each CQE.
const TARGET_BIT: u32 = 1 << 23;
