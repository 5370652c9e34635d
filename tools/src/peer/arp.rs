//! Enough of IPoIB's ARP to find the port that has an address, or to be found, with no interface and no root.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result};
use mlx4_fabric::ipoib::LinkAddress;
use mlx4_fabric::sa::{DEFAULT_PKEY, GroupRecord, Join, Membership, SubnetAdmin};
use mlx4_vfio::discovery::{Message, Packet};
use mlx4_vfio::{
    AddressConfig, AddressHandle, CompletionQueue, DatagramSource, Device, Gid, Grh, OwnedSrq,
    OwnedSrqConfig, ProtectionDomain, QpAttributes, Qpn, QueuePair, SendQueueConfig, SendRequest, UdQp,
};

/// That of the default partition (RFC 4391, section 4).
const BROADCAST: Gid = Gid(Ipv6Addr::new(0xff12, 0x401b, DEFAULT_PKEY, 0, 0, 0, 0xffff, 0xffff).octets());
/// IPoIB's header for ARP.
const HEADER: [u8; 4] = [0x08, 0x06, 0, 0];
const DEPTH: u32 = 31;

pub(super) struct Arp {
    qp: UdQp,
    buffers: OwnedSrq,
    cq: CompletionQueue,
    pd: ProtectionDomain,
    port: u8,
    own: LinkAddress,
    group: GroupRecord,
    _membership: Membership,
}

impl Arp {
    pub(super) fn new(device: &Device, admin: &SubnetAdmin) -> Result<Self> {
        let (_membership, group) =
            admin.join(Join::new(BROADCAST, DEFAULT_PKEY)).context("joining IPoIB's broadcast group")?;
        let (pd, cq, port) =
            (device.protection_domain()?, device.completion_queue(2 * DEPTH)?, admin.port().number());
        let buffers =
            OwnedSrq::new(&pd, &cq, OwnedSrqConfig::new(DEPTH, group.mtu.bytes() + Grh::BYTES as u32))?;
        let mut qp = UdQp::new(&pd, &cq, &buffers, SendQueueConfig::new(DEPTH).max_inline(64))?;
        qp.connect(&QpAttributes::default().port(port).qkey(group.qkey))?;
        qp.attach(BROADCAST)?;
        let own = LinkAddress::new(qp.number(), admin.port().gid(0)?);
        Ok(Self { qp, buffers, cq, pd, port, own, group, _membership })
    }

    fn send(&mut self, way: &AddressHandle, qpn: Qpn, packet: &Packet) -> Result<()> {
        let bytes = [&HEADER[..], &packet.bytes].concat();
        Ok(self.qp.post(way.qp(qpn, self.group.qkey), SendRequest::inline(0, &bytes))?)
    }

    /// The next message that `is_wanted`, among a ring's worth of those that have come.
    fn receive(
        &mut self,
        is_wanted: impl Fn(&Message<LinkAddress>) -> bool,
    ) -> Result<Option<(DatagramSource, Message<LinkAddress>)>> {
        for _ in 0..2 * DEPTH {
            let Some(completion) = self.cq.poll()? else { break };
            completion.status()?;
            let (Some(source), Some(ticket)) = (completion.source(), completion.into_ticket()) else {
                continue;
            };
            let packet =
                self.buffers.payload(&ticket)?.get(Grh::BYTES..).and_then(|rest| rest.strip_prefix(&HEADER));
            let message =
                packet.and_then(|packet| Message::parse(u16::from_be_bytes([HEADER[0], HEADER[1]]), packet));
            self.buffers.repost(ticket)?;
            if let Some(message) = message.filter(&is_wanted) {
                return Ok(Some((source, message)));
            }
        }
        Ok(None)
    }

    /// Asks once. The question names no sender, so it disturbs nobody's table of neighbours.
    pub(super) fn ask(&mut self, wanted: Ipv4Addr, wait: Duration) -> Result<Option<Gid>> {
        let question = Packet::question(self.own, Ipv4Addr::UNSPECIFIED.into(), wanted.into());
        self.send(
            &self.group.address(&self.pd, self.port)?,
            Qpn::MULTICAST,
            &question.context("ARP cannot ask that")?,
        )?;
        std::thread::sleep(wait);
        Ok(self.receive(|message| message.sender == wanted)?.and_then(|(_, message)| Some(message.link?.gid)))
    }

    /// Answers the next question for `own`.
    pub(super) fn answer(&mut self, own: Ipv4Addr) -> Result<()> {
        let question = self.receive(|message| message.target == Some(own.into()))?;
        let Some((source, answer)) =
            question.and_then(|(source, message)| Some((source, message.answer(self.own)?)))
        else {
            return Ok(());
        };
        let way = AddressConfig::to(source.lid).port(self.port).service_level(source.service_level);
        self.send(&AddressHandle::new(&self.pd, way)?, source.qpn, &answer)
    }
}
