//! What one process holds of the card. The owner's own process has one, and so has each client.

use std::any::Any;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, Weak};

use super::hca::COUNTED;
use super::resource::{Name, Resource};
use super::{
    Counts, Grant, Handle, Hca, Kind, Membership, Memory, Owner, RoceTables, Spec, check, check_group,
};
use crate::addresses::{Gid, Mac, RoceAddress};
use crate::cmd::{Command, Commands};
use crate::dma::PAGE;
use crate::eq::{Holder, OWNER_SESSION};
use crate::error::{Error, Result};
use crate::event::{Listeners, PortChanges};
use crate::fw::ClockReading;
use crate::icm::{MttPlace, Number};
use crate::platform::EventCounter;
use crate::sync::lock;

#[derive(Default)]
struct Holds {
    objects: BTreeMap<Handle, Arc<Resource>>,
    /// Of objects that have been destroyed.
    numbers: BTreeMap<Handle, (Kind, Number)>,
    /// The card would not let go of something.
    has_stuck_object: bool,
}

pub(crate) struct Session {
    id: u64,
    holds: Mutex<Holds>,
    hca: Arc<Hca>,
}

impl Session {
    pub(crate) fn of_owner(hca: &Arc<Hca>, listeners: Arc<Listeners>) -> Self {
        Self::new(hca, OWNER_SESSION, listeners)
    }

    pub(crate) fn of_client(hca: &Arc<Hca>, listeners: Arc<Listeners>) -> Self {
        Self::new(hca, hca.new_id(), listeners)
    }

    fn new(hca: &Arc<Hca>, id: u64, listeners: Arc<Listeners>) -> Self {
        hca.events.drained(|dispatch| dispatch.add_session(id, listeners));
        Self { id, holds: Mutex::default(), hca: hca.clone() }
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    fn is_client(&self) -> bool {
        self.id != OWNER_SESSION
    }

    /// How many objects it holds, with those of which only the number is left.
    pub(crate) fn object_count(&self) -> usize {
        let holds = lock(&self.holds);
        holds.objects.len() + holds.numbers.len()
    }

    /// Ends every hold: first on QPs, so that nothing runs while the rest goes. Says whether the card has let go of
    /// all the process's memory.
    pub(crate) fn destroy_all(&self) -> bool {
        let mut all: Vec<_> =
            lock(&self.holds).objects.iter().map(|(&handle, object)| (object.kind, handle)).collect();
        all.sort();
        all.into_iter().for_each(|(_, handle)| drop(self.destroy(handle, false)));
        let holds = std::mem::take(&mut *lock(&self.holds));
        holds.objects.is_empty() && !holds.has_stuck_object
    }

    /// [`Owner::watch_cq`], with the caller's counter.
    pub(crate) fn watch_cq_with(&self, cq: Handle, counter: Arc<dyn EventCounter>) -> Result<()> {
        let cqn = self.find_kind(cq, Kind::Cq)?.value;
        self.hca.events.drained(|dispatch| dispatch.watch_cq(cqn, counter))
    }

    fn find(&self, handle: Handle) -> Result<Arc<Resource>> {
        let unknown = || Error::NotFound(format!("this process holds no object by the handle {}", handle.0));
        lock(&self.holds).objects.get(&handle).cloned().ok_or_else(unknown)
    }

    fn find_kind(&self, handle: Handle, kind: Kind) -> Result<Arc<Resource>> {
        let wrong = || Error::Invalid(format!("the handle {} is not that of a {kind:?}", handle.0));
        Some(self.find(handle)?).filter(|object| object.kind == kind).ok_or_else(wrong)
    }

    fn take_number(&self, handle: Handle, kind: Kind) -> Result<Number> {
        let found =
            lock(&self.holds).numbers.extract_if(handle..=handle, |_, (kept, _)| *kept == kind).next();
        let unknown =
            || Error::NotFound(format!("this process keeps no {kind:?}'s number by the handle {}", handle.0));
        found.map(|(_, (_, number))| number).ok_or_else(unknown)
    }

    fn holder(&self, handle: Handle, object: &Resource) -> Option<Holder> {
        object.subject().map(|subject| (subject, object.value, self.id, handle.0))
    }

    fn hold(&self, object: Arc<Resource>) -> Grant {
        let handle = Handle(self.hca.new_id());
        self.hca.events.drained(|dispatch| dispatch.holders.extend(self.holder(handle, &object)));
        let grant = object.grant(handle);
        lock(&self.holds).objects.insert(handle, object);
        grant
    }

    fn refuse_client(&self, port: u8) -> Result<()> {
        let problem =
            "belongs to the card's owner, so a client cannot change its addresses; give them to the owner";
        if self.is_client() { Err(Error::Port { port, problem: problem.into() }) } else { Ok(()) }
    }
}

impl Owner for Session {
    fn create(&self, spec: &Spec) -> Result<Grant> {
        let parents = spec.parents.iter().map(|&handle| self.find(handle)).collect::<Result<Vec<_>>>()?;
        if self.is_client() {
            check::spec(spec, &parents.iter().map(|parent| parent.kind).collect::<Vec<_>>())?;
        }
        let number = spec.succeeds.map(|handle| self.take_number(handle, spec.kind)).transpose()?;
        let object = Arc::new(Resource::new(&self.hca, spec, parents, number, self.is_client())?);
        if object.kind == Kind::Qp && object.can_outlive_holder {
            object.set_name(Name::Target(object.value), None)?;
            lock(&self.hca.shared).insert(Name::Target(object.value), Arc::downgrade(&object));
        }
        Ok(self.hold(object))
    }

