//! The performance management class: a port's counters.

use super::agent::{Query, Refusal};
use super::{Port, Traffic};
use crate::layout::mad::{class_port_info, extended_counters as wide, port_counters as narrow};

const CLASS_PORT_INFO: u16 = 0x01;
const PORT_COUNTERS: u16 = 0x12;
const EXTENDED_COUNTERS: u16 = 0x1d;

pub(super) fn attribute(ports: &mut [Port], query: Query, data: &mut [u8]) -> Result<(), Refusal> {
    let (number, select) = (narrow::PORT.get(data), narrow::SELECT.get(data));
    data.fill(0);
    if query.attribute == CLASS_PORT_INFO {
        class_port_info::BASE_VERSION.set(data, 1_u8);
        class_port_info::CLASS_VERSION.set(data, 1_u8);
        class_port_info::EXTENDED_COUNTERS.set(data, true);
        class_port_info::RESPONSE_TIME.set(data, 18_u8);
        return Ok(());
    }
    if !matches!(query.attribute, PORT_COUNTERS | EXTENDED_COUNTERS) {
        return Err(Refusal::Attribute);
    }
    let port = ports.get_mut((number as usize).checked_sub(1).unwrap_or(query.port)).ok_or(Refusal::Value)?;
    // A Set clears counters. The model clears them all, whichever it selects.
    if query.set && select != 0 {
        (port.sent, port.received, port.discards, port.downed) =
            (Traffic::default(), Traffic::default(), 0, 0);
    }
    narrow::PORT.set(data, number);
    narrow::SELECT.set(data, select);
    let (sent, received) = (port.sent, port.received);
    if query.attribute == PORT_COUNTERS {
        // These stop at their largest value.
        for (field, count, largest) in [
            (narrow::LINK_DOWNED, port.downed, u8::MAX.into()),
            (narrow::SEND_DISCARDS, port.discards, u16::MAX.into()),
            (narrow::SENT_DATA, sent.bytes / 4, u32::MAX),
            (narrow::RECEIVED_DATA, received.bytes / 4, u32::MAX),
            (narrow::SENT_PACKETS, sent.packets, u32::MAX),
            (narrow::RECEIVED_PACKETS, received.packets, u32::MAX),
        ] {
            field.set(data, count.min(largest.into()));
        }
    } else {
        for (field, count) in [
            (wide::SENT_DATA, sent.bytes / 4),
            (wide::RECEIVED_DATA, received.bytes / 4),
            (wide::SENT_PACKETS, sent.packets),
            (wide::RECEIVED_PACKETS, received.packets),
            (wide::SENT_UNICAST, sent.packets - sent.multicast),
            (wide::RECEIVED_UNICAST, received.packets - received.multicast),
            (wide::SENT_MULTICAST, sent.multicast),
            (wide::RECEIVED_MULTICAST, received.multicast),
        ] {
            field.set(data, count);
        }
    }
    Ok(())
}
