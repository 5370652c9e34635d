//! An Ethernet port's frames that are not RoCE: ARP and neighbour discovery, on a raw QP as `mlx4_en` has.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use etherparse::{Ethernet2Slice, SlicedPacket};

use super::headers;
use super::mlx_qp::{MlxQp, Outgoing};
use crate::addresses::{Gid, Mac, RoceAddress};
use crate::context::Context;
use crate::cq::CompletionQueue;
use crate::discovery::{ALL_NODES, Message, Neighbours, Packet, solicited_node};
use crate::error::{Error, Result, check_range};
use crate::mad::Mad;
use crate::mr::ProtectionDomain;
use crate::owner::{EthernetPort, Membership, steering_group};
use crate::qp::{Mlx, MlxSegment, QpAttributes};

const BROADCAST: Mac = Mac([0xff; _]);
/// Without its checksum.
const SHORTEST_FRAME: usize = 60;
/// How many datagrams wait for a MAC, and for how long. The oldest give way.
const MOST_WAITING: usize = 64;
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Ethernet {
    pub(super) qp: MlxQp,
    pub(super) port: u8,
    own: EthernetPort,
    /// A copy of the port's GID table.
    addresses: Vec<RoceAddress>,
    steered: BTreeSet<Mac>,
    /// By VLAN.
    neighbours: BTreeMap<Option<u16>, Neighbours<Mac>>,
    waiting: VecDeque<(Mad, Duration)>,
    context: Arc<Context>,
}

impl Ethernet {
    pub(super) fn new(
        pd: &ProtectionDomain,
        cq: &CompletionQueue,
        port: u8,
        own: EthernetPort,
    ) -> Result<Self> {
        let qp = MlxQp::new(pd, cq, Mlx::Raw, &QpAttributes::default().port(port), own.longest_frame())?;
        let (addresses, steered, neighbours, waiting) = Default::default();
        let mut ethernet =
            Self { qp, port, own, addresses, steered, neighbours, waiting, context: pd.context().clone() };
        ethernet.follow_addresses().map(|()| ethernet)
    }

    /// Has the card steer to us all that can ask for one of the port's addresses.
    pub(super) fn follow_addresses(&mut self) -> Result<()> {
        self.addresses = self.context.owner.roce_tables(self.port)?.gids.into_iter().flatten().collect();
        self.neighbours.retain(|vlan, _| self.addresses.iter().any(|address| address.vlan == *vlan));
        let solicited = self.addresses.iter().filter_map(|address| match address.gid.into() {
            IpAddr::V6(address) => Some(solicited_node(address)),
            IpAddr::V4(_) => None,
        });
        let groups = solicited.chain([ALL_NODES]).filter_map(|group| Gid(group.octets()).mac());
        let wanted: BTreeSet<_> = groups.chain([self.own.mac, BROADCAST]).collect();
        for mac in &wanted ^ &self.steered {
            let membership = if wanted.contains(&mac) { Membership::Attached } else { Membership::Detached };
            self.qp.queues.control.set_membership(steering_group(self.port, mac), membership)?;
            _ = self.steered.remove(&mac) || self.steered.insert(mac);
        }
        Ok(())
    }

    /// Asks for it, if that is due.
    pub(super) fn neighbour(&mut self, source_index: u8, gid: Gid) -> Result<Option<Mac>> {
        let source = self.context.owner.roce_tables(self.port)?.address(self.port, source_index)?;
        let (target, own) =
            (IpAddr::from(gid), self.addresses.iter().any(|own| own.gid == gid).then_some(self.own.mac));
        if let Some(mac) = own.or(gid.mac()) {
            return Ok(Some(mac));
        } else if target.is_multicast() || target.is_unspecified() {
            return Err(Error::Invalid(format!("no host has the address {target}")));
        }
        let (mac, asks) =
            self.neighbours.entry(source.vlan).or_default().look_up(target, self.context.platform.now());
        if asks {
            // With version 1, the source can be of the other family.
            let others = self.addresses.iter().filter(|other| other.vlan == source.vlan);
            let sources = [&source]
                .into_iter()
                .chain(others)
                .map(|own| own.gid.into())
                .chain([Ipv4Addr::UNSPECIFIED.into()]);
            let question = { sources }.find_map(|source| Packet::question(self.own.mac, source, target));
            if let Some(question) = question {
                self.send_packet(&question, None, source.vlan)?;
            }
        }
        Ok(mac)
    }

