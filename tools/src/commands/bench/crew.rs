//! Runs each lane on a thread of its own. This thread makes the system calls that they must not: it watches
//! the card, the peer and Ctrl-C, and stops them.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mlx4_vfio::Device;

use super::lane::Lane;
use super::plan::Length;
use super::watch::{Clock, Phase, Signs, Watch};
use crate::failure::HungUp;
use crate::machine::pin_to;
use crate::peer::{Peer, Sign};
use crate::terminal::check_interrupt;

const ROUND: Duration = Duration::from_millis(100);
/// How long one end may take to finish after the other has.
pub(super) const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Crew<'a> {
    pub(super) device: &'a Device,
    pub(super) on_model: bool,
    pub(super) clock: &'a Clock,
    /// One for each lane, or none.
    pub(super) cores: Vec<usize>,
    pub(super) timeout: Duration,
    /// The peer has written its next step, so it has finished this one.
    pub(super) peer_is_ahead: AtomicBool,
}

impl Crew<'_> {
    /// `prepare` runs on the lane's own core, and `work` on all of them at once. With `ends_unannounced`, no word
    /// follows the work, so a peer that has finished may hang up just before this end finishes.
    pub(super) fn run<T: Send>(
        &self,
        lanes: &mut [Lane<'_>],
        peer: &Peer,
        ends_unannounced: bool,
        prepare: impl Fn(&mut Lane<'_>) -> Result<T> + Sync,
        work: impl Fn(&mut Lane<'_>, &mut Watch<'_>, &mut T) -> Result<()> + Sync,
    ) -> Result<Vec<T>> {
        let (signs, unready) = (Signs::default(), AtomicUsize::new(lanes.len()));
        let length = lanes[0].plan.length;
        // It cannot finish before our last message, or start its time before our last word. Clocks differ a little.
        let may_have_finished = || {
            ends_unannounced
                && match length {
                    Length::Messages(_) => signs.is_ending.load(Relaxed),
                    Length::Time { whole, .. } => peer.last_sent.elapsed() + ROUND + whole / 1000 >= whole,
                }
        };
        let job = |index: usize, lane: &mut Lane<'_>| {
            self.cores.get(index).map(|&core| pin_to(&[core])).transpose()?;
            let mut found = prepare(lane)?;
            let model = self.on_model.then_some(self.device);
            let mut watch = Watch::new(self.clock, &signs, model, lane.plan.length, self.timeout);
            unready.fetch_sub(1, Relaxed);
            while unready.load(Relaxed) > 0 {
                watch.waited()?;
            }
            match work(lane, &mut watch, &mut found) {
                // The peer's time may be over already, and its queues gone.
                Err(_) if watch.phase() > Phase::Measured => Ok(found),
                outcome => outcome.map(|()| found),
            }
        };
        self.peer_is_ahead.store(false, Relaxed);
        let (done, outcomes) = mpsc::channel();
        thread::scope(|scope| {
            let started = lanes.iter_mut().enumerate().try_for_each(|(index, lane)| {
                let (done, job) = (done.clone(), &job);
                let thread = thread::Builder::new().name("mlx4-bench".into());
                thread.spawn_scoped(scope, move || done.send(job(index, lane)).ok()).map(drop)
            });
            drop(done);
            let outcome = started
                .context("starting a thread")
                .and_then(|()| self.supervise(&outcomes, peer, may_have_finished));
            signs.stop.store(true, Relaxed);
            outcome
        })
    }

    fn supervise<T>(
        &self,
        outcomes: &mpsc::Receiver<Result<T>>,
        peer: &Peer,
        may_have_finished: impl Fn() -> bool,
    ) -> Result<Vec<T>> {
        let (mut all, mut hung_up) = (Vec::new(), None);
        loop {
            match outcomes.recv_timeout(ROUND) {
                Ok(outcome) => all.push(outcome?),
                Err(RecvTimeoutError::Disconnected) if may_have_finished() => return Ok(all),
                Err(RecvTimeoutError::Disconnected) => return peer.check().map(|()| all),
                Err(RecvTimeoutError::Timeout) => {
                    check_interrupt()?;
                    self.device.check_health()?;
                    if peer.has_hung_up() {
                        let since = hung_up.get_or_insert_with(Instant::now);
                        ensure!(may_have_finished() && since.elapsed() < GRACE, HungUp::InMidRun);
                    } else if peer.sign(Duration::ZERO) == Sign::HasWritten {
                        self.peer_is_ahead.store(true, Relaxed);
                    }
                }
            }
        }
    }
}
