//! Seeded random runs: one thread against a simple reference, and destruction against a second thread.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use mlx4_vfio::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::rig::{Rig, TIMEOUT, stepped};

const PLACES: usize = 4;
const DEPTH: u32 = 3;

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0x6d6c_7834), failure_persistence: None, ..Config::default() }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Post(usize),
    Deliver(usize),
    Poll(usize),
    /// Destroys the SRQ in this place, and makes another.
    Replace(usize),
    /// Destroys the connection, and makes another.
    Reconnect,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        12 => (0..PLACES).prop_map(Step::Post),
        12 => (0..PLACES).prop_map(Step::Deliver),
        3 => (1..8usize).prop_map(Step::Poll),
        2 => (0..PLACES).prop_map(Step::Replace),
        1 => Just(Step::Reconnect),
    ];
    prop::collection::vec(step, 0..600)
}

/// What the CQ must give, if completions were a plain queue.
#[derive(Debug, PartialEq)]
enum Expected {
    Receive { srqn: Srqn, token: u64, immediate: u32 },
    Send { token: u64 },
}

fn check_against_reference(steps: &[Step], cqe_size: CqeSize) {
    let rig = Rig::on(stepped(""), OpenOptions::new().cqe_size(cqe_size).profile(Profile::default().srqs(1)));
    // Sixteen entries, all but one of them claimed, so the ring wraps all the time.
    let (domain, mut cq) = (rig.domain(), rig.cq(PLACES as u32 * DEPTH + DEPTH));
    let new_srq = |cq: &CompletionQueue| domain.srq(rig.pd(), cq, SrqConfig::new(DEPTH));
    let new_link = |cq: &CompletionQueue| {
        let mut link =
            (XrcInitiator::new(rig.pd(), cq, SendQueueConfig::new(DEPTH))?, XrcTarget::new(&domain)?);
        rig.connect(&mut link.1, &mut link.0);
        Ok::<_, Error>(link)
    };
    // An empty place is filled as soon as the CQ has room again.
    let mut srqs: [Option<(Srq, VecDeque<u64>)>; PLACES] = Default::default();
    let mut link = None;
    let mut pending = VecDeque::new();

    for (token, &step) in (0..).zip(steps.iter().chain(&[Step::Poll(20)])) {
        link = link.or_else(|| new_link(&cq).ok());
        srqs.iter_mut()
            .filter(|place| place.is_none())
            .for_each(|place| *place = new_srq(&cq).ok().map(|srq| (srq, VecDeque::new())));
        let is_from = |srq: &Srq, expected: &Expected| matches!(expected, Expected::Receive { srqn, .. } if *srqn == srq.number());
        let is_send = |expected: &Expected| matches!(expected, Expected::Send { .. });
        match step {
            Step::Post(place) => {
                let Some((srq, posted)) = &mut srqs[place] else { continue };
                let has_room =
                    posted.len() + pending.iter().filter(|e| is_from(srq, e)).count() < DEPTH as usize;
                assert_eq!(srq.post(token, &[]).is_ok(), has_room);
                posted.extend(has_room.then_some(token));
            }
            Step::Deliver(place) => {
                let (Some((srq, posted)), Some((initiator, _))) = (&mut srqs[place], &mut link) else {
                    continue;
                };
                let (srqn, immediate) = (srq.number(), token as u32);
                let has_room = pending.iter().filter(|e| is_send(e)).count() < DEPTH as usize;
                if let Some(&receive_token) = posted.front() {
                    assert_eq!(
                        initiator.post(srqn, SendRequest::inline(token, &[]).immediate(immediate)).is_ok(),
                        has_room
                    );
                    if has_room {
                        posted.pop_front();
                        pending.extend([
                            Expected::Receive { srqn, token: receive_token, immediate },
                            Expected::Send { token },
                        ]);
                        rig.settle();
                    }
                }
            }
            Step::Poll(count) => {
                for _ in 0..count {
                    let seen = cq.poll().unwrap().inspect(|c| c.status().unwrap()).map(|c| match c.srqn() {
                        Some(srqn) => {
                            Expected::Receive { srqn, token: c.token(), immediate: c.immediate().unwrap() }
                        }
                        None => Expected::Send { token: c.token() },
                    });
                    assert_eq!(seen, pending.pop_front());
                }
                // A poll has cleaned up after all that has gone.
                assert_eq!(rig.device().usage().srqs as usize, srqs.iter().flatten().count());
            }
            Step::Replace(place) => {
                srqs[place].take().into_iter().for_each(|(srq, _)| pending.retain(|e| !is_from(&srq, e)))
            }
            Step::Reconnect => {
                link = None;
                pending.retain(|expected| !is_send(expected));
            }
        }
    }
    assert_eq!(pending, []);
}