    /// Gives the datagram with its MAC, or keeps it until that is known.
    pub(super) fn address(&mut self, mad: &Mad) -> Result<Option<Mad>> {
        let found = self.try_address(mad)?;
        if found.is_none() {
            self.waiting.drain(..self.waiting.len().saturating_sub(MOST_WAITING - 1));
            self.waiting.push_back((mad.clone(), self.context.platform.now()));
        }
        Ok(found)
    }

    fn try_address(&mut self, mad: &Mad) -> Result<Option<Mad>> {
        let Some(route) = mad.global_route.filter(|route| route.mac.is_none()) else {
            return Ok(Some(mad.clone()));
        };
        Ok(self.neighbour(route.source_index, route.gid)?.map(|mac| mad.clone().global_route(route.mac(mac))))
    }

    /// The datagrams that need wait no longer.
    pub(super) fn take_addressed(&mut self) -> Vec<Mad> {
        let (now, mut addressed) = (self.context.platform.now(), Vec::new());
        for (mad, since) in
            std::mem::take(&mut self.waiting).into_iter().filter(|&(_, since)| now < since + PATIENCE)
        {
            match self.try_address(&mad) {
                Ok(None) => self.waiting.push_back((mad, since)),
                outcome => addressed.extend(outcome.ok().flatten()),
            }
        }
        addressed
    }

    /// Learns from a frame, and says whether it was a question that is now answered.
    pub(super) fn receive(&mut self, frame: &[u8]) -> Result<bool> {
        let parse = || {
            let sliced = SlicedPacket::from_ethernet(frame).ok()?;
            let (payload, sender) =
                (sliced.ether_payload()?, Ethernet2Slice::from_slice_without_fcs(frame).ok()?.source());
            // VLAN 0 only carries a priority.
            let vlan = sliced.vlan_ids().first().map(|id| id.value()).filter(|&id| id != 0);
            Some((Message::<Mac>::parse(payload.ether_type.0, payload.payload)?, Mac(sender), vlan))
        };
        let Some((message, sender, vlan)) = parse() else { return Ok(false) };
        let mut on_its_vlan = self.addresses.iter().filter(|own| own.vlan == vlan).peekable();
        if on_its_vlan.peek().is_none() {
            return Ok(false);
        }
        let is_for_us = on_its_vlan.any(|own| message.target == Some(own.gid.into()));
        self.neighbours.entry(vlan).or_default().learn(&message, is_for_us, self.context.platform.now());
        let answer = message.answer(self.own.mac).filter(|_| is_for_us);
        answer.map_or(Ok(false), |answer| self.send_packet(&answer, Some(sender), vlan).map(|()| true))
    }

    fn send_packet(&mut self, packet: &Packet, asker: Option<Mac>, vlan: Option<u16>) -> Result<()> {
        let group = Gid::from(packet.destination).mac().filter(|_| packet.destination.is_multicast());
        let header =
            headers::ethernet([group.or(asker).unwrap_or(BROADCAST), self.own.mac], vlan, packet.ethertype);
        self.send(&[&header[..], &packet.bytes].concat())
    }

    pub(super) fn send(&mut self, frame: &[u8]) -> Result<()> {
        const HEADER: usize = 14;
        const CHECKSUM: usize = 4;
        check_range("a frame's length", frame.len(), HEADER..=self.own.longest_frame() - CHECKSUM)?;
        let segment =
            MlxSegment::to_mac(Mac(std::array::from_fn(|index| frame[index]))).with_omits_icrc(true);
        let mut payload = frame.to_vec();
        payload.resize(frame.len().max(SHORTEST_FRAME), 0);
        self.qp.send(Outgoing { segment, headers: Vec::new(), payload })
    }
}
