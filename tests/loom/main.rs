//! The driver's own ledgers, SRQ table and poller under loom, which tries their threads in every order that the
//! memory model allows. Only the card's memory is replaced.
#![allow(dead_code, unused_imports, unused_macros, reason = "the driver's files are used in part")]

#[macro_use]
#[path = "../../src/macros.rs"]
mod macros;

mod dma;
mod scenarios;

#[path = "../../src"]
mod driver {
    pub(crate) mod error;
    pub(crate) mod ids;
    pub(crate) mod stage;
    pub(crate) mod table;

    pub(crate) mod ledger {
        mod attachments;
        mod ordered;
        mod route;
        mod shared;
        mod unpolled;
        pub(crate) use {attachments::*, ordered::*, route::*, shared::*, unpolled::*};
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
        mod routes;
        pub(crate) use {completion::Completion, poll::Consumer, routes::queue_of};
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

mod icm {
    /// Says when it is free again.
    pub(crate) struct Number(pub(crate) std::sync::Arc<crate::sync::AtomicBool>);

    impl Drop for Number {
        fn drop(&mut self) {
            self.0.store(true, std::sync::atomic::Ordering::Release);
        }
    }
}

mod prefetch {
    pub(crate) fn prefetch(_address: usize) {}
}

mod srq {
    pub(crate) fn repost_dropped(_srq_id: u64, _slot: u32) {}

    pub(crate) struct Ticket;

    impl Ticket {
        pub(crate) fn new(_srq_id: u64, _slot: u16, _len: u32) -> Self {
            Self
        }
    }
}
