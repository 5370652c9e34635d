//! The agent as the rest of the driver has it.

use std::sync::{Arc, Mutex};

use super::state::{State, unmanaged};
use crate::addresses::{Gid, Mac};
use crate::cmd::opcode::CONF_SPECIAL_QP;
use crate::cmd::{Command, Commands};
use crate::context::Context;
use crate::eq::OWNER_SESSION;
use crate::error::{Error, Result};
use crate::mad::Mad;
use crate::owner::{Hca, Resolver};
use crate::platform::EventCounter;
use crate::stage::Stage;
use crate::sync::lock;

/// Takes QP0 and QP1 of every port from the firmware.
pub(crate) fn take_special_qps(hca: &Hca) -> Result<()> {
    let firmware = &hca.firmware;
    firmware.run(Command::new(CONF_SPECIAL_QP, hca.icm.layout.special_qps))?;
    firmware.on_shutdown(Stage::Ports, Command::new(CONF_SPECIAL_QP, 0));
    Ok(())
}

/// The way to QP0 and QP1: the agent, in this process or in the card's owner.
pub(crate) trait Management: Send + Sync {
    /// Gives a counter that is not zero while a datagram waits.
    fn open(&self, port: u8, class: u8) -> Result<Arc<dyn EventCounter>>;

    fn send(&self, port: u8, mad: &Mad) -> Result<()>;

    fn take(&self, port: u8, class: u8) -> Result<Option<Mad>>;

    fn claim(&self, port: u8, service: u64, is_wanted: bool) -> Result<()>;

    fn close(&self, port: u8, class: u8);
}

/// Answers until it is dropped.
pub(crate) struct Agent {
    /// The adapter and its interrupt handler have this too. Dropping the agent empties it, since they must not keep the
    /// card open.
    state: Arc<Mutex<Option<State>>>,
}

impl Agent {
    /// Must come before the ports' links train.
    pub(crate) fn start(
        hca: &Arc<Hca>,
        context: &Arc<Context>,
        ports: &[u8],
        has_special_qps: bool,
    ) -> Result<Self> {
        let state = Arc::new(Mutex::new(Some(State::new(hca, context, ports, has_special_qps)?)));
        let (shared, failure) = (state.clone(), context.failure.clone());
        hca.events.on_wake(move || {
            if let (Some(Err(error)), false) =
                (lock(&shared).as_mut().map(State::serve), failure.is_stopped())
            {
                log::warn!("a packet for a port went unanswered: {error}");
            }
        });
        hca.resolver.get_or_init(|| state.clone());
        Ok(Self { state })
    }

    pub(super) fn with_state<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        work(lock(&self.state).as_mut().ok_or_else(unmanaged)?)
    }

    pub(crate) fn open_for(
        &self,
        session: u64,
        port: u8,
        class: u8,
        counter: Arc<dyn EventCounter>,
    ) -> Result<()> {
        self.with_state(|state| {
            state.qp(port, class)?;
            state.readers.open((port, class, session), counter)
        })
    }

    pub(crate) fn take_for(&self, session: u64, port: u8, class: u8) -> Option<Mad> {
        lock(&self.state).as_mut()?.readers.take((port, class, session))
    }

    pub(crate) fn claim_for(&self, session: u64, port: u8, service: u64, is_wanted: bool) -> Result<()> {
        self.with_state(|state| state.readers.claim((port, session), service, is_wanted))
    }

    pub(crate) fn close_for(&self, session: u64, port: u8, class: u8) {
        lock(&self.state)
            .iter_mut()
            .for_each(|state| state.readers.close(|key| key == (port, class, session)));
    }

    pub(crate) fn close_all_for(&self, session: u64) {
        lock(&self.state)
            .iter_mut()
            .for_each(|state| state.readers.close(|(_, _, holder)| holder == session));
    }
}

impl Management for Agent {
    fn open(&self, port: u8, class: u8) -> Result<Arc<dyn EventCounter>> {
        let counter = self.with_state(|state| state.hca.firmware.platform.event_counter())?;
        self.open_for(OWNER_SESSION, port, class, counter.clone()).map(|()| counter)
    }

    fn send(&self, port: u8, mad: &Mad) -> Result<()> {
        self.with_state(|state| state.send(port, mad))
    }

    fn take(&self, port: u8, class: u8) -> Result<Option<Mad>> {
        Ok(self.take_for(OWNER_SESSION, port, class))
    }

    fn claim(&self, port: u8, service: u64, is_wanted: bool) -> Result<()> {
        self.claim_for(OWNER_SESSION, port, service, is_wanted)
    }

    fn close(&self, port: u8, class: u8) {
        self.close_for(OWNER_SESSION, port, class);
    }
}

impl Resolver for Mutex<Option<State>> {
    fn neighbour(&self, port: u8, source_index: u8, gid: Gid) -> Result<Option<Mac>> {
        let gone = || Error::Port { port, problem: "finds no MAC once its device has been dropped".into() };
        let mut state = lock(self);
        let state = state.as_mut().ok_or_else(gone)?;
        // The answer may be there before the thread that serves events has had its turn.
        state.drain().unwrap_or_else(|error| log::warn!("a packet for a port went unanswered: {error}"));
        state.ethernet(port)?.neighbour(source_index, gid)
    }

    fn follow_addresses(&self, port: u8) -> Result<()> {
        lock(self).as_mut().map_or(Ok(()), |state| state.ethernet(port)?.follow_addresses())
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let state = lock(&self.state).take();
        // With the lock released: this may be the last handle, whose drop waits for the interrupt handler.
        drop(state);
    }
}
