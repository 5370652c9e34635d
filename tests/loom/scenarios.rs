//! In each, one thread owns the queues and plays the card, while another polls.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use crate::context::HeldNumber;
use crate::cq::{Consumer, queue_of};
use crate::dma::{DoorbellRecord, EntryRing, QPN, RECEIVE, SEND};
use crate::ids::{Qpn, Srqn};
use crate::sync::AtomicBool;
use crate::wq::{Attachments, PLACE, Queue, Route, SrqPoster, SrqSlots, Unpolled, WrIds};

struct Owner {
    attachments: Arc<Attachments>,
    ring: EntryRing,
    written: u32,
}

fn srq(srqn: u8) -> Queue {
    Queue::XrcSrq(Srqn::from_word(srqn.into()))
}

fn sender() -> Queue {
    Queue::Sender(Qpn::from_word(QPN.into()))
}

impl Owner {
    fn complete(&mut self, kind: u8, srqn: u8, slot: u8) {
        self.ring.write(self.written, kind, srqn, slot);
        self.written += 1;
    }

    /// A new SRQ of one receive, which completes at once.
    fn deliver_to_new_srq(&mut self, srqn: u8, token: u64) -> SrqPoster {
        let slots = SrqSlots::for_requests(1);
        self.attachments.attach(srq(srqn), Route::Srq(slots.completer([0; 2], 0, 0)), 1).unwrap();
        let mut poster = slots.poster();
        assert!(self.deliver(&mut poster, srqn, token));
        poster
    }

    /// Says whether the SRQ had room.
    fn deliver(&mut self, poster: &mut SrqPoster, srqn: u8, token: u64) -> bool {
        let mut posts = poster.start();
        let (slot, is_posted, _) = (posts.head(), posts.post(token), posts.finish());
        is_posted.then(|| self.complete(RECEIVE, srqn, (slot / PLACE) as u8)).is_some()
    }
}

/// `before` runs alone, and `during` against two polls. `verdict` gets its result, and every token that came.
fn check<S: 'static, T: 'static>(
    before: fn(&mut Owner) -> S,
    during: fn(&mut Owner, S) -> T,
    verdict: fn(T, &[u64]),
) {
    let explore = move |takes_runs: bool| {
        loom::model(move || {
            let (ring, record) = (EntryRing::default(), DoorbellRecord::default());
            let attachments =
                Arc::new(Attachments::new(0, Unpolled::new(ring.clone(), queue_of), record.clone(), false));
            let mut consumer = Consumer::new(ring.clone(), record, attachments.clone());
            let mut poll = || {
                let mut taken = None;
                consumer.take_run::<crate::cq::XrcReceives>(takes_runs.into(), &mut |completion| {
                    taken = Some(completion)
                });
                taken.or_else(|| consumer.poll(|| false).unwrap()).map(|completion| completion.token())
            };
            let mut owner = Owner { attachments, ring, written: 0 };
            let state = before(&mut owner);
            let thread = loom::thread::spawn(move || during(&mut owner, state));
            let mut tokens: Vec<_> = [poll(), poll()].into_iter().flatten().collect();
            let outcome = thread.join().unwrap();
            tokens.extend(std::iter::from_fn(poll));
            verdict(outcome, &tokens);
        })
    };
    [false, true].into_iter().for_each(explore);
}

#[test]
fn the_poller_never_finds_an_entry_before_its_srq() {
    check(
        |_| (),
        |owner, ()| (1..=2).for_each(|srqn| _ = owner.deliver_to_new_srq(srqn, srqn.into())),
        |(), tokens| assert_eq!(tokens, [1, 2]),
    );
}

#[test]
fn a_removed_srq_takes_only_its_own_entry_and_leaves_none_to_its_successor() {
    const FIRST: u64 = 1;
    const REMOVED: u64 = 2;
    const LAST: u64 = 3;
    const SUCCESSOR: u64 = 4;
    check(
        |owner| {
            [FIRST, REMOVED, LAST].into_iter().for_each(|srqn| _ = owner.deliver_to_new_srq(srqn as u8, srqn))
        },
        |owner, ()| {
            let is_free = Arc::new(AtomicBool::new(false));
            owner.attachments.detach(
                srq(REMOVED as u8),
                None,
                1,
                Some(Arc::new(HeldNumber(is_free.clone()))),
            );
            is_free.load(Acquire).then(|| owner.deliver_to_new_srq(REMOVED as u8, SUCCESSOR)).is_some()
        },
        |is_reused, tokens| {
            let others = &[FIRST, LAST, SUCCESSOR][..2 + usize::from(is_reused)];
            assert!(tokens == others || tokens == [&[FIRST, REMOVED], &others[1..]].concat(), "{tokens:?}");
        },
    );
}

#[test]
fn slots_go_round_between_poster_and_poller_with_no_token_lost() {
    check(
        |owner| owner.deliver_to_new_srq(1, 1),
        |owner, mut poster| {
            (2..=3).take_while(|&token| owner.deliver(&mut poster, 1, token)).last().unwrap_or(1)
        },
        |posted, tokens| assert_eq!(tokens, (1..=posted).collect::<Vec<_>>()),
    );
}

#[test]
fn a_reset_send_queue_never_takes_an_old_entry_for_a_new_request() {
    check(
        |owner| {
            let slots = Arc::new(WrIds::new(2, 0));
            owner.attachments.attach(sender(), Route::Sender(slots.clone()), 2).unwrap();
            slots.post(0, 1);
            owner.complete(SEND, 0, 0);
            slots
        },
        |owner, old| {
            let slots = Arc::new(WrIds::new(2, old.outstanding()));
            owner.attachments.restart(sender(), Route::Sender(slots.clone()));
            slots.post(0, 2);
            owner.complete(SEND, 0, 0);
        },
        |(), tokens| assert!(tokens == [2] || tokens == [1, 2], "{tokens:?}"),
    );
}
