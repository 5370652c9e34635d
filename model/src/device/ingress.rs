//! Where a packet goes once it has reached a port: to a QP, to a group's members, or to firmware.

use super::Device;
use crate::layout::mad::{grh, smp};
use crate::packet::{Body, PERMISSIVE_LID, Packet, Route};
use crate::port::State;

const QP1_QKEY: u32 = 0x8001_0000;

impl Device {
    /// Whether the port that a route names carries such a packet.
    pub fn carries(&self, route: &Route) -> bool {
        let needed = if route.management { State::Init } else { State::Active };
        self.hca.node.ports[route.port].state >= needed
            || route.force_loopback && self.hca.options.forced_loopback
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
        if route.is_multicast() {
            let (Some(gid), Body::Datagram { source_qpn, .. }) = (gid, packet.body) else { return };
            for member in hca.group(gid) {
                let own = looped && member.blocks_loopback && member.qpn == source_qpn;
                qps.find(hca, member.qpn).filter(|_| !own).into_iter().for_each(|qp| qp.receive(hca, packet));
            }
            return;
        }
        let permissive = route.management && route.destination_lid == PERMISSIVE_LID;
        let addressed =
            permissive || port.owns_lid(route.destination_lid) && gid.is_none_or(|gid| port.owns_gid(gid));
        if !(addressed || route.force_loopback) || route.management != (packet.qpn == 0) {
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

    /// Firmware serves QP0 and QP1 until the driver takes them.
    fn answer_for_driver(&mut self, packet: &Packet) {
        let (Body::Datagram { qkey, source_qpn, trailer }, route) = (packet.body, &packet.route) else {
            return;
        };
        let Ok(request) = packet.payload.as_slice().try_into() else { return };
        let is_subnet = smp::CLASS.get(&packet.payload) & 0x7f == 1;
        if is_subnet != route.management || !route.management && qkey != QP1_QKEY {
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
