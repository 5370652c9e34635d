//! What a client and its owner say to each other.
//!
//! Each message is one packet, in postcard's encoding. A client opens with a [`Hello`], and then sends one [`Request`] at
//! a time. The answer to each is a `Result`, whose value is that of the method of the same name.

use serde::{Deserialize, Serialize};

use crate::addresses::{Gid, RoceAddress};
use crate::cmd::Command;
use crate::fw::Identity;
use crate::mad::Mad;
use crate::owner::{CardInfo, Handle, Membership, Memory, Spec};
use crate::platform::vfio::Extent;

pub(super) const MAGIC: [u8; 8] = *b"mlx4vfio";
/// Goes up with any change to the messages, or to a type in them.
pub(super) const VERSION: u32 = 2;
/// No message is longer.
pub(super) const MAX_MESSAGE: usize = 32 << 10;
/// In one answer to [`Request::TakeEvents`].
pub(super) const MAX_EVENTS: usize = 1024;

/// This, and an answer that refuses it as `Err(String)`, are the same in every version.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) magic: [u8; 8],
    pub(super) version: u32,
    /// The answer is then a [`Status`] and not a [`Welcome`], and the connection ends.
    pub(super) only_asks_status: bool,
}

/// It comes with the counter of the client's events, and then the descriptors that `access` needs.
#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    pub(super) card: CardInfo,
    pub(super) identity: Identity,
    pub(super) access: Access,
    pub(super) has_virtual_clock: bool,
}

/// How a client reaches the card.
#[derive(Serialize, Deserialize)]
pub(super) enum Access {
    /// By the container, and a file for each part of BAR2.
    Vfio(Vec<Extent>),
    /// Through the owner, which maps its memory and rings its doorbells. These are the lengths of BAR2's parts.
    /// A model whose doorbells are plain memory gives their file.
    Relayed(Vec<u64>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    // The owner's seam.
    Create(Spec),
    Command {
        handle: Option<Handle>,
        command: Command,
        input: Vec<u8>,
        output_len: u16,
    },
    Destroy {
        handle: Handle,
        keep_number: bool,
    },
    FreeNumber {
        handle: Handle,
        last_key_tag: Option<u8>,
    },
    AddRing(Handle, Memory),
    /// The answer comes with the counter.
    WatchCq(Handle),
    QpState(Handle),
    TakeBack(Handle),
    SetMembership {
        qp: Handle,
        group: Gid,
        membership: Membership,
    },
    /// It comes with the file.
    OpenXrcd {
        new: Option<Handle>,
    },
    OpenTarget {
        xrcd: Handle,
        qpn: u32,
    },
    RoceTables {
        port: u8,
    },
    AddGid {
        port: u8,
        address: RoceAddress,
    },
    RemoveGid {
        port: u8,
        index: u8,
    },
    Neighbour {
        port: u8,
        source_index: u8,
        gid: Gid,
    },
    TakeEvents,
    CheckHealth,
    Counts,
    Clock,
    PortChanges {
        port: u8,
    },

    // Bus addresses. The owner deals them before the client maps, so that it can always unmap.
    AllocateIova {
        len: u64,
        skew: u64,
    },
    FreeIova {
        iova: u64,
    },

    // Management datagrams.
    /// The answer comes with the counter.
    OpenClass {
        port: u8,
        class: u8,
    },
    SendMad {
        port: u8,
        mad: Box<Mad>,
    },
    TakeMad {
        port: u8,
        class: u8,
    },
    ClaimService {
        port: u8,
        service: u64,
        is_wanted: bool,
    },
    CloseClass {
        port: u8,
        class: u8,
    },

    // Only for relayed access.
    /// It comes with a memfd, or with the client's `/proc/self/mem`, in which the memory is at `address`.
    Map {
        iova: u64,
        address: Option<u64>,
    },
    Unmap {
        iova: u64,
    },
    /// It has no answer, as on a bus.
    Doorbell {
        part: u8,
        offset: u64,
        bytes: Vec<u8>,
    },
    /// On a virtual clock. The answer is the time afterwards.
    Sleep(std::time::Duration),
}

/// What an owner's clients hold. [`status`](super::status) gives it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The owner's process.
    pub pid: u32,
    /// The card, as the owner named it.
    pub device: String,
    /// Whether that is software.
    pub is_model: bool,
    /// In the order in which they attached.
    pub clients: Vec<ClientStatus>,
    /// The objects that clients have made, and that still exist. One that several hold counts once.
    pub objects: u64,
    /// The memory of clients that is mapped for the card. This and `objects` include what the card would not let go of.
    pub pinned_bytes: u64,
    /// The owner's own, which is mostly the firmware's and the context tables'.
    pub owner_pinned_bytes: u64,
}

/// What one client holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClientStatus {
    /// Its process.
    pub pid: u32,
    /// Its QPs, SRQs, CQs, regions, protection domains and XRC domains.
    pub objects: u64,
    /// Its memory that is mapped for the card.
    pub pinned_bytes: u64,
}
