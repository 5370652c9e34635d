//! Requests with their retries, and the groups that must stay joined.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use mlx4_vfio::{Event, EventStream, Gid, Mad, MadHeader, Port, PortState};

use super::DEFAULT_PKEY;
use super::records::{GroupRecord, Join, Role};
use crate::error::{Error, Result};
use crate::service::{Context, Protocol};
use crate::wire::{self, Bytes};

const ATTEMPTS: u8 = 5;
const RESPONSE_TIME: Duration = Duration::from_secs(1);
pub(super) const PATIENCE: Duration = RESPONSE_TIME.saturating_mul(ATTEMPTS as u32);
/// A join that fails is tried again, ever less often up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
const MOST_REQUESTS: usize = 1024;
const MOST_GROUPS: usize = 512;
const IS_RESPONSE: u8 = 0x80;
const BUSY: u16 = 1;

#[derive(Clone, Copy)]
pub(super) enum Failure {
    Silence,
    Status(u16),
    Nonsense,
}

impl Failure {
    pub(super) fn about(self, request: String) -> Error {
        match self {
            Self::Status(status) => Error::Refused { request, status },
            Self::Nonsense => {
                Error::Invalid(format!("the subnet administrator's answer to {request} makes no sense"))
            }
            Self::Silence => Error::Timeout {
                waiting_for: request,
                after: PATIENCE,
                hint: "check that the port is ACTIVE, and that a subnet manager runs",
            },
        }
    }
}

struct Request {
    bytes: Bytes,
    attempts: u8,
    due: Instant,
    outcome: Option<Result<Bytes, Failure>>,
    /// Whether anyone will collect the outcome.
    is_awaited: bool,
}

pub(super) type GroupKey = (Gid, Role);

pub(super) struct Group {
    join: Join,
    users: u32,
    /// As last granted. It stays in use while the join is renewed.
    pub(super) record: Option<GroupRecord>,
    pub(super) failure: Option<Failure>,
    request: Option<u64>,
    renew_at: Option<Instant>,
    pause: Duration,
}

pub(super) struct Client {
    port: Port,
    events: EventStream,
    /// An empty datagram for the administrator, and our own GID. Both are looked up again after any change.
    addresses: Option<(Mad, Gid)>,
    next_transaction: u64,
    requests: HashMap<u64, Request>,
    pub(super) groups: HashMap<GroupKey, Group>,
    pub(super) epoch: u64,
}

impl Client {
    pub(super) fn new(port: Port, events: EventStream) -> Self {
        let (requests, groups) = Default::default();
        Self {
            port,
            events,
            addresses: None,
            next_transaction: fastrand::u64(..),
            requests,
            groups,
            epoch: 0,
        }
    }

    fn addresses(&mut self) -> Result<&(Mad, Gid)> {
        let known = self.addresses.take().map_or_else(|| look_up(&self.port), Ok)?;
        Ok(self.addresses.insert(known))
    }

    /// `build` gets the port's GID.
    pub(super) fn ask(&mut self, now: Instant, build: impl FnOnce(Gid) -> Bytes) -> Result<u64> {
        if self.requests.len() >= MOST_REQUESTS {
            return Err(Error::Invalid(format!(
                "{MOST_REQUESTS} requests already wait for the subnet administrator"
            )));
        }
        let mut bytes = build(self.addresses()?.1);
        self.next_transaction = self.next_transaction.wrapping_add(1);
        wire::edit_header(&mut bytes, |header| header.transaction = self.next_transaction);
        self.requests.insert(
            self.next_transaction,
            Request { bytes, attempts: 0, due: now, outcome: None, is_awaited: true },
        );
        Ok(self.next_transaction)
    }

    pub(super) fn outcome(&self, transaction: u64) -> Option<Result<Bytes, Failure>> {
        self.requests.get(&transaction)?.outcome
    }

    pub(super) fn forget(&mut self, transaction: u64) {
        self.requests.remove(&transaction);
    }

    pub(super) fn join(&mut self, now: Instant, join: Join) -> Result<GroupKey> {
        let key = (join.gid, join.role);
        if !join.gid.is_multicast() {
            return Err(Error::Invalid(format!("{} is not a multicast GID", join.gid)));
        } else if self.groups.len() >= MOST_GROUPS && !self.groups.contains_key(&key) {
            return Err(Error::Invalid(format!("the port is already in {MOST_GROUPS} groups")));
        }
        // A repetition of an earlier leave must not undo this.
        if let Some((_, port)) = self.addresses {
            self.requests.retain(|_, request| {
                request.bytes[MadHeader::BYTES..] != join.farewell(port)[MadHeader::BYTES..]
            });
        }
        let new = Group {
            join,
            users: 0,
            record: None,
            failure: None,
            request: None,
            renew_at: Some(now),
            pause: RESPONSE_TIME,
        };
        self.groups.entry(key).or_insert(new).users += 1;
        Ok(key)
    }

