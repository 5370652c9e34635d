//! The owner's side of one client: its requests, and the clean-up when it has gone.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::Serialize;

use super::lender::{self, Window};
use super::protocol::{MAX_EVENTS, Request, Welcome};
use super::socket::{Packet, Socket};
use super::wire_error::WireError;
use crate::agent::{Agent, Management, unmanaged};
use crate::dma::PAGE;
use crate::error::{Error, Result, check_range};
use crate::event::{Event, EventStream, Listeners};
use crate::fw::Identity;
use crate::owner::{Handle, Hca, Memory, Owner, Session};
use crate::platform::linux::EventFd;

/// What an owner has to offer.
pub(crate) struct Offer {
    pub(crate) agent: Option<Arc<Agent>>,
    pub(crate) hca: Arc<Hca>,
    pub(crate) identity: Identity,
    pub(crate) device: String,
    pub(crate) is_model: bool,
}

/// What [`status`](super::status) reads while the client's thread works.
pub(super) struct Holdings {
    pub(super) session: Session,
    pub(super) pinned_bytes: AtomicU64,
}

pub(super) struct Client<'a> {
    offer: &'a Offer,
    socket: &'a Socket,
    pub(super) holdings: Arc<Holdings>,
    events: EventStream,
    /// By bus address.
    windows: BTreeMap<u64, Arc<Window>>,
    /// The windows that each object's MTTs point into. They stay mapped for as long as it lives.
    in_use: BTreeMap<Handle, Vec<Arc<Window>>>,
}

impl<'a> Client<'a> {
    /// With its welcome, and the descriptors for that.
    pub(super) fn new(offer: &'a Offer, socket: &'a Socket) -> Result<(Self, Welcome, Vec<OwnedFd>)> {
        let (hca, counter) = (&offer.hca, Arc::new(EventFd::new()?));
        hca.firmware.catas.failure.check()?;
        let (card, (access, mut descriptors)) = (hca.info(), lender::access(hca)?);
        descriptors.insert(0, counter.0.try_clone().map_err(Error::io("duplicating an eventfd"))?);
        let listeners = Listeners::new(card.event_burst);
        let events = listeners.stream(counter);
        let holdings =
            Arc::new(Holdings { session: Session::of_client(hca, listeners), pinned_bytes: 0.into() });
        let (identity, has_virtual_clock) = (offer.identity.clone(), lender::has_virtual_clock(hca));
        let client =
            Self { offer, socket, holdings, events, windows: BTreeMap::new(), in_use: BTreeMap::new() };
        Ok((client, Welcome { card, identity, access, has_virtual_clock }, descriptors))
    }

    /// Until the connection ends, or the client stops reading its answers.
    pub(super) fn serve(&mut self) -> io::Error {
        let mut packet = Packet::default();
        loop {
            let outcome = self.socket.receive(&mut packet).and_then(|()| match packet.decode() {
                Ok(request) => self.answer(request, packet.descriptors.pop()),
                Err(error) => {
                    self.reply::<()>(Err(Error::Invalid(format!("the owner cannot read a request: {error}"))))
                }
            });
            if let Err(error) = outcome {
                return error;
            }
        }
    }

    fn reply<T: Serialize>(&self, outcome: Result<T>) -> io::Result<()> {
        self.socket.send(&outcome.map_err(WireError::from), &[])
    }

    /// Gives a new counter to `register`, and if that takes it, to the client too.
    fn reply_with_counter(&self, register: impl FnOnce(Arc<EventFd>) -> Result<()>) -> io::Result<()> {
        match EventFd::new().map(Arc::new).and_then(|counter| register(counter.clone()).map(|()| counter)) {
            Ok(counter) => self.socket.send(&Ok::<(), WireError>(()), &[counter.as_fd()]),
            Err(error) => self.reply::<()>(Err(error)),
        }
    }

