//! The safety claims that the compiler holds. Each has a twin that differs in its last line and does compile, so
//! that it cannot fail for another reason.

macro_rules! claim {
    ($name:ident($($parameters:tt)*) { $($start:tt)* } allows { $($good:tt)* } but not { $($bad:tt)* }) => {
        #[doc = claim!(@test "", ($($parameters)*) { $($start)* $($good)* })]
        #[doc = claim!(@test "compile_fail", ($($parameters)*) { $($start)* $($bad)* })]
        mod $name {}
    };
    (@test $kind:literal, $($function:tt)*) => {
        concat!("```", $kind, "\nuse mlx4_vfio::*;\nfn claim", stringify!($($function)*), "\n```")
    };
}

claim! {
    a_ticket_is_spent_once(srq: &mut OwnedSrq, first: Ticket, second: Ticket) { let _ = srq.repost(first); }
    allows { let _ = srq.repost(second); }
    but not { let _ = srq.repost(first); }
}

claim! {
    a_completion_gives_one_ticket(first: Completion, second: Completion) { let _ = first.into_ticket(); }
    allows { let _ = second.into_ticket(); }
    but not { let _ = first.into_ticket(); }
}

claim! {
    a_ticket_cannot_be_cloned() { fn needs<T: Clone>() {} }
    allows { needs::<Srqn>(); }
    but not { needs::<Ticket>(); }
}

claim! {
    a_completion_cannot_be_cloned() { fn needs<T: Clone>() {} }
    allows { needs::<Srqn>(); }
    but not { needs::<Completion>(); }
}

claim! {
    a_payload_ends_with_its_srq(srq: OwnedSrq, ticket: Ticket) { let message = srq.payload(&ticket); }
    allows { drop(message); drop(srq); }
    but not { drop(srq); drop(message); }
}

claim! {
    a_payload_ends_with_its_ticket(srq: OwnedSrq, ticket: Ticket) { let message = srq.payload(&ticket); }
    allows { drop(message); drop(ticket); }
    but not { drop(ticket); drop(message); }
}

claim! {
    a_cq_has_one_poller(cq: &mut CompletionQueue) { let shared: &CompletionQueue = cq; }
    allows { let _ = cq.poll(); }
    but not { let _ = shared.poll(); }
}

claim! {
    a_send_queue_has_one_poster(qp: &mut RcQp, request: SendRequest<'_>) { let shared: &RcQp = qp; }
    allows { let _ = qp.post(request); }
    but not { let _ = shared.post(request); }
}

claim! {
    nothing_overtakes_a_batch(srq: &mut Srq) { let mut batch = srq.batch(); }
    allows { let _ = batch.post(0, &[]); }
    but not { let _ = srq.post(0, &[]); }
}

claim! {
    the_card_writes_only_to_destinations(srq: &mut Srq, into: Destination, from: Source) {}
    allows { let _ = srq.post(0, &[into]); }
    but not { let _ = srq.post(0, &[from]); }
}

claim! {
    a_target_sends_nothing(near: &mut XrcInitiator, far: &mut XrcTarget, srqn: Srqn, request: SendRequest<'_>) {}
    allows { let _ = near.post(srqn, request); }
    but not { let _ = far.post(srqn, request); }
}

claim! {
    foreign_memory_needs_a_promise(pd: &ProtectionDomain, memory: std::ptr::NonNull<[u8]>) {}
    allows { let _ = unsafe { Region::from_raw(pd, memory, RemoteAccess::READ) }; }
    but not { let _ = Region::from_raw(pd, memory, RemoteAccess::READ); }
}
