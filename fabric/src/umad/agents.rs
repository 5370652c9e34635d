//! One port's agents: which gets each MAD, and what each has sent and still waits for. Linux: `core/mad.c`.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use mlx4_vfio::{Mad, MadHeader};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::abi::{Header, Registration};
use super::rmpp::{self, IS_RESPONSE, Receiver, Sender, VENDOR_CLASSES_WITH_OUI, kind, status};
use crate::channel::{Outcome, require};
use crate::service::Context;
use crate::wire::{self, Bytes};

/// As in Linux.
const AGENTS_OF_A_CHANNEL: u32 = 32;
/// Requests and RMPP sends that wait for an answer, and as many RMPP receives.
const MOST_TRANSFERS: usize = 4096;
/// For one message.
pub(super) const LONGEST: usize = 16 << 20;
/// Of all sends, of all receives, and of what waits for one channel.
const MOST_BYTES: usize = 64 << 20;
const SEGMENT_TIME: Duration = Duration::from_secs(2);
const RECEIVE_TIME: Duration = Duration::from_secs(40);
/// For which a finished receive still acknowledges repetitions.
const LINGER: Duration = Duration::from_secs(10);
/// How often all timers are looked at.
pub(super) const TIMER_STEP: Duration = Duration::from_millis(10);

const DIRECTED_ROUTE: u8 = 0x81;
const SUBNET_CLASSES: [u8; 2] = [0x01, DIRECTED_ROUTE];
const TRAP_REPRESS: u8 = 0x07;
const OUI_AT: usize = rmpp::PAYLOAD_AT + 1;
const PERMISSIVE_LID: u16 = 0xffff;

fn is_response(header: &MadHeader) -> bool {
    header.method & IS_RESPONSE != 0 || header.method == TRAP_REPRESS
}

struct Agent {
    channel: u64,
    /// The program's number for it.
    id: u32,
    takes: Registration,
}

/// Names a send or a receive. Peers choose the transactions of their requests, so those need the peer's LID too.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    agent: u32,
    class: u8,
    transaction: u64,
    requester: Option<u16>,
}

struct Send {
    /// As the program gave it, for the notice that it has timed out.
    header: Header,
    mad: Mad,
    segments: Option<Sender>,
    due: Instant,
    retries: u32,
}

impl Send {
    fn timeout(&self) -> Duration {
        let asked = Duration::from_millis(self.header.timeout_ms.into());
        match self.segments.as_ref().is_some_and(|segments| !segments.is_done()) {
            true if asked.is_zero() => SEGMENT_TIME,
            true => asked.min(SEGMENT_TIME),
            false => asked,
        }
    }

    /// Sends what the window has room for, as far as the outbox has. Gives whether there may be more.
    fn send_segments(&mut self, context: &mut Context) -> bool {
        const BURST: usize = 256;
        while context.outbox.len() < BURST {
            let Some(segment) = self.segments.as_mut().and_then(|segments| segments.next(&self.mad)) else {
                return false;
            };
            context.send(segment);
        }
        true
    }

    fn len(&self) -> usize {
        self.segments.as_ref().map_or(0, Sender::len)
    }
}

/// What a channel's program has yet to read.
#[derive(Default)]
pub(super) struct Inbox {
    packets: VecDeque<Vec<u8>>,
    bytes: usize,
}

impl Inbox {
    pub(super) fn first(&self) -> Option<&[u8]> {
        self.packets.front().map(Vec::as_slice)
    }

    pub(super) fn remove_first(&mut self) {
        self.bytes -= self.packets.pop_front().map_or(0, |packet| packet.len());
    }
}

pub(super) struct Agents {
    /// By the upper half of their requests' transactions.
    agents: BTreeMap<u32, Agent>,
    sends: HashMap<Key, Send>,
    /// Each with its first segment, and when it ends.
    receives: HashMap<Key, (Receiver, Mad, Instant)>,
    /// What those two hold. They are counted anew with the timers.
    bytes: [usize; 2],
    pub(super) inboxes: HashMap<u64, Inbox>,
    pub(super) context: Context,
    next_look: Instant,
}

