//! The peer's workloads, and their ids.

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    XrcPoll,
    SrqPost,
    XrcCycle,
    RcSrqCycle,
    RcOwnCycle,
    TwoThreads,
    SendPost,
    WritePost,
    SendPoll,
    EmptyPoll,
}

/// What the timed loops call.
#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Safe,
    /// The safe API, with SRQs that own their buffers.
    Owned,
    Verbs,
}

#[derive(Clone, Copy)]
pub struct Workload {
    pub kind: Kind,
    pub api: Api,
    /// Or 1 for a QP's own receive queue.
    pub srqs: usize,
    /// Completions for each call.
    pub batch: usize,
    /// Requests for each doorbell.
    pub chain: usize,
    pub cqe_bytes: usize,
    pub inline: bool,
    /// Whether the device has it.
    pub blueflame: bool,
}

impl Workload {
    pub fn all() -> Vec<Self> {
        use Kind::*;
        let base = Self {
            kind: EmptyPoll,
            api: Api::Safe,
            srqs: 0,
            batch: 16,
            chain: 1,
            cqe_bytes: 64,
            inline: false,
            blueflame: true,
        };
        let mut all = vec![base, Self { kind: SendPost, inline: true, blueflame: false, ..base }];
        for srqs in [1, 64, 4096] {
            let polls = [(16, 64), (16, 32), (1, 64), (1, 32)];
            all.extend(polls.map(|(batch, cqe_bytes)| Self {
                kind: XrcPoll,
                srqs,
                batch,
                cqe_bytes,
                ..base
            }));
            let posts = [(SrqPost, 1), (SrqPost, 16), (XrcCycle, 1), (XrcCycle, 16)];
            all.extend(posts.map(|(kind, chain)| Self { kind, srqs, chain, ..base }));
        }
        let sends = [(false, 1), (false, 16), (true, 1), (true, 16)];
        all.extend(sends.map(|(inline, chain)| Self { kind: SendPost, inline, chain, ..base }));
        let others = [(RcSrqCycle, 1), (RcOwnCycle, 1), (TwoThreads, 64), (WritePost, 0), (SendPoll, 0)];
        all.extend(others.map(|(kind, srqs)| Self { kind, srqs, ..base }));
        all.sort_by_key(|workload| (workload.kind as u8, !workload.blueflame));
        let apis = |kind| match kind {
            XrcPoll | SrqPost | XrcCycle => &[Api::Safe, Api::Owned, Api::Verbs][..],
            TwoThreads => &[Api::Verbs],
            _ => &[Api::Safe, Api::Verbs],
        };
        all.into_iter()
            .flat_map(|workload| apis(workload.kind).iter().map(move |&api| Self { api, ..workload }))
            .collect()
    }

    pub fn id(&self) -> String {
        let Self { kind, api, srqs, batch, chain, cqe_bytes, inline, blueflame } = *self;
        let work = match kind {
            Kind::XrcPoll => format!("xrc_poll/srqs{srqs}/batch{batch}/cqe{cqe_bytes}"),
            Kind::SrqPost => format!("srq_post/srqs{srqs}/chain{chain}"),
            Kind::XrcCycle => format!("xrc_cycle/srqs{srqs}/chain{chain}"),
            Kind::RcSrqCycle => "rc_cycle/srq".into(),
            Kind::RcOwnCycle => "rc_cycle/rq".into(),
            Kind::TwoThreads => format!("xrc_poll/srqs{srqs}/threads2"),
            Kind::SendPost => format!("send_post/{}/chain{chain}", if inline { "inline32" } else { "sge" }),
            Kind::WritePost => format!("write_post/sge/chain{chain}"),
            Kind::SendPoll => format!("send_poll/batch{batch}"),
            Kind::EmptyPoll => "empty_poll".into(),
        };
        work + if blueflame { "" } else { "/no_bf" } + ["", "/owned", "/verbs"][api as usize]
    }

    /// Whether its requests must go by BlueFlame.
    pub fn takes_blueflame(&self) -> bool {
        self.blueflame && self.inline && self.chain == 1
    }

    /// The receives that each queue has posted between rounds.
    pub fn depth(&self) -> u32 {
        if self.srqs == 1 { 2047 } else { 63 }
    }

    /// Whether send number `n` has a completion.
    #[inline(always)]
    pub fn is_signaled(kind: Kind, n: u64) -> bool {
        kind == Kind::SendPoll || n % 16 == 15
    }

    pub fn params(&self) -> String {
        let Self { srqs, batch, chain, cqe_bytes, .. } = *self;
        let (inline_bytes, blueflame, owned) =
            (if self.inline { 32 } else { 0 }, self.takes_blueflame(), self.api == Api::Owned);
        format!(
            r#"{{"srqs":{srqs},"batch":{batch},"chain":{chain},"cqe_bytes":{cqe_bytes},"inline_bytes":{inline_bytes},"blueflame":{blueflame},"owned":{owned}}}"#
        )
    }
}
