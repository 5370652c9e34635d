//! What a kind of QP is to the card.

/// The transport, by the card's number for it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Service {
    Rc = 0,
    Uc = 1,
    Ud = 3,
    Xrc = 6,
    /// QP0 and QP1. Linux calls it MLX.
    Management = 7,
}

#[derive(Clone, Copy)]
pub(crate) struct Role {
    pub(crate) service: Service,
    /// It sends requests that are acknowledged.
    pub(crate) requester: bool,
    /// It acknowledges them.
    pub(crate) responder: bool,
}

impl Role {
    pub(crate) const fn two_way(service: Service) -> Self {
        let reliable = matches!(service, Service::Rc);
        Self { service, requester: reliable, responder: reliable }
    }

    pub(super) fn is_reliable(self) -> bool {
        self.requester || self.responder
    }

    /// It has no peer, and each request says where it goes.
    pub(super) fn is_datagram(self) -> bool {
        matches!(self.service, Service::Ud | Service::Management)
    }
}
