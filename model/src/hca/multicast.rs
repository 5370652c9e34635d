//! The multicast table: a chained hash table that the driver maintains and the card follows.

use super::Hca;
use crate::layout::boot::init_hca;
use crate::layout::context::mcg;
use crate::packet::{Frame, MASK_24};
use crate::rules::{Checked, only_named_bits, ranged, require};

pub(crate) enum Protocol {
    InfiniBand = 0,
    Ethernet = 1,
}

/// A QP that is attached to a group.
pub(crate) struct Member {
    pub qpn: u32,
    /// It does not hear its own datagrams.
    pub blocks_loopback: bool,
}

impl Hca {
    /// MGID_HASH. A driver must ask, so any function will do: this is FNV-1a.
    pub fn hash_gid(&self, gid: &[u8]) -> u32 {
        let hash = gid
            .iter()
            .fold(0x811c_9dc5_u32, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        hash & ((1 << self.objects.profile.get(init_hca::LOG_MCG_HASH_SIZE)) - 1)
    }

    /// Checks an entry's index, and returns the size of an entry.
    fn group_size(&self, index: u32) -> Checked<usize> {
        let entries = 1 << self.objects.profile.get(init_hca::LOG_MCGS);
        require!(index < entries, OBJECT_NUMBER, "the table has {entries} entries");
        Ok(1 << self.objects.profile.get(init_hca::LOG_MCG_ENTRY_SIZE))
    }

    /// READ_MCG.
    pub fn read_group(&self, index: u32) -> Checked<Vec<u8>> {
        let size = self.group_size(index)?;
        Ok(self.objects.groups.get(&index).cloned().unwrap_or_else(|| vec![0; size]))
    }

    /// WRITE_MCG.
    pub fn write_group(&mut self, index: u32, mailbox: &[u8]) -> Checked<()> {
        let entry = &mailbox[..self.group_size(index)?];
        self.log.warn(only_named_bits(&mcg::LAYOUT, entry));
        ranged(entry, mcg::NEXT, 0..=(1 << self.objects.profile.get(init_hca::LOG_MCGS)) - 1)?;
        ranged(entry, mcg::MEMBER_COUNT, 0..=members(entry).len() as u32)?;
        self.objects.groups.insert(index, entry.to_vec());
        Ok(())
    }

    /// WRITE_MCG with op modifier 1.
    pub fn write_default_group(&mut self, in_modifier: u32, mailbox: &[u8]) -> Checked<()> {
        let entry = &mailbox[..self.group_size(0)?];
        let is_port = (1..=self.node.port_count as u32).contains(&(in_modifier >> 16));
        require!(is_port && in_modifier & 0xffff & !2 == 0, OBJECT_NUMBER, "it names no port");
        self.objects.default_groups.insert(in_modifier, entry.to_vec());
        Ok(())
    }

    fn find_group(&self, gid: &[u8], protocol: Protocol) -> Option<&Vec<u8>> {
        let (groups, protocol) = (&self.objects.groups, protocol as u64);
        let chain = std::iter::successors(groups.get(&self.hash_gid(gid)), |entry| {
            Some(mcg::NEXT.get32(entry)).filter(|&next| next != 0).and_then(|next| groups.get(&next))
        });
        chain
            .take(groups.len())
            .find(|entry| mcg::GID.bytes(entry) == gid && mcg::PROTOCOL.get(entry) == protocol)
    }

    pub fn group(&self, gid: &[u8], protocol: Protocol) -> Vec<Member> {
        self.find_group(gid, protocol).map(|entry| attached(entry)).unwrap_or_default()
    }

    /// The QPs for a frame. In the table, its destination is a GID that also names the port.
    pub fn steer(&self, port: usize, frame: &Frame) -> Vec<Member> {
        let (port, kind) = (port as u32 + 1, if frame.is_multicast() { 0 } else { 2 });
        let gid = u128::from(port << 16 | kind) << 64 | u128::from(frame.destination);
        let entry = self.find_group(&gid.to_be_bytes(), Protocol::Ethernet);
        entry
            .or(self.objects.default_groups.get(&(port << 16 | kind)))
            .map(|entry| attached(entry))
            .unwrap_or_default()
    }
}

fn attached(entry: &[u8]) -> Vec<Member> {
    const BLOCK_LOOPBACK: u32 = 1 << 30;
    let members = members(entry).iter().take(mcg::MEMBER_COUNT.get(entry) as usize);
    members
        .map(|&bytes| u32::from_be_bytes(bytes))
        .map(|member| Member { qpn: member & MASK_24, blocks_loopback: member & BLOCK_LOOPBACK != 0 })
        .collect()
}

/// The places for members, which follow the GID.
fn members(entry: &[u8]) -> &[[u8; 4]] {
    entry[0x20..].as_chunks().0
}
