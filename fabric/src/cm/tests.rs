//! Two tables on a link that loses, repeats, reorders and damages messages, on a clock that the test moves.

use std::time::{Duration, Instant};

use mlx4_vfio::{Gid, Mad, Mtu, Qpn};
use proptest::prelude::*;

use super::IpHeader;
use super::exchange::{Exchange, Failure, Phase};
use super::message::{Body, Message, Offer, REPLY_DATA, REQUEST_DATA, Step, Terms, Transport, reason};
use super::table::{BACKLOG, Table};
use crate::sa::PathRecord;
use crate::service::{Context, Protocol};
use crate::wire;

const SERVICE: u64 = 7;
const CLIENT: usize = 0;
const SERVER: usize = 1;

fn terms() -> Terms {
    let path = PathRecord {
        destination: Gid([2; 16]),
        source: Gid([1; 16]),
        source_index: 0,
        destination_lid: 2,
        source_lid: 1,
        flow_label: 0xabcde,
        hop_limit: 1,
        traffic_class: 9,
        pkey: 0xffff,
        service_level: 3,
        mtu: Mtu::Bytes2048,
        rate: 7,
        packet_life: 15,
    };
    Terms { service: SERVICE, path, ack_timeout: 16, retries: 5 }
}

fn offer(qpn: u32, data_bytes: usize) -> Offer {
    Offer {
        transport: Transport::Rc,
        guid: 0x1234,
        qpn: Qpn::new(qpn).unwrap(),
        psn: 0xfe_dcba,
        reads_served: 2,
        reads_outstanding: 4,
        rnr_retries: 6,
        has_srq: false,
        has_flow_control: false,
        private_data: vec![qpn as u8; data_bytes],
    }
}

/// The client has LID 1, and the server LID 2.
struct Pair([(Table, Context); 2]);

impl Pair {
    fn new() -> Self {
        let now = Instant::now();
        let mut pair =
            Self([1, 2].map(|guid| (Table::new(guid), Context { now, outbox: Default::default() })));
        pair.0[SERVER].0.backlogs.insert(SERVICE, Default::default());
        pair
    }

    fn call(&mut self, qpn: u32) -> u32 {
        let (table, context) = &mut self.0[CLIENT];
        table.request(context.now, terms(), offer(qpn, 0), Mad::to(2, wire::header(7, 0, 0, 0))).unwrap()
    }

    fn exchanges(&self, end: usize) -> Vec<&Exchange> {
        self.0[end].0.exchanges.values().collect()
    }

    /// Lets 300 ms pass. `link` says what arrives for each message. Users that are `willing` agree at once.
    fn step(&mut self, willing: bool, mut link: impl FnMut(Mad) -> Vec<Mad>) {
        for from in [CLIENT, SERVER] {
            let (table, context) = &mut self.0[from];
            context.now += Duration::from_millis(300);
            table.tick(context);
            if willing {
                table.backlogs.values_mut().for_each(|backlog| backlog.clear());
                for exchange in
                    table.exchanges.values_mut().filter(|exchange| exchange.phase == Phase::Deciding)
                {
                    if exchange.is_active {
                        exchange.ready(context)
                    } else {
                        exchange.reply(offer(0x99, 0), context.now)
                    }
                }
            }
            for mut mad in std::mem::take(&mut context.outbox).into_iter().flat_map(&mut link) {
                let (table, context) = &mut self.0[1 - from];
                mad.lid = from as u16 + 1;
                table.receive(context, &mad);
            }
        }
    }

    fn run(&mut self, seconds: u32, willing: bool) {
        (0..seconds * 10 / 3).for_each(|_| self.step(willing, |mad| vec![mad]));
    }

    fn release_all(&mut self) {
        for (table, context) in &mut self.0 {
            table
                .exchanges
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| table.release(context, id));
        }
    }
}

#[test]
fn every_message_is_parsed_as_it_was_built() {
    let seen_by_server = Terms {
        path: PathRecord {
            destination: Gid([1; 16]),
            source: Gid([2; 16]),
            destination_lid: 1,
            source_lid: 2,
            ..terms().path
        },
        ..terms()
    };
    let target = Offer { transport: Transport::Xrc, reads_outstanding: 0, ..offer(0x80_0049, REPLY_DATA) };
    let reject =
        Body::Reject { step: Step::Other, reason: reason::TIMEOUT, guid: 5, private_data: vec![3; 148] };
    let same = [
        Body::Reply(target),
        Body::Acknowledge(Step::Reply, 22),
        reject,
        Body::Ready,
        Body::Disconnect(Qpn::MULTICAST),
        Body::Disconnected,
    ];
    let request = [terms(), seen_by_server].map(|terms| Body::Request(terms, offer(0x48, REQUEST_DATA)));
    for [built, parsed] in same.map(|body| [body.clone(), body]).into_iter().chain([request]) {
        let message = |body| Message { transaction: u64::MAX - 1, sender: 11, receiver: 12, body };
        assert_eq!(Message::parse(&message(built).encode()), Some(message(parsed)));
    }
}

#[test]
fn a_silent_peer_is_asked_sixteen_times_and_then_told() {
    let (mut pair, mut sent) = (Pair::new(), Vec::new());
    pair.call(0x48);
    for _ in 0..100 {
        pair.step(true, |mad| {
            sent.extend(Message::parse(&mad.bytes).map(|message| message.body));
            Vec::new()
        });
    }
    assert!(matches!(sent.pop(), Some(Body::Reject { reason: reason::TIMEOUT, .. })));
    assert_eq!((sent.len(), pair.exchanges(CLIENT)[0].failure.clone()), (16, Some(Failure::Silence)));
}

