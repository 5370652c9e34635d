//! What a kind of QP is to the card.

/// The transport, by the card's number for it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Service {
    Rc = 0,
    Uc = 1,
    Ud = 3,
    Xrc = 6,
    /// Software builds the packets' headers.
    Mlx = 7,
}

/// What a QP of [`Service::Mlx`] is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mlx {
    Qp0,
    Qp1,
    /// It sends QP1's packets of RoCE version 2, since a QP's context has one version. They all arrive at QP1.
    Qp1OverUdp,
    /// Ethernet frames that are not RoCE.
    Raw,
}

impl Mlx {
    /// The special QPs have fixed numbers, in this order: both ports' QP0, then both ports' QP1.
    pub(super) fn special_qp(self, port: u8) -> Option<u8> {
        [Self::Qp0, Self::Qp1].iter().position(|&kind| kind == self).map(|nth| 2 * nth as u8 + (port - 1))
    }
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
        matches!(self.service, Service::Ud | Service::Mlx)
    }
}
