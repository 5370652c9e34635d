//! Two ports' agents on a link that the test plays, with a clock that it moves. Stock programs are in `tools/tests/`.

use std::time::Duration;

use mlx4_vfio::{Mad, MadHeader};
use proptest::prelude::*;
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::abi::{Header, Registration};
use super::agents::Agents;
use crate::channel::Outcome;

const SA: u8 = 0x03;
const SA_HEADERS: usize = 56;
const GET_MULTI: u8 = 0x14;
const CHANNEL: u64 = 1;
const CLIENT: usize = 0;
const SERVER: usize = 1;

/// The client has LID 1, and the server LID 2.
struct Pair([Agents; 2]);

fn registration(methods: u128) -> Registration {
    Registration { qpn: 1, class: SA, class_version: 2, methods, oui: [0; _], has_rmpp: true }
}

fn data(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

impl Pair {
    fn new() -> Self {
        Self([0, 1 << GET_MULTI].map(|methods| {
            let mut agents = Agents::new();
            assert_eq!(agents.register(CHANNEL, registration(methods)), Ok(0));
            agents
        }))
    }

    /// The client sends a request by RMPP, and the server a response.
    fn write(&mut self, end: usize, transaction: u64, data: &[u8]) -> Outcome {
        let (mut bytes, mut mad) = ([0; _], MadHeader::new(SA, 2, GET_MULTI | (end as u8) << 7, 0x3a));
        mad.transaction = transaction;
        mad.write_to(&mut bytes);
        bytes[26] = 1;
        let mut header = Header::of(&Mad::to(2 - end as u16, bytes));
        (header.timeout_ms, header.retries) = (if end == CLIENT { 20_000 } else { 0 }, 20);
        self.0[end].write(CHANNEL, &[header.as_bytes(), &bytes[..SA_HEADERS], data].concat(), |_| Ok(false))
    }

    /// Runs the link until `end` has something to read. `link` says what arrives for each packet.
    fn read(&mut self, end: usize, mut link: impl FnMut(Mad) -> Vec<Mad>) -> Option<(Header, Vec<u8>)> {
        for _ in 0..20_000 {
            for from in [CLIENT, SERVER] {
                self.0[from].context.now += Duration::from_millis(50);
                self.0[from].tick();
                for mut mad in std::mem::take(&mut self.0[from].context.outbox) {
                    mad.lid = 1 + from as u16;
                    link(mad).iter().for_each(|mad| _ = self.0[1 - from].receive(mad));
                }
            }
            let inbox = self.0[end].inboxes.entry(CHANNEL).or_default();
            if let Some((header, message)) =
                inbox.first().and_then(|packet| Header::read_from_prefix(packet).ok())
            {
                let message = message.to_vec();
                inbox.remove_first();
                return Some((header, message));
            }
        }
        None
    }
}

#[test]
fn a_request_that_nobody_answers_comes_back_with_etimedout() {
    let mut pair = Pair::new();
    pair.write(CLIENT, 7, &[]).unwrap();
    assert_eq!(pair.write(CLIENT, 7, &[]), Err(Errno::INVAL), "the transaction is in use");
    let mut sent = 0;
    let (header, message) = pair
        .read(CLIENT, |_| {
            sent += 1;
            Vec::new()
        })
        .unwrap();
    assert_eq!(
        (header.status, message.len(), message[15], sent),
        (Errno::TIMEDOUT.raw_os_error() as u32, MadHeader::BYTES, 7, 21)
    );
}

#[test]
fn a_method_has_one_agent_and_a_channel_32() {
    let Pair([_, mut server]) = Pair::new();
    assert_eq!(server.register(2, registration(u128::MAX)), Err(Errno::INVAL));
    assert!((1..32).all(|id| server.register(CHANNEL, registration(0)) == Ok(id)));
    assert_eq!(server.register(CHANNEL, registration(0)), Err(Errno::NOMEM));
    server.close(CHANNEL);
    assert_eq!(server.register(2, registration(u128::MAX)), Ok(0));
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 64, ..crate::seeded() })]

    #[test]
    fn rmpp_carries_any_length_both_ways_over_a_bad_link(lens in [0..20_000_usize, 0..401], seed: u64, has_long_request: bool) {
        let (mut pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(seed));
        let mut link = |mad| vec![mad; [0, 2].get(random.usize(..20)).copied().unwrap_or(1)];
        let [request, response] = if has_long_request { lens } else { [lens[1], lens[0]] }.map(data);
        pair.write(CLIENT, 7, &request).unwrap();
        let (_, message) = pair.read(SERVER, &mut link).unwrap();
        prop_assert_eq!(&message[SA_HEADERS..], request);
        pair.write(SERVER, u64::from_be_bytes(*message[8..].first_chunk().unwrap()), &response).unwrap();
        let (header, message) = pair.read(CLIENT, &mut link).unwrap();
        prop_assert_eq!((header.status, &message[SA_HEADERS..]), (0, &response[..]));
    }

    /// The damage is in the common header and RMPP's.
    #[test]
    fn damaged_packets_leave_nothing_behind(seed: u64, nonsense in prop::collection::vec(0..3_u8, 0..400)) {
        let (mut pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(seed));
        let _ = pair.0[CLIENT].write(CHANNEL, &nonsense, |_| Ok(true));
        let _ = [1, 4].map(|request| Registration::read(request, &nonsense).and_then(|takes| pair.0[CLIENT].register(CHANNEL, takes)));
        pair.write(CLIENT, 7, &data(10_000)).unwrap();
        let mut link = |mut mad: Mad| {
            if random.u8(..8) == 0 {
                mad.bytes[random.usize(..36)] ^= 1 << random.u8(..8);
            }
            vec![mad]
        };
        while pair.read(CLIENT, &mut link).is_some() {}
        prop_assert!(!pair.0.iter().any(Agents::has_timers));
    }
}
