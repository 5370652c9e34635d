//! The commands by which firmware describes itself.

use crate::figures::{CORE_CLOCK_MHZ, FIRMWARE_PAGES, function, register};
use crate::hca::Hca;
use crate::layout::boot::{dev_cap, diagnostics, if_stat, init_hca, query_adapter, query_func, query_fw};
use crate::layout::{Field, Layout};
use crate::rules::{Checked, require};

/// A reply with these values, 0 in its other fields, and junk between them.
pub(super) fn reply(hca: &mut Hca, layout: &Layout, values: &[(Field, u64)]) -> Vec<u8> {
    let mut mailbox = hca.blank(layout);
    values.iter().for_each(|&(field, value)| field.set(&mut mailbox, value));
    mailbox
}

pub(super) fn firmware(hca: &mut Hca) -> Vec<u8> {
    use query_fw::*;
    let [major, minor, subminor] = hca.figures.identity.firmware.map(u64::from);
    let values = [
        (PAGES, FIRMWARE_PAGES),
        (MAJOR, major),
        (MINOR, minor),
        (SUBMINOR, subminor),
        (INTERFACE_REVISION, 3),
        (LOG_MAX_COMMANDS, 4),
        (CLEAR_INTERRUPT_OFFSET, register::CLEAR_INTERRUPT),
        (ERROR_BUFFER_OFFSET, register::ERROR_BUFFER),
        (ERROR_BUFFER_DWORDS, register::ERROR_BUFFER_DWORDS),
        // A BAR is named by half its index.
        (CHANNEL_BAR, 1),
        (CHANNEL_OFFSET, 0x800),
        (CLOCK_OFFSET, register::CLOCK),
    ];
    reply(hca, &LAYOUT, &values)
}

pub(super) fn adapter(hca: &mut Hca) -> Vec<u8> {
    let mut mailbox = reply(hca, &query_adapter::LAYOUT, &[(query_adapter::INTA_PIN, register::INTA_PIN)]);
    let mut id = hca.figures.identity.board_id.as_bytes().to_vec();
    id.resize(16, 0);
    id.chunks_exact_mut(4).for_each(<[u8]>::reverse);
    query_adapter::BOARD_ID.set_run(&mut mailbox, &id);
    mailbox
}

pub(super) fn function(hca: &mut Hca, number: u32) -> Checked<Vec<u8>> {
    require!(
        hca.figures.cap(dev_cap::SYSTEM_EQS) != 0,
        COMMAND_UNKNOWN,
        "only a card with system EQs has it"
    );
    require!(number == 0, OBJECT_NUMBER, "the card has one function");
    let values = [
        (query_func::MAX_EQS, function::EQS.into()),
        (query_func::RESERVED_EQS, function::RESERVED_EQS.into()),
        (query_func::RESERVED_UARS, function::RESERVED_UARS.into()),
    ];
    Ok(reply(hca, &query_func::LAYOUT, &values))
}

/// QUERY_HCA. Linux also asks before INIT_HCA, and then all but the clock is 0.
pub(super) fn hca(hca: &mut Hca) -> Vec<u8> {
    let mut mailbox = hca.objects.profile.mailbox.clone();
    mailbox.resize(init_hca::SIZE, 0);
    init_hca::CORE_CLOCK_MHZ.set(&mut mailbox, CORE_CLOCK_MHZ);
    hca.with_junk(&init_hca::LAYOUT, &mailbox)
}

/// QUERY_IF_STAT.
pub(super) fn counter(hca: &mut Hca, in_modifier: u32) -> Checked<Vec<u8>> {
    const RESET: u32 = 1 << 31;
    let index = in_modifier & !RESET;
    require!(index < hca.figures.cap(dev_cap::MAX_COUNTERS), OBJECT_NUMBER, "there is no counter {index}");
    let counter = hca.objects.counters.entry(index as u8).or_default();
    let (sent, received) = if in_modifier & RESET == 0 { *counter } else { std::mem::take(counter) };
    let values = [
        (if_stat::RECEIVED_FRAMES, received.packets),
        (if_stat::RECEIVED_BYTES, received.bytes),
        (if_stat::SENT_FRAMES, sent.packets),
        (if_stat::SENT_BYTES, sent.bytes),
    ];
    Ok(reply(hca, &if_stat::LAYOUT, &values))
}

/// DIAG_RPRT, for one port, or for both if the number is 0.
pub(super) fn diagnostics(hca: &mut Hca, port: u32) -> Checked<Vec<u8>> {
    let ports =
        if port == 0 { &hca.diagnostics[..] } else { &hca.diagnostics[port_index(hca, port)?..][..1] };
    let total = |field: Field| ports.iter().map(|counters| field.get(counters)).sum();
    let values: Vec<_> =
        diagnostics::LAYOUT.fields().into_iter().map(|(_, field)| (field, total(field))).collect();
    Ok(reply(hca, &diagnostics::LAYOUT, &values))
}

/// The index of the port that a command names.
pub(super) fn port_index(hca: &Hca, number: u32) -> Checked<usize> {
    require!(
        (1..=hca.node.port_count as u32).contains(&number),
        OBJECT_NUMBER,
        "the card has no port {number}"
    );
    Ok(number as usize - 1)
}
