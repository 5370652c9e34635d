//! One connection serves many receiver threads, each with its own SRQ and CQ, which come and go under traffic.
//!
//! A send to an SRQ that is gone breaks the connection for everyone. So a receiver leaves in this order:
//!
//! 1. it tells the sender;
//! 2. the sender stops, and waits until all that it has sent is acknowledged;
//! 3. the sender says so, here in a last message;
//! 4. only then does the receiver drop its SRQ.

mod common;

use std::sync::mpsc::{self, Sender};

use common::{Result, TIMEOUT, next};
use mlx4_vfio::*;

const THREADS: u32 = 4;
const VISITS: u32 = 5;
const GOODBYE: u32 = u32::MAX;

/// Between hosts these would travel as messages too.
enum Notice {
    Joined(Srqn),
    Leaving(Srqn),
}

/// Joins, takes `wanted` messages and whatever was already on its way, and leaves. Gives how many it got.
fn visit(
    device: &Device,
    pd: &ProtectionDomain,
    domain: &XrcDomain,
    sender: &Sender<Notice>,
    wanted: u32,
) -> Result<u32> {
    let mut cq = device.completion_queue(16)?;
    let mut srq = domain.owned_srq(pd, &cq, OwnedSrqConfig::new(16, 4))?;
    sender.send(Notice::Joined(srq.number()))?;
    for received in 0..GOODBYE {
        let completion = next(&mut cq)?;
        completion.status()?;
        if completion.immediate() == Some(GOODBYE) {
            return Ok(received);
        }
        assert_eq!(completion.immediate(), Some(received));
        let ticket = completion.into_ticket().ok_or("not a receive")?;
        assert_eq!(srq.payload(&ticket)?, srq.number().get().to_be_bytes());
        srq.repost(ticket)?;
        if received + 1 == wanted {
            sender.send(Notice::Leaving(srq.number()))?;
        }
    }
    Err("the sender never stopped".into())
}

/// Sends to everyone who is there, until all have been and gone. Gives how many messages that took.
fn serve(
    initiator: &mut XrcInitiator,
    cq: &mut CompletionQueue,
    notices: mpsc::Receiver<Notice>,
) -> Result<u32> {
    let (mut present, mut sent, mut gone) = (Vec::new(), 0, 0);
    while gone < THREADS * VISITS {
        match if present.is_empty() { Some(notices.recv_timeout(TIMEOUT)?) } else { notices.try_recv().ok() }
        {
            Some(Notice::Joined(srqn)) => present.push((srqn, 0)),
            Some(Notice::Leaving(srqn)) => {
                present.retain(|&(other, _)| other != srqn);
                gone += 1;
                // It arrives after all earlier messages. If its acknowledgement is lost, the repeat is
                // recognised by its sequence number, and needs no SRQ.
                initiator.post(srqn, SendRequest::inline(0, &[]).immediate(GOODBYE))?;
                next(cq)?.status()?;
            }
            None => {
                let mut batch = initiator.batch();
                for (srqn, count) in &mut present {
                    batch.post(*srqn, SendRequest::inline(0, &srqn.get().to_be_bytes()).immediate(*count))?;
                    (*count, sent) = (*count + 1, sent + 1);
                }
                drop(batch);
                present.iter().try_for_each(|_| -> Result { Ok(next(cq)?.status()?) })?;
            }
        }
    }
    Ok(sent)
}

fn main() -> Result {
    let (device, lid) = common::open()?;
    let (pd, domain, mut cq) =
        (device.protection_domain()?, device.xrc_domain()?, device.completion_queue(THREADS)?);
    let (mut initiator, mut target) =
        (XrcInitiator::new(&pd, &cq, SendQueueConfig::new(THREADS))?, XrcTarget::new(&domain)?);
    target.connect(&QpAttributes::to(lid, initiator.number()))?;
    initiator.connect(&QpAttributes::to(lid, target.number()))?;

    let (sender, notices) = mpsc::channel();
    let (sent, received) = std::thread::scope(|scope| -> Result<_> {
        let visits = |thread| {
            (0..VISITS)
                .map(|n| visit(&device, &pd, &domain, &sender, 10 + 7 * thread + n))
                .sum::<Result<u32>>()
        };
        let threads: Vec<_> = (0..THREADS).map(|thread| scope.spawn(move || visits(thread))).collect();
        let sent = serve(&mut initiator, &mut cq, notices)?;
        Ok((
            sent,
            threads
                .into_iter()
                .map(|thread| thread.join().map_err(|_| "a thread panicked")?)
                .sum::<Result<u32>>()?,
        ))
    })?;
    assert_eq!(sent, received);
    println!("{sent} messages reached {} receivers over one connection", THREADS * VISITS);

    // The wrong order, for comparison.
    let gone = domain.owned_srq(&pd, &device.completion_queue(1)?, OwnedSrqConfig::new(1, 4))?.number();
    initiator.post(gone, SendRequest::inline(0, &[]))?;
    let failure = next(&mut cq)?.status().err().ok_or("a send to a destroyed SRQ succeeded")?;
    assert_eq!(initiator.query()?.state, QpState::Error);
    println!("a send to a destroyed SRQ then broke it: {failure}");
    Ok(())
}
