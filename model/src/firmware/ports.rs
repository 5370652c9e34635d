//! The commands that concern a port.

use super::queries::{port_index, reply};
use crate::hca::Hca;
use crate::layout::boot::{query_port, set_port, stat_cfg};
use crate::layout::command::status;
use crate::layout::mad::{port_info, smp};
use crate::options::PortKind;
use crate::port::{GUIDS, MAX_FRAME, MAX_MTU, PKEYS, State};
use crate::rules::{Checked, Failure, only_named_bits, ranged, require, unmodelled};

const MAX_VLS: u32 = 8;
const FORTY_GIGABIT: u64 = 0x40;

/// QUERY_PORT.
pub(super) fn query(hca: &mut Hca, number: u32) -> Checked<Vec<u8>> {
    use query_port::*;
    let port = &hca.node.ports[port_index(hca, number)?];
    let (guid, kind) = (port.guids[0], hca.options.port_kind(number as usize - 1));
    let values = [
        (LINK_UP, (port.state != State::Down).into()),
        (INFINIBAND, (kind != PortKind::Ethernet).into()),
        (ETHERNET, (kind != PortKind::InfiniBand).into()),
        (IB_MTU, MAX_MTU.into()),
        (SENSE_BY_DEFAULT, (kind == PortKind::Vpi).into()),
        (SUGGESTS_ETHERNET, (kind == PortKind::Ethernet).into()),
        (ETHERNET_MTU, MAX_FRAME.into()),
        (ETHERNET_SPEED, if port.ethernet.is_some() { FORTY_GIGABIT } else { 0 }),
        (WIDTHS, port_info::WIDTHS_SUPPORTED.get(&port.info)),
        (LOG_GIDS, GUIDS.ilog2().into()),
        (LOG_PKEYS, PKEYS.ilog2().into()),
        (LOG_MACS, 7),
        (LOG_VLANS, 7),
        (VLS, MAX_VLS.into()),
        (MAC, guid >> 40 << 24 | guid & 0xff_ffff),
    ];
    Ok(reply(hca, &LAYOUT, &values))
}

/// SENSE_PORT: 0 for nothing, 1 for InfiniBand, 2 for Ethernet.
pub(super) fn sense(hca: &mut Hca, number: u32) -> Checked<u64> {
    let index = port_index(hca, number)?;
    let delay = hca.sensing_takes.ok_or(Failure::Code(status::INTERNAL_ERROR))?;
    let since = *hca.node.ports[index].sensing_since.get_or_insert(hca.now);
    let is_silent = hca.options.unplugged || hca.now < since + delay;
    Ok(if is_silent { 0 } else { 1 + u64::from(hca.options.ethernet_link) })
}

/// MOD_STAT_CFG's query of a port's GUID.
pub(super) fn guid(hca: &mut Hca, number: u32) -> Checked<Vec<u8>> {
    let guid = hca.node.ports[port_index(hca, number)?].guids[0];
    Ok(reply(hca, &stat_cfg::LAYOUT, &[(stat_cfg::GUID_HIGH, guid >> 32), (stat_cfg::GUID_LOW, guid)]))
}

/// SET_PORT with op modifier 0, which makes a port InfiniBand if it can be either.
pub(super) fn set(hca: &mut Hca, number: u32, mailbox: &[u8]) -> Checked<()> {
    let index = port_index(hca, number)?;
    require!(hca.options.port_kind(index) != PortKind::Ethernet, PORT_TYPE, "the port is Ethernet only");
    hca.log.warn(only_named_bits(&set_port::LAYOUT, mailbox));
    // iPXE asks for one P_Key, one GID and the lowest speed. The port keeps all that it has.
    for limit in [set_port::SET_PKEY_TABLE_SIZE, set_port::SET_GID_TABLE_SIZE, set_port::SET_SPEEDS] {
        hca.log.warn(unmodelled(mailbox, &[limit]));
    }
    let port = &mut hca.node.ports[index];
    require!(port.ethernet.is_none() || !port.is_enabled(), PORT_TYPE, "CLOSE_PORT must come first");
    let mut info = port.info;
    if set_port::SET_MTU_CAP.is_set(mailbox) {
        let mtu = ranged(mailbox, set_port::MTU_CAP, 1..=MAX_MTU)?;
        port_info::MTU_CAP.set(&mut info, mtu);
        port_info::NEIGHBOUR_MTU.set(&mut info, mtu);
    }
    if set_port::SET_VL_CAP.is_set(mailbox) {
        let vls = ranged(mailbox, set_port::VL_CAP, 1..=MAX_VLS)?;
        require!(vls.is_power_of_two(), FIELD_RANGE in set_port::VL_CAP, "{vls} is not a power of two");
        // A ConnectX-2 lacks the buffers for all its VLs at the largest MTU. Linux then tries fewer.
        if !hca.figures.identity.third_generation
            && vls == MAX_VLS
            && port_info::MTU_CAP.get32(&info) == MAX_MTU
        {
            return Err(Failure::Code(status::BAD_SIZE));
        }
        port_info::VL_CAP.set(&mut info, vls.ilog2() + 1);
        port_info::OPERATIONAL_VLS.set(&mut info, vls.ilog2() + 1);
    }
    if set_port::RESET_QKEY_VIOLATIONS.is_set(mailbox) {
        port_info::QKEY_VIOLATIONS.set(&mut info, 0_u8);
    }
    port_info::CAPABILITY_MASK.set(&mut info, set_port::CAPABILITY_MASK.get(mailbox));
    (port.info, port.ethernet) = (info, None);
    Ok(())
}

/// INIT_PORT and CLOSE_PORT. Linux repeats both.
pub(super) fn enable(hca: &mut Hca, number: u32, enabled: bool) -> Checked<()> {
    let index = port_index(hca, number)?;
    let port = &mut hca.node.ports[index];
    if port.is_enabled() != enabled {
        port.restart(enabled, hca.now);
    }
    Ok(())
}

/// MAD_IFC. The high half of the in modifier is the sender's LID, which the agent does not need.
pub(super) fn mad(hca: &mut Hca, op_modifier: u8, in_modifier: u32, mailbox: &[u8]) -> Checked<Vec<u8>> {
    const IGNORE_MKEY: u8 = 1;
    let mut request = [0; smp::SIZE];
    request.copy_from_slice(&mailbox[..smp::SIZE]);
    let response = hca.node.answer(
        port_index(hca, in_modifier & 0xffff)?,
        &request,
        op_modifier & IGNORE_MKEY == 0,
        hca.now,
    );
    response.map(Vec::from).ok_or(Failure::Code(status::BAD_PACKET))
}
