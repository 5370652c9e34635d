//! Serving QP0 and QP1 from software, as Linux does.
//!
//! By default the firmware keeps them, and answers a subnet manager by itself. Once software has taken them,
//! every management packet comes here, goes to the firmware's agents through MAD_IFC, and is answered from here.
//! What those do not know goes to whoever has opened its class. The interrupt handler does this work.
//!
//! Linux: `ib/mad.c` and `core/mad.c`. Notes: `docs/hw-notes.md#ports`.

mod answer;
mod class;
mod special_qp;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use answer::Packet;
pub(crate) use class::Management;
pub use class::ManagementClass;
use special_qp::SpecialQp;

use crate::cmd::opcode::CONF_SPECIAL_QP;
use crate::cmd::{Command, Commands};
use crate::context::Context;
use crate::cq::{Completion, CompletionQueue, CqConfig, Notify};
use crate::eq::OWNER_SESSION;
use crate::error::{Error, Result};
use crate::mad::{Mad, SUBNET_ADMINISTRATION, Special};
use crate::mr::ProtectionDomain;
use crate::owner::Hca;
use crate::platform::EventCounter;
use crate::stage::Stage;
use crate::sync::lock;

/// How many datagrams wait for a reader. Later ones are dropped, as on a busy link.
const BACKLOG: usize = 256;

/// Takes QP0 and QP1 of every port from the firmware.
pub(crate) fn take_special_qps(hca: &Hca) -> Result<()> {
    let firmware = &hca.firmware;
    firmware.run(Command::new(CONF_SPECIAL_QP, hca.icm.layout.special_qps))?;
    firmware.on_shutdown(Stage::Ports, Command::new(CONF_SPECIAL_QP, 0));
    Ok(())
}

pub(crate) fn unmanaged() -> Error {
    Error::Invalid("the firmware has QP0 and QP1; open the device with management".into())
}

/// The datagrams of one class that wait for one process.
struct Reader {
    waiting: VecDeque<Mad>,
    counter: Arc<dyn EventCounter>,
}

struct State {
    qps: Vec<SpecialQp>,
    cq: CompletionQueue,
    /// By port, class and session.
    readers: BTreeMap<(u8, u8, u64), Reader>,
    hca: Arc<Hca>,
}

impl State {
    fn qp(&mut self, port: u8, class: u8) -> Result<&mut SpecialQp> {
        let found = self.qps.iter_mut().find(|qp| qp.port() == port && qp.serves(class));
        found.ok_or_else(|| Error::Port {
            port,
            problem: "is Ethernet, where the driver has no management".into(),
        })
    }

    /// Answers what has come. Anything later raises another event.
    fn serve(&mut self) -> Result<()> {
        if !self.cq.take_event()? {
            return Ok(());
        }
        self.cq.arm(Notify::Any)?;
        let mut outcome = Ok(());
        for _ in 0..self.cq.capacity() {
            let Some(next) = self.cq.poll().transpose() else { break };
            outcome =
                outcome.and(next.map_err(Error::from).and_then(|completion| self.complete(&completion)));
        }
        outcome
    }

    fn complete(&mut self, completion: &Completion) -> Result<()> {
        let Some(qp) = self.qps.iter_mut().find(|qp| qp.number() == completion.qpn()) else { return Ok(()) };
        let Some(mad) = qp.complete(completion)? else { return Ok(()) };
        let (packet, port, class): (Packet, _, _) = (zerocopy::transmute!(mad.bytes), qp.port(), mad.class());
        let is_users = qp.serves(class) && !packet.is_for_firmware() && !packet.is_own_trap(&mad);
        let mut readers = self.readers.range_mut((port, class, 0)..=(port, class, u64::MAX)).peekable();
        if !is_users || readers.peek().is_none() {
            return qp.answer(&self.hca, &mad);
        }
        for (_, reader) in readers.filter(|(_, reader)| reader.waiting.len() < BACKLOG) {
            reader.waiting.push_back(mad.clone());
            reader.counter.add(1);
        }
        Ok(())
    }
}

