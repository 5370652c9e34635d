//! Gives a peer one buffer for one I/O, as RDS does.
//!
//! The buffers are registered through a [`Registrar`] before any connection exists, from several threads.
//! The peer writes each, and ends its own access with the send that reports it.

mod common;

use common::{Result, next};
use mlx4_vfio::*;

const THREADS: usize = 4;
const PIECE: usize = 16;

fn main() -> Result {
    let (device, lid) = common::open()?;
    let pd = device.protection_domain()?;
    let (memory, registrar) = (Region::new(&pd, THREADS * PIECE)?, Registrar::new(&pd, &device.port(1)?)?);
    let grant = |index: usize| -> Result<_> {
        let mut fast = FastRegion::new(&pd, 1)?;
        let place = registrar.register(&mut fast, memory.piece(index * PIECE, PIECE, RemoteAccess::WRITE))?;
        Ok((fast, place))
    };

    // A mistake fails the registrar's QP. Only the culprit's region is lost: the QP is rebuilt for the rest.
    let (mut culprit, _) = grant(0)?;
    let grants = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|index| scope.spawn(move || grant(index))).collect();
        let twice = registrar.register(&mut culprit, memory.piece(0, PIECE, RemoteAccess::WRITE));
        assert!(twice.is_err() && culprit.is_stale());
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| "a thread panicked")?)
            .collect::<Result<Vec<_>>>()
    })?;
    drop(culprit);

    let (mut owner_cq, peer_cq) = (device.completion_queue(15)?, device.completion_queue(15)?);
    let new_qp = |cq| RcQp::new(&pd, cq, Receives::own(cq, 1), SendQueueConfig::new(2 * THREADS as u32));
    let (mut owner, mut peer) = (new_qp(&owner_cq)?, new_qp(&peer_cq)?);
    owner.connect(&QpAttributes::to(lid, peer.number()).remote_access(RemoteAccess::WRITE))?;
    peer.connect(&QpAttributes::to(lid, owner.number()))?;

    for (index, (fast, place)) in grants.iter().enumerate() {
        owner.post_receive(0, &[])?;
        peer.post(SendRequest::inline(0, &[index as u8; PIECE]).write_to(*place).signaled(false))?;
        peer.post(SendRequest::inline(0, &[]).invalidate(place.key).signaled(false))?;

        let done = next(&mut owner_cq)?;
        done.status()?;
        let mut bytes = [0; PIECE];
        memory.read(index * PIECE, &mut bytes)?;
        assert_eq!((done.invalidated_key(), bytes), (Some(fast.key()), [index as u8; PIECE]));
    }
    println!("{THREADS} buffers were registered with no connection, written, and invalidated by the peer");
    Ok(())
}
