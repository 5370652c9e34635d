//! Firmware's management agent. It answers MAD_IFC, and the wire while firmware owns QP0 and QP1.

use std::time::Duration;

use super::{Change, GUIDS, Node, PKEYS, performance};
use crate::layout::mad::{ATTRIBUTE_DATA, node_info, port_info, smp};

pub(crate) type Mad = [u8; smp::SIZE];

// Classes.
const LID_ROUTED: u64 = 0x01;
const PERFORMANCE: u64 = 0x04;
const DIRECTED_ROUTE: u64 = 0x81;

// Methods.
const GET: u64 = 0x01;
const SET: u64 = 0x02;
const RESPONSE: u64 = 0x81;

// Attributes.
const NODE_DESCRIPTION: u16 = 0x10;
const NODE_INFO: u16 = 0x11;
const GUID_INFO: u16 = 0x14;
const PORT_INFO: u16 = 0x15;
const PKEY_TABLE: u16 = 0x16;
pub(crate) const SL_TO_VL: u16 = 0x17;
const VL_ARBITRATION: u16 = 0x18;
const MELLANOX_PORT_INFO: u16 = 0xff90;

/// What was wrong with a MAD, as its status.
#[derive(Clone, Copy, Debug)]
pub(super) enum Refusal {
    Version = 0x04,
    Method = 0x08,
    Attribute = 0x0c,
    Value = 0x1c,
}

/// What a MAD asks.
#[derive(Clone, Copy)]
pub(super) struct Query {
    /// The index of the port that it arrived at.
    pub port: usize,
    pub set: bool,
    pub attribute: u16,
    pub modifier: u32,
}

impl Node {
    /// The response to a MAD that arrived at a port; none if its M_Key is wrong.
    pub fn answer(&mut self, port: usize, request: &Mad, check_mkey: bool, now: Duration) -> Option<Mad> {
        let (class, method) = (smp::CLASS.get(request), smp::METHOD.get(request));
        let subnet = matches!(class, LID_ROUTED | DIRECTED_ROUTE);
        let attribute = smp::ATTRIBUTE.get(request) as u16;
        let query = Query { port, set: method == SET, attribute, modifier: smp::MODIFIER.get32(request) };

        let own = &mut self.ports[port];
        let mkey = port_info::MKEY.get(&own.info);
        let stranger = subnet && check_mkey && mkey != 0 && mkey != smp::MKEY.get(request);
        let protection = port_info::MKEY_PROTECTION.get(&own.info);
        if stranger && (query.set || protection >= 2) {
            own.count_violation(port_info::MKEY_VIOLATIONS);
            return None;
        }

        let mut response = *request;
        let data = &mut response[ATTRIBUTE_DATA..];
        let outcome = if smp::BASE_VERSION.get(request) != 1 || smp::CLASS_VERSION.get(request) != 1 {
            Err(Refusal::Version)
        } else if !matches!(method, GET | SET) {
            Err(Refusal::Method)
        } else if subnet {
            self.subnet_attribute(query, &mut data[..64], now)
        } else if class == PERFORMANCE {
            performance::attribute(&mut self.ports[..self.port_count], query, data)
        } else {
            Err(Refusal::Attribute)
        };
        if stranger && protection == 1 && attribute == PORT_INFO {
            port_info::MKEY.set(data, 0_u8);
        }
        smp::METHOD.set(&mut response, RESPONSE);
        smp::STATUS.set(&mut response, outcome.err().map_or(0, |refusal| refusal as u16));
        Some(response)
    }

    /// The response to a MAD from the wire, ready to send back.
    pub fn answer_wire(&mut self, port: usize, request: &Mad, now: Duration) -> Option<Mad> {
        if !matches!(smp::METHOD.get(request), GET | SET) {
            return None;
        }
        if smp::CLASS.get(request) != DIRECTED_ROUTE {
            return self.answer(port, request, true, now);
        }
        // A card forwards nothing, so the route must end here.
        let hops = smp::HOP_COUNT.get(request);
        if smp::RETURNING.is_set(request) || smp::HOP_POINTER.get(request) != hops || hops >= 64 {
            return None;
        }
        let mut response = self.answer(port, request, true, now)?;
        let mut path = smp::RETURN_PATH.bytes(request).to_vec();
        path[hops as usize] = port as u8 + 1;
        smp::RETURN_PATH.set_run(&mut response, &path);
        smp::RETURNING.set(&mut response, true);
        Some(response)
    }

