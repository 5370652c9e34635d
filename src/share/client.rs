//! A client: the owner's seam over the socket, and the part of a platform that a client has.
#![allow(unsafe_code)]

use std::any::Any;
use std::fs::File;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use super::connection::{Connection, greet};
use super::protocol::{Access, Request, Welcome};
use crate::addresses::{Gid, Mac, RoceAddress};
use crate::agent::Management;
use crate::cmd::Command;
use crate::context::Context;
use crate::dma::{Dma, Iovas};
use crate::error::{Error, Result};
use crate::event::{EventStream, Listeners, PortChanges};
use crate::fw::{ClockReading, Identity};
use crate::icm::MttPlace;
use crate::mad::Mad;
use crate::owner::{Bar2, Counts, Grant, Handle, Membership, Memory, Owner, RoceTables, Spec};
use crate::platform::linux::{self, EventFd};
use crate::platform::vfio::Lent;
use crate::platform::{Bar, EventCounter, HostMemory, InterruptHandler, Platform, RemoteBar};
use crate::sync::lock;

pub(crate) fn attach(
    path: &Path,
    blueflame: Option<bool>,
) -> Result<(Context, EventStream, Identity, Arc<Connection>)> {
    let (socket, Welcome { card, identity, access, has_virtual_clock }, descriptors) = greet(path, false)?;
    let mut descriptors = descriptors.into_iter();
    let counter = expect_descriptor(descriptors.next())?;
    let (lent, relayed) = match access {
        Access::Vfio(extents) => (
            Some(Lent::new(expect_descriptor(descriptors.next())?, descriptors.by_ref().zip(extents))?),
            Vec::new(),
        ),
        Access::Relayed(lengths) => (None, lengths),
    };
    let connection = Arc::new(Connection::new(socket, lent, Listeners::new(card.event_burst)));
    let relay = |(part, len)| Bar::remote(RelayedBar { connection: connection.clone(), part }, len);
    let bars: Vec<_> = match (&connection.lent, descriptors.next(), &relayed[..]) {
        (Some(lent), ..) => lent.bars.clone(),
        (None, Some(file), &[boundary, ..]) => {
            let memory = linux::memory::of_file(file.into(), relayed.iter().sum::<u64>() as usize)?;
            <[_; 2]>::from(Bar::of_memory(memory.into()).split(boundary))
                .into_iter()
                .take(relayed.len())
                .collect()
        }
        _ => (0..).zip(relayed).map(relay).collect(),
    };
    // An owner without BlueFlame has said so.
    let blueflame = Some(blueflame.unwrap_or(bars.len() > 1));
    let platform = Arc::new(Attached { connection: connection.clone(), bars, has_virtual_clock });
    let bar2 = Bar2::map(&*platform, &card.caps, blueflame)?;

    let events = connection.listeners.stream(platform.event_counter()?);
    let listening = connection.clone();
    let thread =
        std::thread::Builder::new().name("mlx4-events".into()).spawn(move || listening.listen(&counter));
    let thread = Some(thread.map_err(Error::io("starting the event thread"))?);
    let context = Context {
        owner: Box::new(Remote { connection: connection.clone(), thread, kept: Mutex::default() }),
        is_client: true,
        card,
        dma: Dma::new(platform.clone(), connection.clone()),
        bar2,
        listeners: connection.listeners.clone(),
        failure: connection.failure.clone(),
        platform,
    };
    Ok((context, events, identity, connection))
}

/// The kernel drops those for which the receiver has no room.
fn expect_descriptor(descriptor: Option<OwnedFd>) -> Result<OwnedFd> {
    descriptor.ok_or_else(|| Error::host("this process has no descriptor left", "raise `ulimit -n`"))
}

impl Connection {
    fn call_for_counter(&self, request: &Request) -> Result<Arc<dyn EventCounter>> {
        let ((), counter) = self.exchange(request, &[])?;
        Ok(Arc::new(EventFd(expect_descriptor(counter)?)))
    }

    /// For giving something back. An owner that has gone has it back already.
    fn tell(&self, request: &Request) {
        drop(self.call::<()>(request));
    }
}

struct Remote {
    connection: Arc<Connection>,
    thread: Option<JoinHandle<()>>,
    /// Until the connection has ended.
    kept: Mutex<Vec<Box<dyn Any + Send>>>,
}

impl Drop for Remote {
    fn drop(&mut self) {
        drop(self.connection.leave());
        drop(self.thread.take().map(JoinHandle::join));
    }
}

