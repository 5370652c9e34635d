//! Drops QPs in mid-message, without losing one of their SRQ's buffers.
//!
//! A QP may have taken a buffer for a message that will never end, and a plain reset would lose that buffer. So
//! dropping a QP first moves it to the error state and waits for its last WQE, as IPoIB does. The buffer then comes
//! back like any other, in a completion that says it was flushed.

mod common;

use common::{Result, next};
use mlx4_vfio::*;

const BUFFERS: u32 = 8;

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
        drop((qp, peer));
        while let Some(completion) = cq.poll()? {
            // Failed or not, the buffer is free again.
            srq.repost(completion.into_ticket().ok_or("a receive came without its buffer")?)?;
            recovered += 1;
        }
        assert!(peer_cq.poll()?.is_none());
    }

    // With no retries, a peer can send as many messages as the SRQ has buffers only if none was lost.
    let last = connect(&cq, &peer_cq, &srq)?;
    (0..BUFFERS).try_for_each(|_| -> Result { Ok(next(&mut peer_cq)?.status()?) })?;
    drop(last);
    println!("20 QPs retired, {recovered} buffers recovered on the way, and all {BUFFERS} are still there");
    Ok(())
}
