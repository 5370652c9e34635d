//! Each way to poll gives the same completions. A virtual clock makes each run of the card the same.

use mlx4_vfio::raw::{AttributeMask as Mask, Qp, QpInit, QpType, ReceiveSource, Recipient};
use mlx4_vfio::*;

use crate::rig::Rig;

type Poll = fn(&mut CompletionQueue, usize, &mut dyn FnMut(Completion)) -> Result<usize, BadCompletion>;

const ONE_BY_ONE: Poll = |cq, limit, each| {
    std::iter::from_fn(|| cq.poll().transpose()).take(limit).try_fold(0, |count, next| {
        each(next?);
        Ok(count + 1)
    })
};
const IN_BATCHES: [Poll; 2] =
    [|cq, limit, each| cq.poll_batch(limit, each), |cq, limit, each| raw::poll_runs(cq, limit, each)];

/// A QP that is its own peer, on an SRQ as verbs has them.
fn raw_qp(rig: &Rig, cq: &CompletionQueue, srq: &SrqHandle) -> Qp {
    let kind = QpType::Uc(ReceiveSource::Srq(srq, cq.as_ref()));
    let mut qp =
        Qp::new(QpInit { kind, pd: rig.pd(), send_cq: cq.as_ref(), sends: SendQueueConfig::new(8) }).unwrap();
    for (state, mask) in [
        (QpState::Init, Mask::PORT | Mask::PKEY_INDEX | Mask::ACCESS_FLAGS),
        (QpState::ReadyToReceive, Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN),
        (QpState::ReadyToSend, Mask::SQ_PSN),
    ] {
        qp.control.modify(state, &QpAttributes::to(rig.lid, qp.control.number()), mask).unwrap();
        // SAFETY: it is this QP's queue.
        #[allow(unsafe_code)]
        unsafe {
            qp.control.follow(state, qp.sends.as_mut().unwrap(), None);
        }
    }
    qp
}

/// Bursts of every kind lap the CQ many times. Now and then an SRQ is dropped from inside the poll.
fn story(seed: u64, poll: Poll) -> Vec<String> {
    let (rig, mut random, mut story) = (Rig::model(""), fastrand::Rng::with_seed(seed), Vec::new());
    let config = CqConfig::new(63).overcommit(true);
    let (domain, mut cq, region) =
        (rig.domain(), rig.device().completion_queue(config).unwrap(), rig.region(8));
    let (mut link, buffer) =
        (rig.link(&domain, SendQueueConfig::new(1)), [region.destination(0, 8).unwrap()]);
    let mut rc = RcQp::new(rig.pd(), &cq, Receives::own(&cq, 8), SendQueueConfig::new(8)).unwrap();
    rc.connect(&rig.to(&rc)).unwrap();
    let (mut plain, handle) = raw::SrqQueue::new(rig.pd(), None, SrqConfig::new(8), 0).unwrap();
    let (mut uc, mut xrc) = (raw_qp(&rig, &cq, &handle), None);
    for round in 0..60 {
        let srq = xrc.get_or_insert_with(|| domain.srq(rig.pd(), &cq, SrqConfig::new(8)).unwrap());
        let mut kind = 0;
        for token in (round * 8..).take(random.usize(..=8)) {
            kind = if random.u8(..3) == 0 { random.u8(..3) } else { kind };
            let request = SendRequest::inline(token, &b"12345678"[..random.usize(..=8)]);
            let request = if random.bool() { request.immediate(token as u32) } else { request };
            match kind {
                0 => srq.post(token, &buffer).map(|()| link.run(srq.number(), request).unwrap()),
                1 => rc.post_receive(token, &buffer).and_then(|()| rc.post(request)),
                _ => {
                    assert!(plain.try_post(token, buffer[0]));
                    let sends = uc.sends.as_mut().unwrap();
                    // SAFETY: it is a UC QP.
                    #[allow(unsafe_code)]
                    unsafe { sends.append(Recipient::Uc, &request) }.map(|()| sends.ring_doorbell())
                }
            }
            .unwrap();
        }
        rig.settle();
        if round == 59 {
            rc.post_receive(u64::MAX, &buffer).unwrap();
            rc.flush().unwrap();
            rig.settle();
        }
        loop {
            let limit = random.usize(1..6);
            let mut each = |completion: Completion| {
                xrc.take_if(|_| completion.token().is_multiple_of(7));
                story.push(format!("{completion:?}"));
            };
            let count = poll(&mut cq, limit, &mut each).unwrap();
            story.push(format!("{count} of {limit}"));
            if count < limit {
                break;
            }
        }
    }
    story
}

#[test]
fn batches_give_what_single_polls_do() {
    for seed in 0..4 {
        let expected = story(seed, ONE_BY_ONE);
        assert!(expected.len() > 300 && expected.iter().any(|line| line.contains("Flushed")));
        IN_BATCHES.into_iter().for_each(|poll| assert_eq!(story(seed, poll), expected));
    }
}

#[test]
fn a_bad_entry_ends_a_batch_and_costs_no_other() {
    let mut errors = 0;
    for seed in 0..40 {
        let outcomes = [ONE_BY_ONE, IN_BATCHES[0], IN_BATCHES[1]].map(|poll| {
            let rig = Rig::model(&format!("seed={seed}"));
            let (domain, mut cq, mut tokens) = (rig.domain(), rig.cq(8), Vec::new());
            let (srq, mut link) = (rig.srq(&domain, &cq, 0..4), rig.link(&domain, SendQueueConfig::new(4)));
            rig.card().inject("corrupt=cqe@2".parse().unwrap());
            (0..4).for_each(|_| {
                link.initiator.post(srq.number(), SendRequest::inline(0, &[]).signaled(false)).unwrap()
            });
            rig.settle();
            ([(); 2].map(|()| poll(&mut cq, 8, &mut |completion| tokens.push(completion.token()))), tokens)
        });
        assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "seed {seed}: {outcomes:?}");
        errors += usize::from(matches!(&outcomes[0], ([Err(_), Ok(2)], tokens) if *tokens == [0, 2, 3]));
    }
    assert!(errors > 0);
}
