//! A fast registration that is never posted must not use up a key.
//!
//! NFS over RDMA once advanced the key first and posted second. After a failed post, its next request named a
//! key that the card had never seen. Here the key moves only when the post succeeds.

mod common;

use common::{Result, next};
use mlx4_vfio::*;

fn main() -> Result {
    let (device, lid) = common::open()?;
    let (pd, mut cq) = (device.protection_domain()?, device.completion_queue(7)?);
    let (memory, mut fast) = (Region::new(&pd, 4)?, FastRegion::new(&pd, 1)?);
    let piece = memory.piece(0, 4, RemoteAccess::WRITE);
    // One QP is both ends. Its queue holds one request, so a post is easily made to fail.
    let mut qp = RcQp::new(&pd, &cq, Receives::own(&cq, 1), SendQueueConfig::new(1).fast_registration(true))?;
    qp.connect(&QpAttributes::to(lid, qp.number()).remote_access(RemoteAccess::WRITE))?;

    let mut place = qp.register(0, &mut fast, piece)?;
    next(&mut cq)?.status()?;
    let mut stale = place;
    // More than 256 rounds, so the key's tag wraps from 0xff to 0.
    for round in 0..300u32 {
        qp.invalidate(0, &mut fast)?;
        assert!(matches!(qp.register(0, &mut fast, piece), Err(Error::Post(PostError::QueueFull))));
        assert_eq!(fast.key(), place.key);
        next(&mut cq)?.status()?;

        (stale, place) = (place, qp.register(0, &mut fast, piece)?);
        assert_eq!((place.key >> 8, place.key as u8), (stale.key >> 8, (stale.key as u8).wrapping_add(1)));
        next(&mut cq)?.status()?;
        qp.post(SendRequest::inline(0, &round.to_be_bytes()).write_to(place))?;
        next(&mut cq)?.status()?;
    }

    // The peer of a stale key is refused. Being its own peer, this QP may see the refusal as a flush.
    qp.post(SendRequest::inline(0, b"late").write_to(RemoteAddress { key: stale.key, ..place }))?;
    let refusal = next(&mut cq)?.status().err().ok_or("a stale key worked")?;
    let mut bytes = [0; 4];
    memory.read(0, &mut bytes)?;
    assert_eq!(u32::from_be_bytes(bytes), 299);
    println!("300 failed posts left the key alone. A stale key changed nothing: {refusal}");
    Ok(())
}
