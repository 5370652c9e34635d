//! Where a packet goes once it has reached a port: to a QP, to a group's members, or to firmware.

use super::Device;
use crate::hca::Protocol;
use crate::layout::boot::config_dev;
use crate::layout::mad::{grh, smp};
use crate::packet::{Body, Frame, Gid, PERMISSIVE_LID, Packet, Route};
use crate::port::State;

const QP1_QKEY: u32 = 0x8001_0000;

impl Device {
    /// Whether the port that a route names carries such a packet.
    pub fn carries(&self, route: &Route) -> bool {
        let needed = if route.is_management() { State::Init } else { State::Active };
        let port = &self.hca.node.ports[route.port];
        port.ethernet.is_some() == route.frame.is_some()
            && (port.state >= needed || route.force_loopback && self.hca.options.forced_loopback)
    }

    /// Takes a packet from the wire, or from the same port if `looped`.
    pub fn receive(&mut self, packet: &Packet, looped: bool) {
        let route = &packet.route;
        if !self.is_live() || !self.carries(route) {
            return;
        }
        let (hca, qps) = (&mut self.hca, &mut self.qps);
        let port = &mut hca.node.ports[route.port];
        if !looped {
            port.received.count(packet);
        }
        let gid = route.grh.as_ref().map(|header| grh::DESTINATION_GID.bytes(&**header));
        if let Some((ethernet, frame)) = port.ethernet.as_ref().zip(route.frame) {
            let udp_port = config_dev::ROCE_V2_UDP_PORT.get(&hca.settings) as u16;
            let is_roce = frame.udp_ports.is_none_or(|[_, to]| ethernet.has_version_2 && to == udp_port);
            match gid.filter(|_| is_roce) {
                _ if packet.wire_bytes() > ethernet.mtu => return,
                Some(gid) if ethernet.accepts(&frame, Gid::read(gid)) => {}
                None if ethernet.passes(&frame) => return self.steer(packet, frame),
                _ => return,
            }
        }
        if route.is_multicast() {
            let (Some(gid), Body::Datagram { source_qpn, .. }) = (gid, packet.body) else { return };
            for member in hca.group(gid, Protocol::InfiniBand) {
                let own = looped && member.blocks_loopback && member.qpn == source_qpn;
                qps.find(hca, member.qpn).filter(|_| !own).into_iter().for_each(|qp| qp.receive(hca, packet));
            }
            return;
        }
        let permissive = route.is_management() && route.destination_lid == PERMISSIVE_LID;
        let addressed = permissive
            || route.frame.is_some()
            || port.owns_lid(route.destination_lid) && gid.is_none_or(|gid| port.owns_gid(gid));
        if !(addressed || route.force_loopback) || route.is_management() != (packet.qpn == 0) {
            return;
        }
        // On the wire the special QPs are 0 and 1 on every port.
        let qpn = match (packet.qpn, hca.objects.special_qps) {
            (qpn @ (0 | 1), Some(base)) => base + 2 * qpn + route.port as u32,
            (0 | 1, None) => return self.answer_for_driver(packet),
            (qpn, _) => qpn,
        };
        if let Some(qp) = qps.find(hca, qpn) {
            qp.receive(hca, packet);
        }
    }

    /// Hands a frame to the raw QPs that the multicast table names for its destination.
    fn steer(&mut self, packet: &Packet, frame: Frame) {
        let (hca, qps) = (&mut self.hca, &mut self.qps);
        for member in hca.steer(packet.route.port, &frame) {
            let qpn = qps.find(hca, member.qpn).map(|qp| qp.spread(packet));
            qpn.and_then(|qpn| qps.find(hca, qpn)).into_iter().for_each(|qp| qp.receive(hca, packet));
        }
    }

    /// Firmware serves QP0 and QP1 until the driver takes them.
    fn answer_for_driver(&mut self, packet: &Packet) {
        let (Body::Datagram { qkey, source_qpn, trailer }, route) = (packet.body, &packet.route) else {
            return;
        };
        let Ok(request) = packet.payload.as_slice().try_into() else { return };
        let is_subnet = smp::CLASS.get(&packet.payload) & 0x7f == 1;
        if route.frame.is_some()
            || is_subnet != route.is_management()
            || !route.is_management() && qkey != QP1_QKEY
        {
            return;
        }
        let Some(response) = self.hca.node.answer_wire(route.port, request, self.hca.now) else { return };
        let back = Route {
            source_lid: route.destination_lid,
            destination_lid: route.source_lid,
            grh: None,
            ..*route
        };
        self.hca.outbox.push_back(Packet {
            route: back,
            qpn: source_qpn,
            body: Body::Datagram { qkey, source_qpn: packet.qpn, trailer },
            payload: response.to_vec(),
            ..*packet
        });
    }
}
