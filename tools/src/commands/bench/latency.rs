//! The timed loop of the latency tests. A sample is the time from one post to the next.

use anyhow::Result;
use hdrhistogram::Histogram;

use super::lane::{Lane, Progress};
use super::plan::{Plan, Side, Verb};
use super::watch::{Phase, Watch};

/// Over a quarter of an hour, in the ticks of any CPU.
const LONGEST_SAMPLE: u64 = 1 << 43;

pub(super) struct Samples {
    /// In order. A run for a time keeps none.
    pub(super) ticks: Vec<u64>,
    pub(super) histogram: Histogram<u64>,
    pub(super) busy: u64,
}

impl Samples {
    /// With the memory that the loop will need, already touched.
    pub(super) fn new(plan: &Plan) -> Result<Self> {
        let mut ticks = vec![1; plan.length.count().unwrap_or(0) as usize];
        ticks.clear();
        let mut histogram = Histogram::new_with_max(LONGEST_SAMPLE, 3)?;
        histogram.reset();
        Ok(Self { ticks, histogram, busy: 0 })
    }
}

struct Rally<'a, 'b, 'c> {
    lane: &'a mut Lane<'b>,
    watch: &'a mut Watch<'c>,
    /// Messages that have come, and that have been waited for.
    arrived: u64,
    awaited: u64,
}

pub(super) fn run(lane: &mut Lane<'_>, watch: &mut Watch<'_>, samples: &mut Samples) -> Result<()> {
    let plan = lane.plan;
    // perftest's server opens a rally of writes, and its client every other.
    let opens = (lane.side == Side::Server) == (plan.verb == Verb::Write);
    let (limit, mut last_post) = (lane.channels[0].flow.limit, 0);
    let mut rally = Rally { lane, watch, arrived: 0, awaited: 0 };
    if !opens {
        rally.await_message()?;
    }
    rally.watch.start();
    for number in 0..limit {
        let now = rally.watch.now;
        let is_measured = number > 0 && rally.watch.phase() == Phase::Measured;
        if number + 1 == limit {
            rally.watch.announce_end();
        }
        rally.post(number)?;
        // The message is on its way, so this delays nothing.
        let sample = now.saturating_sub(std::mem::replace(&mut last_post, now));
        if is_measured {
            samples.histogram.saturating_record(sample);
            samples.ticks.extend((limit != u64::MAX).then_some(sample));
        }
        rally.until(|rally| !rally.lane.channels[0].flow.awaits_signal(plan))?;
        if plan.is_ping_pong() && (opens || number + 1 < limit) {
            rally.await_message()?;
        }
        if rally.watch.phase() == Phase::Over {
            break;
        }
    }
    samples.busy = rally.watch.busy;
    if plan.verify && plan.verb == Verb::Write {
        let Lane { channels, layout, .. } = rally.lane;
        layout.restore(&channels[0].memory)?;
    }
    Ok(())
}

impl Rally<'_, '_, '_> {
    #[inline(always)]
    fn post(&mut self, number: u64) -> Result<()> {
        let Lane { plan, channels, layout, .. } = self.lane;
        let channel = &mut channels[0];
        // A write has no completion at its target, which watches its last byte count instead.
        if plan.verb == Verb::Write {
            let (last, count) = (channel.flow.size - 1, (number + 1) as u8);
            match channel.flow.size <= plan.inline as usize {
                true => layout.payload[last] = count,
                false => channel.memory.write(last, &[count])?,
            }
        }
        channel.post(plan, layout)?;
        self.watch.worked()
    }

    #[inline(always)]
    fn await_message(&mut self) -> Result<()> {
        self.awaited += 1;
        if self.lane.plan.verb == Verb::Send {
            return self.until(|rally| rally.arrived >= rally.awaited);
        }
        let Lane { plan, channels, layout, .. } = self.lane;
        let (memory, before_last) = (&channels[0].memory, channels[0].flow.size - 1);
        let (last, mut word) = (layout.landing() + before_last, [0; 4]);
        loop {
            memory.read(last & !3, &mut word)?;
            if word[last & 3] == self.awaited as u8 {
                break;
            }
            self.watch.waited()?;
            if self.watch.phase() == Phase::Over {
                return Ok(());
            }
        }
        if plan.verify {
            layout.check(memory, layout.landing(), before_last)?;
        }
        self.watch.worked()
    }

    /// Takes completions until `is_done`, or until the time is over.
    #[inline(always)]
    fn until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        while !is_done(self) && self.watch.phase() != Phase::Over {
            let progress = match self.lane.poll()? {
                Progress::Nothing => self.lane.wait(self.watch)?,
                progress => progress,
            };
            if !matches!(progress, Progress::Nothing) {
                self.arrived += u64::from(matches!(progress, Progress::Received));
                self.watch.worked()?;
            }
        }
        Ok(())
    }
}
