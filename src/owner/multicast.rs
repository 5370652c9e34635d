//! The multicast table: a hash table in ICM that the card reads and the driver maintains.
//!
//! It also steers Ethernet frames, by a GID that is made from their destination.
//!
//! Its first half holds the buckets, and its second half the later entries of their chains.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use zerocopy::FromZeros;
use zerocopy::big_endian::U32;

use crate::addresses::{Gid, Mac};
use crate::cmd::opcode::{MGID_HASH, WRITE_MCG};
use crate::cmd::{Command, Commands};
use crate::error::{Error, Result};
use crate::icm::{Number, Numbers, Table};
use crate::ids::Qpn;
use crate::sync::lock;

pub(super) const MEMBERS: usize = 248;

layout! {
    pub(super) struct GroupEntry[0x400] {
        /// Zero ends the chain.
        0x00 => U32 { next[31:6] },
        /// `leaves` is only in a request of the firmware.
        0x04 => U32 { protocol[31:30], leaves[24], count[23:0] },
        0x10 => gid: [u8; 16],
        0x20 => members: [U32; MEMBERS],
    }
}

// Two of the four protocols.
const INFINIBAND: u8 = 0;
pub(super) const ETHERNET: u8 = 1;

/// A group's GID and protocol.
type Name = (Gid, u8);

fn name_of(gid: Gid) -> Name {
    (gid, if gid.is_multicast() { INFINIBAND } else { ETHERNET })
}

/// The group whose members get a port's frames for a MAC. RoCE packets are not concerned.
pub(crate) fn steering_group(port: u8, Mac([a, b, c, d, e, f]): Mac) -> Gid {
    const UNICAST: u8 = 1 << 1;
    Gid([0, 0, 0, 0, 0, port, 0, if a & 1 == 0 { UNICAST } else { 0 }, 0, 0, a, b, c, d, e, f])
}

/// Only the driver's own QP may be in a steering group.
pub(crate) fn check_group(gid: Gid) -> Result<()> {
    gid.is_multicast().then_some(()).ok_or_else(|| Error::Invalid(format!("{gid} is not a multicast GID")))
}

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) qpn: Qpn,
    pub(super) blocks_loopback: bool,
}

impl Member {
    const BLOCK_LOOPBACK: u32 = 1 << 30;

    fn word(self) -> u32 {
        self.qpn.get() | if self.blocks_loopback { Self::BLOCK_LOOPBACK } else { 0 }
    }
}

impl From<Qpn> for Member {
    fn from(qpn: Qpn) -> Self {
        Self { qpn, blocks_loopback: false }
    }
}

#[derive(Clone)]
struct Group {
    name: Name,
    members: Vec<Member>,
    /// Where it is, unless it heads its chain.
    place: Option<Arc<Number>>,
}

/// Clones are the same table.
#[derive(Clone)]
pub(crate) struct Multicast {
    /// What the card's table holds, by bucket.
    chains: Arc<Mutex<BTreeMap<u32, Vec<Group>>>>,
    buckets: u32,
    places: Arc<Numbers>,
}

impl Multicast {
    pub(crate) fn new(table: Table) -> Self {
        let buckets = table.entries / 2;
        Self {
            chains: Arc::default(),
            buckets,
            places: Numbers::new("multicast groups", buckets..table.entries),
        }
    }

    pub(super) fn attach(&self, hcr: &impl Commands, gid: Gid, member: Member) -> Result<()> {
        self.add(hcr, name_of(gid), member)
    }

    pub(crate) fn detach(&self, hcr: &impl Commands, gid: Gid, qpn: Qpn) -> Result<()> {
        self.remove(hcr, name_of(gid), qpn)
    }

    pub(super) fn add(&self, hcr: &impl Commands, name: Name, member: Member) -> Result<()> {
        self.edit(hcr, name, |chain| {
            match chain.iter().position(|group| group.name == name) {
                Some(at) if chain[at].members.iter().any(|other| other.qpn == member.qpn) => {}
                Some(at) if chain[at].members.len() == MEMBERS => {
                    return Err(Error::Exhausted {
                        what: "places in the multicast group",
                        fix: "a card has 248",
                    });
                }
                Some(at) => chain[at].members.push(member),
                None => {
                    let place = if chain.is_empty() { None } else { Some(Arc::new(self.places.allocate()?)) };
                    chain.push(Group { name, members: vec![member], place });
                }
            }
            Ok(())
        })
    }

    pub(crate) fn remove(&self, hcr: &impl Commands, name: Name, qpn: Qpn) -> Result<()> {
        self.edit(hcr, name, |chain| {
            chain
                .iter_mut()
                .filter(|group| group.name == name)
                .for_each(|group| group.members.retain(|other| other.qpn != qpn));
            chain.retain(|group| !group.members.is_empty());
            // If the head has gone, its successor moves into the bucket.
            chain.iter_mut().take(1).for_each(|head| head.place = None);
            Ok(())
        })
    }

    /// Writes the changed chain from its end, so that the card never follows a link to an unwritten entry.
    fn edit(
        &self,
        hcr: &impl Commands,
        (gid, protocol): Name,
        change: impl FnOnce(&mut Vec<Group>) -> Result<()>,
    ) -> Result<()> {
        let mut chains = lock(&self.chains);
        let bucket = (hcr.execute(
            Command::new(MGID_HASH, 0).op_modifier((protocol == ETHERNET).into()),
            &gid.0,
            &mut [],
        )? & 0xffff) as u32;
        if bucket >= self.buckets {
            return Err(Error::Unsupported(format!(
                "the firmware hashes {gid} to bucket {bucket} of {}",
                self.buckets
            )));
        }
        let mut chain = chains.get(&bucket).cloned().unwrap_or_default();
        change(&mut chain)?;

        if chain.is_empty() {
            hcr.send(Command::new(WRITE_MCG, bucket), &GroupEntry::new_zeroed())?;
            chains.remove(&bucket);
            return Ok(());
        }
        let mut next = 0_u32;
        for Group { name: (gid, protocol), members, place } in chain.iter().rev() {
            let entry = GroupEntry { gid: gid.0, ..GroupEntry::new_zeroed() };
            let mut entry = entry.with_next(next).with_protocol(*protocol).with_count(members.len() as u32);
            entry.members.iter_mut().zip(members).for_each(|(slot, member)| slot.set(member.word()));
            next = place.as_ref().map_or(bucket, |place| place.get());
            hcr.send(Command::new(WRITE_MCG, next), &entry)?;
        }
        chains.insert(bucket, chain);
        Ok(())
    }
}

#[cfg(all(test, feature = "model"))]
mod tests {
    use super::*;
    use crate::Device;

    #[test]
    fn a_group_that_all_have_left_leaves_nothing() {
        let device = Device::open("model:clock=virtual").unwrap();
        let hca = device.hca().unwrap();
        let (firmware, table, qpn) = (&hca.firmware, &hca.multicast, Qpn::from_word(0x208));
        let groups = || (0..100).map(|n| Gid([0xff, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, n, n]));
        groups().for_each(|gid| table.attach(firmware, gid, qpn.into()).unwrap());
        assert_eq!(lock(&table.chains).values().flatten().count(), 100);
        groups().for_each(|gid| table.detach(firmware, gid, qpn).unwrap());
        assert_eq!((lock(&table.chains).len(), table.places.in_use()), (0, 0));
    }
}
