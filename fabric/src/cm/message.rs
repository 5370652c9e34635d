//! The connection manager's messages (InfiniBand, volume 1, section 12.6, and annex 14 for XRC).

use mlx4_vfio::{MadHeader, Qpn};

use crate::sa::PathRecord;
use crate::wire::{self, Bytes, Field};

pub(crate) const CLASS: u8 = 0x07;
pub(super) const SEND: u8 = 0x03;

pub(crate) const REQUEST_DATA: usize = 92;
pub(crate) const REPLY_DATA: usize = 196;
pub(crate) const REJECT_DATA: usize = 148;

pub(super) const fn field(byte: usize, bit: usize, width: usize) -> Field {
    wire::field(MadHeader::BYTES + byte, bit, width)
}

/// Each end numbers its connections. A request has only the first of these.
pub(super) const SENDER: Field = field(0, 0, 32);
const RECEIVER: Field = field(4, 0, 32);

mod request {
    use super::{Field, field};
    pub const ID: u16 = 0x10;
    pub const SERVICE: Field = field(8, 0, 64);
    pub const GUID: Field = field(16, 0, 64);
    pub const QPN: Field = field(32, 0, 24);
    pub const READS_SERVED: Field = field(35, 0, 8);
    pub const READS_OUTSTANDING: Field = field(39, 0, 8);
    pub const REMOTE_RESPONSE_TIME: Field = field(43, 0, 5);
    pub const TRANSPORT: Field = field(43, 5, 2);
    pub const FLOW_CONTROL: Field = field(43, 7, 1);
    pub const PSN: Field = field(44, 0, 24);
    pub const LOCAL_RESPONSE_TIME: Field = field(47, 0, 5);
    pub const RETRIES: Field = field(47, 5, 3);
    pub const PKEY: Field = field(48, 0, 16);
    pub const MTU: Field = field(50, 0, 4);
    pub const RNR_RETRIES: Field = field(50, 5, 3);
    pub const REPETITIONS: Field = field(51, 0, 4);
    pub const HAS_SRQ: Field = field(51, 4, 1);
    pub const EXTENDED_TRANSPORT: Field = field(51, 5, 3);
    pub const LOCAL_LID: Field = field(52, 0, 16);
    pub const REMOTE_LID: Field = field(54, 0, 16);
    pub const LOCAL_GID: Field = field(56, 0, 128);
    pub const REMOTE_GID: Field = field(72, 0, 128);
    pub const FLOW_LABEL: Field = field(88, 0, 20);
    pub const RATE: Field = field(91, 2, 6);
    pub const TRAFFIC_CLASS: Field = field(92, 0, 8);
    pub const HOP_LIMIT: Field = field(93, 0, 8);
    pub const SERVICE_LEVEL: Field = field(94, 0, 4);
    pub const SUBNET_LOCAL: Field = field(94, 4, 1);
    pub const ACK_TIMEOUT: Field = field(95, 0, 5);
}

mod acknowledge {
    use super::{Field, field};
    pub const ID: u16 = 0x11;
    pub const STEP: Field = field(8, 0, 2);
    pub const SERVICE_TIME: Field = field(9, 0, 5);
}

mod reject {
    use super::{Field, field};
    pub const ID: u16 = 0x12;
    pub const STEP: Field = field(8, 0, 2);
    pub const DETAIL_BYTES: Field = field(9, 0, 7);
    pub const REASON: Field = field(10, 0, 16);
    /// After a timeout the sender may not know the receiver's number, so it names itself.
    pub const GUID: Field = field(12, 0, 64);
}

mod reply {
    use super::{Field, field};
    pub const ID: u16 = 0x13;
    pub const QPN: Field = field(12, 0, 24);
    /// In place of the other.
    pub const XRC_TARGET: Field = field(16, 0, 24);
    pub const PSN: Field = field(20, 0, 24);
    pub const READS_SERVED: Field = field(24, 0, 8);
    pub const READS_OUTSTANDING: Field = field(25, 0, 8);
    pub const ACK_DELAY: Field = field(26, 0, 5);
    pub const FLOW_CONTROL: Field = field(26, 7, 1);
    pub const RNR_RETRIES: Field = field(27, 0, 3);
    pub const HAS_SRQ: Field = field(27, 3, 1);
    pub const GUID: Field = field(28, 0, 64);
}

