//! What an Ethernet port has in place of LIDs and partitions: MACs, VLANs and GIDs, and filters.

use std::collections::BTreeSet;

use crate::layout::ethernet::{port_general as general, roce_address};
use crate::observer::Log;
use crate::packet::{Frame, Gid};
use crate::rules::{self, Checked, only_named_bits, ranged, require};

pub(crate) const MAX_FRAME: u32 = 9900;
/// The mode in which a port speaks both versions of RoCE.
const BOTH_VERSIONS: u32 = 2;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Address {
    pub gid: Gid,
    pub over_udp: bool,
}

#[derive(Default)]
pub(crate) struct Ethernet {
    /// The longest frame, with its checksum. Nothing passes before it is set.
    pub mtu: u64,
    pub has_version_2: bool,
    macs: Vec<Option<u64>>,
    vlans: Vec<Option<u16>>,
    addresses: Vec<Option<Address>>,
    /// These two concern only frames for raw QPs.
    pub vlan_filter: Option<Vec<u8>>,
    pub multicast_filter: (bool, BTreeSet<u64>),
}

fn entry<T: Copy>(table: &[Option<T>], index: u64, name: &str) -> Checked<T> {
    let missing =
        || rules::PORT_TABLE.broken(format_args!("entry {index} of the port's {name} table is not valid"));
    table.get(index as usize).copied().flatten().ok_or_else(missing)
}

impl Ethernet {
    /// The model's link loses nothing, so pausing has no effect.
    pub fn set_general(&mut self, log: &Log, mailbox: &[u8], can_version_2: bool) -> Checked<()> {
        log.warn(only_named_bits(&general::LAYOUT, mailbox));
        if general::SET_ROCE_MODE.is_set(mailbox) {
            let most = if can_version_2 { BOTH_VERSIONS } else { 0 };
            self.has_version_2 = ranged(mailbox, general::ROCE_MODE, 0..=most)? == BOTH_VERSIONS;
        }
        if general::SET_MTU.is_set(mailbox) {
            // Linux adds its headers to the largest MTU that the port reports.
            self.mtu = ranged(mailbox, general::MTU, 64..=MAX_FRAME + 26)?.into();
        }
        Ok(())
    }

    pub fn set_macs(&mut self, mailbox: &[u8]) {
        let entries = mailbox.as_chunks().0.iter().map(|&bytes| u64::from_be_bytes(bytes));
        self.macs = entries.map(|entry| (entry >> 63 != 0).then_some(entry & Frame::BROADCAST)).collect();
    }

    pub fn set_vlans(&mut self, mailbox: &[u8]) {
        let entries = mailbox.as_chunks().0.iter().map(|&bytes| u32::from_be_bytes(bytes));
        self.vlans = entries.map(|entry| (entry >> 31 != 0).then_some(entry as u16 & Frame::VLAN)).collect();
    }

    /// Entries of `size` bytes start with their GID.
    pub fn set_addresses(&mut self, log: &Log, mailbox: &[u8], size: usize) -> Checked<()> {
        let address = |entry: &[u8]| {
            log.warn(only_named_bits(&roce_address::LAYOUT, entry));
            let (gid, version) =
                (Gid::read(roce_address::GID.bytes(entry)), roce_address::VERSION.get(entry));
            require!(matches!(version, 0 | 2), FIELD_RANGE in roce_address::VERSION, "{version} is no version");
            let is_ipv6 = u32::from(version == 2 && gid.ipv4().is_none());
            ranged(entry, roce_address::IPV6, is_ipv6..=is_ipv6)?;
            Ok((gid.0 != 0).then_some(Address { gid, over_udp: version == 2 }))
        };
        self.addresses = mailbox.chunks(size).map(address).collect::<Checked<_>>()?;
        Ok(())
    }

    pub fn mac(&self, index: u64) -> Checked<u64> {
        entry(&self.macs, index, "MAC")
    }

    pub fn vlan(&self, index: u64) -> Checked<u16> {
        entry(&self.vlans, index, "VLAN")
    }

    pub fn address(&self, index: u64) -> Checked<Address> {
        entry(&self.addresses, index, "GID")
    }

    pub fn owns_mac(&self, mac: u64) -> bool {
        self.macs.contains(&Some(mac))
    }

    /// Whether a RoCE packet for `gid` is this port's.
    pub fn accepts(&self, frame: &Frame, gid: Gid) -> bool {
        let address = Address { gid, over_udp: frame.udp_ports.is_some() };
        (frame.is_multicast() || self.owns_mac(frame.destination) && self.addresses.contains(&Some(address)))
            && frame.vlan().is_none_or(|vlan| self.vlans.contains(&Some(vlan)))
    }

    /// Whether the filters let any other frame in.
    pub fn passes(&self, frame: &Frame) -> bool {
        let (filters_multicast, groups) = &self.multicast_filter;
        let listed = |(bits, vlan): (&Vec<u8>, u16)| {
            bits[bits.len() - 1 - usize::from(vlan / 8)] >> (vlan % 8) & 1 != 0
        };
        (!frame.is_multicast() || !filters_multicast || groups.contains(&frame.destination))
            && self.vlan_filter.as_ref().zip(frame.vlan()).is_none_or(listed)
    }
}
