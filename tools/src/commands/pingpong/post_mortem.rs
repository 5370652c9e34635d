//! The stock exchange carries neither the MTU nor the size, so two ends of ours compare them once a game has failed.

use std::time::{Duration, Instant};

use anyhow::anyhow;
use mlx4_vfio::{Syndrome, WorkError};

use super::Args;
use crate::peer::{Peer, Sign};

/// No message of the exchange starts so.
const MARK: u8 = b'!';
const WAIT: Duration = Duration::from_secs(2);

/// The peer's game has failed, and it waits for this end's settings.
pub(super) fn has_begun(peer: &Peer) -> bool {
    peer.next_byte() == Some(MARK)
}

fn swap(peer: &mut Peer, ours: [u32; 2]) -> Option<[u32; 2]> {
    let (start, message) = (Instant::now(), [&[MARK][..], &ours.map(u32::to_be_bytes).concat()].concat());
    peer.send(&message).ok()?;
    while peer.sign(WAIT / 20) == Sign::Silent && start.elapsed() < WAIT {}
    let theirs = has_begun(peer).then(|| peer.receive(message.len(), "its settings").ok())??;
    theirs[1..].as_chunks().0.first_chunk().map(|numbers| numbers.map(u32::from_be_bytes))
}

/// Either difference fails a request as too long, or as invalid.
pub(super) fn explain(args: &Args, peers: &mut [Peer], error: anyhow::Error) -> anyhow::Error {
    let syndrome = error.downcast_ref::<WorkError>().map(|work| work.syndrome);
    let is_a_sign = matches!(syndrome, Some(Syndrome::LocalLength | Syndrome::RemoteInvalidRequest));
    if !is_a_sign && !peers.iter().any(has_begun) {
        return error;
    }
    let ours = [args.mtu.bytes(), args.size];
    let answers: Vec<_> = peers.iter_mut().filter_map(|peer| swap(peer, ours)).collect();
    let differences =
        answers.iter().flat_map(|theirs| ["--mtu", "--size"].into_iter().zip(ours).zip(*theirs));
    match differences.into_iter().find(|((_, here), there)| here != there) {
        Some(((flag, here), there)) => anyhow!(
            "the two ends differ in {flag}, which is {here} here and {there} there; give both the same"
        ),
        None if answers.is_empty() => error.context(format!(
            "the peer seems to have another --mtu than {}, or another --size than {}",
            ours[0], ours[1]
        )),
        None => error,
    }
}