const READY: u16 = 0x14;
const DISCONNECT: u16 = 0x15;
const DISCONNECT_QPN: Field = field(8, 0, 24);
const DISCONNECTED: u16 = 0x16;

/// Times are 4.096 µs times 2 to a power. This is about a second.
pub(crate) const RESPONSE_TIME: u8 = 18;
pub(crate) const REPETITIONS: u8 = 15;
/// What a ConnectX-3 reports as its longest delay of an acknowledgement.
pub(crate) const ACK_DELAY: u8 = 15;

pub(crate) mod reason {
    pub const NO_RESOURCES: u16 = 3;
    pub const TIMEOUT: u16 = 4;
    pub const UNKNOWN_SERVICE: u16 = 8;
    pub const BAD_TRANSPORT: u16 = 9;
    pub const STALE_CONNECTION: u16 = 10;
    pub const BAD_MTU: u16 = 26;
    pub const DECLINED: u16 = 28;
}

/// What a connection carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Both ends are RC QPs.
    Rc,
    /// The active end is an XRC initiator, and the passive one a target.
    Xrc,
}

impl Transport {
    /// The type and the extended type.
    fn codes(self) -> (u8, u8) {
        if self == Self::Rc { (0, 0) } else { (3, 1) }
    }
}

/// What one end says of its QP.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Offer {
    pub(crate) transport: Transport,
    pub(crate) guid: u64,
    pub(crate) qpn: Qpn,
    /// Of the first packet that it expects.
    pub(crate) psn: u32,
    pub(crate) reads_served: u8,
    pub(crate) reads_outstanding: u8,
    /// For the other end to use.
    pub(crate) rnr_retries: u8,
    /// These two only inform the other end's program. XRC has neither.
    pub(crate) has_srq: bool,
    pub(crate) has_flow_control: bool,
    pub(crate) private_data: Vec<u8>,
}

/// What the active end decides for both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Terms {
    pub(crate) service: u64,
    /// From this end, whichever that is.
    pub(crate) path: PathRecord,
    pub(crate) ack_timeout: u8,
    pub(crate) retries: u8,
}

impl Terms {
    pub(crate) fn new(service: u64, path: PathRecord, retries: u8) -> Self {
        // There and back, and the peer's own delay.
        let ack_timeout = (path.packet_life.max(ACK_DELAY) + 1).min(31);
        Self { service, path, ack_timeout, retries: retries.min(7) }
    }
}

