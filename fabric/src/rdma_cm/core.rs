//! Every program's ids, ports and waiting events.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use rustix::io::Errno;

use super::abi::{AhAttr, Event, event};
use super::id::{Id, Stage};
use super::network::Network;
use crate::channel::{Outcome, require};
use crate::cm::sidr;
use crate::cm::table::Table;
use crate::sa::Membership;
use crate::service::Context;

/// Of all programs together.
const MOST_IDS: usize = 1 << 14;
/// A channel with this many starts no more searches, which are all that one id can do again and again.
const MOST_EVENTS: usize = 1 << 16;
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;

pub(super) enum Member {
    InfiniBand(Membership),
    /// The way to the group is all that it needs.
    Ethernet(AhAttr),
}

/// An id's membership of a multicast group.
pub(super) struct Group {
    pub(super) id: u32,
    pub(super) uid: u64,
    pub(super) membership: Member,
    pub(super) is_told: bool,
    pub(super) events_reported: u32,
}

pub(super) struct Waiting {
    /// Whose event it counts as. That of a request is its listener's, and names the new id.
    pub(super) owner: u32,
    pub(super) group: Option<u32>,
    pub(super) event: Event,
}

pub(super) struct Core {
    pub(super) ids: BTreeMap<u32, Id>,
    pub(super) groups: BTreeMap<u32, Group>,
    /// By channel.
    pub(super) events: HashMap<u64, VecDeque<Waiting>>,
    /// By service.
    ports: HashMap<u64, Vec<u32>>,
    pub(super) table: Table,
    pub(super) context: Context,
    pub(super) network: Network,
}

/// librdmacm keeps ids in an array of 65536, so numbers are used again.
pub(super) fn free_number<T>(taken: &BTreeMap<u32, T>) -> Outcome<u32> {
    require(taken.len() < MOST_IDS, Errno::NOMEM)?;
    let mut numbers = std::iter::repeat_with(|| fastrand::u16(..).into());
    numbers.find(|number| !taken.contains_key(number)).ok_or(Errno::NOMEM)
}

impl Core {
    pub(super) fn new(network: Network) -> Self {
        let (ids, groups, events, ports) = Default::default();
        Self { ids, groups, events, ports, table: Table::new(network.guid), context: Context::new(), network }
    }

    pub(super) fn add(&mut self, id: Id) -> Outcome<u32> {
        free_number(&self.ids).inspect(|&number| drop(self.ids.insert(number, id)))
    }

    pub(super) fn id(&mut self, number: u32) -> Outcome<&mut Id> {
        self.ids.get_mut(&number).ok_or(Errno::NOENT)
    }

    /// The ids that are bound to a service.
    pub(super) fn holders(&self, service: u64) -> impl Iterator<Item = (u32, &Id)> {
        let numbers = self.ports.get(&service).into_iter().flatten();
        numbers.filter_map(|&number| Some((number, self.ids.get(&number)?)))
    }

    /// Refuses an address that another id has. Those that `may_share` can, unless one of them listens.
    pub(super) fn check_port(&self, number: u32, address: SocketAddr, may_share: bool) -> Outcome {
        let id = self.ids.get(&number).ok_or(Errno::NOENT)?;
        for (_, other) in self.holders(id.service(address)).filter(|&(other, _)| other != number) {
            let Some(theirs) = other.source else { continue };
            let are_apart =
                id.has_one_family && other.has_one_family && theirs.is_ipv4() != address.is_ipv4();
            if !(are_apart || may_share && other.reuses_address) {
                require(
                    !theirs.ip().is_unspecified() && !address.ip().is_unspecified(),
                    Errno::ADDRNOTAVAIL,
                )?;
                require(theirs.ip() != address.ip(), Errno::ADDRINUSE)?;
            }
        }
        Ok(())
    }

