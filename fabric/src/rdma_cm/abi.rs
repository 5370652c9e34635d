//! The commands that librdmacm writes to the kernel's file, and their responses: version 4 of `rdma_user_cm.h`.
//!
//! Later releases only add fields at the ends, so each structure here is the shortest that has what we use.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use mlx4_vfio::GlobalRoute;
use rustix::io::Errno;
use rustix::net::AddressFamily;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::channel::Outcome;
use crate::sa::{EXACTLY, PathRecord};

pub(super) mod command {
    pub const CREATE_ID: u32 = 0;
    pub const DESTROY_ID: u32 = 1;
    pub const BIND_IP: u32 = 2;
    pub const RESOLVE_IP: u32 = 3;
    pub const RESOLVE_ROUTE: u32 = 4;
    pub const QUERY_ROUTE: u32 = 5;
    pub const CONNECT: u32 = 6;
    pub const LISTEN: u32 = 7;
    pub const ACCEPT: u32 = 8;
    pub const REJECT: u32 = 9;
    pub const DISCONNECT: u32 = 10;
    pub const INIT_QP_ATTR: u32 = 11;
    pub const GET_EVENT: u32 = 12;
    pub const SET_OPTION: u32 = 14;
    pub const NOTIFY: u32 = 15;
    pub const JOIN_IP_MCAST: u32 = 16;
    pub const LEAVE_MCAST: u32 = 17;
    pub const MIGRATE_ID: u32 = 18;
}

pub(super) mod event {
    pub const ADDR_RESOLVED: u32 = 0;
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_RESOLVED: u32 = 2;
    pub const ROUTE_ERROR: u32 = 3;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_RESPONSE: u32 = 5;
    pub const UNREACHABLE: u32 = 7;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
    pub const MULTICAST_JOIN: u32 = 12;
    pub const MULTICAST_ERROR: u32 = 13;
    pub const TIMEWAIT_EXIT: u32 = 15;
}

pub(super) mod port_space {
    pub const IPOIB: u16 = 0x002;
    pub const TCP: u16 = 0x106;
    pub const UDP: u16 = 0x111;
    pub const IB: u16 = 0x13f;
}

pub(super) mod qp_type {
    /// A listener's, which then takes requests of every type.
    pub const ANY: u8 = 0;
    pub const RC: u8 = 2;
    pub const UD: u8 = 4;
    pub const XRC_SEND: u8 = 9;
    pub const XRC_RECV: u8 = 10;
}

macro_rules! structures {
    ($($(#[$meta:meta])* $name:ident { $($field:ident: $type:ty),+ })+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub(super) struct $name {
            $(pub(super) $field: $type),+
        }
    )+};
}

structures! {
    Header { command: u32, _sizes: [u16; 2] }
    /// `sockaddr_in6`, or `sockaddr_in` with zeroes after it.
    Sockaddr { family: u16, port: U16, ipv4: [u8; 4], ipv6: [u8; 16], _scope: u32 }
    CreateId { uid: u64, _response: u64, space: u16, qp_type: u8, _reserved: [u8; 5] }
    /// For each command that has a response, an id and at most one argument.
    Query { _response: u64, id: u32, argument: u32 }
    /// For each that has no response.
    Order { id: u32, argument: u32 }
    BindIp { _response: u64, address: Sockaddr, id: u32 }
    ResolveIp { source: Sockaddr, destination: Sockaddr, id: u32, timeout_ms: u32 }
    ConnParam {
        qp_num: u32, qkey: u32, private_data: [u8; 256], private_data_len: u8, srq: u8, responder_resources: u8,
        initiator_depth: u8, flow_control: u8, retry_count: u8, rnr_retry_count: u8, valid: u8
    }
    UdParam { qp_num: u32, qkey: u32, ah_attr: AhAttr, private_data: [u8; 256], private_data_len: u8, _reserved: [u8; 7] }
    Connect { param: ConnParam, id: u32, _reserved: u32 }
    Accept { uid: u64, param: ConnParam, id: u32, _reserved: u32 }
    Reject { id: u32, private_data_len: u8, reason: u8, _reserved: [u8; 2], private_data: [u8; 256] }
    /// The library puts the value in the place of its address.
    SetOption { value: [u8; 8], id: u32, level: u32, name: u32, len: u32 }
    JoinIp { _response: u64, uid: u64, address: Sockaddr, id: u32 }
    /// `param` is a [`ConnParam`] or a [`UdParam`].
    Event { uid: u64, id: u32, kind: u32, status: i32, param: [u8; size_of::<UdParam>()], _reserved: u32 }
    AhAttr {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8, _grh: u8, dlid: u16, sl: u8,
        src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8, _reserved: u8
    }
    QpAttr {
        mask: u32, qp_state: u32, _cur_qp_state: u32, path_mtu: u32, _path_mig_state: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, ah_attr: AhAttr, _alt_ah_attr: AhAttr, _cap: [u32; 5],
        pkey_index: u16, _alt_pkey_index: u16, _draining: [u8; 2], max_rd_atomic: u8, max_dest_rd_atomic: u8,
        _min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8, _reserved: [u8; 7]
    }
    PathRec {
        dgid: [u8; 16], sgid: [u8; 16], dlid: U16, slid: U16, _raw_traffic: u32, flow_label: U32, reversible: u32,
        mtu: u32, pkey: U16, hop_limit: u8, traffic_class: u8, numb_path: u8, sl: u8, mtu_selector: u8,
        rate_selector: u8, rate: u8, packet_life_time_selector: u8, packet_life_time: u8, _preference: u8
    }
    Route {
        node_guid: U64, paths: [PathRec; 2], source: Sockaddr, destination: Sockaddr, num_paths: u32, port_num: u8,
        _reserved: [u8; 3]
    }
}

