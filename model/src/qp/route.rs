//! Where a packet goes, by a QP's path or by a datagram's address. The two name the same things.

use super::Qp;
use crate::hca::Hca;
use crate::ip;
use crate::layout::Field;
use crate::layout::boot::config_dev;
use crate::layout::context::{PRIMARY_PATH, path, qpc};
use crate::layout::mad::grh;
use crate::layout::wqe::datagram;
use crate::packet::{Frame, Gid, Route};
use crate::port::Ethernet;
use crate::rules::{Checked, ranged, require};

/// The link type of a path on Ethernet.
pub(super) const ETHERNET: u32 = 1;
/// The RoCE mode of a connection over UDP.
const VERSION_2: u32 = 2;

/// The fields of a path or of an address.
struct Fields {
    force_loopback: Field,
    has_grh: Field,
    path_bits: Field,
    lid: Field,
    sl: Field,
    class: Field,
    label: Field,
    hops: Field,
    gid_index: Field,
    gid: Field,
    mac: Field,
}

macro_rules! fields {
    ($layout:ident) => {
        Fields {
            force_loopback: $layout::FORCE_LOOPBACK,
            has_grh: $layout::GRH,
            path_bits: $layout::PATH_BITS,
            lid: $layout::REMOTE_LID,
            sl: $layout::SL,
            class: $layout::TRAFFIC_CLASS,
            label: $layout::FLOW_LABEL,
            hops: $layout::HOP_LIMIT,
            gid_index: $layout::GID_INDEX,
            gid: $layout::REMOTE_GID,
            mac: $layout::REMOTE_MAC,
        }
    };
}

impl Fields {
    /// The length is that of a datagram. Other packets get theirs only when they are captured.
    fn global_header(
        &self,
        bytes: &[u8],
        source: Gid,
        over_udp: bool,
        payload: usize,
    ) -> Box<[u8; grh::SIZE]> {
        const IBA_TRANSPORT: u8 = 0x1b;
        /// A datagram's two transport headers and its ICRC.
        const OVERHEAD: usize = 12 + 8 + 4;
        let (next, udp) = if over_udp { (ip::UDP, ip::UDP_BYTES) } else { (IBA_TRANSPORT, 0) };
        let mut header = [0; grh::SIZE];
        grh::VERSION.set(&mut header, 6_u8);
        grh::TRAFFIC_CLASS.set(&mut header, self.class.get(bytes));
        grh::FLOW_LABEL.set(&mut header, self.label.get(bytes));
        grh::LENGTH.set(&mut header, (payload.next_multiple_of(4) + OVERHEAD + udp) as u64);
        grh::NEXT_HEADER.set(&mut header, next);
        grh::HOP_LIMIT.set(&mut header, self.hops.get(bytes));
        grh::SOURCE_GID.set_run(&mut header, &source.0.to_be_bytes());
        grh::DESTINATION_GID.set_run(&mut header, self.gid.bytes(bytes));
        Box::new(header)
    }
}

impl Qp {
    /// The way of a connected QP's packets.
    pub(super) fn connected_route(&self, hca: &Hca, payload: usize) -> Checked<Route> {
        let own = &self.context[PRIMARY_PATH..];
        let tag = |ethernet: &Ethernet| {
            let vlan =
                path::HAS_VLAN.is_set(own).then(|| ethernet.vlan(path::VLAN_INDEX.get(own))).transpose()?;
            Ok(vlan.map(|vlan| vlan | (path::SL.get(own) as u16 >> 1) << 13))
        };
        self.route(hca, &fields!(path), own, payload, tag)
    }

    pub(super) fn datagram_route(&self, hca: &Hca, address: &[u8], payload: usize) -> Checked<Route> {
        // Without the flag, rdma-core leaves junk in the tag.
        let tag = datagram::HAS_VLAN.is_set(address).then(|| datagram::VLAN.get(address) as u16);
        self.route(hca, &fields!(datagram), address, payload, |_| Ok(tag))
    }

    fn route(
        &self,
        hca: &Hca,
        fields: &Fields,
        bytes: &[u8],
        payload: usize,
        tag: impl Fn(&Ethernet) -> Checked<Option<u16>>,
    ) -> Checked<Route> {
        let (port, gid_index) = (&hca.node.ports[self.port()], fields.gid_index.get(bytes));
        let route = Route {
            port: self.port(),
            force_loopback: fields.force_loopback.is_set(bytes),
            sl: fields.sl.get(bytes) as u8,
            ..Route::default()
        };
        let Some(ethernet) = &port.ethernet else {
            let header = || fields.global_header(bytes, port.gid(gid_index as usize), false, payload);
            return Ok(Route {
                source_lid: port.lid(fields.path_bits.get(bytes) as u16),
                destination_lid: fields.lid.get(bytes) as u16,
                grh: fields.has_grh.is_set(bytes).then(header),
                ..route
            });
        };
        let source = ethernet.address(gid_index).map_err(|failure| failure.in_field(fields.gid_index))?;
        let udp_port = config_dev::ROCE_V2_UDP_PORT.get(&hca.settings) as u16;
        require!(
            !source.over_udp || ethernet.has_version_2 && udp_port != 0,
            PORT_TABLE in fields.gid_index,
            "a GID of version 2 needs the port's RoCE mode, and CONFIG_DEV's UDP port"
        );
        let frame = Frame {
            // Even a datagram's comes from its QP.
            source: ethernet
                .mac(self.path(path::PATH_BITS).into())
                .map_err(|failure| failure.in_field(path::PATH_BITS))?,
            destination: fields.mac.get(bytes),
            tag: tag(ethernet)?,
            udp_ports: source.over_udp.then(|| [self.get(qpc::ROCE_ENTROPY) as u16, udp_port]),
        };
        let header = fields.global_header(bytes, source.gid, source.over_udp, payload);
        Ok(Route { grh: Some(header), frame: Some(frame), ..route })
    }

    /// Checks that the path fits its port.
    pub(super) fn check_path(&self, hca: &Hca) -> Checked<()> {
        let is_ethernet = hca.node.ports[self.port()].ethernet.is_some();
        // Software builds the whole packet of an MLX QP.
        let link_type = if is_ethernet && (self.is_raw || !self.is_mlx()) { ETHERNET } else { 0 };
        ranged(&self.context, path::LINK_TYPE.at(PRIMARY_PATH), link_type..=link_type)?;
        if is_ethernet && !self.is_datagram() {
            ranged(&self.context, path::GRH.at(PRIMARY_PATH), 1..=1)?;
            let over_udp = self.connected_route(hca, 0)?.frame.is_some_and(|frame| frame.udp_ports.is_some());
            let mode = if over_udp { VERSION_2 } else { 0 };
            ranged(&self.context, qpc::ROCE_MODE, mode..=mode)?;
        }
        Ok(())
    }

    /// Whether a packet comes from the other end of the QP's path.
    pub(super) fn is_on_path(&self, route: &Route) -> bool {
        let Some((frame, header)) = route.frame.zip(route.grh.as_deref()) else {
            return route.force_loopback || u32::from(route.source_lid) == self.path(path::REMOTE_LID);
        };
        grh::SOURCE_GID.bytes(header) == path::REMOTE_GID.at(PRIMARY_PATH).bytes(&self.context)
            && frame.udp_ports.is_some() == (self.get(qpc::ROCE_MODE) == VERSION_2)
    }
}