    pub(super) fn bind(&mut self, number: u32, mut address: SocketAddr) -> Outcome {
        let id = self.ids.get(&number).ok_or(Errno::NOENT)?;
        require(matches!(id.stage, Stage::Idle), Errno::INVAL)?;
        require(address.ip().is_unspecified() || self.network.is_local(address.ip()), Errno::ADDRNOTAVAIL)?;
        if address.port() == 0 {
            // There are more of them than ids.
            let mut ports =
                std::iter::repeat_with(|| SocketAddr::new(address.ip(), fastrand::u16(EPHEMERAL_PORTS)));
            address =
                ports.find(|&free| !self.ports.contains_key(&id.service(free))).ok_or(Errno::ADDRNOTAVAIL)?;
        }
        self.check_port(number, address, id.reuses_address)?;
        self.ports.entry(id.service(address)).or_default().push(number);
        let names_card = self.network.names_card(address.ip());
        let id = self.id(number)?;
        id.has_one_family |= address.is_ipv4();
        (id.stage, id.source, id.holds_port, id.names_card) = (Stage::Bound, Some(address), true, names_card);
        Ok(())
    }

    pub(super) fn raise(&mut self, number: u32, event: Event) {
        if let Some(id) = self.ids.get(&number).filter(|id| id.uid != 0) {
            let event = Event { uid: id.uid, id: number, ..event };
            self.events.entry(id.channel).or_default().push_back(Waiting {
                owner: number,
                group: None,
                event,
            });
        }
    }

    pub(super) fn check_room(&self, channel: u64) -> Outcome {
        require(self.events.get(&channel).is_none_or(|events| events.len() < MOST_EVENTS), Errno::NOMEM)
    }

    pub(super) fn take_event(&mut self, channel: u64) -> Outcome<Event> {
        let Waiting { owner, group, event } =
            self.events.get_mut(&channel).and_then(VecDeque::pop_front).ok_or(Errno::AGAIN)?;
        if let Some(group) = group.and_then(|group| self.groups.get_mut(&group)) {
            group.events_reported += 1;
        }
        let id = self.id(owner)?;
        id.events_reported = id.events_reported.wrapping_add(1);
        if let (event::CONNECT_REQUEST, Stage::Listening { room }) = (event.kind, &mut id.stage) {
            *room += 1;
        }
        Ok(event)
    }

    /// Takes away the events of a channel that are `unwanted`.
    pub(super) fn withdraw(
        &mut self,
        channel: u64,
        unwanted: impl Fn(&Waiting) -> bool,
    ) -> VecDeque<Waiting> {
        let Some(events) = self.events.get_mut(&channel) else { return VecDeque::new() };
        let (withdrawn, kept) = events.drain(..).partition(unwanted);
        *events = kept;
        withdrawn
    }

    /// Disconnects or rejects, frees its port, and gives how many events the program has had.
    pub(super) fn destroy(&mut self, number: u32) -> u32 {
        let Some(id) = self.ids.remove(&number) else { return 0 };
        for Waiting { event, .. } in self.withdraw(id.channel, |waiting| waiting.owner == number) {
            if event.kind == event::CONNECT_REQUEST {
                self.destroy(event.id);
            }
        }
        self.groups.retain(|_, group| group.id != number);
        if let Some(service) = id.source.filter(|_| id.holds_port).map(|source| id.service(source)) {
            self.ports.entry(service).or_default().retain(|&other| other != number);
            if self.holders(service).next().is_none() {
                self.ports.remove(&service);
            }
            let has_listener =
                self.holders(service).any(|(_, other)| matches!(other.stage, Stage::Listening { .. }));
            if !has_listener && self.table.backlogs.remove(&service).is_some() {
                // It fails only with the card.
                drop(self.network.class.claim_service(service, false));
            }
        }
        match id.stage {
            Stage::Connection(exchange, _) => self.table.release(&mut self.context, exchange),
            Stage::Asked(mad, request) => {
                self.context.send(mad.reply(request.reply(sidr::status::REJECTED, 0, 0, &[])))
            }
            _ => {}
        }
        id.events_reported
    }

    /// The program has closed it, or has ended.
    pub(super) fn close(&mut self, channel: u64) {
        self.events.remove(&channel);
        let own = self.ids.iter().filter(|(_, id)| id.channel == channel).map(|(&number, _)| number);
        own.collect::<Vec<_>>().into_iter().for_each(|number| _ = self.destroy(number));
    }
}