impl Owner for Remote {
    fn create(&self, spec: &Spec) -> Result<Grant> {
        self.connection.call(&Request::Create(spec.clone()))
    }

    fn command(
        &self,
        handle: Option<Handle>,
        command: Command,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<u64> {
        let request =
            Request::Command { handle, command, input: input.into(), output_len: output.len() as u16 };
        let (out_param, mailbox): (_, Vec<u8>) = self.connection.call(&request)?;
        output.iter_mut().zip(mailbox).for_each(|(into, byte)| *into = byte);
        Ok(out_param)
    }

    fn destroy(&self, handle: Handle, keep_number: bool) -> Result<()> {
        self.connection.call(&Request::Destroy { handle, keep_number })
    }

    fn free_number(&self, handle: Handle, last_key_tag: Option<u8>) {
        self.connection.tell(&Request::FreeNumber { handle, last_key_tag });
    }

    fn keep(&self, memory: Box<dyn Any + Send>) {
        lock(&self.kept).push(memory);
    }

    fn add_ring(&self, cq: Handle, memory: Memory) -> Result<MttPlace> {
        self.connection.call(&Request::AddRing(cq, memory))
    }

    fn watch_cq(&self, cq: Handle) -> Result<Arc<dyn EventCounter>> {
        self.connection.call_for_counter(&Request::WatchCq(cq))
    }

    fn qp_state(&self, qp: Handle) -> Result<u8> {
        self.connection.call(&Request::QpState(qp))
    }

    fn take_back(&self, handle: Handle) -> Result<()> {
        self.connection.call(&Request::TakeBack(handle))
    }

    fn set_membership(&self, qp: Handle, group: Gid, membership: Membership) -> Result<()> {
        self.connection.call(&Request::SetMembership { qp, group, membership })
    }

    fn open_xrcd(&self, file: BorrowedFd<'_>, new: Option<Handle>) -> Result<Option<Grant>> {
        self.connection.exchange(&Request::OpenXrcd { new }, &[file]).map(|(grant, _)| grant)
    }

    fn open_target(&self, xrcd: Handle, qpn: u32) -> Result<Grant> {
        self.connection.call(&Request::OpenTarget { xrcd, qpn })
    }

    fn roce_tables(&self, port: u8) -> Result<RoceTables> {
        self.connection.call(&Request::RoceTables { port })
    }

    fn add_gid(&self, port: u8, address: RoceAddress) -> Result<u8> {
        self.connection.call(&Request::AddGid { port, address })
    }

    fn remove_gid(&self, port: u8, index: u8) -> Result<()> {
        self.connection.call(&Request::RemoveGid { port, index })
    }

    fn neighbour(&self, port: u8, source_index: u8, gid: Gid) -> Result<Option<Mac>> {
        self.connection.call(&Request::Neighbour { port, source_index, gid })
    }

    fn fetch_events(&self) {
        self.connection.fetch_events();
    }

    fn check_health(&self) -> Result<()> {
        self.connection.call(&Request::CheckHealth)
    }

    fn counts(&self) -> Result<Counts> {
        self.connection.call(&Request::Counts)
    }

    fn clock(&self) -> Result<ClockReading> {
        self.connection.call(&Request::Clock)
    }

    fn port_changes(&self, port: u8) -> Result<PortChanges> {
        self.connection.call(&Request::PortChanges { port })
    }
}

impl Iovas for Connection {
    fn allocate(&self, len: u64, skew: u64) -> Result<u64> {
        self.call(&Request::AllocateIova { len, skew })
    }

    fn free(&self, iova: u64, _len: u64) {
        self.tell(&Request::FreeIova { iova });
    }
}

impl Management for Connection {
    fn open(&self, port: u8, class: u8) -> Result<Arc<dyn EventCounter>> {
        self.call_for_counter(&Request::OpenClass { port, class })
    }

    fn send(&self, port: u8, mad: &Mad) -> Result<()> {
        self.call(&Request::SendMad { port, mad: Box::new(mad.clone()) })
    }

    fn take(&self, port: u8, class: u8) -> Result<Option<Mad>> {
        self.call(&Request::TakeMad { port, class })
    }

    fn claim(&self, port: u8, service: u64, is_wanted: bool) -> Result<()> {
        self.call(&Request::ClaimService { port, service, is_wanted })
    }

