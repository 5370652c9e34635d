//! Retires a QP that receives from an SRQ, as IPoIB does, without losing one of the SRQ's buffers.
//!
//! A QP may have taken a buffer for a message that will never end. Resetting it would lose that buffer, so:
//!
//! 1. move it to the error state, which completes what it has taken;
//! 2. wait for the event which says that it takes no more;
//! 3. post a marker that completes on the same CQ, and so after those completions;
//! 4. drop it when the marker comes. Do not leave it in the error state: that slows the whole card.

mod common;

use std::time::Duration;

use common::{Result, TIMEOUT, next};
use mlx4_vfio::*;

const BUFFERS: u32 = 8;
const MARKER: u64 = u64::MAX;

/// Gives how many receives completed meanwhile.
fn retire(device: &Device, mut qp: RcQp, cq: &mut CompletionQueue, srq: &mut OwnedSrq) -> Result<u32> {
    qp.flush()?;
    let deadline = device.now() + TIMEOUT;
    while device.next_event() != Some(Event::LastReceiveTaken(qp.number())) {
        if device.now() > deadline {
            return Err("the QP never reported its last receive".into());
        }
        device.sleep(Duration::from_micros(50));
    }
    qp.post(SendRequest::inline(MARKER, &[]))?;
    for reposted in 0.. {
        let completion = next(cq)?;
        if completion.token() == MARKER {
            return Ok(reposted);
        }
        // Failed or not, the buffer is free again.
        srq.repost(completion.into_ticket().ok_or("a receive came without its buffer")?)?;
    }
    Err("the marker never came".into())
}

fn main() -> Result {
    let (device, lid) = common::open()?;
    let (pd, mut cq, mut peer_cq) =
        (device.protection_domain()?, device.completion_queue(15)?, device.completion_queue(31)?);
    let mut srq = OwnedSrq::new(&pd, &cq, OwnedSrqConfig::new(BUFFERS, 1 << 20))?;
    let message = Region::new(&pd, 1 << 20)?;
    let connect = |cq: &CompletionQueue, peer_cq: &CompletionQueue, srq: &OwnedSrq| -> Result<_> {
        let mut qp = RcQp::new(&pd, cq, srq, SendQueueConfig::new(1))?;
        let mut peer = RcQp::new(&pd, peer_cq, Receives::own(peer_cq, 1), SendQueueConfig::new(BUFFERS))?;
        qp.connect(&QpAttributes::to(lid, peer.number()))?;
        peer.connect(&QpAttributes::to(lid, qp.number()).rnr_retries(0))?;
        for _ in 0..BUFFERS {
            peer.post(SendRequest::gather(0, &[message.source(0, message.size())?]))?;
        }
        Ok((qp, peer))
    };

    // Long messages are in flight when each QP is retired.
    let mut recovered = 0;
    for _ in 0..20 {
        let (qp, peer) = connect(&cq, &peer_cq, &srq)?;
        recovered += retire(&device, qp, &mut cq, &mut srq)?;
        drop(peer);
        assert!(peer_cq.poll()?.is_none());
    }

    // With no retries, a peer can send as many messages as the SRQ has buffers only if none was lost.
    let last = connect(&cq, &peer_cq, &srq)?;
    (0..BUFFERS).try_for_each(|_| -> Result { Ok(next(&mut peer_cq)?.status()?) })?;
    drop(last);
    println!("20 QPs retired, {recovered} buffers recovered on the way, and all {BUFFERS} are still there");
    Ok(())
}