const IPV4: u16 = AddressFamily::INET.as_raw();
const IPV6: u16 = AddressFamily::INET6.as_raw();

impl Sockaddr {
    /// `None` if it is all zeroes, as an address that the program left out is.
    pub(super) fn read(&self) -> Outcome<Option<SocketAddr>> {
        match self.family {
            0 => Ok(None),
            IPV4 => Ok(Some((Ipv4Addr::from(self.ipv4), self.port.get()).into())),
            IPV6 => Ok(Some((Ipv6Addr::from(self.ipv6), self.port.get()).into())),
            _ => Err(Errno::AFNOSUPPORT),
        }
    }
}

impl From<Option<SocketAddr>> for Sockaddr {
    fn from(address: Option<SocketAddr>) -> Self {
        let zero = Self { port: address.map_or(0, |address| address.port()).into(), ..Self::new_zeroed() };
        match address {
            None => zero,
            Some(SocketAddr::V4(address)) => Self { family: IPV4, ipv4: address.ip().octets(), ..zero },
            Some(SocketAddr::V6(address)) => Self { family: IPV6, ipv6: address.ip().octets(), ..zero },
        }
    }
}

/// As much of `data` as a response has room for, and its length.
pub(super) fn private_data(data: &[u8]) -> ([u8; 256], u8) {
    let mut bytes = [0; _];
    bytes.iter_mut().zip(data).for_each(|(into, from)| *into = *from);
    (bytes, data.len().try_into().unwrap_or(u8::MAX))
}

impl ConnParam {
    pub(super) fn data(&self) -> &[u8] {
        &self.private_data[..self.private_data_len.into()]
    }
}

impl Event {
    pub(super) fn new(kind: u32) -> Self {
        Self { kind, ..Self::new_zeroed() }
    }

    pub(super) fn failed(kind: u32, errno: Errno) -> Self {
        Self { status: -errno.raw_os_error(), ..Self::new(kind) }
    }

    pub(super) fn with(mut self, param: impl IntoBytes + Immutable) -> Self {
        self.param.iter_mut().zip(param.as_bytes()).for_each(|(into, from)| *into = *from);
        self
    }
}

impl AhAttr {
    pub(super) fn new(port_num: u8, dlid: u16, sl: u8, static_rate: u8, route: Option<GlobalRoute>) -> Self {
        let local = Self { port_num, dlid, sl, static_rate, ..Self::new_zeroed() };
        route.map_or(
            local,
            |GlobalRoute { gid, source_index, flow_label, hop_limit, traffic_class, .. }| Self {
                dgid: gid.0,
                flow_label,
                hop_limit,
                traffic_class,
                sgid_index: source_index,
                is_global: 1,
                ..local
            },
        )
    }
}

impl From<&PathRecord> for PathRec {
    fn from(path: &PathRecord) -> Self {
        Self {
            dgid: path.destination.0,
            sgid: path.source.0,
            dlid: path.destination_lid.into(),
            slid: path.source_lid.into(),
            flow_label: path.flow_label.into(),
            reversible: 1,
            mtu: path.mtu.code().into(),
            pkey: path.pkey.into(),
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
            numb_path: 1,
            sl: path.service_level,
            mtu_selector: EXACTLY,
            rate_selector: EXACTLY,
            rate: path.rate,
            packet_life_time_selector: EXACTLY,
            packet_life_time: path.packet_life,
            ..Self::new_zeroed()
        }
    }
}
