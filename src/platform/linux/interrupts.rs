//! MSI-X vectors as eventfds, and the thread that sleeps on them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::EventFd;
use crate::error::{Error, Result};
use crate::platform::{EventCounter, InterruptHandler, Wake};
use crate::sync::lock;

pub(crate) struct Vectors {
    pub(crate) eventfds: Vec<EventFd>,
    handler: Mutex<InterruptHandler>,
    /// Wakes the thread to see `is_stopping`.
    stop: EventFd,
    is_stopping: AtomicBool,
}

impl Vectors {
    pub(crate) fn new(count: u8, handler: InterruptHandler) -> Result<Arc<Self>> {
        let eventfds = (0..count).map(|_| EventFd::new()).collect::<Result<_>>()?;
        Ok(Arc::new(Self {
            eventfds,
            handler: Mutex::new(handler),
            stop: EventFd::new()?,
            is_stopping: false.into(),
        }))
    }

    /// Calls the handler for those of the vectors in the mask `candidates` that have fired.
    pub(crate) fn serve(&self, candidates: u128) {
        let mut handler = lock(&self.handler);
        let fired =
            (0..).zip(&self.eventfds).filter(|&(n, eventfd)| candidates >> n & 1 != 0 && eventfd.take() != 0);
        handler(Wake::Interrupts(fired.map(|(n, _): (u32, _)| 1 << n).sum()));
    }

    /// The thread runs until the result is dropped.
    pub(crate) fn start(self: Arc<Self>) -> Result<Box<dyn Send + Sync>> {
        let vectors = self.clone();
        let thread = std::thread::Builder::new().name("mlx4-interrupts".into()).spawn(move || vectors.run());
        Ok(Box::new(Running(self, Some(thread.map_err(Error::io("starting the interrupt thread"))?))))
    }

    fn run(&self) {
        let mut watched: Vec<_> =
            self.eventfds.iter().chain([&self.stop]).map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let mut due = Instant::now() + Wake::PERIOD;
        loop {
            // A signal only means an early look.
            let _ = poll(
                &mut watched,
                Timespec::try_from(due.saturating_duration_since(Instant::now())).ok().as_ref(),
            );
            if self.is_stopping.load(SeqCst) {
                return;
            }
            let ready = (0..u128::BITS).zip(&watched).filter(|(_, fd)| !fd.revents().is_empty());
            match ready.map(|(n, _)| 1 << n).sum() {
                0 => {}
                ready => self.serve(ready),
            }
            if Instant::now() >= due {
                lock(&self.handler)(Wake::Timer);
                due = Instant::now() + Wake::PERIOD;
            }
        }
    }
}

struct Running(Arc<Vectors>, Option<JoinHandle<()>>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.is_stopping.store(true, SeqCst);
        self.0.stop.add(1);
        drop(self.1.take().map(JoinHandle::join));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{OnceLock, Weak, mpsc};
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_stream_of_interrupts_does_not_hold_the_timer_back() {
        let (own, (ticked, ticks)) = (Arc::new(OnceLock::<Weak<Vectors>>::new()), mpsc::channel());
        let again = own.clone();
        let handler = move |wake| match wake {
            Wake::Timer => drop(ticked.send(())),
            Wake::Interrupts(_) => again.get().and_then(Weak::upgrade).unwrap().eventfds[0].add(1),
        };
        let vectors = Vectors::new(1, Box::new(handler)).unwrap();
        own.set(Arc::downgrade(&vectors)).unwrap();
        vectors.eventfds[0].add(1);
        let _running = vectors.start().unwrap();
        ticks.recv_timeout(Duration::from_secs(30)).unwrap();
    }
}
