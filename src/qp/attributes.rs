//! The states of a QP, and what it needs to know to pass through them.

use std::fmt;

use crate::addresses::GlobalRoute;
use crate::ids::Qpn;
use crate::link::Mtu;
use crate::mr::RemoteAccess;

/// The state of a queue pair. The card can move a QP to [`Error`](QpState::Error) at any moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpState {
    /// As created. The card knows nothing of it.
    Reset,
    /// It has a port and a partition.
    Init,
    /// It has a peer, and takes its messages.
    ReadyToReceive,
    /// It also sends.
    ReadyToSend,
    /// It is finishing the sends that it has started, on the way to [`Drained`](QpState::Drained).
    Draining,
    /// It starts no send. Requests can be posted, and wait.
    Drained,
    /// A send has failed, but it still receives. Reliable QPs never get here. Move it to ready-to-send.
    SendError,
    /// Every request completes as flushed. Do not leave a QP here: it slows the whole card.
    Error,
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Reset => "RESET",
            Self::Init => "INIT",
            Self::ReadyToReceive => "RTR",
            Self::ReadyToSend => "RTS",
            Self::Draining => "SQ_DRAINING",
            Self::Drained => "SQD",
            Self::SendError => "SQE",
            Self::Error => "ERR",
        })
    }
}

/// A connection as one end sees it. Each change of state takes the parts that it needs.
///
/// Only the peer has no default. A UD QP uses only `port`, `pkey_index`, `qkey` and `send_psn`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the setter of the same name documents each field")]
#[doc(alias = "ibv_qp_attr")]
pub struct QpAttributes {
    #[doc(alias = "dlid")]
    pub remote_lid: Option<u16>,
    #[doc(alias = "dest_qp_num")]
    pub remote_qpn: Option<Qpn>,
    pub port: u8,
    pub pkey_index: u8,
    #[doc(alias = "path_mtu")]
    pub mtu: Mtu,
    pub service_level: u8,
    #[doc(alias = "sq_psn")]
    pub send_psn: u32,
    #[doc(alias = "rq_psn")]
    pub receive_psn: u32,
    #[doc(alias = "timeout")]
    pub ack_timeout: u8,
    #[doc(alias = "retry_cnt")]
    pub retries: u8,
    #[doc(alias = "rnr_retry")]
    pub rnr_retries: u8,
    #[doc(alias = "min_rnr_timer")]
    pub rnr_timer: u8,
    pub force_loopback: bool,
    pub global_route: Option<GlobalRoute>,
    #[doc(alias = "qp_access_flags")]
    pub remote_access: RemoteAccess,
    #[doc(alias = "max_rd_atomic")]
    pub reads_outstanding: u8,
    #[doc(alias = "max_dest_rd_atomic")]
    pub reads_served: u8,
    pub qkey: u32,
    pub static_rate: u8,
    #[doc(alias = "src_path_bits")]
    pub path_bits: u8,
}

impl Default for QpAttributes {
    fn default() -> Self {
        Self {
            remote_lid: None,
            remote_qpn: None,
            port: 1,
            pkey_index: 0,
            mtu: Mtu::Bytes1024,
            service_level: 0,
            send_psn: 0,
            receive_psn: 0,
            ack_timeout: 14,
            retries: 7,
            rnr_retries: 7,
            rnr_timer: 12,
            force_loopback: false,
            global_route: None,
            remote_access: RemoteAccess::empty(),
            reads_outstanding: 1,
            reads_served: 1,
            qkey: 0,
            static_rate: 0,
            path_bits: 0,
        }
    }
}

impl QpAttributes {
    /// The defaults, with QP `remote_qpn` on the port with `remote_lid` as the peer.
    pub fn to(remote_lid: u16, remote_qpn: Qpn) -> Self {
        Self::default().remote_lid(remote_lid).remote_qpn(remote_qpn)
    }

    setters! {
        /// Sets the LID of the peer's port. Ethernet has none.
        remote_lid: u16,
        /// Sets the peer's QP.
        remote_qpn: Qpn,
        /// Sets the local port. The default is 1.
        port: u8,
        /// Sets the partition, by its place in the port's P_Key table. The default is 0.
        pkey_index: u8,
        /// Sets the size of packets, on which both ends must agree. The default is 1024 bytes.
        mtu: Mtu,
        /// Sets the service level, from 0 (the default) to 15. On Ethernet it is the priority, up to 7.
        service_level: u8,
        /// Sets the 24-bit sequence number of the first packet sent. The default is 0.
        send_psn: u32,
        /// Sets the peer's `send_psn`. The default is 0.
        receive_psn: u32,
        /// Sets how long to wait for an acknowledgement: 4.096 µs times 2 to this power, up to 31. The default,
        /// 14, is 67 ms, and 0 waits for ever.
        ack_timeout: u8,
        /// Sets how often an unacknowledged packet is sent again, up to 7 (the default).
        retries: u8,
        /// Sets how often to try again when the peer has no receive posted. 7, the default, is for ever.
        rnr_retries: u8,
        /// Sets how long the peer should wait when no receive is posted here, in InfiniBand's code from 0 to
        /// 31. The default, 12, is 0.64 ms.
        rnr_timer: u8,
        /// Sets whether packets turn back inside the card, whatever their LID. Linux never does this on a
        /// reliable QP, so a card may ignore it. The default is off.
        force_loopback: bool,
        /// Sets the GRH that packets carry. The default is none. On Ethernet it is what names the peer's port.
        global_route: GlobalRoute,
        /// Sets what the peer may do to regions through this QP. The default is nothing.
        remote_access: RemoteAccess,
        /// Sets how many reads and atomics this end may have in flight: up to 128, rounded up to a power of two.
        /// The default is 1.
        reads_outstanding: u8,
        /// Sets how many of the peer's this end may be serving: up to 16, rounded up likewise. The default is 1.
        reads_served: u8,
        /// Sets the key that a datagram needs to be received. The default is 0.
        qkey: u32,
        /// Sets the most that the QP sends, as InfiniBand's code for a rate, such as 3 for 10 Gb/s. A path record has it.
        /// The default, 0, is the port's own rate.
        static_rate: u8,
        /// Sets the low bits of the LID that packets come from, for a port that has several. The default is 0.
        path_bits: u8,
    }
}

/// What the card says about a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpStatus {
    /// Its state.
    pub state: QpState,
    /// Its connection, with the sequence numbers that come next. Parts that were never set mean nothing.
    pub attributes: QpAttributes,
}
