//! Fast registration for those who have no connection yet.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use crate::addresses::GlobalRoute;
use crate::cq::{CompletionQueue, CqConfig};
use crate::error::{Error, Result, Syndrome, WorkError};
use crate::link::LinkLayer;
use crate::mr::{FastRegion, Piece, ProtectionDomain, RemoteAddress};
use crate::port::{Port, UNICAST_LIDS};
use crate::qp::{QpAttributes, QueuePair, RcQp, Receives, SendQueueConfig};
use crate::sync::lock;

const DEPTH: u32 = 126;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Registers and invalidates [`FastRegion`]s on an RC QP that is connected to itself. Any number of threads
/// can share one, and each call returns when the card has done the work.
///
/// A request that fails takes the QP down. Its region becomes [stale](FastRegion::is_stale), the QP is
/// rebuilt, and the requests of other threads are posted again. If it cannot be rebuilt, every call fails.
pub struct Registrar {
    pd: ProtectionDomain,
    state: Mutex<State>,
}

struct State {
    qp: RcQp,
    cq: CompletionQueue,
    attributes: QpAttributes,
    posted: u64,
    completed: u64,
    /// By token, until the caller collects them.
    outcomes: HashMap<u64, Result<(), WorkError>>,
    /// A request has failed, and the ones behind it are being flushed.
    is_down: bool,
    /// Why it takes no more requests.
    broken_by: Option<String>,
}

impl Registrar {
    /// Creates a registrar for the fast regions of `pd`. Its requests never leave `port`.
    ///
    /// # Errors
    /// Those of [`RcQp::new`] and [`QueuePair::connect`].
    pub fn new(pd: &ProtectionDomain, port: &Port) -> Result<Self> {
        let cq = CompletionQueue::new(pd.context(), CqConfig::new(DEPTH + 1))?;
        let mut qp =
            RcQp::new(pd, &cq, Receives::own(&cq, 1), SendQueueConfig::new(DEPTH).fast_registration(true))?;
        // No packet is ever sent, so any LID will do while the port has none.
        let lid = Some(port.query()?.lid).filter(|lid| UNICAST_LIDS.contains(lid)).unwrap_or(1);
        let mut attributes = QpAttributes::to(lid, qp.number()).port(port.number());
        if port.link_layer() == LinkLayer::Ethernet {
            attributes = attributes.global_route(GlobalRoute::to(port.gid(0)?));
        }
        qp.connect(&attributes)?;
        let outcomes = HashMap::new();
        let state =
            State { qp, cq, attributes, posted: 0, completed: 0, outcomes, is_down: false, broken_by: None };
        Ok(Self { pd: pd.clone(), state: Mutex::new(state) })
    }

    /// Points `fast` at `piece`, under a new key.
    ///
    /// # Errors
    /// Those of [`RcQp::register`]; [`Work`](Error::Work) if the card refuses, as it does while `fast` is still
    /// registered; and [`Invalid`](Error::Invalid) if the registrar is broken.
    pub fn register(&self, fast: &mut FastRegion, piece: Piece<'_>) -> Result<RemoteAddress> {
        self.run(fast, |qp, token, fast| qp.register(token, fast, piece))
    }

    /// Ends the access that `fast` gives, and lets go of its memory.
    ///
    /// # Errors
    /// As for [`Registrar::register`].
    pub fn invalidate(&self, fast: &mut FastRegion) -> Result<()> {
        self.run(fast, RcQp::invalidate)
    }

    fn run<T>(
        &self,
        fast: &mut FastRegion,
        post: impl Fn(&mut RcQp, u64, &mut FastRegion) -> Result<T>,
    ) -> Result<T> {
        let mut outstanding = None;
        // Whoever holds the lock polls for everyone, so no thread waits on another that is not there.
        let outcome = self.pd.context().platform.wait(TIMEOUT, || {
            let mut state = lock(&self.state);
            state.make_progress();
            if let Some(outcome) = outstanding.as_ref().and_then(|(token, _)| state.outcomes.remove(token)) {
                match outcome {
                    Ok(()) => return Ok(outstanding.take().map(|(_, value)| value)),
                    // It was behind another's failure, and never ran.
                    Err(error) if error.syndrome == Syndrome::Flushed => outstanding = None,
                    Err(error) => return Err(error.into()),
                }
            }
            if let Some(cause) = &state.broken_by {
                return Err(Error::Invalid(format!("the registrar is broken: {cause}")));
            }
            if outstanding.is_none() && !state.is_down && state.posted - state.completed < DEPTH.into() {
                let token = state.posted;
                outstanding = Some((token, post(&mut state.qp, token, fast)?));
                state.posted += 1;
            }
            Ok(None)
        });
        fast.is_stale |= outstanding.is_some();
        let hint = "see whether the card is healthy";
        outcome?.ok_or_else(|| Error::Timeout {
            waiting_for: "a fast registration".into(),
            after: TIMEOUT,
            hint,
        })
    }
}

impl State {
    fn make_progress(&mut self) {
        if self.broken_by.is_none() {
            self.broken_by = self.reap().err().map(|error| error.to_string());
        }
    }

    fn reap(&mut self) -> Result<()> {
        while let Some(completion) = self.cq.poll()? {
            self.completed += 1;
            self.is_down |= completion.status().is_err();
            self.outcomes.insert(completion.token(), completion.status());
        }
        self.qp.0.release_registrations();
        if self.is_down && self.completed == self.posted {
            self.qp.reset()?;
            self.qp.connect(&self.attributes)?;
            self.is_down = false;
        }
        Ok(())
    }
}

impl std::fmt::Debug for Registrar {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Registrar").field("pd", &self.pd).finish_non_exhaustive()
    }
}
