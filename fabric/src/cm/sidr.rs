//! Service ID resolution (SIDR): asking which datagram QP serves a service (InfiniBand, volume 1, section 12.11).

use std::collections::{HashMap, VecDeque};

use mlx4_vfio::{Mad, MadHeader};

use super::message::{CLASS, SEND, field, set_tail, tail};
use crate::service::Context;
use crate::wire::{self, Bytes, Field};

pub(crate) const REQUEST_DATA: usize = 216;
pub(crate) const REPLY_DATA: usize = 136;

const REQUEST_ID: Field = field(0, 0, 32);

mod request {
    use super::{Field, field};
    pub const ID: u16 = 0x17;
    pub const PKEY: Field = field(4, 0, 16);
    pub const SERVICE: Field = field(8, 0, 64);
}

mod reply {
    use super::{Field, field};
    pub const ID: u16 = 0x18;
    pub const STATUS: Field = field(4, 0, 8);
    pub const QPN: Field = field(8, 0, 24);
    pub const SERVICE: Field = field(12, 0, 64);
    pub const QKEY: Field = field(20, 0, 32);
}

pub(crate) mod status {
    pub const SUCCESS: u8 = 0;
    pub const UNSUPPORTED: u8 = 1;
    pub const REJECTED: u8 = 2;
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Body {
    Request { pkey: u16 },
    Reply { status: u8, qpn: u32, qkey: u32 },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Message {
    pub(crate) transaction: u64,
    /// The asker's own number for the request.
    pub(crate) id: u32,
    pub(crate) service: u64,
    pub(crate) body: Body,
    pub(crate) private_data: Vec<u8>,
}

impl Message {
    pub(crate) fn request(service: u64, pkey: u16, private_data: Vec<u8>) -> Self {
        let id = fastrand::u32(1..);
        Self { transaction: id.into(), id, service, body: Body::Request { pkey }, private_data }
    }

    pub(crate) fn parse(bytes: &Bytes) -> Option<Self> {
        let MadHeader { attribute, method, transaction, .. } = MadHeader::of(bytes);
        let (service, body, data) = match (method == SEND).then_some(attribute)? {
            request::ID => (request::SERVICE, Body::Request { pkey: request::PKEY.get(bytes) }, REQUEST_DATA),
            reply::ID => {
                use reply::*;
                (
                    SERVICE,
                    Body::Reply { status: STATUS.get(bytes), qpn: QPN.get(bytes), qkey: QKEY.get(bytes) },
                    REPLY_DATA,
                )
            }
            _ => return None,
        };
        let (id, service) = (REQUEST_ID.get(bytes), service.get(bytes));
        Some(Self { transaction, id, service, body, private_data: tail(bytes, data) })
    }

    pub(crate) fn encode(&self) -> Bytes {
        let (attribute, service, data) = match self.body {
            Body::Request { .. } => (request::ID, request::SERVICE, REQUEST_DATA),
            Body::Reply { .. } => (reply::ID, reply::SERVICE, REPLY_DATA),
        };
        let mut bytes = wire::header(CLASS, SEND, attribute, self.transaction);
        REQUEST_ID.set(&mut bytes, self.id);
        service.set(&mut bytes, self.service);
        set_tail(&mut bytes, data, &self.private_data);
        match self.body {
            Body::Request { pkey } => request::PKEY.set(&mut bytes, pkey),
            Body::Reply { status, qpn, qkey } => {
                reply::STATUS.set(&mut bytes, status);
                reply::QPN.set(&mut bytes, qpn);
                reply::QKEY.set(&mut bytes, qkey);
            }
        }
        bytes
    }

    /// The answer to this request.
    pub(crate) fn reply(&self, status: u8, qpn: u32, qkey: u32, private_data: &[u8]) -> Bytes {
        Self { body: Body::Reply { status, qpn, qkey }, private_data: private_data.into(), ..*self }.encode()
    }
}

/// A connection manager's part in it.
#[derive(Default)]
pub(super) struct Lookups {
    /// Ours, by their ids, each with its reply once that has come.
    pub(super) asked: HashMap<u32, (Mad, Option<Body>)>,
    /// Those that wait for each service's listener.
    pub(super) backlogs: HashMap<u64, VecDeque<(Mad, Message)>>,
}

impl Lookups {
    pub(super) fn receive(&mut self, context: &mut Context, mad: &Mad, message: Message) {
        const BACKLOG: usize = 128;
        let is_same = |(old, request): &(Mad, Message)| old.has_peer_of(mad) && request.id == message.id;
        match (&message.body, self.backlogs.get_mut(&message.service)) {
            (Body::Reply { .. }, _) => {
                let asked = self.asked.get_mut(&message.id).filter(|(request, _)| request.has_peer_of(mad));
                asked.map(|(_, reply)| reply.get_or_insert(message.body));
            }
            (_, None) => context.send(mad.reply(message.reply(status::UNSUPPORTED, 0, 0, &[]))),
            (_, Some(backlog)) if backlog.len() == BACKLOG || backlog.iter().any(is_same) => {}
            (_, Some(backlog)) => backlog.push_back((mad.clone(), message)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_message_is_read_as_it_is_written_again(bytes: [u8; 256], attribute in request::ID..=reply::ID) {
            let mut bytes = bytes;
            wire::edit_header(&mut bytes, |header| (header.method, header.attribute) = (SEND, attribute));
            let message = Message::parse(&bytes).unwrap();
            prop_assert_eq!(Message::parse(&message.encode()), Some(message));
        }
    }
}
