//! The timed loop of the bandwidth tests.

use anyhow::Result;

use super::lane::{Lane, Progress};
use super::plan::{Length, Plan, Side, Verb};
use super::statistics::{Rates, Stamp, best_time};
use super::watch::{Clock, Phase, Watch};

/// Completions to take before the send queues are filled again.
const POLL_BATCH: usize = 16;

/// What one thread saw, or several together.
#[derive(Default)]
pub(super) struct Tally {
    first: Option<u64>,
    last: u64,
    /// Of the requests; at an end that only receives, of the messages.
    measured: u64,
    /// Requests and receives in the measured time.
    pub(super) handled: u64,
    pub(super) busy: u64,
    /// Unreliable messages that never came.
    pub(super) lost: u64,
    posts: Vec<Stamp>,
    completions: Vec<Stamp>,
}

impl Tally {
    /// With the memory that the loop will need, already touched.
    pub(super) fn new(lane: &Lane<'_>) -> Self {
        let stamps = |every: u32| match lane.plan.length {
            Length::Messages(count) if lane.plan.with_peak && lane.plan.requests(lane.side) => {
                let length = count.div_ceil(every.into()) as usize * lane.channels.len();
                let mut stamps = vec![Stamp { time: 1, messages: 1 }; length];
                stamps.clear();
                stamps
            }
            _ => Vec::new(),
        };
        Self { posts: stamps(lane.plan.post_list), completions: stamps(lane.plan.cq_mod), ..Self::default() }
    }

    /// Only completions in the measured direction count, but with `times_loop` any of them moves the end.
    #[inline(always)]
    fn count(&mut self, messages: u32, now: u64, is_measured: bool, times_loop: bool) {
        self.measured += if is_measured { messages.into() } else { 0 };
        if is_measured || times_loop {
            self.last = now;
        }
    }

    pub(super) fn merge(tallies: Vec<Self>) -> Self {
        let mut all = Self::default();
        for tally in tallies {
            all.first = all.first.into_iter().chain(tally.first).min();
            all.last = all.last.max(tally.last);
            all.measured += tally.measured;
            all.handled += tally.handled;
            all.busy += tally.busy;
            all.lost += tally.lost;
            all.posts.extend(tally.posts);
            all.completions.extend(tally.completions);
        }
        all.posts.sort();
        all.completions.sort();
        all
    }

    /// `unit` is the bytes a second that count as 1.
    pub(super) fn rates(&self, plan: &Plan, clock: &Clock, size: u32, unit: f64) -> Rates {
        let (messages, ticks) = match plan.length {
            Length::Messages(_) => (self.measured, self.last.saturating_sub(self.first.unwrap_or(0))),
            Length::Time { whole, margin } => (self.handled, clock.ticks(whole - 2 * margin)),
        };
        let per_second = messages as f64 * clock.ticks_per_second / ticks.max(1) as f64;
        let peak =
            best_time(&self.posts, &self.completions).map_or(0.0, |ticks| clock.ticks_per_second / ticks);
        let bandwidth = |per_second: f64| per_second * f64::from(size) / unit;
        Rates { messages, peak: bandwidth(peak), average: bandwidth(per_second), mpps: per_second / 1e6 }
    }
}

/// `give_up` says whether to stop waiting for unreliable messages after so long a silence.
pub(super) fn run(
    lane: &mut Lane<'_>,
    watch: &mut Watch<'_>,
    tally: &mut Tally,
    give_up: impl Fn(u64) -> bool,
) -> Result<()> {
    let (plan, requests) = (lane.plan, lane.plan.requests(lane.side));
    let all = plan.length.count().map_or(u64::MAX, |count| count * lane.channels.len() as u64);
    let (mut to_send, mut to_receive) =
        (if requests { all } else { 0 }, if lane.takes_messages() { all } else { 0 });
    // A server of sends starts when the client has, so that its messages find receives.
    let mut has_started = lane.side == Side::Client || plan.verb != Verb::Send;
    // Without the peak, perftest times its whole loop for two-way sends: the wait for the first, and the last receive.
    let times_loop = plan.verb == Verb::Send && plan.bidirectional && !plan.with_peak;
    tally.first = if has_started { Some(watch.start()) } else { times_loop.then_some(watch.now) };

    while (to_send > 0 || to_receive > 0) && watch.phase() != Phase::Over {
        let has_posted = requests && has_started && fill_queues(lane, watch, tally)?;
        for taken in 0..POLL_BATCH {
            let progress = match lane.poll()? {
                Progress::Nothing if taken == 0 && !has_posted => lane.wait(watch)?,
                progress => progress,
            };
            let messages = match progress {
                Progress::Nothing => break,
                Progress::Sent(messages) => {
                    watch.worked()?;
                    if plan.with_peak {
                        tally.completions.push(Stamp { time: watch.now, messages });
                    }
                    to_send -= u64::from(messages);
                    messages
                }
                Progress::Received => {
                    if !std::mem::replace(&mut has_started, true) {
                        tally.first.get_or_insert(watch.start());
                    }
                    watch.worked()?;
                    to_receive = to_receive.saturating_sub(1);
                    1
                }
            };
            if watch.phase() == Phase::Measured {
                tally.handled += u64::from(messages);
            }
            tally.count(messages, watch.now, matches!(progress, Progress::Sent(_)) == requests, times_loop);
        }
        if plan.is_lossy() && all != u64::MAX && to_send == 0 && give_up(watch.silence()) {
            tally.lost = std::mem::take(&mut to_receive);
        }
    }
    tally.busy = watch.busy;
    Ok(())
}

/// Says whether any queue had room.
#[inline(always)]
fn fill_queues(lane: &mut Lane<'_>, watch: &mut Watch<'_>, tally: &mut Tally) -> Result<bool> {
    let (plan, mut has_posted) = (lane.plan, false);
    for channel in &mut lane.channels {
        while channel.flow.has_room(plan) {
            channel.post(plan, &lane.layout)?;
            has_posted = true;
            if plan.with_peak {
                tally.posts.push(Stamp { time: watch.now, messages: plan.post_list });
                watch.worked()?;
            }
        }
    }
    if has_posted && !plan.with_peak {
        watch.worked()?;
    }
    Ok(has_posted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_receive_ends_two_way_sends_only_without_the_peak() {
        let ends = [false, true].map(|times_loop| {
            let mut tally = Tally::default();
            tally.count(100, 40, true, times_loop);
            tally.count(1, 90, false, times_loop);
            (tally.measured, tally.last)
        });
        assert_eq!(ends, [(100, 40), (100, 90)]);
    }
}