impl Agents {
    pub(super) fn new() -> Self {
        let ((agents, sends, receives, bytes, inboxes), context) = (Default::default(), Context::new());
        Self { agents, sends, receives, bytes, inboxes, next_look: context.now, context }
    }

    pub(super) fn has_timers(&self) -> bool {
        !self.sends.is_empty() || !self.context.outbox.is_empty()
    }

    fn find(&self, channel: u64, id: u32) -> Option<u32> {
        self.agents
            .iter()
            .find(|(_, agent)| (agent.channel, agent.id) == (channel, id))
            .map(|(&number, _)| number)
    }

    fn listener(&self, class: u8, version: u8, oui: &[u8], methods: u128) -> Option<u32> {
        let takes = |own: &Registration| {
            (own.class, own.class_version) == (class, version)
                && own.methods & methods != 0
                && (own.oui == oui || !VENDOR_CLASSES_WITH_OUI.contains(&class))
        };
        self.agents.iter().find(|(_, agent)| takes(&agent.takes)).map(|(&number, _)| number)
    }

    pub(super) fn register(&mut self, channel: u64, takes: Registration) -> Outcome<u32> {
        let Registration { qpn, class, class_version, oui, methods, has_rmpp } = takes;
        let fits = class == 0
            || (qpn == 0) == SUBNET_CLASSES.contains(&class)
                && (!has_rmpp || rmpp::data_offset(class).is_some());
        require(
            qpn <= 1 && fits && self.listener(class, class_version, &oui, methods).is_none(),
            Errno::INVAL,
        )?;
        let id = (0..AGENTS_OF_A_CHANNEL).find(|&id| self.find(channel, id).is_none()).ok_or(Errno::NOMEM)?;
        let number = std::iter::repeat_with(|| fastrand::u32(1..1 << 24))
            .find(|number| !self.agents.contains_key(number));
        self.agents.extend(number.map(|number| (number, Agent { channel, id, takes })));
        Ok(id)
    }

    pub(super) fn unregister(&mut self, channel: u64, id: u32) -> Outcome {
        let number = self.find(channel, id).ok_or(Errno::INVAL)?;
        self.agents.remove(&number);
        self.sends.retain(|key, _| key.agent != number);
        self.receives.retain(|key, _| key.agent != number);
        Ok(())
    }

    pub(super) fn close(&mut self, channel: u64) {
        (0..AGENTS_OF_A_CHANNEL).for_each(|id| _ = self.unregister(channel, id));
        self.inboxes.remove(&channel);
    }

    /// Sends a program's message. `send_now` gets a single MAD, so that the program learns of a bad address, and says
    /// whether that has left.
    pub(super) fn write(
        &mut self,
        channel: u64,
        packet: &[u8],
        send_now: impl FnOnce(&Mad) -> Outcome<bool>,
    ) -> Outcome {
        let (header, message) = Header::read_from_prefix(packet).or(Err(Errno::INVAL))?;
        let agent = self.find(channel, header.agent).ok_or(Errno::IO)?;
        let (takes, mut bytes): (_, Bytes) = (self.agents[&agent].takes, [0; _]);
        bytes.iter_mut().zip(message).for_each(|(into, from)| *into = *from);
        let MadHeader { class, mut transaction, .. } = MadHeader::of(&bytes);
        let offset =
            rmpp::data_offset(class).filter(|_| takes.has_rmpp && rmpp::Header::of(&bytes).is_some());
        let lengths = offset.map_or(rmpp::PAYLOAD_AT..=bytes.len(), |offset| offset..=LONGEST);
        require(
            lengths.contains(&message.len()) && (takes.qpn == 0) == SUBNET_CLASSES.contains(&class),
            Errno::INVAL,
        )?;
        let is_response = is_response(&MadHeader::of(&bytes));
        if !is_response {
            transaction = u64::from(agent) << 32 | u64::from(transaction as u32);
            wire::edit_header(&mut bytes, |header| header.transaction = transaction);
        }
        let (mad, segments) = (header.address(bytes)?, offset.map(|offset| Sender::new(message, offset)));
        let key = Key { agent, class, transaction, requester: is_response.then_some(mad.lid) };
        let mut send = Send { header, mad, segments, due: self.context.now, retries: header.retries };
        // A program that does RMPP itself sends many MADs of one transaction.
        let is_kept = offset.is_some() || header.timeout_ms != 0;
        require(
            !is_kept
                || !self.sends.contains_key(&key)
                || offset.is_none() && rmpp::Header::of(&bytes).is_some(),
            Errno::INVAL,
        )?;
        require(
            !is_kept || self.sends.len() < MOST_TRANSFERS && self.bytes[0] + send.len() <= MOST_BYTES,
            Errno::NOMEM,
        )?;
        if offset.is_none() && !(self.context.outbox.is_empty() && send_now(&send.mad)?) {
            self.context.send(send.mad.clone());
        }
        send.send_segments(&mut self.context);
        (send.due, self.bytes[0]) = (send.due + send.timeout(), self.bytes[0] + send.len());
        self.sends.extend(is_kept.then_some((key, send)));
        Ok(())
    }

