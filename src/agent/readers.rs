//! Who gets each management datagram that the firmware does not answer.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::mad::{CONNECTION_MANAGEMENT, Mad, MadHeader, SUBNET_ADMINISTRATION};
use crate::platform::EventCounter;

/// What waits for one reader. Its counter is not zero while anything does.
pub(super) struct Backlog<T> {
    waiting: VecDeque<T>,
    counter: Arc<dyn EventCounter>,
}

impl<T> Backlog<T> {
    /// Later ones are dropped, as on a busy link.
    const MOST: usize = 256;

    pub(super) fn new(counter: Arc<dyn EventCounter>) -> Self {
        Self { waiting: VecDeque::new(), counter }
    }

    pub(super) fn push(&mut self, item: T) {
        if self.waiting.len() < Self::MOST {
            self.waiting.push_back(item);
            self.counter.add(1);
        }
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        if self.waiting.len() <= 1 {
            self.counter.take();
        }
        self.waiting.pop_front()
    }
}

struct Reader {
    backlog: Backlog<Mad>,
    /// For a connection manager: those that it listens for.
    services: BTreeSet<u64>,
}

/// A port, a class and a session.
type Key = (u8, u8, u64);

fn all_of(port: u8, class: u8) -> RangeInclusive<Key> {
    (port, class, 0)..=(port, class, u64::MAX)
}

/// The service that a connection manager is asked for, by a REQ or a SIDR_REQ.
fn service_of(mad: &Mad) -> Option<u64> {
    const REQUESTS: [u16; 2] = [0x10, 0x17];
    let MadHeader { class, attribute, .. } = MadHeader::of(&mad.bytes);
    let service = mad.bytes[MadHeader::BYTES + 8..].first_chunk().copied().map(u64::from_be_bytes);
    service.filter(|_| class == CONNECTION_MANAGEMENT && REQUESTS.contains(&attribute))
}

#[derive(Default)]
pub(super) struct Readers(BTreeMap<Key, Reader>);

impl Readers {
    /// A class has one reader, but two can have one in each process. All of those get each answer, and know their own: by
    /// its transaction in subnet administration, and by its connection in connection management.
    pub(super) fn open(&mut self, key @ (port, class, _): Key, counter: Arc<dyn EventCounter>) -> Result<()> {
        let is_shared = matches!(class, SUBNET_ADMINISTRATION | CONNECTION_MANAGEMENT);
        if self.0.contains_key(&key) || !is_shared && self.has(port, class) {
            return Err(Error::Port {
                port,
                problem: format!("already has an owner for management class {class:#04x}"),
            });
        }
        self.0.insert(key, Reader { backlog: Backlog::new(counter), services: BTreeSet::new() });
        Ok(())
    }

    pub(super) fn has(&self, port: u8, class: u8) -> bool {
        self.0.range(all_of(port, class)).next().is_some()
    }

    fn listener(&self, port: u8, service: u64) -> Option<Key> {
        let mut managers = self.0.range(all_of(port, CONNECTION_MANAGEMENT));
        managers.find(|(_, reader)| reader.services.contains(&service)).map(|(&key, _)| key)
    }

    pub(super) fn claim(&mut self, (port, session): (u8, u64), service: u64, is_wanted: bool) -> Result<()> {
        const MOST_SERVICES: usize = 1 << 14;
        let (key, listener) = ((port, CONNECTION_MANAGEMENT, session), self.listener(port, service));
        let unopened = || Error::Invalid("only the connection manager's class has services".into());
        let services = &mut self.0.get_mut(&key).ok_or_else(unopened)?.services;
        if !is_wanted {
            services.remove(&service);
        } else if listener.is_some_and(|other| other != key) {
            return Err(Error::Port {
                port,
                problem: format!("already has a listener for service {service:#x}"),
            });
        } else if services.len() == MOST_SERVICES {
            return Err(Error::Exhausted { what: "services", fix: "a process can listen for 16,384" });
        } else {
            services.insert(service);
        }
        Ok(())
    }

    /// A request that nobody listens for goes to the first manager, which rejects it.
    pub(super) fn deliver(&mut self, port: u8, mad: &Mad) {
        let (all, service) = (all_of(port, mad.class()), service_of(mad));
        let chosen = service.and_then(|service| self.listener(port, service)).map_or(all, |key| key..=key);
        let most = if service.is_some() { 1 } else { usize::MAX };
        self.0.range_mut(chosen).take(most).for_each(|(_, reader)| reader.backlog.push(mad.clone()));
    }

    pub(super) fn take(&mut self, key: Key) -> Option<Mad> {
        self.0.get_mut(&key)?.backlog.pop()
    }

    pub(super) fn close(&mut self, is_closed: impl Fn(Key) -> bool) {
        self.0.retain(|&key, _| !is_closed(key));
    }
}