/// Answers until it is dropped.
pub(crate) struct Agent {
    /// The interrupt handler has this too. Dropping the agent empties it, since the handler must not keep the card open.
    state: Arc<Mutex<Option<State>>>,
}

impl Agent {
    /// Must come before the ports' links train.
    pub(crate) fn start(hca: &Arc<Hca>, context: &Arc<Context>, ports: &[u8]) -> Result<Self> {
        let pd = ProtectionDomain::new(context)?;
        let mut cq = CompletionQueue::new(context, CqConfig::new(4 * special_qp::CQ_ROOM))?;
        let kinds = ports.iter().flat_map(|&port| [(port, Special::Smi), (port, Special::Gsi)]);
        let qps =
            kinds.map(|(port, kind)| SpecialQp::new(&pd, &cq, port, kind)).collect::<Result<Vec<_>>>()?;
        cq.arm(Notify::Any)?;

        let state = Arc::new(Mutex::new(Some(State { qps, cq, readers: BTreeMap::new(), hca: hca.clone() })));
        let (shared, failure) = (state.clone(), context.failure.clone());
        hca.events.on_wake(move || {
            if let (Some(Err(error)), false) =
                (lock(&shared).as_mut().map(State::serve), failure.is_stopped())
            {
                log::warn!("a management packet went unanswered: {error}");
            }
        });
        Ok(Self { state })
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        work(lock(&self.state).as_mut().ok_or_else(unmanaged)?)
    }

    /// A class has one reader. Only subnet administration can have one in each process: all get each answer, and know
    /// their own by its transaction id.
    pub(crate) fn open_for(
        &self,
        session: u64,
        port: u8,
        class: u8,
        counter: Arc<dyn EventCounter>,
    ) -> Result<()> {
        self.with_state(|state| {
            state.qp(port, class)?;
            let rivals = if class == SUBNET_ADMINISTRATION { (session, session) } else { (0, u64::MAX) };
            if state.readers.range((port, class, rivals.0)..=(port, class, rivals.1)).next().is_some() {
                let problem = format!("already has an owner for management class {class:#04x}");
                return Err(Error::Port { port, problem });
            }
            state.readers.insert((port, class, session), Reader { waiting: VecDeque::new(), counter });
            Ok(())
        })
    }

    pub(crate) fn take_for(&self, session: u64, port: u8, class: u8) -> Option<Mad> {
        let mut state = lock(&self.state);
        let reader = state.as_mut()?.readers.get_mut(&(port, class, session))?;
        if reader.waiting.len() <= 1 {
            reader.counter.take();
        }
        reader.waiting.pop_front()
    }

    pub(crate) fn close_for(&self, session: u64, port: u8, class: u8) {
        lock(&self.state).as_mut().map(|state| state.readers.remove(&(port, class, session)));
    }

    pub(crate) fn close_all_for(&self, session: u64) {
        lock(&self.state)
            .iter_mut()
            .for_each(|state| state.readers.retain(|&(_, _, holder), _| holder != session));
    }
}

impl Management for Agent {
    fn open(&self, port: u8, class: u8) -> Result<Arc<dyn EventCounter>> {
        let counter = self.with_state(|state| state.hca.firmware.platform.event_counter())?;
        self.open_for(OWNER_SESSION, port, class, counter.clone()).map(|()| counter)
    }

    fn send(&self, port: u8, mad: &Mad) -> Result<()> {
        self.with_state(|state| state.qp(port, mad.class())?.send(mad))
    }

    fn take(&self, port: u8, class: u8) -> Result<Option<Mad>> {
        Ok(self.take_for(OWNER_SESSION, port, class))
    }

    fn close(&self, port: u8, class: u8) {
        self.close_for(OWNER_SESSION, port, class);
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let state = lock(&self.state).take();
        // With the lock released: this may be the last handle, whose drop waits for the interrupt handler.
        drop(state);
    }
}
