//! The card in software, in another process, over the vfio-user protocol.
//!
//! The protocol crate's client has no deadlines, so it runs on a thread that can be given up on.
#![allow(unsafe_code)]

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_IRQ_SET_DATA_EVENTFD, VFIO_PCI_CONFIG_REGION_INDEX,
    VFIO_PCI_MSIX_IRQ_INDEX,
};
use vfio_user::Client;

use super::linux::{self, Vectors};
use super::sysfs::quoted;
use super::{Bar, HostMemory, InterruptHandler, Platform, RemoteBar, cautious_iova_ranges, unshared_memory};
use crate::error::{Error, Result};

const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// As a bus has credits. A card takes requests from its rings ahead of their doorbells, so a sender can ring faster
/// than the socket carries it. Without a bound those writes pile up, and a read waits behind them all.
const MAX_POSTED: usize = 64;

type Call = Box<dyn FnOnce(&mut Client) + Send>;

#[derive(Clone)]
pub(crate) struct Served {
    calls: mpsc::Sender<Call>,
    /// The server has missed a deadline. Waiting for it again would only multiply the delay.
    given_up: Arc<AtomicBool>,
    /// Counts the writes to BARs. One in [`MAX_POSTED`] is waited for, and with it all before it.
    posted: Arc<AtomicUsize>,
}

impl Served {
    pub(crate) fn connect(path: &Path) -> Result<Self> {
        let (calls, queue) = mpsc::channel::<Call>();
        let (report, outcome) = mpsc::channel();
        let socket = path.to_owned();
        let worker = move || match Client::new(&socket) {
            Ok(mut client) => {
                drop(report.send(Ok(())));
                queue.iter().for_each(|call| call(&mut client));
            }
            Err(error) => drop(report.send(Err(error.to_string()))),
        };
        std::thread::Builder::new()
            .name("mlx4-socket".into())
            .spawn(worker)
            .map_err(Error::io("starting a thread"))?;
        let shown = path.display();
        match outcome.recv_timeout(REPLY_TIMEOUT) {
            Ok(Ok(())) => Ok(Self { calls, given_up: Arc::default(), posted: Arc::default() }),
            Ok(Err(cause)) => Err(Error::host(
                format!("no card is served at {shown} ({cause})"),
                format!("start one with `mlx4ctl model serve --socket {}`", quoted(&path.to_string_lossy())),
            )),
            Err(_) => Err(Error::host(
                format!("the server at {shown} does not answer"),
                "end its other client, if it has one",
            )),
        }
    }

    fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Client) -> Result<T, vfio_user::Error> + Send + 'static,
    ) -> Result<T> {
        let (reply, outcome) = mpsc::channel();
        if !self.given_up.load(Relaxed) {
            drop(
                self.calls
                    .send(Box::new(move |client| drop(reply.send(call(client).map_err(|e| e.to_string()))))),
            );
            match outcome.recv_timeout(REPLY_TIMEOUT) {
                Ok(outcome) => {
                    return outcome
                        .map_err(io::Error::other)
                        .map_err(Error::io("talking to the model's server"));
                }
                Err(_) => self.given_up.store(true, Relaxed),
            }
        }
        Err(Error::Timeout {
            waiting_for: "the model's server".into(),
            after: REPLY_TIMEOUT,
            hint: "see its output",
        })
    }

    fn read(&self, region: u32, offset: u64, into: &mut [u8]) -> Result<()> {
        let mut bytes = vec![0; into.len()];
        into.copy_from_slice(
            &self.call(move |client| client.region_read(region, offset, &mut bytes).map(|()| bytes))?,
        );
        Ok(())
    }
}

// SAFETY: the server takes one client, and has only the files that `map_dma` sends it.
unsafe impl Platform for Served {
    fn config_read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.read(VFIO_PCI_CONFIG_REGION_INDEX, offset as u64, into)
    }

    fn config_write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let bytes = from.to_vec();
        self.call(move |client| client.region_write(VFIO_PCI_CONFIG_REGION_INDEX, offset as u64, &bytes))
    }

    fn map_bar(&self, index: u8) -> Result<Bar> {
        let region = index.into();
        let len = self.call(move |client| Ok(client.region(region).map_or(0, |region| region.size)))?;
        Ok(Bar::remote(ServedBar { server: self.clone(), region }, len))
    }

    fn map_combining_bar(&self, index: u8, boundary: u64) -> Result<(Bar, Bar)> {
        Ok(self.map_bar(index)?.split(boundary))
    }

    fn reset_function(&self) -> Result<()> {
        self.call(Client::reset)
    }

    fn reopen(&mut self) -> Result<()> {
        self.reset_function()
    }

    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>> {
        Ok(cautious_iova_ranges())
    }

    fn allocate(&self, len: usize) -> Result<HostMemory> {
        linux::memory::shared(len)
    }

    fn map_dma(&self, iova: u64, memory: &Arc<HostMemory>) -> Result<()> {
        let (file, len) = (memory.take_file().ok_or_else(unshared_memory)?, memory.len() as u64);
        self.call(move |client| client.dma_map(0, iova, len, file.as_raw_fd()))
    }

    fn unmap_dma(&self, iova: u64, len: usize) -> Result<()> {
        // A server that has gone has let go, and one that hangs has only its own view of the file.
        self.call(move |client| client.dma_unmap(iova, len as u64))
            .unwrap_or_else(|error| log::debug!("{error}"));
        Ok(())
    }

    fn serve_interrupts(&self, count: u8, handler: InterruptHandler) -> Result<Box<dyn Send + Sync>> {
        const SIGNAL_EVENTFD: u32 = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER;
        let vectors = Vectors::new(count, handler)?;
        for (vector, event) in (0..).zip(&vectors.eventfds) {
            let event = event.0.try_clone().map_err(Error::io("duplicating an eventfd"))?;
            self.call(move |client| {
                let descriptor: RawFd = event.as_raw_fd();
                client.set_irqs(VFIO_PCI_MSIX_IRQ_INDEX, SIGNAL_EVENTFD, vector, 1, &[descriptor])
            })?;
        }
        vectors.start()
    }
}

/// As on a bus, writes are posted, and a read that nobody answers gives all ones.
struct ServedBar {
    server: Served,
    region: u32,
}

impl RemoteBar for ServedBar {
    fn read(&self, offset: u64, into: &mut [u8]) {
        self.server.read(self.region, offset, into).unwrap_or_else(|_| into.fill(0xff));
    }

    fn write(&self, offset: u64, from: &[u8]) {
        let (region, bytes) = (self.region, from.to_vec());
        let write = move |client: &mut Client| client.region_write(region, offset, &bytes);
        if self.server.posted.fetch_add(1, Relaxed) % MAX_POSTED == MAX_POSTED - 1 {
            drop(self.server.call(write));
        } else if !self.server.given_up.load(Relaxed) {
            drop(self.server.calls.send(Box::new(move |client| drop(write(client)))));
        }
    }
}