    fn command(
        &self,
        handle: Option<Handle>,
        command: Command,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<u64> {
        let object = handle.map(|handle| self.find(handle)).transpose()?;
        match &object {
            _ if !self.is_client() => {}
            Some(object) => check::command(object, command, input, output, &self.hca.caps)?,
            None => check::query(command, input, output, &self.hca.caps)?,
        }
        match object {
            Some(object) => object.command(command, input, output),
            None => self.hca.firmware.execute(command, input, output),
        }
    }

    fn destroy(&self, handle: Handle, keep_number: bool) -> Result<()> {
        let object = self.find(handle)?;
        // One count is the table's, and one is ours.
        if !object.can_outlive_holder && Arc::strong_count(&object) > 2 {
            return Err(Error::Invalid(format!("{:?} {:#x} is still in use", object.kind, object.value)));
        }
        let (kind, holder) = (object.kind, self.holder(handle, &object));
        lock(&self.holds).objects.remove(&handle);
        let outcome = Arc::into_inner(object).map_or(Ok(None), |mut last| last.destroy());
        self.hca.events.drained(|dispatch| holder.map(|holder| dispatch.holders.remove(&holder)));
        let mut holds = lock(&self.holds);
        let number = outcome.inspect_err(|_| holds.has_stuck_object = true)?;
        holds.numbers.extend(number.filter(|_| keep_number).map(|number| (handle, (kind, number))));
        Ok(())
    }

    fn free_number(&self, handle: Handle, last_key_tag: Option<u8>) {
        if let (Some((Kind::Mw | Kind::Mpt, number)), Some(tag)) =
            (lock(&self.holds).numbers.remove(&handle), last_key_tag)
        {
            number.set_last_tag(tag);
        }
    }

    fn keep(&self, memory: Box<dyn Any + Send>) {
        self.hca.firmware.keep(memory);
    }

    fn add_ring(&self, cq: Handle, memory: Memory) -> Result<MttPlace> {
        check::memory(memory)?;
        let cq = Some(self.find_kind(cq, Kind::Cq)?).filter(|cq| !cq.can_outlive_holder);
        cq.ok_or_else(|| Error::Invalid("an XRC domain's CQ keeps its ring".into()))?.add_ring(memory)
    }

    fn watch_cq(&self, cq: Handle) -> Result<Arc<dyn EventCounter>> {
        let counter = self.hca.firmware.platform.event_counter()?;
        self.watch_cq_with(cq, counter.clone()).map(|()| counter)
    }

    fn qp_state(&self, qp: Handle) -> Result<u8> {
        Ok(self.find_kind(qp, Kind::Qp)?.qp_state())
    }

    fn take_back(&self, handle: Handle) -> Result<()> {
        self.find_kind(handle, Kind::Qp).or_else(|_| self.find_kind(handle, Kind::Mpt))?.reset()
    }

    fn set_membership(&self, qp: Handle, group: Gid, membership: Membership) -> Result<()> {
        if self.is_client() {
            check_group(group)?;
        }
        self.find_kind(qp, Kind::Qp)?.set_membership(group, membership)
    }

    fn open_xrcd(&self, file: BorrowedFd<'_>, new: Option<Handle>) -> Result<Option<Grant>> {
        let examine =
            || file.try_clone_to_owned().map(File::from).and_then(|file| Ok((file.metadata()?, file)));
        let (metadata, file) = examine().map_err(Error::io("examining the XRC domain's file"))?;
        let name = Name::Inode(metadata.dev(), metadata.ino());
        let new = new.map(|handle| self.find_kind(handle, Kind::Xrcd)).transpose()?;
        let mut shared = lock(&self.hca.shared);
        let mut found = shared.get(&name).and_then(Weak::upgrade);
        if let (None, Some(new)) = (&found, &new) {
            new.set_name(name, Some(file))?;
            shared.insert(name, Arc::downgrade(found.insert(new.clone())));
        }
        drop(shared);
        Ok(found.map(|domain| self.hold(domain)))
    }

    fn open_target(&self, xrcd: Handle, qpn: u32) -> Result<Grant> {
        let xrcd = self.find_kind(xrcd, Kind::Xrcd)?.value;
        let found = lock(&self.hca.shared).get(&Name::Target(qpn)).and_then(Weak::upgrade);
        let absent =
            || Error::NotFound(format!("XRC domain {xrcd} has no target with the number {qpn:#08x}"));
        found.filter(|qp| qp.descends_from(Kind::Xrcd, xrcd)).map(|qp| self.hold(qp)).ok_or_else(absent)
    }

    fn roce_tables(&self, port: u8) -> Result<RoceTables> {
        self.hca.roce_tables(port)
    }

    fn add_gid(&self, port: u8, address: RoceAddress) -> Result<u8> {
        match self.hca.roce_tables(port)?.gid_index(address) {
            Some(index) => Ok(index),
            None => self
                .refuse_client(port)
                .and_then(|()| self.hca.add_gid(port, address))
                .and_then(|index| self.hca.resolver(port)?.follow_addresses(port).map(|()| index)),
        }
    }

    fn remove_gid(&self, port: u8, index: u8) -> Result<()> {
        self.refuse_client(port).and_then(|()| self.hca.remove_gid(port, index))?;
        self.hca.resolver(port)?.follow_addresses(port)
    }

    fn neighbour(&self, port: u8, source_index: u8, gid: Gid) -> Result<Option<Mac>> {
        self.hca.resolver(port)?.neighbour(port, source_index, gid)
    }

    fn fetch_events(&self) {
        self.hca.events.drained(|_| ());
    }

    fn check_health(&self) -> Result<()> {
        self.hca.firmware.catas.check()
    }

    /// The owner's are the whole card's.
    fn counts(&self) -> Result<Counts> {
        let own = |counted: Kind| {
            let Holds { objects, numbers, .. } = &*lock(&self.holds);
            let kinds =
                objects.values().map(|object| object.kind).chain(numbers.values().map(|&(kind, _)| kind));
            kinds.filter(|&kind| kind == counted || (kind, counted) == (Kind::Mw, Kind::Mpt)).count() as u32
        };
        if !self.is_client() {
            return Ok(self.hca.counts(self.hca.numbers_in_use()));
        }
        let is_idle = |object: &&Arc<Resource>| object.can_outlive_holder && object.subject().is_some();
        let idle_bytes = (lock(&self.holds).objects.values().filter(is_idle).count() * PAGE) as u64;
        Ok(Counts { table_bytes: 0, idle_bytes, ..self.hca.counts(COUNTED.map(own)) })
    }

    fn clock(&self) -> Result<ClockReading> {
        match self.hca.caps.timestamps {
            true => self.hca.clock.read(&self.hca.firmware),
            false => Err(Error::Unsupported("this card has no clock that software can read".into())),
        }
    }

    fn port_changes(&self, port: u8) -> Result<PortChanges> {
        Ok(self.hca.events.drained(|dispatch| dispatch.port_changes.get(&port).copied().unwrap_or_default()))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.destroy_all();
        self.hca.events.drained(|dispatch| dispatch.sessions.remove(&self.id));
    }
}
