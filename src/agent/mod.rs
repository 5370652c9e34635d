//! Serving QP0 and QP1 from software, as Linux does.
//!
//! By default the firmware keeps them, and answers a subnet manager by itself. Once software has taken them,
//! every management packet comes here, goes to the firmware's agents through MAD_IFC, and is answered from here.
//! What those do not know goes to the owner of its class.

mod answer;
mod class;
mod special_qp;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use answer::Packet;
use class::Inbox;
pub use class::{Mad, ManagementClass};
use special_qp::{Kind, SpecialQp};

use crate::cmd::opcode::CONF_SPECIAL_QP;
use crate::cmd::{Command, Health};
use crate::cq::{Completion, CompletionQueue, CqConfig, Notify};
use crate::error::{Error, Result};
use crate::hca::Hca;
use crate::mr::ProtectionDomain;
use crate::platform::is_readable_within;
use crate::stage::Stage;
use crate::sync::lock;

/// How long the thread may take to notice that it should stop.
const NAP: Duration = Duration::from_millis(50);

/// Takes QP0 and QP1 of every port from the firmware.
pub(crate) fn take_special_qps(hca: &Hca) -> Result<()> {
    let firmware = &hca.firmware;
    firmware.run(Command::new(CONF_SPECIAL_QP, hca.icm.layout.special_qps))?;
    firmware.on_shutdown(Stage::Ports, Command::new(CONF_SPECIAL_QP, 0));
    Ok(())
}

struct State {
    qps: Vec<SpecialQp>,
    /// By port and class.
    inboxes: BTreeMap<(u8, u8), Inbox>,
}

impl State {
    fn qp(&mut self, port: u8, class: u8) -> Result<&mut SpecialQp> {
        let found = self.qps.iter_mut().find(|qp| qp.port() == port && qp.serves(class));
        found.ok_or_else(|| Error::Port {
            port,
            problem: "is Ethernet, where the driver has no management".into(),
        })
    }

    fn complete(&mut self, completion: &Completion) -> Result<()> {
        let Some(qp) = self.qps.iter_mut().find(|qp| qp.number() == completion.qpn()) else { return Ok(()) };
        let Some(mad) = qp.complete(completion)? else { return Ok(()) };
        let packet: Packet = zerocopy::transmute!(mad.bytes);
        let is_users = qp.serves(packet.class) && !packet.is_for_firmware() && !packet.is_own_trap(&mad);
        match self.inboxes.get_mut(&(qp.port(), packet.class)).filter(|_| is_users) {
            Some(inbox) => inbox.push(mad),
            None => qp.answer(&mad)?,
        }
        Ok(())
    }
}

/// The thread that answers, until this is dropped.
pub(crate) struct Agent {
    state: Arc<Mutex<State>>,
    stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    health: Arc<Health>,
}

impl Agent {
    /// Must come before the ports' links train.
    pub(crate) fn start(hca: &Arc<Hca>, ports: &[u8]) -> Result<Self> {
        let pd = ProtectionDomain::new(hca)?;
        let mut cq = CompletionQueue::new(hca, CqConfig::new(4 * special_qp::CQ_ROOM))?;
        let kinds = ports.iter().flat_map(|&port| [(port, Kind::Subnet), (port, Kind::General)]);
        let qps =
            kinds.map(|(port, kind)| SpecialQp::new(&pd, &cq, port, kind)).collect::<Result<Vec<_>>>()?;

        let stopping = Arc::new(AtomicBool::new(false));
        let state = Arc::new(Mutex::new(State { qps, inboxes: BTreeMap::new() }));
        let (stop, shared, health) = (stopping.clone(), state.clone(), hca.firmware.health.clone());
        let work = move || {
            while !stop.load(SeqCst) && !health.is_stopped() {
                if let Err(error) = serve(&mut cq, &shared)
                    && !health.is_stopped()
                {
                    log::warn!("a management packet went unanswered: {error}");
                    std::thread::sleep(NAP);
                }
            }
            lock(&shared).inboxes.values().for_each(Inbox::wake);
        };
        let thread = std::thread::Builder::new().name("mlx4-agent".into()).spawn(work);
        Ok(Self {
            state,
            stopping,
            health: hca.firmware.health.clone(),
            thread: Some(thread.map_err(Error::io("starting the management thread"))?),
        })
    }
}

/// Answers what has come, up to one CQ's worth, and then sleeps until there is more.
fn serve(cq: &mut CompletionQueue, state: &Mutex<State>) -> Result<()> {
    cq.arm(Notify::Any)?;
    for _ in 0..cq.capacity() {
        let Some(completion) = cq.poll()? else {
            is_readable_within(cq.descriptor()?, NAP);
            break;
        };
        lock(state).complete(&completion)?;
    }
    Ok(())
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.stopping.store(true, SeqCst);
        drop(self.thread.take().map(JoinHandle::join));
    }
}
