//! Handles a CQ from an event loop without losing a wake-up, and without starving the loop, as VNIC does.
//!
//! Each wake-up has a budget. When that is used up, the CQ moves to a worker thread, which polls until the
//! burst is over and then hands it back.

mod common;

use std::sync::mpsc;
use std::time::Duration;

use common::{Result, TIMEOUT, next};
use mlx4_vfio::*;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

const BUDGET: u32 = 8;
const DEPTH: u32 = 256;
/// Trickles that fit the budget, and bursts that do not.
const BURSTS: [u32; 8] = [1, 2, 200, 1, 3, 100, 1, 1];

/// A CQ and what is needed to serve it. Whoever has it owns the CQ, so there is no lock.
struct Receiver {
    cq: CompletionQueue,
    srq: OwnedSrq,
    completions: u32,
}

impl Receiver {
    /// Says whether there was a message.
    fn handle_one(&mut self) -> Result<bool> {
        let Some(completion) = self.cq.poll()? else { return Ok(false) };
        completion.status()?;
        assert_eq!(completion.immediate(), Some(self.completions));
        self.srq.repost(completion.into_ticket().ok_or("not a receive")?)?;
        self.completions += 1;
        Ok(true)
    }

    /// Says whether the CQ is empty and armed, or whether the budget ran out first.
    fn handle_wake_up(&mut self) -> Result<bool> {
        let mut is_armed = false;
        let limit = self.completions + BUDGET;
        while self.completions < limit {
            match (self.handle_one()?, is_armed) {
                (true, _) => is_armed = false,
                // A message that came just before the arming raises no event, so poll once more after it.
                (false, false) => self.cq.arm(Notify::Any).map(|()| is_armed = true)?,
                (false, true) => return Ok(true),
            }
        }
        Ok(false)
    }
}

fn main() -> Result {
    let (device, lid) = common::open()?;
    let (pd, domain) = (device.protection_domain()?, device.xrc_domain()?);
    let (cq, mut send_cq) = (device.completion_queue(DEPTH)?, device.completion_queue(DEPTH)?);
    let srq = domain.owned_srq(&pd, &cq, OwnedSrqConfig::new(DEPTH, 64))?;
    let (mut initiator, mut target) =
        (XrcInitiator::new(&pd, &send_cq, SendQueueConfig::new(DEPTH))?, XrcTarget::new(&domain)?);
    target.connect(&QpAttributes::to(lid, initiator.number()))?;
    initiator.connect(&QpAttributes::to(lid, target.number()))?;
    let (srqn, mut receiver) = (srq.number(), Receiver { cq, srq, completions: 0 });

    let ((to_worker, work), (to_loop, returned)) = (mpsc::channel::<Receiver>(), mpsc::channel());
    let worker = std::thread::spawn(move || -> Result {
        for mut receiver in work {
            while receiver.handle_one()? {}
            to_loop.send(receiver).map_err(|_| "the loop has gone")?;
        }
        Ok(())
    });

    let (mut sent, mut wake_ups, mut handovers) = (0, 0, 0);
    assert!(receiver.handle_wake_up()?);
    for burst in BURSTS {
        for n in 1..=burst {
            initiator.post(srqn, SendRequest::inline(0, b"data").immediate(sent).signaled(n == burst))?;
            sent += 1;
        }
        next(&mut send_cq)?.status()?;

        while receiver.completions < sent {
            // A real loop has other descriptors here.
            if poll(
                &mut [PollFd::new(receiver.cq.descriptor()?, PollFlags::POLLIN)],
                PollTimeout::try_from(TIMEOUT)?,
            )? == 0
            {
                return Err("a wake-up was lost".into());
            }
            wake_ups += 1;
            while !receiver.handle_wake_up()? {
                handovers += 1;
                to_worker.send(receiver).map_err(|_| "the worker has gone")?;
                receiver = returned.recv_timeout(TIMEOUT)?;
            }
        }
        device.sleep(Duration::from_millis(1));
    }
    drop(to_worker);
    worker.join().map_err(|_| "the worker panicked")??;

    assert!(receiver.completions == sent && handovers >= 2 && wake_ups < sent);
    println!("{sent} completions in {wake_ups} wake-ups; the worker took over {handovers} times");
    Ok(())
}