/// `rounds` says how many messages each short-lived SRQ gets. Every message is followed by one to a survivor.
fn destroy_while_another_thread_polls(rounds: &[u8]) {
    let rig = Rig::on(stepped(""), OpenOptions::new().profile(Profile::default().srqs(1)));
    let (domain, mut cq, idle_cq) = (rig.domain(), rig.cq(31), rig.cq(63));
    let mut survivor = domain.owned_srq(rig.pd(), &cq, OwnedSrqConfig::new(8, 8)).unwrap();
    let (survivor_srqn, handle) = (survivor.number(), cq.handle());
    // Of the 64 numbers only four are left, so each comes back almost at once.
    let _hogs: Vec<_> = (0..59).map(|_| rig.srq(&domain, &idle_cq, 0..1)).collect();
    let mut link = rig.link(&domain, SendQueueConfig::new(1));
    let (last_dropped, done) = (AtomicU64::new(0), AtomicBool::new(false));
    let deadline = std::time::Instant::now() + TIMEOUT;
    let wait_for_poller = || {
        assert!(std::time::Instant::now() < deadline);
        std::thread::yield_now();
    };

    let poller = || {
        let (mut survived, mut last_token) = (0u32, 0);
        loop {
            let (finished, dropped) = (done.load(SeqCst), last_dropped.load(SeqCst));
            match cq.poll().unwrap() {
                None if finished => return survived,
                None => wait_for_poller(),
                Some(completion) if completion.srqn() == Some(survivor_srqn) => {
                    let ticket = completion.into_ticket().unwrap();
                    assert_eq!(survivor.payload(&ticket).unwrap(), survived.to_le_bytes());
                    survivor.repost(ticket).unwrap();
                    survived += 1;
                }
                Some(completion) => {
                    // The message says which receive it was meant for, so one routed to a later SRQ shows.
                    assert_eq!(completion.immediate().map(u64::from), Some(completion.token()));
                    assert!(completion.token() > last_token && completion.token() >> 8 > dropped);
                    last_token = completion.token();
                }
            }
        }
    };

    std::thread::scope(|scope| {
        let poller = scope.spawn(poller);
        let mut sent = 0u32;
        for (round, &messages) in (1u64..).zip(rounds) {
            let mut srq = loop {
                match domain.srq(rig.pd(), &handle, SrqConfig::new(7)) {
                    Err(Error::NoRoomInCq { .. } | Error::Exhausted { .. }) => wait_for_poller(),
                    outcome => break outcome.unwrap(),
                }
            };
            for token in (round << 8..).take(messages.into()) {
                srq.post(token, &[]).unwrap();
                link.run(srq.number(), SendRequest::inline(0, &[]).immediate(token as u32)).unwrap();
                link.initiator.post(survivor_srqn, SendRequest::inline(0, &sent.to_le_bytes())).unwrap();
                // The survivor may be out of buffers until the poller gets a turn, which is in real time.
                while link.cq.poll().unwrap().inspect(|completion| completion.status().unwrap()).is_none() {
                    rig.device().sleep(std::time::Duration::from_millis(1));
                    assert!(std::time::Instant::now() < deadline);
                }
                sent += 1;
            }
            drop(srq);
            last_dropped.store(round, SeqCst);
        }
        done.store(true, SeqCst);
        assert_eq!(poller.join().unwrap(), sent);
    });
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn posting_delivery_polling_and_destruction_match_a_plain_queue(steps in steps(), small: bool) {
        check_against_reference(&steps, if small { CqeSize::Bytes32 } else { CqeSize::Bytes64 });
    }
}

proptest! {
    #![proptest_config(Config { max_shrink_iters: 0, ..seeded(12) })]

    #[test]
    fn srqs_are_destroyed_while_a_second_thread_polls(rounds in prop::collection::vec(0..=7u8, 200..400)) {
        destroy_while_another_thread_polls(&rounds);
    }
}
