//! All that a process can ask of the card's owner. [`Session`](super::Session) does it, in the owner's process, and a
//! client sends it there over a socket.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{EthernetPort, RoceTables};
use crate::addresses::{Gid, Mac, RoceAddress};
use crate::cmd::Command;
use crate::error::Result;
use crate::event::PortChanges;
use crate::fw::{Capabilities, ClockReading};
use crate::icm::MttPlace;
use crate::platform::EventCounter;

/// A QP's part in a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Membership {
    /// It gets nothing.
    Detached,
    /// It gets all that is sent to the group.
    Attached,
    /// It gets all but what it sent itself.
    #[doc(alias = "IBV_QP_CREATE_BLOCK_SELF_MCAST_LB")]
    AttachedWithoutLoopback,
}

/// How many of each thing the card has been set up for, in all its processes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Quotas {
    /// Queue pairs.
    pub qps: u32,
    /// Shared receive queues.
    pub srqs: u32,
    /// Completion queues.
    pub cqs: u32,
    /// Memory regions and windows.
    pub regions: u32,
    /// Protection domains.
    pub pds: u32,
    /// Multicast groups.
    pub multicast_groups: u32,
    /// QPs in one multicast group.
    pub multicast_members: u32,
    /// Reads and atomics that one QP can serve at once.
    #[doc(alias = "max_qp_rd_atom")]
    pub reads_served: u32,
}

/// What does not change while the card runs.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CardInfo {
    pub(crate) caps: Capabilities,
    /// The same for every CQ.
    pub(crate) cqe_bytes: usize,
    pub(crate) quotas: Quotas,
    /// The EQ of completion vector 0. Those of the others follow it.
    pub(crate) first_completion_eqn: u8,
    pub(crate) completion_vectors: u8,
    /// How many events the card can raise in one burst.
    pub(crate) event_burst: u32,
    /// For each port that runs RoCE.
    pub(crate) ethernet: [Option<EthernetPort>; 2],
}

/// One process's name for one object. It means nothing in another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Handle(pub(super) u64);

/// In the order in which a dead process's objects are destroyed: a context names only later kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Kind {
    Qp,
    Srq,
    /// A memory window. The card keeps a region for as long as one is bound to it.
    Mw,
    Mpt,
    Xrcd,
    Cq,
    Pd,
}

/// What an object's MTTs describe.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Memory {
    /// It has none.
    None,
    /// The asker's, at this bus address.
    Pages { iova: u64, len: u64, log_page_size: u32 },
    /// So many entries, which the card fills at each fast registration.
    Unwritten(u32),
    /// A page of the owner's with these bytes repeated, for a ring that is never used. Such an object needs nothing of
    /// its creator, and so can outlive it.
    Idle([u8; 32]),
}

/// The object that a process asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub(crate) kind: Kind,
    /// The objects that its context will name. They last for as long as it does.
    pub(crate) parents: Vec<Handle>,
    pub(crate) memory: Memory,
    /// For a QP: bits to set in its number, above those that choose the context.
    pub(crate) qpn_tag: u32,
    /// For QP0 and QP1, whose numbers are fixed: the place among them.
    pub(crate) special_qp: Option<u8>,
    /// For a QP: whether it wants a BlueFlame register.
    pub(crate) blueflame: bool,
    /// For a region that is registered again: the destroyed one whose number it takes over.
    pub(crate) succeeds: Option<Handle>,
}

impl Spec {
    pub(crate) fn new(kind: Kind, memory: Memory) -> Self {
        Self {
            kind,
            parents: Vec::new(),
            memory,
            qpn_tag: 0,
            special_qp: None,
            blueflame: false,
            succeeds: None,
        }
    }
}

/// What a process needs to build an object's context.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) handle: Handle,
    pub(crate) number: u32,
    /// The numbers of [`Spec::parents`].
    pub(crate) parents: Vec<u32>,
    pub(crate) mtt: MttPlace,
    /// The page for its doorbells. A CQ gets its own, and its queues ring there too.
    pub(crate) uar: u32,
    /// Where its BlueFlame register is in that page.
    pub(crate) blueflame: Option<u32>,
    /// For an MPT: the low byte of its key.
    pub(crate) key_tag: u8,
    /// For [`Memory::Idle`]: the bus address of a doorbell record that stays zero.
    pub(crate) idle_record: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    /// QPs, SRQs, CQs and MPTs.
    pub(crate) objects: [u32; 4],
    pub(crate) context_bytes: u64,
    pub(crate) table_bytes: u64,
    /// For a client: its [`Memory::Idle`] rings.
    pub(crate) idle_bytes: u64,
}

pub(crate) trait Owner: Send + Sync {
    /// Deals out a number, with context memory and MTTs. The card has the object once its context is handed over.
    fn create(&self, spec: &Spec) -> Result<Grant>;

    /// Runs a command on an object, or without one a query of a port.
    fn command(
        &self,
        handle: Option<Handle>,
        command: Command,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<u64>;

    /// Ends this hold on an object, and destroys it if that was the last. After an error the card may still use it.
    /// With `keep_number`, the number stays out of use until [`Owner::free_number`].
    fn destroy(&self, handle: Handle, keep_number: bool) -> Result<()>;

    /// `last_key_tag` is for an MPT whose key has moved on by fast registration.
    fn free_number(&self, handle: Handle, last_key_tag: Option<u8>);

    /// Keeps memory that the card would not let go of, until it has been stopped.
    fn keep(&self, memory: Box<dyn Any + Send>);

    /// MTTs for a CQ's next ring. MODIFY_CQ then decides which ring's are freed.
    fn add_ring(&self, cq: Handle, memory: Memory) -> Result<MttPlace>;

    /// A counter that gains 1 with each completion event of the CQ.
    fn watch_cq(&self, cq: Handle) -> Result<Arc<dyn EventCounter>>;

    /// The state that the QP was last moved to, by any holder, in the card's numbering.
    fn qp_state(&self, qp: Handle) -> Result<u8>;

    /// Takes a QP back from the card, with no loss to its SRQ, or a region. After a refusal it is as it was.
    fn take_back(&self, handle: Handle) -> Result<()>;

    /// Attaches a QP to a multicast group, or detaches it.
    fn set_membership(&self, qp: Handle, group: Gid, membership: Membership) -> Result<()>;

    /// Holds the XRC domain of this file's inode. If there is none, `new` becomes it; without `new` that gives `None`.
    fn open_xrcd(&self, file: BorrowedFd<'_>, new: Option<Handle>) -> Result<Option<Grant>>;

    /// Holds the target with this number, which must be in this domain.
    fn open_target(&self, xrcd: Handle, qpn: u32) -> Result<Grant>;

    fn roce_tables(&self, port: u8) -> Result<RoceTables>;

    fn add_gid(&self, port: u8, address: RoceAddress) -> Result<u8>;

    fn remove_gid(&self, port: u8, index: u8) -> Result<()>;

    /// Does not wait for an answer.
    fn neighbour(&self, port: u8, source_index: u8, gid: Gid) -> Result<Option<Mac>>;

    /// Brings this process's listeners all the events that the card has written.
    fn fetch_events(&self);

    /// Asks the card whether it has failed.
    fn check_health(&self) -> Result<()>;

    fn counts(&self) -> Result<Counts>;

    fn clock(&self) -> Result<ClockReading>;

    fn port_changes(&self, port: u8) -> Result<PortChanges>;
}
