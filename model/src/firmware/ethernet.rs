//! The commands that concern only Ethernet ports.

use super::queries::port_index;
use crate::hca::Hca;
use crate::layout::boot::{config_dev, dev_cap};
use crate::layout::command::hcr;
use crate::layout::ethernet::{ethernet_stats as stats, roce_address, table};
use crate::observer::Log;
use crate::options::PortKind;
use crate::packet::Frame;
use crate::port::Ethernet;
use crate::rules::{self, Checked, only_named_bits, require};

fn has_version_2(hca: &Hca) -> bool {
    hca.figures.cap(dev_cap::MEMORY_FLAGS) >> 19 & 1 != 0
}

/// The first such command makes a port Ethernet, if it can be either.
fn port(hca: &mut Hca, number: u32) -> Checked<(&mut Ethernet, &Log)> {
    let index = port_index(hca, number)?;
    require!(hca.options.port_kind(index) != PortKind::InfiniBand, PORT_TYPE, "the port is InfiniBand only");
    let port = &mut hca.node.ports[index];
    require!(port.ethernet.is_some() || !port.is_enabled(), PORT_TYPE, "CLOSE_PORT must come first");
    Ok((port.ethernet.get_or_insert_default(), &hca.log))
}

/// SET_PORT with op modifier 1.
pub(super) fn set(hca: &mut Hca, in_modifier: u32, mailbox: &[u8]) -> Checked<()> {
    let version_2 = has_version_2(hca);
    let (port, log) = port(hca, in_modifier & 0xff)?;
    match (in_modifier >> 8).try_into() {
        Ok(table::GENERAL) => port.set_general(log, mailbox, version_2)?,
        Ok(table::MACS) => port.set_macs(mailbox),
        Ok(table::VLANS) => port.set_vlans(mailbox),
        Ok(table::GIDS) => port.set_addresses(log, mailbox, 16)?,
        Ok(table::ROCE_ADDRESSES) if version_2 => port.set_addresses(log, mailbox, roce_address::SIZE)?,
        _ => {
            return Err(rules::NOT_MODELLED
                .broken("this card has no such table here")
                .in_field(hcr::IN_MODIFIER));
        }
    }
    Ok(())
}

/// SET_VLAN_FLTR.
pub(super) fn filter_vlans(hca: &mut Hca, number: u32, mailbox: &[u8]) -> Checked<()> {
    port(hca, number).map(|(port, _)| port.vlan_filter = Some(mailbox.to_vec()))
}

/// SET_MCAST_FLTR, which adds an address, turns the filter off, or turns it on.
pub(super) fn filter_multicast(hca: &mut Hca, op_modifier: u8, number: u32, in_param: u64) -> Checked<()> {
    const CLEAR_FIRST: u64 = 1 << 63;
    let (is_on, groups) = &mut port(hca, number)?.0.multicast_filter;
    if op_modifier != 0 {
        *is_on = op_modifier == 2;
        return Ok(());
    } else if in_param & CLEAR_FIRST != 0 {
        groups.clear();
    }
    groups.insert(in_param & Frame::BROADCAST);
    Ok(())
}

/// DUMP_ETH_STATS. The model counts every frame as untagged, and never pauses.
pub(super) fn statistics(hca: &mut Hca, in_modifier: u32) -> Checked<Vec<u8>> {
    const RESET: u32 = 1 << 8;
    const PAUSES: u32 = 1 << 12;
    let index = port_index(hca, in_modifier & !(RESET | PAUSES))?;
    let port = &mut hca.node.ports[index];
    let mut reply = vec![0; stats::SIZE];
    if in_modifier & PAUSES != 0 {
        return Ok(reply);
    }
    for (field, count) in [
        (stats::RECEIVED_FRAMES, port.received.packets),
        (stats::RECEIVED_MULTICAST, port.received.multicast),
        (stats::RECEIVED_BYTES, port.received.bytes),
        (stats::SENT_FRAMES, port.sent.packets),
        (stats::SENT_MULTICAST, port.sent.multicast),
        (stats::SENT_BYTES, port.sent.bytes),
        (stats::SEND_DISCARDS, port.discards),
    ] {
        field.set(&mut reply, count);
    }
    if in_modifier & RESET != 0 {
        (port.sent, port.received, port.discards) = Default::default();
    }
    Ok(reply)
}

/// CONFIG_DEV, which changes the settings that its first dword names.
pub(super) fn configure(hca: &mut Hca, mailbox: &[u8]) -> Checked<()> {
    hca.log.warn(only_named_bits(&config_dev::LAYOUT, mailbox));
    for (bit, field) in
        [(0, config_dev::VXLAN_UDP_PORT), (3, config_dev::ROCE_V2_UDP_PORT), (4, config_dev::ROCE_FLAGS)]
    {
        if config_dev::UPDATE.get(mailbox) >> bit & 1 != 0 {
            field.copy(mailbox, &mut hca.settings);
        }
    }
    Ok(())
}
