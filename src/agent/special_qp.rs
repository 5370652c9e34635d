//! QP0 or QP1 of one port.

use std::sync::Arc;

use super::directed::Packet;
use super::headers::{self, SUBNET_LANE};
use super::mlx_qp::{MlxQp, Outgoing};
use crate::addresses::RoceVersion;
use crate::context::Context;
use crate::cq::{Completion, CompletionQueue};
use crate::error::{Error, Result, check_range};
use crate::event::Event;
use crate::fw::Features;
use crate::fw::smp::{Attribute, SlToVl};
use crate::ids::Qpn;
use crate::mad::{CONNECTION_MANAGEMENT, Mad, Special};
use crate::mr::ProtectionDomain;
use crate::owner::Hca;
use crate::port::{DEFAULT_PKEY, Port};
use crate::qp::{Grh, Mlx, QpAttributes, ethernet_hop};

const BUFFER: usize = Grh::BYTES + size_of::<Packet>();

pub(super) struct SpecialQp {
    qp: MlxQp,
    /// For QP1 on a port that has version 2 of RoCE.
    over_udp: Option<MlxQp>,
    kind: Special,
    port: Port,
    context: Arc<Context>,
}

impl SpecialQp {
    pub(super) fn new(pd: &ProtectionDomain, cq: &CompletionQueue, port: u8, kind: Special) -> Result<Self> {
        let (context, attributes) =
            (pd.context(), QpAttributes::default().port(port).qkey(headers::qkey(kind)));
        let create = |mlx| MlxQp::new(pd, cq, mlx, &attributes, BUFFER);
        let qp = create(if kind == Special::Smi { Mlx::Qp0 } else { Mlx::Qp1 })?;
        let has_version_2 = context.ethernet(port).is_some() && context.caps().roce_v2;
        let over_udp = has_version_2.then(|| create(Mlx::Qp1OverUdp)).transpose()?;
        Ok(Self { qp, over_udp, kind, port: Port::new(context, port)?, context: context.clone() })
    }

    pub(super) fn has(&self, qpn: Qpn) -> bool {
        self.over_udp.iter().chain([&self.qp]).any(|qp| qp.number() == qpn)
    }

    pub(super) fn port(&self) -> u8 {
        self.port.number()
    }

    fn is_ethernet(&self) -> bool {
        self.context.ethernet(self.port()).is_some()
    }

    pub(super) fn serves(&self, class: u8) -> bool {
        self.kind == Special::of_class(class) && (class == CONNECTION_MANAGEMENT || !self.is_ethernet())
    }

    /// Gives the datagram that has come, if one has.
    pub(super) fn complete(&mut self, completion: &Completion) -> Result<Option<Mad>> {
        let qp = self.over_udp.as_mut().filter(|qp| qp.number() == completion.qpn()).unwrap_or(&mut self.qp);
        let (Some(buffer), Some(source)) = (qp.complete(completion)?, completion.source()) else {
            return Ok(None);
        };
        let Some(bytes) = buffer.get(Grh::BYTES..).and_then(|rest| rest.try_into().ok()) else {
            return Ok(None);
        };
        let route = match Grh::parse(&buffer)
            .filter(|_| source.has_grh)
            .map(|grh| grh.route_back(&self.port))
            .transpose()
        {
            Err(Error::NotFound(_)) => return Ok(None),
            // What is left of the sender's limit may not last for the way back.
            route => route?.map(|route| route.hop_limit(u8::MAX)),
        };
        let mad = Mad::to(0, bytes).global_route(route);
        Ok(if self.is_ethernet() {
            // The sender is taken to be QP1, although Linux names the QP that sends for it over UDP.
            Some(mad.service_level(source.service_level / 2)).filter(|mad| self.serves(mad.class()))
        } else {
            let mad = Mad { lid: source.lid, qpn: source.qpn, ..mad }.path_bits(source.path_bits);
            Some(mad.service_level(source.service_level).pkey_index(source.pkey_index))
        })
    }

    /// The firmware's reply to a datagram, or the refusal of one that nobody is there for.
    pub(super) fn process(&self, hca: &Hca, mad: &Mad) -> Result<Option<Mad>> {
        let packet = Packet::of(mad);
        let reply = packet.answer(&hca.firmware, self.port(), self.kind as u32, mad);
        if packet.is_change() && !hca.caps.features.contains(Features::PORT_MANAGEMENT_EVENTS) {
            hca.events.drained(|dispatch| dispatch.announce(Event::PortChanged(self.port())));
        }
        match reply {
            // The firmware refuses a packet with a wrong key, which must go unanswered.
            Err(Error::Command { .. }) => Ok(None),
            reply => Ok(reply?.map(|reply| mad.reply(zerocopy::transmute!(reply)))),
        }
    }

    /// Does what a datagram asks of a port that has no owner for its class.
    pub(super) fn answer(&mut self, hca: &Hca, mad: &Mad) -> Result<()> {
        if self.is_ethernet() {
            Ok(())
        } else if Packet::of(mad).is_own_trap(mad) {
            let manager = self.port.query()?;
            let trap = Mad::to(manager.manager_lid, mad.bytes).service_level(manager.manager_service_level);
            if trap.lid == 0 { Ok(()) } else { self.send(&trap) }
        } else {
            self.process(hca, mad)?.map_or(Ok(()), |reply| self.send(&reply))
        }
    }

    /// On Ethernet, the route must have its MAC.
    pub(super) fn send(&mut self, to: &Mad) -> Result<()> {
        let level = check_range("a service level", to.service_level, 0..=15)?;
        check_range("a LID's path bits", to.path_bits, 0..=127)?;
        let route = to.global_route.map(|route| route.checked()).transpose()?;
        let hop = ethernet_hop(&self.context, self.port(), route, level)?;
        let (qp, pkey, (segment, mut headers)) = match (hop, route, self.context.ethernet(self.port())) {
            (Some(hop), Some(route), Some(own)) => {
                let over_udp = self.over_udp.as_mut().filter(|_| hop.version == RoceVersion::V2);
                (over_udp.unwrap_or(&mut self.qp), DEFAULT_PKEY, headers::roce(own.mac, &hop, route))
            }
            _ if self.kind == Special::Smi => {
                (&mut self.qp, self.port.pkey(0)?, headers::infiniband(to, SUBNET_LANE, None))
            }
            _ => {
                let (lane, source) =
                    (self.lane(level)?, route.map(|route| self.port.gid(route.source_index)).transpose()?);
                (&mut self.qp, self.port.pkey(to.pkey_index)?, headers::infiniband(to, lane, source))
            }
        };
        headers.extend(headers::transport(to, pkey, qp.sent));
        qp.send(Outgoing { segment, headers, payload: to.bytes.into() })
    }

    fn lane(&self, service_level: u8) -> Result<u8> {
        match SlToVl::get(&*self.context, self.port(), 0)?.lane(service_level) {
            SUBNET_LANE => Err(Error::Port {
                port: self.port(),
                problem: format!(
                    "carries nothing at service level {service_level}; the subnet manager decides that"
                ),
            }),
            lane => Ok(lane),
        }
    }
}
