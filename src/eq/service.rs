//! The device's event queues, and the thread that empties them when the card interrupts.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK};

use super::Event;
use super::event::{Report, event_mask};
use super::queue::{Builder, EventQueue};
use crate::cmd::opcode::{MAP_EQ, NOP};
use crate::cmd::{Capabilities, Command, Firmware};
use crate::error::{Error, Result};
use crate::icm::Icm;
use crate::platform::{Bar, EventFd};
use crate::stage::Stage;
use crate::sync::lock;

/// Queue `i` interrupts on MSI-X vector `i`.
const ASYNC: usize = 0;
const COMPLETIONS: usize = 1;
const ASYNC_EVENTS: u32 = 256;
/// Each armed CQ can have one event waiting. Linux sizes for its 65536 CQs.
const MAX_COMPLETION_EVENTS: u32 = 1 << 16;
/// How many events wait for the user before further ones are dropped.
const BACKLOG: usize = 4096;
const UNMAP: u32 = 1 << 31;
/// NOP's modifier for "finish as soon as possible".
const AT_ONCE: u32 = 0x1f;
const TEST_TOKEN: u16 = 0x0001;
const TEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The thread also looks this often without an interrupt, in case one was lost or there are none.
const PATROL_MS: i32 = 100;

struct State {
    queues: [EventQueue; 2],
    backlog: VecDeque<Event>,
    test_answered: bool,
}

impl State {
    fn drain(&mut self) {
        for queue in &mut self.queues {
            queue.drain(|report| match report {
                Report::CommandDone { token, status } => {
                    self.test_answered |= (token, status) == (TEST_TOKEN, 0)
                }
                Report::Event(event) => {
                    log::debug!("{event:?}");
                    let full = self.backlog.len() >= BACKLOG;
                    match self.backlog.back_mut() {
                        Some(Event::Lost(count)) if full => *count += 1,
                        _ => self.backlog.push_back(if full { Event::Lost(1) } else { event }),
                    }
                }
            });
        }
    }
}

struct Shared {
    state: Mutex<State>,
    vectors: [EventFd; 2],
    stopping: AtomicBool,
}

pub(crate) struct Events {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    /// The queue that CQs report to.
    pub(crate) completion_eqn: u8,
}

impl Events {
    /// Must come before INIT_PORT: a card has been seen never to interrupt for an EQ created later.
    pub(crate) fn start(
        firmware: &Firmware,
        icm: &Icm,
        caps: &Capabilities,
        uars: &Bar,
        interrupts: bool,
    ) -> Result<Self> {
        let first_eqn = caps.reserved.eqs;
        let completion_eqn = u8::try_from(first_eqn + COMPLETIONS as u32).ok();
        let completion_eqn = completion_eqn
            .filter(|&eqn| u32::from(eqn) < caps.max_eqs.min(icm.layout.eqc.entries))
            .ok_or_else(|| {
                Error::Unsupported(format!("the firmware keeps {first_eqn} of {} EQs", caps.max_eqs))
            })?;
        let event_fd = || EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).map_err(Error::io("creating an eventfd"));
        let vectors = [event_fd()?, event_fd()?];
        if interrupts {
            firmware.platform.enable_interrupts(&vectors)?;
        }

        let builder = Builder { firmware, icm, caps, uars };
        let queues = [
            builder.create(first_eqn, ASYNC as u8, ASYNC_EVENTS)?,
            builder.create(
                completion_eqn.into(),
                COMPLETIONS as u8,
                (icm.layout.cqc.entries - caps.reserved.cqs).min(MAX_COMPLETION_EVENTS),
            )?,
        ];
        let map = |flags| Command::new(MAP_EQ, first_eqn | flags).param(event_mask(caps));
        firmware.run(map(0))?;
        firmware.on_shutdown(Stage::EventQueues, map(UNMAP));
        queues[ASYNC].arm();

        let state = Mutex::new(State { queues, backlog: VecDeque::new(), test_answered: false });
        let shared = Arc::new(Shared { state, vectors, stopping: AtomicBool::new(false) });
        shared.test(firmware, interrupts)?;
        let thread = shared.clone().spawn().map_err(Error::io("starting the interrupt thread"))?;
        Ok(Self { shared, thread: Some(thread), completion_eqn })
    }

    pub(crate) fn next(&self) -> Option<Event> {
        let mut state = lock(&self.shared.state);
        state.drain();
        state.backlog.pop_front()
    }

    pub(crate) fn stop(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.shared.stopping.store(true, SeqCst);
            // Were this write to fail, the thread would still see the flag on its next patrol.
            drop(self.shared.vectors[ASYNC].write(1));
            drop(thread.join());
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    /// Has a command report its end as an event, to prove the way from the card to this process.
    fn test(&self, firmware: &Firmware, interrupts: bool) -> Result<()> {
        let expect = |what: &str, hint, probe: &dyn Fn() -> bool| {
            let seen = firmware.platform.wait(TEST_TIMEOUT, || Ok(probe().then_some(())))?;
            seen.ok_or_else(|| Error::Timeout {
                waiting_for: format!("the {what} of a NOP command"),
                after: TEST_TIMEOUT,
                hint,
            })
        };
        firmware.run(Command::new(NOP, AT_ONCE).with_event(TEST_TOKEN))?;
        expect(
            "event",
            "the card's writes do not arrive; look for IOMMU faults in the kernel's log",
            &|| {
                let mut state = lock(&self.state);
                state.drain();
                state.test_answered
            },
        )?;
        let hint =
            "interrupt delivery is broken; check interrupt remapping, or open the device without interrupts";
        expect("interrupt", hint, &|| !interrupts || self.vectors[ASYNC].read().is_ok())
    }

    fn spawn(self: Arc<Self>) -> std::io::Result<JoinHandle<()>> {
        let epoll = Epoll::new()?;
        for vector in &self.vectors {
            epoll.ctl(ControlOperation::Add, vector.as_raw_fd(), EpollEvent::new(EventSet::IN, 0))?;
        }
        std::thread::Builder::new().name("mlx4-interrupts".into()).spawn(move || {
            while !self.stopping.load(SeqCst) {
                // A signal or an empty counter only means an early look at the queues.
                drop(epoll.wait(PATROL_MS, &mut [EpollEvent::default()]));
                self.vectors.iter().for_each(|vector| drop(vector.read()));
                lock(&self.state).drain();
            }
        })
    }
}