    fn subnet_attribute(&mut self, query: Query, data: &mut [u8], now: Duration) -> Result<(), Refusal> {
        let block = query.modifier as usize & 0xffff;
        let port = &mut self.ports[query.port];
        match query.attribute {
            NODE_DESCRIPTION if !query.set => data.copy_from_slice(&self.description),
            NODE_INFO if !query.set => self.node_info(query.port, data),
            PORT_INFO => {
                let index = (block & 0xff).checked_sub(1).unwrap_or(query.port);
                let port = self.ports[..self.port_count].get_mut(index).ok_or(Refusal::Value)?;
                let accepted = !query.set || port.set_port_info(data, now).is_some();
                data.copy_from_slice(&port.port_info());
                port_info::LOCAL_PORT.set(data, query.port as u64 + 1);
                return accepted.then_some(()).ok_or(Refusal::Value);
            }
            PKEY_TABLE if block < PKEYS / 32 => {
                let changed = exchange(
                    &mut port.pkeys[block * 32..],
                    data,
                    query.set,
                    u16::from_be_bytes,
                    u16::to_be_bytes,
                );
                port.changes.extend(table_change(query, changed));
            }
            GUID_INFO if block < GUIDS / 8 => {
                if block == 0 {
                    // The first GUID is the port's own, and read-only.
                    data[..8].copy_from_slice(&port.guids[0].to_be_bytes());
                }
                let changed = exchange(
                    &mut port.guids[block * 8..],
                    data,
                    query.set,
                    u64::from_be_bytes,
                    u64::to_be_bytes,
                );
                port.changes.extend(table_change(query, changed));
            }
            SL_TO_VL => {
                if exchange(&mut port.sl_to_vl, data, query.set, u8::from_be_bytes, u8::to_be_bytes) != 0 {
                    port.changes.push(Change::Table(SL_TO_VL as u8, u64::from_be_bytes(port.sl_to_vl)));
                }
            }
            // Blocks 1 and 3 hold the low and the high priorities.
            VL_ARBITRATION if matches!(query.modifier >> 16, 1 | 3) => {
                let table = &mut port.arbitration[query.modifier as usize >> 17];
                exchange(table, data, query.set, u8::from_be_bytes, u8::to_be_bytes);
            }
            // All zeroes: the port has no FDR10.
            MELLANOX_PORT_INFO => data.fill(0),
            PKEY_TABLE | GUID_INFO | VL_ARBITRATION => return Err(Refusal::Value),
            _ => return Err(Refusal::Attribute),
        }
        Ok(())
    }

    fn node_info(&self, port: usize, data: &mut [u8]) {
        const CHANNEL_ADAPTER: u64 = 1;
        data.fill(0);
        for (field, value) in [
            (node_info::BASE_VERSION, 1),
            (node_info::CLASS_VERSION, 1),
            (node_info::NODE_TYPE, CHANNEL_ADAPTER),
            (node_info::PORTS, self.port_count as u64),
            (node_info::SYSTEM_GUID, self.guid + 3),
            (node_info::NODE_GUID, self.guid),
            (node_info::PORT_GUID, self.ports[port].guids[0]),
            (node_info::PKEYS, PKEYS as u64),
            (node_info::DEVICE_ID, self.device_id.into()),
            (node_info::REVISION, self.revision.into()),
            (node_info::LOCAL_PORT, port as u64 + 1),
            (node_info::VENDOR, self.guid >> 40),
        ] {
            field.set(data, value);
        }
    }
}

/// Stores `data` in a table if `set`, then reads the table back. Returns a bit for each entry that changed.
fn exchange<T: Copy + PartialEq, const N: usize>(
    table: &mut [T],
    data: &mut [u8],
    set: bool,
    decode: fn([u8; N]) -> T,
    encode: fn(T) -> [u8; N],
) -> u64 {
    let mut changed = 0;
    for (index, (entry, bytes)) in table.iter_mut().zip(data.as_chunks_mut().0).enumerate() {
        if set && *entry != decode(*bytes) {
            *entry = decode(*bytes);
            changed |= 1 << index;
        }
        *bytes = encode(*entry);
    }
    changed
}

fn table_change(query: Query, changed: u64) -> Option<Change> {
    (changed != 0)
        .then(|| Change::Table(query.attribute as u8, u64::from(query.modifier & 0xffff) << 32 | changed))
}
