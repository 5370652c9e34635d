//! The driver's own work queues, SRQ table and poller under loom, which tries their threads in every order that the
//! memory model allows. Only the card's memory is replaced.
#![allow(dead_code, unused_imports, unused_macros, reason = "the driver's files are used in part")]

#[macro_use]
#[path = "../../src/macros.rs"]
mod macros;

mod dma;
mod scenarios;

#[path = "../../src"]
mod driver {
    pub(crate) mod bits;
    pub(crate) mod error;
    pub(crate) mod ids;
    pub(crate) mod stage;
    pub(crate) mod table;
    pub(crate) mod wrapping;

    pub(crate) mod wq {
        mod attachments;
        mod route;
        mod srq_slots;
        mod unpolled;
        mod wr_ids;
        pub(crate) use {attachments::*, route::*, srq_slots::*, unpolled::*, wr_ids::*};
    }

    pub(crate) mod qp {
        pub(crate) mod opcode;
    }

    pub(crate) mod xrc {
        mod table;
        pub(crate) use table::*;
        pub(crate) const TARGET_BIT: u32 = 1 << 23;
    }

    pub(crate) mod cq {
        mod completion;
        mod cqe;
        mod poll;
        mod run;
        pub(crate) use {completion::Completion, poll::Consumer, poll::queue_of, run::XrcReceives};
    }
}

use driver::*;

mod sync {
    pub(crate) use loom::sync::Mutex;
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};

    pub(crate) fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}

mod context {
    /// Says when it is free again.
    pub(crate) struct HeldNumber(pub(crate) std::sync::Arc<crate::sync::AtomicBool>);

    impl Drop for HeldNumber {
        fn drop(&mut self) {
            self.0.store(true, std::sync::atomic::Ordering::Release);
        }
    }
}

mod prefetch {
    pub(crate) fn prefetch(_address: usize) {}
}

mod srq {
    pub(crate) fn repost_dropped(_buffer: crate::wq::BufferId) {}

    pub(crate) struct Ticket;

    impl Ticket {
        pub(crate) fn new(_buffer: crate::wq::BufferId, _len: u32) -> Self {
            Self
        }
    }
}
