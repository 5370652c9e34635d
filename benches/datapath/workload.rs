//! The peer's workloads, and their ids.

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    XrcPoll,
    SrqPost,
    XrcCycle,
    SendPost,
    EmptyPoll,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::XrcPoll => "xrc_poll",
            Self::SrqPost => "srq_post",
            Self::XrcCycle => "xrc_cycle",
            Self::SendPost => "send_post",
            Self::EmptyPoll => "empty_poll",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Workload {
    pub kind: Kind,
    pub srqs: usize,
    /// Completions that the peer takes in one call. Our API takes one at a time, and tells the card of each.
    pub batch: usize,
    /// Requests for each doorbell.
    pub chain: usize,
    pub cqe_bytes: usize,
    pub inline: bool,
    pub owned: bool,
}

impl Workload {
    pub fn all() -> Vec<Self> {
        let base = Self {
            kind: Kind::EmptyPoll,
            srqs: 0,
            batch: 16,
            chain: 1,
            cqe_bytes: 64,
            inline: false,
            owned: false,
        };
        let mut receives = Vec::new();
        for srqs in [1, 64, 4096] {
            for (batch, cqe_bytes) in [(16, 64), (16, 32), (1, 64), (1, 32)] {
                receives.push(Self { kind: Kind::XrcPoll, srqs, batch, cqe_bytes, ..base });
            }
            for (kind, chain) in
                [(Kind::SrqPost, 1), (Kind::SrqPost, 16), (Kind::XrcCycle, 1), (Kind::XrcCycle, 16)]
            {
                receives.push(Self { kind, srqs, chain, ..base });
            }
        }
        receives.sort_by_key(|workload| workload.kind as u8);
        let receives = receives.into_iter().flat_map(|workload| [workload, Self { owned: true, ..workload }]);
        let sends = [(false, 1), (false, 16), (true, 1), (true, 16)];
        let sends = sends.map(|(inline, chain)| Self { kind: Kind::SendPost, inline, chain, ..base });
        receives.chain(sends).chain([base]).collect()
    }

    pub fn id(&self) -> String {
        let Self { kind, srqs, batch, chain, cqe_bytes, inline, owned } = *self;
        let detail = match kind {
            Kind::XrcPoll => format!("/srqs{srqs}/batch{batch}/cqe{cqe_bytes}"),
            Kind::SrqPost | Kind::XrcCycle => format!("/srqs{srqs}/chain{chain}"),
            Kind::SendPost => format!("/{}/chain{chain}", if inline { "inline32" } else { "sge" }),
            Kind::EmptyPoll => String::new(),
        };
        format!("{}{detail}{}", kind.name(), if owned { "/owned" } else { "" })
    }

    pub fn params(&self) -> String {
        let Self { srqs, batch, chain, cqe_bytes, owned, .. } = *self;
        let inline_bytes = if self.inline { 32 } else { 0 };
        format!(
            r#"{{"srqs":{srqs},"batch":{batch},"chain":{chain},"cqe_bytes":{cqe_bytes},"inline_bytes":{inline_bytes},"blueflame":false,"owned":{owned}}}"#
        )
    }
}