    fn answer(&mut self, request: Request, descriptor: Option<OwnedFd>) -> io::Result<()> {
        let (holdings, hca) = (self.holdings.clone(), &self.offer.hca);
        let (session, id) = (&holdings.session, holdings.session.id());
        let file = descriptor.ok_or_else(|| {
            Error::Invalid("a request lacks its descriptor, or the owner has no room for one".into())
        });
        let agent = || self.offer.agent.as_ref().ok_or_else(unmanaged);
        match request {
            Request::Create(spec) => {
                let created =
                    self.window_of(spec.memory).and_then(|window| Ok((session.create(&spec)?, window)));
                let grant = created.map(|(grant, window)| (self.use_window(grant.handle, window), grant).1);
                self.reply(grant)
            }
            Request::AddRing(cq, memory) => {
                let added =
                    self.window_of(memory).and_then(|window| Ok((session.add_ring(cq, memory)?, window)));
                let place = added.map(|(place, window)| (self.use_window(cq, window), place).1);
                self.reply(place)
            }
            Request::Command { handle, command, input, output_len } => self.reply((|| {
                let mut output = vec![0; output_len.into()];
                check_range("an op modifier", command.op_modifier, 0..=0xf)?;
                check_range("a mailbox's size in bytes", input.len().max(output.len()), 0..=PAGE)?;
                Ok((session.command(handle, command, &input, &mut output)?, output))
            })()),
            Request::Destroy { handle, keep_number } => {
                let outcome =
                    session.destroy(handle, keep_number).map(|()| drop(self.in_use.remove(&handle)));
                self.reply(outcome)
            }
            Request::FreeNumber { handle, last_key_tag } => {
                session.free_number(handle, last_key_tag);
                self.reply(Ok(()))
            }
            Request::WatchCq(cq) => self.reply_with_counter(|counter| session.watch_cq_with(cq, counter)),
            Request::QpState(qp) => self.reply(session.qp_state(qp)),
            Request::TakeBack(handle) => self.reply(session.take_back(handle)),
            Request::SetMembership { qp, group, membership } => {
                self.reply(session.set_membership(qp, group, membership))
            }
            Request::OpenXrcd { new } => {
                self.reply(file.and_then(|file| session.open_xrcd(file.as_fd(), new)))
            }
            Request::OpenTarget { xrcd, qpn } => self.reply(session.open_target(xrcd, qpn)),
            Request::RoceTables { port } => self.reply(session.roce_tables(port)),
            Request::AddGid { port, address } => self.reply(session.add_gid(port, address)),
            Request::RemoveGid { port, index } => self.reply(session.remove_gid(port, index)),
            Request::Neighbour { port, source_index, gid } => {
                self.reply(session.neighbour(port, source_index, gid))
            }
            Request::TakeEvents => {
                session.fetch_events();
                let events: Vec<Event> =
                    std::iter::from_fn(|| self.events.next_event()).take(MAX_EVENTS).collect();
                self.reply(Ok(events))
            }
            Request::CheckHealth => self.reply(session.check_health()),
            Request::Counts => self.reply(session.counts()),
            Request::Clock => self.reply(session.clock()),
            Request::PortChanges { port } => self.reply(session.port_changes(port)),
            Request::AllocateIova { len, skew } => {
                let iova = self.open_window(len, skew);
                self.reply(iova)
            }
            Request::FreeIova { iova } => {
                self.windows
                    .remove(&iova)
                    .inspect(|window| _ = holdings.pinned_bytes.fetch_sub(window.len(), Relaxed));
                self.reply(Ok(()))
            }
            Request::OpenClass { port, class } => {
                self.reply_with_counter(|counter| agent()?.open_for(id, port, class, counter))
            }
            Request::SendMad { port, mad } => self.reply(agent().and_then(|agent| agent.send(port, &mad))),
            Request::TakeMad { port, class } => {
                self.reply(agent().map(|agent| agent.take_for(id, port, class)))
            }
            Request::ClaimService { port, service, is_wanted } => {
                self.reply(agent().and_then(|agent| agent.claim_for(id, port, service, is_wanted)))
            }
            Request::CloseClass { port, class } => {
                self.reply(agent().map(|agent| agent.close_for(id, port, class)))
            }
            Request::Map { iova, address } => {
                self.reply(file.and_then(|file| self.window_at(iova)?.map(file.into(), address)))
            }
            Request::Unmap { iova } => self.reply(self.window_at(iova).and_then(|window| window.unmap())),
            Request::Doorbell { part, offset, bytes } => {
                lender::ring_doorbell(hca, part, offset, &bytes);
                Ok(())
            }
            Request::Sleep(time) => {
                if lender::has_virtual_clock(hca) {
                    hca.firmware.platform.sleep(time.min(Duration::from_secs(3600)));
                }
                self.reply(Ok(hca.firmware.platform.now()))
            }
        }
    }

    fn open_window(&mut self, len: u64, skew: u64) -> Result<u64> {
        /// As many mappings as VFIO allows all processes together.
        const MOST: usize = 65535;
        if self.windows.len() >= MOST {
            return Err(Error::Exhausted { what: "DMA mappings", fix: "use fewer large regions" });
        }
        let window = Window::new(&self.offer.hca, len, skew)?;
        self.holdings.pinned_bytes.fetch_add(len, Relaxed);
        Ok(*self.windows.entry(window.range.start).insert_entry(Arc::new(window)).key())
    }

    fn window_at(&self, iova: u64) -> Result<&Arc<Window>> {
        let found = self.windows.range(..=iova).next_back().map(|(_, window)| window);
        let foreign = || Error::Invalid(format!("the bus address {iova:#x} is not this client's"));
        found.filter(|window| window.range.contains(&iova)).ok_or_else(foreign)
    }

    /// The one that holds all of `memory`, if that is the client's.
    fn window_of(&self, memory: Memory) -> Result<Option<Arc<Window>>> {
        let Memory::Pages { iova, len, .. } = memory else { return Ok(None) };
        let window = self.window_at(iova)?;
        check_range("the bytes of an object's memory", len, 1..=window.range.end - iova)
            .map(|_| Some(window.clone()))
    }

    fn use_window(&mut self, handle: Handle, window: Option<Arc<Window>>) {
        // A CQ has at most three rings, and those are its last.
        let windows = self.in_use.entry(handle).or_default();
        windows.extend(window);
        windows.drain(..windows.len().saturating_sub(3));
    }
}

impl Drop for Client<'_> {
    /// The card lets go first. Were the memory unmapped under a running QP, the IOMMU's fault could stop the whole card.
    fn drop(&mut self) {
        self.offer.agent.iter().for_each(|agent| agent.close_all_for(self.holdings.session.id()));
        let has_let_go = self.holdings.session.destroy_all();
        let windows = std::mem::take(&mut self.windows)
            .into_values()
            .chain(std::mem::take(&mut self.in_use).into_values().flatten());
        // A card that has failed has lost the bus.
        let must_stay = !has_let_go && !self.offer.hca.firmware.catas.failure.is_stopped();
        windows.filter_map(Arc::into_inner).filter(|_| must_stay).for_each(Window::abandon);
    }
}

/// For [`Socket::send`].
pub(super) fn borrow_all(descriptors: &[OwnedFd]) -> Vec<BorrowedFd<'_>> {
    descriptors.iter().map(AsFd::as_fd).collect()
}
