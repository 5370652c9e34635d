//! Enough of IPoIB's ARP to find the port that has an address, or to be found, with no interface and no root.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result};
use mlx4_fabric::sa::{DEFAULT_PKEY, GroupRecord, Join, Membership, SubnetAdmin};
use mlx4_vfio::{
    AddressConfig, AddressHandle, CompletionQueue, DatagramSource, Device, Gid, Grh, OwnedSrq,
    OwnedSrqConfig, ProtectionDomain, QpAttributes, Qpn, QueuePair, SendQueueConfig, SendRequest, UdQp,
};

/// That of the default partition (RFC 4391, section 4).
const BROADCAST: Gid = Gid(Ipv6Addr::new(0xff12, 0x401b, DEFAULT_PKEY, 0, 0, 0, 0xffff, 0xffff).octets());
/// IPoIB's header for ARP, and ARP's for InfiniBand and IPv4, up to the low byte of its operation.
const HEAD: [u8; 11] = [0x08, 0x06, 0, 0, 0, 32, 0x08, 0, 20, 4, 0];
const REQUEST: u8 = 1;
const REPLY: u8 = 2;
/// A QP, a GID and an IP address.
const PARTY: usize = 24;
const DEPTH: u32 = 31;

pub(super) struct Arp {
    qp: UdQp,
    buffers: OwnedSrq,
    cq: CompletionQueue,
    pd: ProtectionDomain,
    port: u8,
    gid: Gid,
    group: GroupRecord,
    _membership: Membership,
}

fn address_of(party: &[u8; PARTY]) -> Ipv4Addr {
    Ipv4Addr::new(party[20], party[21], party[22], party[23])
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
        Ok(Self { qp, buffers, cq, pd, port, gid: admin.port().gid(0)?, group, _membership })
    }

    fn send(
        &mut self,
        (way, qpn): (AddressHandle, Qpn),
        operation: u8,
        own: Ipv4Addr,
        other: [u8; PARTY],
    ) -> Result<()> {
        let packet = [
            &HEAD[..],
            &[operation],
            &self.qp.number().get().to_be_bytes(),
            &self.gid.0,
            &own.octets(),
            &other,
        ]
        .concat();
        Ok(self.qp.post(way.qp(qpn, self.group.qkey), SendRequest::inline(0, &packet))?)
    }

    /// The two parties of the next packet of this `operation`, among a ring's worth of those that have come.
    fn receive(&mut self, operation: u8) -> Result<Option<(DatagramSource, [[u8; PARTY]; 2])>> {
        for _ in 0..2 * DEPTH {
            let Some(completion) = self.cq.poll()? else { break };
            completion.status()?;
            let (Some(source), Some(ticket)) = (completion.source(), completion.into_ticket()) else {
                continue;
            };
            let body = self
                .buffers
                .payload(&ticket)?
                .get(Grh::BYTES..)
                .and_then(|packet| packet.strip_prefix(&HEAD)?.strip_prefix(&[operation]));
            let parties = body.and_then(|body| body.as_chunks().0.first_chunk().copied());
            self.buffers.repost(ticket)?;
            if let Some(parties) = parties {
                return Ok(Some((source, parties)));
            }
        }
        Ok(None)
    }

    /// Asks once. The question names no sender, so it disturbs nobody's table of neighbours.
    pub(super) fn ask(&mut self, wanted: Ipv4Addr, wait: Duration) -> Result<Option<Gid>> {
        let mut target = [0; PARTY];
        target[20..].copy_from_slice(&wanted.octets());
        self.send(
            (self.group.address(&self.pd, self.port)?, Qpn::MULTICAST),
            REQUEST,
            Ipv4Addr::UNSPECIFIED,
            target,
        )?;
        std::thread::sleep(wait);
        let answer = self.receive(REPLY)?.filter(|(_, [sender, _])| address_of(sender) == wanted);
        Ok(answer.map(|(_, [sender, _])| Gid(std::array::from_fn(|index| sender[4 + index]))))
    }

    /// Answers the next question, if it is for `own`.
    pub(super) fn answer(&mut self, own: Ipv4Addr) -> Result<()> {
        let Some((source, [sender, _])) =
            self.receive(REQUEST)?.filter(|(_, [_, target])| address_of(target) == own)
        else {
            return Ok(());
        };
        let way = AddressHandle::new(
            &self.pd,
            AddressConfig::to(source.lid).port(self.port).service_level(source.service_level),
        )?;
        self.send((way, source.qpn), REPLY, own, sender)
    }
}