    fn close(&self, port: u8, class: u8) {
        self.tell(&Request::CloseClass { port, class });
    }
}

/// In a shared page, one doorbell would overwrite the last before software could see it. So each is a message.
struct RelayedBar {
    connection: Arc<Connection>,
    part: u8,
}

impl RemoteBar for RelayedBar {
    fn read(&self, _offset: u64, into: &mut [u8]) {
        into.fill(0xff);
    }

    fn write(&self, offset: u64, from: &[u8]) {
        self.connection.post(&Request::Doorbell { part: self.part, offset, bytes: from.into() });
    }
}

struct Attached {
    connection: Arc<Connection>,
    /// The UAR pages, and then the BlueFlame registers if the owner has them.
    bars: Vec<Bar>,
    has_virtual_clock: bool,
}

fn only_for_the_owner<T>() -> Result<T> {
    Err(Error::Unsupported("only the card's owner can do that".into()))
}

// SAFETY: the owner's platform keeps the contract for the card. The card reaches this process only through mappings that
// are made here, in windows that no other process is dealt.
unsafe impl Platform for Attached {
    fn config_read(&self, _offset: usize, _into: &mut [u8]) -> Result<()> {
        only_for_the_owner()
    }

    fn config_write(&self, _offset: usize, _from: &[u8]) -> Result<()> {
        only_for_the_owner()
    }

    fn map_bar(&self, _index: u8) -> Result<Bar> {
        self.bars.first().cloned().map_or_else(only_for_the_owner, Ok)
    }

    fn map_combining_bar(&self, _index: u8, _boundary: u64) -> Result<(Bar, Bar)> {
        match &self.bars[..] {
            [uars, registers] => Ok((uars.clone(), registers.clone())),
            _ => Err(Error::host(
                "the card's owner runs without BlueFlame",
                "start it with BlueFlame, or do without",
            )),
        }
    }

    fn reset_function(&self) -> Result<()> {
        only_for_the_owner()
    }

    fn reopen(&mut self) -> Result<()> {
        only_for_the_owner()
    }

    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>> {
        only_for_the_owner()
    }

    fn serve_interrupts(&self, _vectors: u8, _handler: InterruptHandler) -> Result<Box<dyn Send + Sync>> {
        only_for_the_owner()
    }

    fn allocate(&self, len: usize) -> Result<HostMemory> {
        if self.connection.lent.is_some() { linux::memory::private(len) } else { linux::memory::shared(len) }
    }

    fn map_dma(&self, iova: u64, memory: &Arc<HostMemory>) -> Result<()> {
        let (file, address) = match (&self.connection.lent, memory.take_file()) {
            (Some(lent), _) => return lent.map_dma(iova, memory),
            (None, Some(file)) => (file, None),
            // The user's own memory has no file, but the process as a whole has.
            (None, None) => {
                linux::memory::fault_in(memory)?;
                let file = File::options().read(true).write(true).open("/proc/self/mem");
                (file.map_err(Error::io("opening /proc/self/mem"))?, Some(memory.start().addr().get() as u64))
            }
        };
        self.connection.exchange(&Request::Map { iova, address }, &[file.as_fd()]).map(|((), _)| ())
    }

    fn unmap_dma(&self, iova: u64, len: usize) -> Result<()> {
        match &self.connection.lent {
            Some(lent) => lent.unmap_dma(iova, len),
            None => self.connection.call(&Request::Unmap { iova }).or_else(|error| {
                // The card has then stopped, or has gone with its owner.
                if self.connection.failure.is_stopped() { Ok(()) } else { Err(error) }
            }),
        }
    }

    fn wait_readable(&self, descriptor: BorrowedFd<'_>, timeout: Duration) -> bool {
        match self.has_virtual_clock {
            true => <dyn Platform>::step_until_readable(self, descriptor, timeout, || {
                self.connection.fetch_events()
            }),
            false => linux::is_readable_within(descriptor, timeout),
        }
    }

    /// Without its owner, a virtual clock gives way to the real one, so that every wait still ends.
    fn now(&self) -> Duration {
        let asked = self.has_virtual_clock.then(|| self.connection.call(&Request::Sleep(Duration::ZERO)));
        match asked {
            Some(Ok(now)) => now,
            Some(Err(_)) => Duration::from_secs(u32::MAX.into()) + linux::now(),
            None => linux::now(),
        }
    }

    fn sleep(&self, time: Duration) {
        if !self.has_virtual_clock || self.connection.call::<Duration>(&Request::Sleep(time)).is_err() {
            std::thread::sleep(time);
        }
    }
}
