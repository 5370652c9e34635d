//! What libibumad reads, writes and asks: version 5 of `ib_user_mad.h`.

use mlx4_vfio::{Gid, GlobalRoute, Mad, Qpn};
use rustix::io::Errno;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::channel::{Outcome, read, require};

/// What the preloaded library sends for each call on the file. Each is a word, with a word of argument and any structure
/// after it. What is read or written is in a file that comes with the command, since it can be megabytes.
pub(super) mod command {
    /// With the port.
    pub const OPEN_UMAD: u32 = 0;
    pub const OPEN_ISSM: u32 = 1;
    /// With the request's number.
    pub const IOCTL: u32 = 2;
    pub const WRITE: u32 = 3;
    /// With the room that the program has.
    pub const READ: u32 = 4;
}

pub(super) mod ioctl {
    pub const REGISTER_AGENT: u32 = 1;
    pub const UNREGISTER_AGENT: u32 = 2;
    /// It chooses the longer header, which is the only one here. libibumad always asks for it.
    pub const ENABLE_PKEY: u32 = 3;
    pub const REGISTER_AGENT2: u32 = 4;
}

/// Precedes each MAD.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) agent: u32,
    pub(super) status: u32,
    pub(super) timeout_ms: u32,
    pub(super) retries: u32,
    pub(super) length: u32,
    qpn: U32,
    _qkey: U32,
    lid: U16,
    sl: u8,
    path_bits: u8,
    grh_present: u8,
    gid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    gid: [u8; 16],
    flow_label: U32,
    pkey_index: u16,
    _reserved: [u8; 6],
}

impl Header {
    pub(super) fn of(mad: &Mad) -> Self {
        let route = mad.global_route.unwrap_or(GlobalRoute::to(Gid::default()).hop_limit(0));
        Self {
            qpn: mad.qpn.get().into(),
            lid: mad.lid.into(),
            sl: mad.service_level,
            path_bits: mad.path_bits,
            grh_present: mad.global_route.is_some().into(),
            gid_index: route.source_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            gid: route.gid.0,
            flow_label: route.flow_label.into(),
            pkey_index: mad.pkey_index.into(),
            ..Self::new_zeroed()
        }
    }

    pub(super) fn address(&self, bytes: [u8; 256]) -> Outcome<Mad> {
        let route = GlobalRoute::to(Gid(self.gid)).source_index(self.gid_index).hop_limit(self.hop_limit);
        let route = route.traffic_class(self.traffic_class).flow_label(self.flow_label.get());
        let mut mad = Mad::to(self.lid.get(), bytes).service_level(self.sl).path_bits(self.path_bits);
        (mad.qpn, mad.pkey_index) =
            Qpn::new(self.qpn.get()).ok().zip(self.pkey_index.try_into().ok()).ok_or(Errno::INVAL)?;
        Ok(mad.global_route((self.grh_present != 0).then_some(route)))
    }
}

/// Which requests an agent takes. It always gets the responses to its own.
#[derive(Clone, Copy, Default)]
pub(super) struct Registration {
    pub(super) qpn: u32,
    pub(super) class: u8,
    pub(super) class_version: u8,
    /// A bit for each.
    pub(super) methods: u128,
    /// Only for the second range of vendors' classes.
    pub(super) oui: [u8; 3],
    /// The program leaves RMPP to us.
    pub(super) has_rmpp: bool,
}

#[derive(FromBytes)]
#[repr(C, packed)]
struct Request {
    _agent: u32,
    methods: u128,
    qpn: u8,
    class: u8,
    class_version: u8,
    oui: [u8; 3],
    rmpp_version: u8,
}

#[derive(FromBytes)]
#[repr(C, packed)]
struct Request2 {
    _agent: u32,
    qpn: u32,
    class: u8,
    class_version: u8,
    _reserved: u16,
    flags: u32,
    methods: u128,
    oui: u32,
    rmpp_version: u8,
}

impl Registration {
    pub(super) fn read(request: u32, bytes: &[u8]) -> Outcome<Self> {
        const USER_RMPP: u32 = 1;
        if request == ioctl::REGISTER_AGENT {
            let Request { methods, qpn, class, class_version, oui, rmpp_version, .. } = read(bytes)?;
            require(rmpp_version <= 1, Errno::INVAL)?;
            return Ok(Self {
                qpn: qpn.into(),
                class,
                class_version,
                methods,
                oui,
                has_rmpp: rmpp_version != 0,
            });
        }
        let Request2 { qpn, class, class_version, flags, methods, oui, rmpp_version, .. } = read(bytes)?;
        let [beyond, oui @ ..] = oui.to_be_bytes();
        require(flags <= USER_RMPP && beyond == 0 && rmpp_version <= 1, Errno::INVAL)?;
        Ok(Self { qpn, class, class_version, methods, oui, has_rmpp: rmpp_version != 0 && flags == 0 })
    }
}
