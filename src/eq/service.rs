//! The device's event queues, and the thread that empties them when the card interrupts.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK};

use super::backlog::Readers;
use super::dispatch::{LastWqe, Recipients};
use super::event::event_mask;
use super::queue::{Builder, EventQueue, SPARE_ENTRIES};
use super::watchdog::Watchdog;
use super::{Event, EventStream, Signal};
use crate::cmd::opcode::{MAP_EQ, NOP};
use crate::cmd::{Capabilities, Command, Firmware, Health};
use crate::error::{Error, Result, check_range};
use crate::icm::{Icm, Layout};
use crate::ids::Qpn;
use crate::platform::{Bar, EventFd};
use crate::stage::Stage;
use crate::sync::lock;

/// Queue `i` interrupts on MSI-X vector `i`. The rest, after this one, are for completions.
const ASYNC: usize = 0;
const UNMAP: u32 = 1 << 31;
/// NOP's modifier for "finish as soon as possible".
const AT_ONCE: u32 = 0x1f;
const TEST_TOKEN: u16 = 0x0001;
const TEST_TIMEOUT: Duration = Duration::from_secs(10);

struct Shared {
    state: Mutex<(Recipients, Vec<EventQueue>)>,
    vectors: Vec<EventFd>,
    /// Answers one request of the firmware.
    answer: OnceLock<Box<dyn Fn() + Send + Sync>>,
    stopping: AtomicBool,
}

pub(crate) struct Events {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    /// The device's own.
    stream: EventStream,
    first_eqn: u32,
}

/// What the user chose.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interrupts {
    pub(crate) enabled: bool,
    /// At most.
    pub(crate) completion_vectors: u8,
}

impl Events {
    /// Must come before INIT_PORT: a card has been seen never to interrupt for an EQ created later.
    pub(crate) fn start(
        firmware: &Firmware,
        icm: &Icm,
        caps: &Capabilities,
        uars: &Bar,
        wanted: Interrupts,
    ) -> Result<Self> {
        /// Every card has 128 vectors, and a CQ's context has one byte for its EQ.
        const MOST_VECTORS: u8 = 127;
        const MOST_EQS: u32 = 256;
        let first_eqn = caps.reserved.eqs;
        let wanted_queues = 1 + u32::from(check_range(
            "the completion vectors",
            wanted.completion_vectors,
            1..=MOST_VECTORS,
        )?);
        let count = caps
            .max_eqs
            .min(icm.layout.eqc.entries)
            .min(MOST_EQS)
            .saturating_sub(first_eqn)
            .min(wanted_queues);
        if count < 2 {
            return Err(Error::Unsupported(format!(
                "the firmware keeps {first_eqn} of {} EQs",
                caps.max_eqs
            )));
        }
        let vectors =
            (0..count).map(|_| EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)).collect::<Result<Vec<_>, _>>();
        let vectors = vectors.map_err(Error::io("creating an eventfd"))?;
        if wanted.enabled {
            firmware.platform.enable_interrupts(&vectors)?;
        }

        let builder = Builder { firmware, icm, caps, uars, interrupts: wanted.enabled };
        // Each armed CQ can have one event waiting, and all may be on one vector.
        let cqs = icm.layout.cqc.entries - caps.reserved.cqs;
        let for_cqs = (cqs + SPARE_ENTRIES).next_power_of_two().min(Layout::MAX_EQ_ENTRIES);
        let for_async = icm.layout.async_eq_entries;
        let queues = (0..count)
            .map(|n| builder.create(first_eqn + n, n as u8, if n == 0 { for_async } else { for_cqs }));
        let mut queues = queues.collect::<Result<Vec<_>>>()?;
        let map = |flags| Command::new(MAP_EQ, first_eqn | flags).param(event_mask(caps));
        firmware.run(map(0))?;
        firmware.on_shutdown(Stage::EventQueues, map(UNMAP));
        queues.iter_mut().for_each(EventQueue::arm);

