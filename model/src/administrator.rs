//! The built-in manager's subnet administrator: paths between the ports, and multicast groups.
//!
//! There is no switch, so a group's packets cross the cable whoever has joined it.

use std::collections::{BTreeMap, BTreeSet};

use crate::layout::mad::{member_record as member, path_record as path, smp};
use crate::packet::{Body, FIRST_MULTICAST_LID, Gid, Packet, Route};
use crate::port::{PKEYS, Port, State};

const CLASS: u64 = 0x03;
const GET: u64 = 0x01;
const SET: u64 = 0x02;
const DELETE: u64 = 0x15;
const PATH_RECORD: u64 = 0x35;
const MEMBER_RECORD: u64 = 0x38;

// Statuses.
const UNSUPPORTED: u16 = 0x000c;
const INVALID: u16 = 0x0200;
const NO_RECORDS: u16 = 0x0300;
const TOO_FEW_COMPONENTS: u16 = 0x0600;

/// As opensm has them: IPoIB's broadcast group always exists, with this key, at 2048 bytes and 10 Gb/s.
const BROADCAST: u128 = 0xff12_401b_ffff_0000_0000_0000_ffff_ffff;
const BROADCAST_QKEY: u32 = 0x0b1b;
const DEFAULT_PKEY: u16 = 0xffff;
const MTU_2048: u8 = 4;
const RATE_10_GBPS: u8 = 3;
/// 4 ms, where opensm's default is a second.
const PACKET_LIFE: u8 = 10;

struct Group {
    lid: u16,
    qkey: u32,
    /// By port and role.
    members: BTreeSet<(u128, u8)>,
}

#[derive(Default)]
pub(crate) struct Administrator {
    groups: BTreeMap<u128, Group>,
    /// It outlasts a restart, so that groups then get other LIDs.
    created: u16,
}

impl Administrator {
    pub fn restart(&mut self) {
        self.groups.clear();
    }

    pub fn memberships(&self, port: &Port) -> usize {
        self.groups.values().flat_map(|group| &group.members).filter(|(gid, _)| *gid == port.gid(0).0).count()
    }

    pub fn answer(&mut self, packet: &Packet, ports: &[&Port]) -> Option<Packet> {
        let (Body::Datagram { qkey, source_qpn, trailer }, route) = (packet.body, &packet.route) else {
            return None;
        };
        let mut mad = Some(packet.payload.clone())
            .filter(|mad| mad.len() == smp::SIZE && smp::CLASS.get(mad) == CLASS)?;
        let method = smp::METHOD.get(&mad);
        let outcome = match (smp::ATTRIBUTE.get(&mad), method) {
            (PATH_RECORD, GET) => find_path(&mut mad, ports),
            (MEMBER_RECORD, SET | DELETE) => self.change_membership(&mut mad, method == SET),
            _ => Err(UNSUPPORTED),
        };
        smp::METHOD.set(&mut mad, 0x80 | if method == SET { GET } else { method });
        smp::STATUS.set(&mut mad, outcome.err().unwrap_or(0));
        Some(Packet {
            route: Route {
                source_lid: route.destination_lid,
                destination_lid: route.source_lid,
                grh: None,
                ..*route
            },
            qpn: source_qpn,
            body: Body::Datagram { qkey, source_qpn: packet.qpn, trailer },
            payload: mad,
            ..*packet
        })
    }

    fn change_membership(&mut self, mad: &mut [u8], joins: bool) -> Result<(), u16> {
        let [gid, port] = [member::GROUP, member::PORT].map(|field| Gid::read(field.bytes(mad)).0);
        let who = (port, member::ROLES.get(mad) as u8);
        if !joins {
            let was_member = self.groups.get_mut(&gid).is_some_and(|group| group.members.remove(&who));
            self.groups.retain(|_, group| !group.members.is_empty());
            return was_member.then_some(()).ok_or(INVALID);
        }
        let given = member::GIVES_QKEY.is_set(mad).then(|| member::QKEY.get32(mad));
        let existing =
            self.groups.get(&gid).map(|group| group.qkey).or((gid == BROADCAST).then_some(BROADCAST_QKEY));
        let qkey = existing.or(given).ok_or(TOO_FEW_COMPONENTS)?;
        // opensm keeps this signature, in link-local scope, for the groups that it names itself.
        if given.is_some_and(|given| given != qkey) || gid >> 96 == 0xff12_a01b {
            return Err(INVALID);
        }
        let group = self.groups.entry(gid).or_insert_with(|| {
            self.created = (self.created + 1) % (u16::MAX - FIRST_MULTICAST_LID);
            Group { lid: FIRST_MULTICAST_LID + self.created, qkey, members: BTreeSet::new() }
        });
        group.members.insert(who);
        member::QKEY.set(mad, qkey);
        member::LID.set(mad, group.lid);
        member::MTU.set(mad, MTU_2048);
        member::RATE.set(mad, RATE_10_GBPS);
        Ok(())
    }
}

fn find_path(mad: &mut [u8], ports: &[&Port]) -> Result<(), u16> {
    // iPXE names no partition.
    let pkey = if path::GIVES_PKEY.is_set(mad) { path::PKEY.get(mad) as u16 } else { DEFAULT_PKEY };
    path::PKEY.set(mad, pkey);
    for (gid, lid) in [(path::SOURCE, path::SOURCE_LID), (path::DESTINATION, path::DESTINATION_LID)] {
        let is_it = |port: &&&Port| {
            port.state == State::Active
                && port.owns_gid(gid.bytes(mad))
                && (0..PKEYS).any(|index| port.admits(index, pkey))
        };
        let port = ports.iter().find(is_it).ok_or(NO_RECORDS)?;
        lid.set(mad, port.lid(0));
    }
    [(path::MTU, MTU_2048), (path::RATE, RATE_10_GBPS), (path::PACKET_LIFE, PACKET_LIFE)]
        .into_iter()
        .for_each(|(field, value)| field.set(mad, value));
    Ok(())
}
