//! The device's event queues, and the handler that empties them when the card interrupts.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::dispatch::Dispatch;
use super::eqe::event_mask;
use super::queue::{Builder, EventQueue, SPARE_ENTRIES};
use super::watchdog::Watchdog;
use crate::cmd::opcode::{MAP_EQ, NOP};
use crate::cmd::{Catas, Command, Commands};
use crate::error::{Error, Result, check_range};
use crate::fw::{Capabilities, Firmware};
use crate::icm::{Icm, Layout};
use crate::platform::{Bar, EventCounter, Wake};
use crate::stage::Stage;
use crate::sync::lock;

/// Queue `i` interrupts on MSI-X vector `i`. The rest, after this one, are for completions.
const ASYNC: usize = 0;
const UNMAP: u32 = 1 << 31;
/// NOP's modifier for "finish as soon as possible".
const AT_ONCE: u32 = 0x1f;
const TEST_TOKEN: u16 = 0x0001;
const TEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Work that the handler does with no lock held, since it sends commands.
type Task = OnceLock<Box<dyn Fn() + Send + Sync>>;

#[derive(Default)]
struct State {
    dispatch: Dispatch,
    queues: Vec<EventQueue>,
    /// Counts the interrupts of the asynchronous EQ, until the first has been seen.
    test: Option<Arc<dyn EventCounter>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    /// Answers one request of the firmware.
    answer_op_request: Task,
    /// Runs after each look at the queues.
    serve_management: Task,
}

pub(crate) struct Events {
    shared: Arc<Shared>,
    /// The platform calls the handler for as long as this lives.
    service: Option<Box<dyn Send + Sync>>,
    /// The EQ of completion vector 0. Those of the others follow it.
    pub(crate) first_completion_eqn: u8,
    pub(crate) completion_vectors: u8,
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
        let (first_eqn, count) = (caps.reserved.eqs, queue_count(icm, caps, wanted)?);
        let shared = Arc::<Shared>::default();
        let (handler, catas, mut watchdog) = (shared.clone(), firmware.catas.clone(), Watchdog::default());
        let service = firmware.platform.serve_interrupts(
            if wanted.enabled { count } else { 0 },
            Box::new(move |wake| handler.handle(wake, &catas, &mut watchdog, wanted.enabled)),
        )?;

        let builder = Builder { firmware, icm, caps, uars, interrupts: wanted.enabled };
        // Each armed CQ can have one event waiting, and all may be on one vector.
        let cqs = icm.layout.cqc.entries - caps.reserved.cqs;
        let for_cqs = (cqs + SPARE_ENTRIES).next_power_of_two().min(Layout::MAX_EQ_ENTRIES);
        let for_async = icm.layout.async_eq_entries;
        let queues = (0..count)
            .map(|n| builder.create(first_eqn + u32::from(n), n, if n == 0 { for_async } else { for_cqs }));
        let queues = queues.collect::<Result<Vec<_>>>()?;
        let map = |flags| Command::new(MAP_EQ, first_eqn | flags).in_param(event_mask(caps));
        firmware.run(map(0))?;
        firmware.on_shutdown(Stage::EventQueues, map(UNMAP));
        // An event may be waiting already. Its interrupt disarms the queue, so the handler must find that to arm it again.
        let mut state = lock(&shared.state);
        state.queues = queues;
        state.queues.iter_mut().for_each(EventQueue::arm);
        drop(state);