        let readers = Readers::new(for_async);
        let stream = readers.stream()?;
        let state = Mutex::new((Recipients::new(readers), queues));
        let shared = Arc::new(Shared { state, vectors, answer: OnceLock::new(), stopping: false.into() });
        shared.test(firmware, wanted.enabled)?;
        let thread = shared
            .clone()
            .spawn(firmware.health.clone(), wanted.enabled)
            .map_err(Error::io("starting the interrupt thread"))?;
        Ok(Self { shared, thread: Some(thread), stream, first_eqn })
    }

    pub(crate) fn completion_vectors(&self) -> u8 {
        (self.shared.vectors.len() - 1) as u8
    }

    /// The queue behind a completion vector, which counts from 0.
    pub(crate) fn eqn(&self, vector: u8) -> Result<u8> {
        check_range("a completion vector", vector, 0..=self.completion_vectors() - 1)?;
        Ok(self.first_eqn as u8 + 1 + vector)
    }

    /// Does now what the thread would do next.
    pub(crate) fn drain(&self) {
        self.shared.drained(|_| ());
    }

    pub(crate) fn next(&self) -> Option<Event> {
        self.shared.drained(|_| self.stream.next_event())
    }

    pub(crate) fn stream(&self) -> Result<EventStream> {
        self.shared.drained(|recipients| recipients.readers.stream())
    }

    /// Has the thread call `answer` once for each request of the firmware. It may send commands.
    pub(crate) fn on_request(&self, answer: impl Fn() + Send + Sync + 'static) {
        self.shared.answer.get_or_init(|| Box::new(answer));
    }

    /// Tells of something that the card has no event for.
    pub(crate) fn announce(&self, event: Event) {
        self.shared.drained(|recipients| recipients.announce(event));
    }

    /// Readable while [`Events::next`] has something.
    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }

    /// Draining first keeps an event of the number's last owner from being counted.
    pub(crate) fn subscribe(&self, cqn: u32) -> Result<Arc<Signal>> {
        let signal = Arc::new(Signal::new()?);
        self.shared.drained(|recipients| {
            // With no more than this, the queues for completions cannot overrun.
            if recipients.waiters.len() >= (Layout::MAX_EQ_ENTRIES - SPARE_ENTRIES) as usize {
                return Err(Error::Exhausted {
                    what: "places in the event queues",
                    fix: "at most 130944 CQs can wait for events; poll the others",
                });
            }
            recipients.waiters.insert(cqn, signal.clone());
            Ok(signal)
        })
    }

    /// From now on, losing this port's link wakes those who wait on a CQ.
    pub(crate) fn watch_port(&self, port: u8) {
        self.shared.drained(|recipients| recipients.used_ports.insert(port));
    }

    pub(crate) fn unsubscribe(&self, cqn: u32) {
        self.shared.drained(|recipients| recipients.waiters.remove(&cqn));
    }

    /// From now on, notes whether the QP's last-WQE event has come. An earlier one does not count.
    pub(crate) fn track_last_wqe(&self, qpn: Qpn) {
        self.shared.drained(|recipients| recipients.last_wqes.insert(qpn, LastWqe::default()));
    }

    /// Whether that event has come. If not, it will be noted but not announced.
    pub(crate) fn claim_last_wqe(&self, qpn: Qpn) -> bool {
        self.shared.drained(|recipients| {
            let last_wqe = recipients.last_wqes.entry(qpn).or_default();
            last_wqe.is_claimed = true;
            last_wqe.has_come
        })
    }

    pub(crate) fn forget_last_wqe(&self, qpn: Qpn) {
        self.shared.drained(|recipients| recipients.last_wqes.remove(&qpn));
    }

    /// After this the thread touches the queues no more.
    pub(crate) fn dismiss(&self) {
        let _state = lock(&self.shared.state);
        self.shared.stopping.store(true, SeqCst);
        // Were this write to fail, the thread would still see the flag on its next patrol.
        drop(self.shared.vectors[ASYNC].write(1));
    }

    pub(crate) fn stop(&mut self) {
        self.dismiss();
        drop(self.thread.take().map(JoinHandle::join));
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn drained<T>(&self, then: impl FnOnce(&mut Recipients) -> T) -> T {
        let (recipients, queues) = &mut *lock(&self.state);
        recipients.drain(queues, 0);
        then(recipients)
    }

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
        let hint = "the card's writes do not arrive; look for IOMMU faults in the kernel's log";
        expect("event", hint, &|| {
            self.drained(|recipients| recipients.last_command == Some((TEST_TOKEN, 0)))
        })?;
        let hint =
            "interrupt delivery is broken; check interrupt remapping, or open the device without interrupts";
        expect("interrupt", hint, &|| !interrupts || self.vectors[ASYNC].read().is_ok())?;
        lock(&self.state).1[ASYNC].arm();
        Ok(())
    }

    fn spawn(self: Arc<Self>, health: Arc<Health>, interrupts: bool) -> std::io::Result<JoinHandle<()>> {
        let epoll = Epoll::new()?;
        for (vector, index) in self.vectors.iter().zip(0..) {
            epoll.ctl(ControlOperation::Add, vector.as_raw_fd(), EpollEvent::new(EventSet::IN, index))?;
        }
        let mut ready = vec![EpollEvent::default(); self.vectors.len()];
        std::thread::Builder::new().name("mlx4-interrupts".into()).spawn(move || {
            let mut watchdog = Watchdog::new(Instant::now());
            loop {
                // A signal only means an early look.
                let count = epoll.wait(watchdog.millis_to_patrol(Instant::now()), &mut ready).unwrap_or(0);
                let mut fired = 0;
                for event in &ready[..count] {
                    drop(self.vectors[event.data() as usize].read());
                    fired |= 1 << event.data();
                }
                let mut state = lock(&self.state);
                if self.stopping.load(SeqCst) {
                    break;
                }
                let (recipients, queues) = &mut *state;
                let found = recipients.drain(queues, fired);
                if fired != 0 {
                    watchdog.interrupted();
                } else if found && interrupts {
                    watchdog.missed_interrupt();
                }
                if let Some(event) = watchdog.patrol(Instant::now(), || health.check().is_err()) {
                    recipients.announce(event);
                }
                if let Some(answer) = self.answer.get() {
                    let requests = std::mem::take(&mut recipients.requests);
                    // Commands take time, and others must be able to empty the queues meanwhile.
                    drop(state);
                    (0..requests).for_each(|_| answer());
                }
            }
        })
    }
}