    fn deliver(&mut self, agent: u32, mut header: Header, message: &[u8]) {
        let Some(&Agent { channel, id, .. }) = self.agents.get(&agent) else { return };
        let (inbox, length) = (self.inboxes.entry(channel).or_default(), size_of::<Header>() + message.len());
        if inbox.bytes + length <= MOST_BYTES {
            (header.agent, header.length) = (id, length as u32);
            inbox.packets.push_back([header.as_bytes(), message].concat());
            inbox.bytes += length;
        }
    }

    /// Says whether an agent is there for it.
    pub(super) fn receive(&mut self, mad: &Mad) -> bool {
        let header @ MadHeader { class, class_version, method, transaction, .. } = MadHeader::of(&mad.bytes);
        let agent = match is_response(&header) {
            _ if header.base_version != 1 => return true,
            true => Some((transaction >> 32) as u32),
            false => self.listener(class, class_version, &mad.bytes[OUI_AT..][..3], 1 << method),
        };
        let Some((&agent, Agent { takes, .. })) = agent.and_then(|agent| self.agents.get_key_value(&agent))
        else {
            return false;
        };
        let (key, segment) = (
            Key { agent, class, transaction, requester: (!is_response(&header)).then_some(mad.lid) },
            rmpp::Header::of(&mad.bytes),
        );
        match segment {
            Some(segment) if takes.has_rmpp => {
                if let Err(status) = segment.check().and_then(|()| self.receive_segment(key, mad, &segment)) {
                    self.end_send(key, mad);
                    self.receives.remove(&key);
                    self.context.send(rmpp::refuse(mad, status));
                }
            }
            _ if key.requester.is_none() && !self.end_send(key, mad) && segment.is_none() => {}
            _ => self.deliver(agent, Header::of(mad), &mad.bytes),
        }
        true
    }

    /// Our send that `mad` is about.
    fn send_to(&mut self, key: Key, mad: &Mad) -> Option<&mut Send> {
        self.sends
            .get_mut(&key)
            .filter(|send| key.class == DIRECTED_ROUTE || [mad.lid, PERMISSIVE_LID].contains(&send.mad.lid))
    }

    /// Says whether there was a send to end.
    fn end_send(&mut self, key: Key, mad: &Mad) -> bool {
        self.send_to(key, mad).is_some() && self.sends.remove(&key).is_some()
    }