    pub(super) fn leave(&mut self, now: Instant, key: GroupKey) {
        self.groups.entry(key).and_modify(|group| group.users -= 1);
        let unused: Vec<_> = self.groups.extract_if(|_, group| group.users == 0).collect();
        for (_, Group { join, request, .. }) in unused {
            request.into_iter().for_each(|transaction| self.forget(transaction));
            if let Ok(transaction) = self.ask(now, |port| join.farewell(port)) {
                self.requests.entry(transaction).and_modify(|request| request.is_awaited = false);
            }
        }
    }

    /// A manager that has restarted, or seen the link go, has forgotten the port's groups.
    fn follow_events(&mut self, now: Instant) {
        while let Some(event) = self.events.next_event() {
            let concerns_us = match event {
                Event::PortActive(port) | Event::PortDown(port) | Event::PortChanged(port) => {
                    port == self.port.number()
                }
                other => matches!(other, Event::Lost(_)),
            };
            if concerns_us {
                (self.addresses, self.epoch) = (None, self.epoch + 1);
                for group in self.groups.values_mut() {
                    group.request.take().map(|transaction| self.requests.remove(&transaction));
                    (group.renew_at, group.pause) = (Some(now), RESPONSE_TIME);
                }
            }
        }
    }

    fn tend(&mut self, group: &mut Group, now: Instant) {
        let outcome = match group.request {
            Some(transaction) => self.outcome(transaction),
            None if group.renew_at.take_if(|due| *due <= now).is_some() => {
                group.request = self.ask(now, |port| group.join.request(port)).ok();
                group.request.is_none().then_some(Err(Failure::Silence))
            }
            None => None,
        };
        let Some(outcome) = outcome else { return };
        group.request.take().into_iter().for_each(|transaction| self.forget(transaction));
        let record = |bytes| {
            GroupRecord::parse(&bytes).filter(|record| record.gid == group.join.gid).ok_or(Failure::Nonsense)
        };
        match outcome.and_then(record) {
            Ok(record) => (group.record, group.failure) = (Some(record), None),
            Err(failure) => {
                (group.failure, group.renew_at) = (Some(failure), Some(now + group.pause));
                group.pause = LONGEST_PAUSE.min(2 * group.pause);
            }
        }
    }
}

fn look_up(port: &Port) -> Result<(Mad, Gid)> {
    let info = port.query()?;
    let lid = if info.state == PortState::Active { info.manager_lid } else { 0 };
    let mad = Mad::to(lid, wire::header(super::records::CLASS, 0, 0, 0));
    let pkey_index = port.find_pkey(DEFAULT_PKEY).unwrap_or(0);
    Ok((mad.service_level(info.manager_service_level).pkey_index(pkey_index), port.gid(0)?))
}

impl Protocol for Client {
    fn receive(&mut self, _: &mut Context, Mad { bytes, lid, .. }: &Mad) {
        let MadHeader { method, status, transaction, attribute, .. } = MadHeader::of(bytes);
        let Some(request) = self.requests.get_mut(&transaction) else { return };
        let answers = self.addresses.as_ref().is_some_and(|(manager, _)| manager.lid == *lid)
            && method & IS_RESPONSE != 0
            && attribute == MadHeader::of(&request.bytes).attribute;
        if answers && status & BUSY == 0 {
            request.outcome.get_or_insert(if status == 0 {
                Ok(*bytes)
            } else {
                Err(Failure::Status(status))
            });
        }
    }

    fn tick(&mut self, context: &mut Context) {
        let now = context.now;
        self.follow_events(now);
        let mut groups = std::mem::take(&mut self.groups);
        groups.values_mut().for_each(|group| self.tend(group, now));
        self.groups = groups;

        let is_due = |request: &Request| request.outcome.is_none() && request.due <= now;
        if self.requests.values().any(|request| is_due(request) && request.attempts > 0) {
            // The manager may have moved.
            self.addresses = None;
        }
        let manager = self
            .requests
            .values()
            .any(is_due)
            .then(|| self.addresses().ok().map(|(mad, _)| mad.clone()))
            .flatten();
        for request in self.requests.values_mut().filter(|request| is_due(request)) {
            if request.attempts == ATTEMPTS {
                request.outcome = Some(Err(Failure::Silence));
                continue;
            }
            (request.attempts, request.due) = (request.attempts + 1, now + RESPONSE_TIME);
            manager
                .iter()
                .filter(|manager| manager.lid != 0)
                .for_each(|manager| context.send(manager.reply(request.bytes)));
        }
        self.requests.retain(|_, request| request.is_awaited || request.outcome.is_none());
    }
}