#[test]
fn a_slow_user_is_waited_for_but_not_for_ever() {
    for (seconds, phase) in [(50, Phase::Established), (70, Phase::Closed)] {
        let mut pair = Pair::new();
        pair.call(0x48);
        pair.run(seconds, false);
        pair.run(3, true);
        assert_eq!(pair.exchanges(CLIENT)[0].phase, phase);
    }
}

#[test]
fn a_restarted_peer_is_told_of_its_stale_connection() {
    let mut pair = Pair::new();
    pair.call(0x48);
    pair.run(3, true);
    pair.0[CLIENT].0 = Table::new(1);
    pair.call(0x48);
    pair.run(3, true);
    assert!(matches!(
        pair.exchanges(CLIENT)[0].failure,
        Some(Failure::Rejected(reason::STALE_CONNECTION, _))
    ));
    assert_eq!(pair.exchanges(SERVER)[0].phase, Phase::Closed);
}

#[test]
fn a_connection_in_time_wait_is_not_stale() {
    let mut pair = Pair::new();
    pair.call(0x10);
    pair.run(2, true);
    let (table, context) = &mut pair.0[SERVER];
    table.exchanges.values_mut().for_each(|exchange| {
        (exchange.phase, exchange.due) = (Phase::TimeWait, context.now + Duration::from_secs(60))
    });
    pair.0[CLIENT].0 = Table::new(1);
    pair.call(0x10);
    pair.run(2, true);
    assert_eq!(pair.exchanges(CLIENT)[0].phase, Phase::Established);
}

#[test]
fn requests_beyond_the_backlog_are_rejected() {
    let mut pair = Pair::new();
    (0..BACKLOG as u32 + 5).for_each(|nth| _ = pair.call(0x100 + nth));
    pair.run(1, false);
    let is_refused =
        |exchange: &&&Exchange| matches!(exchange.failure, Some(Failure::Rejected(reason::NO_RESOURCES, _)));
    assert_eq!(
        (pair.exchanges(SERVER).len(), pair.exchanges(CLIENT).iter().filter(is_refused).count()),
        (BACKLOG, 5)
    );
}

#[test]
fn a_request_that_comes_again_after_the_time_wait_expires() {
    let (mut pair, mut copy) = (Pair::new(), None);
    pair.call(0x48);
    pair.step(true, |mad| {
        copy.get_or_insert(mad.clone());
        vec![mad]
    });
    pair.run(2, true);
    pair.release_all();
    pair.run(5, false);
    assert!(pair.exchanges(SERVER).is_empty());
    pair.0[CLIENT].1.send(copy.unwrap());
    pair.run(59, false);
    assert_eq!(pair.exchanges(SERVER)[0].phase, Phase::Deciding);
    pair.run(3, false);
    assert!(pair.exchanges(SERVER).is_empty() && pair.0[SERVER].0.backlogs[&SERVICE].is_empty());
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn loss_repetition_and_delay_make_one_connection(seed: u64) {
        let (mut pair, mut random, mut delayed) = (Pair::new(), fastrand::Rng::with_seed(seed), [Vec::new(), Vec::new()]);
        pair.call(0x48);
        let mut link = |mad: Mad| {
            let late = &mut delayed[usize::from(mad.lid - 1)];
            match random.u8(..8) {
                0 => Vec::new(),
                1 => std::mem::replace(late, vec![mad]),
                2 => vec![mad.clone(), mad],
                _ => [vec![mad], std::mem::take(late)].concat(),
            }
        };
        (0..100).for_each(|_| pair.step(true, &mut link));
        for end in [CLIENT, SERVER] {
            prop_assert_eq!(pair.exchanges(end).iter().map(|exchange| exchange.phase).collect::<Vec<_>>(), [Phase::Established]);
        }
        pair.release_all();
        (0..100).for_each(|_| pair.step(false, &mut link));
        // A copy of the request that outlives the time-wait is a new one, and waits a minute for the listener.
        let is_new = |exchange: &&Exchange| exchange.phase == Phase::Deciding && !exchange.was_established;
        prop_assert!(pair.exchanges(CLIENT).is_empty() && pair.exchanges(SERVER).iter().all(is_new));
        pair.run(61, false);
        prop_assert!(pair.exchanges(CLIENT).is_empty() && pair.exchanges(SERVER).is_empty());
    }

    #[test]
    fn damaged_messages_leave_nothing_behind(seed: u64) {
        let (mut pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(seed));
        (0..4).for_each(|nth| _ = pair.call(0x48 + nth));
        for _ in 0..20 {
            pair.step(random.bool(), |mad| {
                let mut damaged = mad.clone();
                (0..random.u8(1..4)).for_each(|_| damaged.bytes[random.usize(16..120)] = random.u8(..));
                vec![damaged, mad]
            });
        }
        pair.release_all();
        pair.run(200, false);
        prop_assert!(pair.exchanges(CLIENT).is_empty() && pair.exchanges(SERVER).is_empty());
    }

    #[test]
    fn an_ip_header_is_refused_or_comes_back_the_same(family in prop::sample::select(&[0x40, 0x60, 0x50][..]), mut bytes in prop::collection::vec(any::<u8>(), 2..92)) {
        bytes[..2].copy_from_slice(&[0, family]);
        let parsed = IpHeader::parse(&bytes);
        prop_assert_eq!(parsed.is_some(), family != 0x50 && bytes.len() >= IpHeader::BYTES);
        let encoded = parsed.map(|(header, data)| header.encode(data)).unwrap_or_default();
        prop_assert_eq!(IpHeader::parse(&encoded), parsed);
    }
}
