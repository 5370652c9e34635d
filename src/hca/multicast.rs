//! The multicast table: a hash table in ICM that the card reads and the driver maintains.
//!
//! It also steers Ethernet frames, by a GID that is made from their destination.
//!
//! Its first half holds the buckets, and its second half the later entries of their chains.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use zerocopy::FromZeros;
use zerocopy::big_endian::U32;

use crate::addresses::{Gid, Mac};
use crate::cmd::opcode::{MGID_HASH, WRITE_MCG};
use crate::cmd::{Channel, Command};
use crate::error::{Error, Result};
use crate::icm::{Number, Numbers, Table};
use crate::ids::Qpn;
use crate::sync::lock;

const MEMBERS: usize = 248;

layout! {
    struct GroupEntry[0x400] {
        /// In bits 31:6. Zero ends the chain.
        0x00 => next: U32,
        /// With the protocol in bits 31:30.
        0x04 => count: U32,
        0x10 => gid: [u8; 16],
        0x20 => members: [U32; MEMBERS],
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    InfiniBand = 0,
    Ethernet = 1,
}

#[derive(Clone)]
struct Group {
    gid: Gid,
    protocol: Protocol,
    members: Vec<Qpn>,
    /// Where it is, unless it heads its chain.
    place: Option<Arc<Number>>,
}

pub(crate) struct Multicast {
    /// What the card's table holds, by bucket.
    chains: Mutex<HashMap<u32, Vec<Group>>>,
    buckets: u32,
    places: Arc<Numbers>,
}

impl Multicast {
    pub(crate) fn new(table: Table) -> Self {
        let buckets = table.entries / 2;
        Self {
            chains: Mutex::default(),
            buckets,
            places: Numbers::new("multicast groups", buckets..table.entries),
        }
    }

    pub(crate) fn attach(&self, channel: &Channel, gid: Gid, qpn: Qpn) -> Result<()> {
        self.add(channel, (gid, Protocol::InfiniBand), qpn)
    }

    /// Sends a port's frames for `mac`, and its broadcasts, to `qpn`. RoCE packets are not concerned.
    pub(crate) fn steer(&self, channel: &Channel, port: u8, mac: Mac, qpn: Qpn) -> Result<()> {
        const UNICAST: u8 = 1 << 1;
        [(UNICAST, mac.0), (0, [0xff; 6])].into_iter().try_for_each(|(kind, [a, b, c, d, e, f])| {
            self.add(
                channel,
                (Gid([0, 0, 0, 0, 0, port, 0, kind, 0, 0, a, b, c, d, e, f]), Protocol::Ethernet),
                qpn,
            )
        })
    }

    /// No multicast GID starts with zero, so the GID alone tells a group.
    fn add(&self, channel: &Channel, (gid, protocol): (Gid, Protocol), qpn: Qpn) -> Result<()> {
        self.edit(channel, (gid, protocol), |chain| {
            match chain.iter().position(|group| group.gid == gid) {
                Some(at) if chain[at].members.len() == MEMBERS => {
                    return Err(Error::Exhausted {
                        what: "places in the multicast group",
                        fix: "a card has 248",
                    });
                }
                Some(at) => chain[at].members.push(qpn),
                None => {
                    let place = if chain.is_empty() { None } else { Some(Arc::new(self.places.allocate()?)) };
                    chain.push(Group { gid, protocol, members: vec![qpn], place });
                }
            }
            Ok(())
        })
    }

    pub(crate) fn detach(&self, channel: &Channel, gid: Gid, qpn: Qpn) -> Result<()> {
        self.edit(channel, (gid, Protocol::InfiniBand), |chain| {
            chain
                .iter_mut()
                .filter(|group| group.gid == gid)
                .for_each(|group| group.members.retain(|&other| other != qpn));
            chain.retain(|group| !group.members.is_empty());
            // If the head has gone, its successor moves into the bucket.
            chain.iter_mut().take(1).for_each(|head| head.place = None);
            Ok(())
        })
    }

    /// Writes the changed chain from its end, so that the card never follows a link to an unwritten entry.
    fn edit(
        &self,
        channel: &Channel,
        (gid, protocol): (Gid, Protocol),
        change: impl FnOnce(&mut Vec<Group>) -> Result<()>,
    ) -> Result<()> {
        let mut chains = lock(&self.chains);
        let bucket =
            (channel.compute(Command::new(MGID_HASH, 0).variant(protocol as u8), &gid.0)? & 0xffff) as u32;
        if bucket >= self.buckets {
            return Err(Error::Unsupported(format!(
                "the firmware hashes {gid} to bucket {bucket} of {}",
                self.buckets
            )));
        }
        let mut chain = chains.get(&bucket).cloned().unwrap_or_default();
        change(&mut chain)?;

        if chain.is_empty() {
            channel.send(Command::new(WRITE_MCG, bucket), &GroupEntry::new_zeroed())?;
        }
        let mut next = 0;
        for Group { gid, protocol, members, place } in chain.iter().rev() {
            let count = ((*protocol as u32) << 30 | members.len() as u32).into();
            let mut entry =
                GroupEntry { next: (next << 6).into(), count, gid: gid.0, ..GroupEntry::new_zeroed() };
            entry.members.iter_mut().zip(members).for_each(|(slot, qpn)| slot.set(qpn.get()));
            next = place.as_ref().map_or(bucket, |place| place.get());
            channel.send(Command::new(WRITE_MCG, next), &entry)?;
        }
        chains.insert(bucket, chain);
        Ok(())
    }
}