        let (first_completion_eqn, completion_vectors) = (first_eqn as u8 + 1, count - 1);
        let events = Self { shared, service: Some(service), first_completion_eqn, completion_vectors };
        events.test(firmware, wanted.enabled).map(|()| events)
    }

    /// Has a command report its end as an event, to prove the way from the card to this process.
    fn test(&self, firmware: &Firmware, interrupts: bool) -> Result<()> {
        let (platform, counter) = (&firmware.platform, firmware.platform.event_counter()?);
        let expect = |what: &str, hint, probe: &dyn Fn() -> bool| {
            let seen = platform.wait(TEST_TIMEOUT, || Ok(probe().then_some(())))?;
            seen.ok_or_else(|| Error::Timeout {
                waiting_for: format!("the {what} of a NOP command"),
                after: TEST_TIMEOUT,
                hint,
            })
        };
        lock(&self.shared.state).test = Some(counter.clone());
        firmware.run(Command::new(NOP, AT_ONCE).with_event(TEST_TOKEN))?;
        let hint = "the card's writes do not arrive; look for IOMMU faults in the kernel's log";
        expect("event", hint, &|| self.drained(|dispatch| dispatch.last_command == Some((TEST_TOKEN, 0))))?;
        let hint =
            "interrupt delivery is broken; check interrupt remapping, or open the device without interrupts";
        expect("interrupt", hint, &|| !interrupts || platform.wait_readable(counter.as_fd(), Wake::PERIOD))?;
        lock(&self.shared.state).test = None;
        Ok(())
    }

    /// Empties the queues first, so that no event of a number's last owner is taken for the next one's.
    pub(crate) fn drained<T>(&self, then: impl FnOnce(&mut Dispatch) -> T) -> T {
        let State { dispatch, queues, .. } = &mut *lock(&self.shared.state);
        dispatch.drain(queues, 0);
        then(dispatch)
    }

    /// Has the handler call `answer` once for each request of the firmware.
    pub(crate) fn on_op_request(&self, answer: impl Fn() + Send + Sync + 'static) {
        self.shared.answer_op_request.get_or_init(|| Box::new(answer));
    }

    /// Has the handler call `serve` after each look at the queues.
    pub(crate) fn on_wake(&self, serve: impl Fn() + Send + Sync + 'static) {
        self.shared.serve_management.get_or_init(|| Box::new(serve));
    }

    /// After this nothing touches the queues.
    pub(crate) fn forget_queues(&self) {
        lock(&self.shared.state).queues.clear();
    }

    pub(crate) fn stop(&mut self) {
        self.service = None;
    }
}

fn queue_count(icm: &Icm, caps: &Capabilities, wanted: Interrupts) -> Result<u8> {
    /// Every card has 128 vectors, and a CQ's context has one byte for its EQ.
    const MOST_VECTORS: u8 = 127;
    const MOST_EQS: u32 = 256;
    let wanted = 1 + check_range("the completion vectors", wanted.completion_vectors, 1..=MOST_VECTORS)?;
    let (reserved, all) = (caps.reserved.eqs, caps.max_eqs);
    match all.min(icm.layout.eqc.entries).min(MOST_EQS).saturating_sub(reserved) {
        ..2 => Err(Error::Unsupported(format!("the firmware keeps {reserved} of {all} EQs"))),
        free => Ok(free.min(wanted.into()) as u8),
    }
}

impl Shared {
    fn handle(&self, wake: Wake, catas: &Catas, watchdog: &mut Watchdog, has_interrupts: bool) {
        let mut state = lock(&self.state);
        let State { dispatch, queues, test } = &mut *state;
        if queues.is_empty() {
            return;
        }
        let fired = if let Wake::Interrupts(fired) = wake { fired } else { 0 };
        let found = dispatch.drain(queues, fired);
        test.iter().filter(|_| fired >> ASYNC & 1 != 0).for_each(|counter| counter.add(1));
        if fired != 0 {
            watchdog.interrupted();
        } else if found && has_interrupts {
            watchdog.missed_interrupt();
        }
        if wake == Wake::Timer
            && let Some(event) = watchdog.tick(catas.check().is_err())
        {
            dispatch.announce(event);
        }
        let answer =
            self.answer_op_request.get().map(|answer| (answer, std::mem::take(&mut dispatch.op_requests)));
        // Commands take time, and others must be able to empty the queues meanwhile.
        drop(state);
        answer.iter().for_each(|&(answer, count)| (0..count).for_each(|_| answer()));
        self.serve_management.get().iter().for_each(|serve| serve());
    }
}