/// Which message an acknowledgement or a rejection is about.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    Request = 0,
    Reply = 1,
    Other = 2,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Body {
    Request(Terms, Offer),
    /// One that came, and that no listener could take, with the reason.
    BadRequest(u16),
    /// "I have it, and need this much time."
    Acknowledge(Step, u8),
    Reject {
        step: Step,
        reason: u16,
        guid: u64,
        private_data: Vec<u8>,
    },
    Reply(Offer),
    Ready,
    /// With the receiver's QP.
    Disconnect(Qpn),
    Disconnected,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Message {
    pub(crate) transaction: u64,
    pub(crate) sender: u32,
    pub(crate) receiver: u32,
    pub(crate) body: Body,
}

/// Private data ends every message.
pub(super) fn tail(bytes: &Bytes, len: usize) -> Vec<u8> {
    bytes[bytes.len() - len..].to_vec()
}

pub(super) fn set_tail(bytes: &mut Bytes, len: usize, data: &[u8]) {
    bytes[size_of::<Bytes>() - len..].iter_mut().zip(data).for_each(|(into, from)| *into = *from);
}

fn parse_request(bytes: &Bytes) -> Result<Body, u16> {
    use request::*;
    let codes = (TRANSPORT.get(bytes), EXTENDED_TRANSPORT.get(bytes));
    let transport = [Transport::Rc, Transport::Xrc].into_iter().find(|transport| transport.codes() == codes);
    let offer = Offer {
        transport: transport.ok_or(reason::BAD_TRANSPORT)?,
        guid: GUID.get(bytes),
        qpn: QPN.qpn(bytes).ok_or(reason::BAD_TRANSPORT)?,
        psn: PSN.get(bytes),
        reads_served: READS_SERVED.get(bytes),
        reads_outstanding: READS_OUTSTANDING.get(bytes),
        rnr_retries: RNR_RETRIES.get(bytes),
        has_srq: HAS_SRQ.get::<u8>(bytes) != 0,
        has_flow_control: FLOW_CONTROL.get::<u8>(bytes) != 0,
        private_data: tail(bytes, REQUEST_DATA),
    };
    let ack_timeout: u8 = ACK_TIMEOUT.get(bytes);
    let path = PathRecord {
        destination: LOCAL_GID.gid(bytes),
        source: REMOTE_GID.gid(bytes),
        source_index: 0,
        destination_lid: LOCAL_LID.get(bytes),
        source_lid: REMOTE_LID.get(bytes),
        flow_label: FLOW_LABEL.get(bytes),
        hop_limit: HOP_LIMIT.get(bytes),
        traffic_class: TRAFFIC_CLASS.get(bytes),
        pkey: PKEY.get(bytes),
        service_level: SERVICE_LEVEL.get(bytes),
        mtu: MTU.mtu(bytes).ok_or(reason::BAD_MTU)?,
        rate: RATE.get(bytes),
        packet_life: ack_timeout.saturating_sub(1),
    };
    Ok(Body::Request(
        Terms { service: SERVICE.get(bytes), path, ack_timeout, retries: RETRIES.get(bytes) },
        offer,
    ))
}

fn encode_request(bytes: &mut Bytes, Terms { service, path, ack_timeout, retries }: &Terms, offer: &Offer) {
    use request::*;
    let (transport, extended) = offer.transport.codes();
    // An XRC initiator has no receive queue, and its target sends no request.
    let unless_xrc = |value| if offer.transport == Transport::Rc { value } else { 0 };
    for (field, value) in [
        (READS_SERVED, unless_xrc(offer.reads_served)),
        (READS_OUTSTANDING, offer.reads_outstanding),
        (REMOTE_RESPONSE_TIME, RESPONSE_TIME),
        (LOCAL_RESPONSE_TIME, RESPONSE_TIME),
        (REPETITIONS, super::message::REPETITIONS),
        (TRANSPORT, transport),
        (EXTENDED_TRANSPORT, extended),
        (RETRIES, unless_xrc(*retries)),
        (RNR_RETRIES, unless_xrc(offer.rnr_retries)),
        (HAS_SRQ, unless_xrc(offer.has_srq.into())),
        (FLOW_CONTROL, offer.has_flow_control.into()),
        (MTU, path.mtu.code()),
        (RATE, path.rate),
        (TRAFFIC_CLASS, path.traffic_class),
        (HOP_LIMIT, path.hop_limit),
        (SERVICE_LEVEL, path.service_level),
        (SUBNET_LOCAL, (path.hop_limit <= 1).into()),
        (ACK_TIMEOUT, *ack_timeout),
    ] {
        field.set(bytes, value);
    }
    [(SERVICE, *service), (GUID, offer.guid)].into_iter().for_each(|(field, value)| field.set(bytes, value));
    [(QPN, offer.qpn.get()), (PSN, offer.psn), (FLOW_LABEL, path.flow_label)]
        .into_iter()
        .for_each(|(field, value)| field.set(bytes, value));
    [(PKEY, path.pkey), (LOCAL_LID, path.source_lid), (REMOTE_LID, path.destination_lid)]
        .into_iter()
        .for_each(|(field, value)| field.set(bytes, value));
    LOCAL_GID.set_gid(bytes, path.source);
    REMOTE_GID.set_gid(bytes, path.destination);
    set_tail(bytes, REQUEST_DATA, &offer.private_data);
}

fn parse_reply(bytes: &Bytes) -> Option<Offer> {
    use reply::*;
    // No connected QP has the number 0.
    let is_xrc = QPN.get::<u32>(bytes) == 0;
    Some(Offer {
        transport: if is_xrc { Transport::Xrc } else { Transport::Rc },
        guid: GUID.get(bytes),
        qpn: if is_xrc { XRC_TARGET } else { QPN }.qpn(bytes)?,
        psn: PSN.get(bytes),
        reads_served: READS_SERVED.get(bytes),
        reads_outstanding: READS_OUTSTANDING.get(bytes),
        rnr_retries: RNR_RETRIES.get(bytes),
        has_srq: HAS_SRQ.get::<u8>(bytes) != 0 && !is_xrc,
        has_flow_control: FLOW_CONTROL.get::<u8>(bytes) != 0,
        private_data: tail(bytes, REPLY_DATA),
    })
}

fn encode_reply(bytes: &mut Bytes, offer: &Offer) {
    use reply::*;
    let is_xrc = offer.transport == Transport::Xrc;
    if is_xrc { XRC_TARGET } else { QPN }.set(bytes, offer.qpn.get());
    HAS_SRQ.set(bytes, is_xrc || offer.has_srq);
    FLOW_CONTROL.set(bytes, !is_xrc && offer.has_flow_control);
    GUID.set(bytes, offer.guid);
    PSN.set(bytes, offer.psn);
    READS_SERVED.set(bytes, offer.reads_served);
    READS_OUTSTANDING.set(bytes, if is_xrc { 0 } else { offer.reads_outstanding });
    ACK_DELAY.set(bytes, super::message::ACK_DELAY);
    RNR_RETRIES.set(bytes, offer.rnr_retries);
    set_tail(bytes, REPLY_DATA, &offer.private_data);
}

impl Message {
    /// `None` for what is no message about a connection.
    pub(crate) fn parse(bytes: &Bytes) -> Option<Self> {
        let step = |field: Field| {
            [Step::Request, Step::Reply].get(field.get::<usize>(bytes)).copied().unwrap_or(Step::Other)
        };
        let MadHeader { attribute, method, transaction, .. } = MadHeader::of(bytes);
        let body = match (method == SEND).then_some(attribute)? {
            request::ID => parse_request(bytes).unwrap_or_else(Body::BadRequest),
            acknowledge::ID => {
                Body::Acknowledge(step(acknowledge::STEP), acknowledge::SERVICE_TIME.get(bytes))
            }
            reject::ID => Body::Reject {
                step: step(reject::STEP),
                reason: reject::REASON.get(bytes),
                guid: reject::GUID.get(bytes),
                private_data: tail(bytes, REJECT_DATA),
            },
            reply::ID => Body::Reply(parse_reply(bytes)?),
            READY => Body::Ready,
            DISCONNECT => Body::Disconnect(DISCONNECT_QPN.qpn(bytes)?),
            DISCONNECTED => Body::Disconnected,
            _ => return None,
        };
        Some(Self { transaction, sender: SENDER.get(bytes), receiver: RECEIVER.get(bytes), body })
    }

    pub(crate) fn encode(&self) -> Bytes {
        let mut whole = wire::header(CLASS, SEND, 0, self.transaction);
        let bytes = &mut whole;
        SENDER.set(bytes, self.sender);
        RECEIVER.set(bytes, self.receiver);
        let attribute = match &self.body {
            Body::Request(terms, offer) => {
                encode_request(bytes, terms, offer);
                request::ID
            }
            Body::BadRequest(_) => request::ID,
            &Body::Acknowledge(step, time) => {
                acknowledge::STEP.set(bytes, step as u8);
                acknowledge::SERVICE_TIME.set(bytes, time);
                acknowledge::ID
            }
            Body::Reject { step, reason, guid, private_data } => {
                reject::STEP.set(bytes, *step as u8);
                reject::REASON.set(bytes, *reason);
                if *reason == reason::TIMEOUT {
                    reject::DETAIL_BYTES.set(bytes, size_of_val(guid) as u8);
                    reject::GUID.set(bytes, *guid);
                }
                set_tail(bytes, REJECT_DATA, private_data);
                reject::ID
            }
            Body::Reply(offer) => {
                encode_reply(bytes, offer);
                reply::ID
            }
            Body::Ready => READY,
            Body::Disconnect(qpn) => {
                DISCONNECT_QPN.set(bytes, qpn.get());
                DISCONNECT
            }
            Body::Disconnected => DISCONNECTED,
        };
        wire::edit_header(bytes, |header| header.attribute = attribute);
        whole
    }
}
