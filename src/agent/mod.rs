//! Answering for the ports from software, as Linux does. The interrupt handler does this work.
//!
//! By default the firmware keeps QP0 and QP1, and answers a subnet manager by itself. Once software has taken them,
//! every management packet comes here, goes to the firmware's agents through MAD_IFC, and is answered from here.
//! What those do not know goes to whoever has opened its class.
//!
//! An Ethernet port always has a raw QP here, for ARP and neighbour discovery.
//!
//! Linux: `ib/mad.c` and `core/mad.c`. Notes: `docs/hw-notes.md#ports`.

// Each module imports only from those above it.
mod headers;
mod mlx_qp;
mod readers;

mod directed;
mod ethernet;

mod answer;

mod special_qp;

mod state;

mod service;

mod class;
mod frames;
mod port;

pub use class::ManagementClass;
pub use frames::Frames;
pub use port::ManagementPort;
pub(crate) use service::{Agent, Management, take_special_qps};
pub(crate) use state::unmanaged;