    /// Gives the status to abort with.
    fn receive_segment(&mut self, key: Key, mad: &Mad, header: &rmpp::Header) -> Result<(), u8> {
        match header.kind {
            kind::DATA => return self.receive_data(key, mad, header),
            kind::ACK => {}
            _ => return Ok(_ = self.end_send(key, mad)),
        }
        let Some(mut send) = self.send_to(key, mad).is_some().then(|| self.sends.remove(&key)).flatten()
        else {
            return Ok(());
        };
        if send.segments.as_mut().map_or(Ok(false), |segments| segments.acknowledge(header))? {
            (send.due, send.retries) = (self.context.now + send.timeout(), send.header.retries);
        }
        send.send_segments(&mut self.context);
        if send.segments.as_ref().is_some_and(Sender::is_done) {
            if key.requester.is_some() || send.header.timeout_ms == 0 {
                return Ok(());
            }
            self.context.send(rmpp::turn_round(mad));
        }
        self.sends.insert(key, send);
        Ok(())
    }

    fn receive_data(&mut self, key: Key, mad: &Mad, header: &rmpp::Header) -> Result<(), u8> {
        let (now, has_room) = (self.context.now, self.receives.len() < MOST_TRANSFERS);
        // A response that is coming in is not asked for again.
        let is_wanted = key.requester.is_some()
            || self.send_to(key, mad).map(|send| send.due = send.due.max(now + SEGMENT_TIME)).is_some();
        // A program may use a transaction again.
        if header.is_first()
            && key.requester.is_none()
            && is_wanted
            && self.receives.get(&key).is_some_and(|(old, ..)| old.is_done)
        {
            self.receives.remove(&key);
        }
        let (receiver, _, end) = match self.receives.entry(key) {
            Entry::Occupied(entry) if entry.get().1.lid == mad.lid => entry.into_mut(),
            Entry::Vacant(entry) if header.is_first() && is_wanted && has_room => {
                entry.insert((Receiver::new(), mad.clone(), now + RECEIVE_TIME))
            }
            Entry::Vacant(_) if header.is_first() && is_wanted => return Err(status::NO_RESOURCES),
            _ => return Ok(()),
        };
        if receiver.len() > LONGEST || self.bytes[1] > MOST_BYTES {
            return Err(status::NO_RESOURCES);
        }
        self.bytes[1] += mad.bytes.len();
        let (ack, whole) = receiver.receive(mad, header);
        ack.into_iter().for_each(|ack| self.context.send(ack));
        if let Some(message) = whole {
            *end = now + LINGER;
            // Under a flood of queries, the next one matters more than a lost ACK.
            if self.receives.len() > MOST_TRANSFERS / 2 {
                self.receives.remove(&key);
            }
            if key.requester.is_some() || self.end_send(key, mad) {
                self.deliver(key.agent, Header::of(mad), &message);
            }
        }
        Ok(())
    }

    /// Does what is due.
    pub(super) fn tick(&mut self) {
        let Self { sends, receives, context, .. } = self;
        if context.now < self.next_look {
            return;
        }
        self.next_look = context.now + TIMER_STEP;
        let has_timed_out = |_: &Key, send: &mut Send| {
            if send.send_segments(context) || context.now < send.due {
                return false;
            } else if send.retries == 0 {
                return true;
            }
            (send.retries, send.due) = (send.retries - 1, context.now + send.timeout());
            match &mut send.segments {
                Some(segments) => segments.rewind(),
                None => context.send(send.mad.clone()),
            }
            send.send_segments(context);
            false
        };
        let late: Vec<_> = sends.extract_if(has_timed_out).collect();
        let now = context.now;
        for (_, (_, first, _)) in
            receives.extract_if(|_, (_, _, end)| *end <= now).filter(|(_, (receiver, ..))| !receiver.is_done)
        {
            context.send(rmpp::refuse(&first, status::TOO_SLOW));
        }
        self.bytes = [
            sends.values().map(Send::len).sum(),
            receives.values().map(|(receiver, ..)| receiver.len()).sum(),
        ];
        for (key, Send { mut header, mad, .. }) in late {
            header.status = Errno::TIMEDOUT.raw_os_error() as u32;
            self.deliver(key.agent, header, &mad.bytes[..MadHeader::BYTES]);
        }
    }
}
