//! An `rdma_cm_id`: rdma_cm's counterpart of a socket.

use std::net::SocketAddr;
use std::time::Instant;

use mlx4_vfio::{Gid, Mad};
use rustix::io::Errno;

use super::abi::{port_space, qp_type};
use super::network::Network;
use crate::channel::Outcome;
use crate::cm::{PortSpace, sidr};
use crate::sa::{PathQuery, PathRecord};

pub(super) enum Stage {
    Idle,
    Bound,
    Listening {
        /// How many more requests may wait for the program.
        room: u32,
    },
    FindingAddress {
        deadline: Instant,
    },
    HasAddress,
    FindingRoute(PathQuery),
    HasRoute,
    /// With its number in the connection manager's table, and how far the program has been told.
    Connection(u32, Told),
    /// Our SIDR request, which is repeated.
    Asking {
        request: Box<Mad>,
        id: u32,
        due: Instant,
        repetitions: u8,
    },
    /// A peer's SIDR request, which the program has yet to answer.
    Asked(Box<Mad>, sidr::Message),
    Over,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Told {
    Nothing,
    Response,
    Established,
    Disconnected,
}

pub(super) struct Id {
    pub(super) channel: u64,
    /// The program's name for it. One that a request has made has none until it is accepted, and gets no events.
    pub(super) uid: u64,
    pub(super) space: u16,
    pub(super) qp_type: u8,
    pub(super) stage: Stage,
    pub(super) source: Option<SocketAddr>,
    pub(super) destination: Option<SocketAddr>,
    /// It has an entry among the bound ports.
    pub(super) holds_port: bool,
    pub(super) names_card: bool,
    pub(super) peer: Option<Gid>,
    pub(super) path: Option<PathRecord>,
    pub(super) psn: u32,
    pub(super) reuses_address: bool,
    /// On the wildcard of IPv6, it leaves IPv4 to others.
    pub(super) has_one_family: bool,
    pub(super) ack_timeout: Option<u8>,
    pub(super) type_of_service: u8,
    /// librdmacm waits for as many acknowledgements when it destroys the id.
    pub(super) events_reported: u32,
}

impl Id {
    pub(super) fn new(channel: u64, uid: u64, space: u16, qp_type: u8) -> Self {
        Self {
            channel,
            uid,
            space,
            qp_type,
            stage: Stage::Idle,
            source: None,
            destination: None,
            holds_port: false,
            names_card: false,
            peer: None,
            path: None,
            psn: fastrand::u32(..1 << 24),
            reuses_address: false,
            has_one_family: false,
            ack_timeout: None,
            type_of_service: 0,
            events_reported: 0,
        }
    }

    pub(super) fn is_datagram(&self) -> bool {
        self.qp_type == qp_type::UD
    }

    /// What InfiniBand calls the port of `address`.
    pub(super) fn service(&self, address: SocketAddr) -> u64 {
        u64::from(self.space) << 16 | u64::from(address.port())
    }

    /// The key of its datagrams.
    pub(super) fn qkey(&self, network: &Network) -> Outcome<u32> {
        match self.space {
            port_space::IPOIB => network.broadcast_group().map(|group| group.qkey),
            port_space::TCP => Err(Errno::INVAL),
            _ => Ok(PortSpace::QKEY),
        }
    }
}
