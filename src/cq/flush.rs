//! Giving work back when the card has failed, and so will write no error CQEs. Linux's `mlx4_ib_poll_sw_comp` does
//! this for QPs; here SRQs return their tokens too.

use super::Completion;
use super::completion::Outcome;
use super::cqe::Entry;
use super::poll::Consumer;
use crate::ids::Qpn;
use crate::ledger::{Queue, Taken};

/// Requests that have left their ledgers, the next one last.
#[derive(Default)]
pub(super) struct Flushed(Vec<(Queue, u64)>);

impl Flushed {
    #[inline(always)]
    pub(super) fn next(&mut self, consumer: &mut Consumer) -> Option<Completion> {
        let (queue, token) = self.take(consumer)?;
        let (qpn, srqn) = match queue {
            Queue::XrcSrq(srqn) | Queue::PlainSrq(srqn) => (Qpn::from_word(0), Some(srqn)),
            Queue::Sender(qpn) | Queue::Receiver(qpn) | Queue::SrqUser(qpn) => (qpn, None),
        };
        let entry = Entry::flushed(qpn, matches!(queue, Queue::Sender(_)));
        Some(Completion { entry, taken: Taken::Token(token), srqn, outcome: Outcome::Failed })
    }

    #[cold]
    #[inline(never)]
    fn take(&mut self, consumer: &mut Consumer) -> Option<(Queue, u64)> {
        // The card may have written a last entry between the poll and its end.
        if self.0.is_empty() && !consumer.ring.is_written(consumer.index) {
            self.0 = consumer.routes.flush();
            self.0.reverse();
        }
        self.0.pop()
    }
}
