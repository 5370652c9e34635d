//! Clients with bugs. Each gets an error, and delays nobody.

use rustix::net::SendFlags;

use super::proxy::{Proxy, Socket, Verdict};
use super::*;

// In postcard's encoding, which starts an enum with the number of its variant.
const OK: u8 = 0;
const CREATE: u8 = 0;
const DESTROY: u8 = 2;
const RESET_QP: u8 = 7;
const CHECK_HEALTH: u8 = 16;
const ALLOCATE_IOVA: u8 = 20;
const FREE_IOVA: u8 = 21;

fn hello(version: u8) -> Vec<u8> {
    [&b"mlx4vfio"[..], &[version, 0]].concat()
}

fn attached(owner: &Owner) -> Socket {
    let socket = Socket::connect(owner.server.path());
    assert_eq!(socket.ask(&hello(2))[0], OK);
    socket
}

#[track_caller]
fn assert_refusal(answer: &[u8], text: &str) {
    assert!(answer[0] != OK && String::from_utf8_lossy(answer).contains(text), "{}", answer.escape_ascii());
}

fn serves_others(owner: &Owner) {
    deaths::whole_run(&owner.name(), owner.directory.path()).unwrap();
}

#[test]
fn another_version_and_nonsense_are_named() {
    with_owner(|owner| {
        let greet = |bytes: &[u8]| Socket::connect(owner.server.path()).ask(bytes);
        assert_refusal(&greet(&hello(1)), "version 2 of the protocol, not 1");
        assert_refusal(&greet(b"GET / HTTP/1.1"), "no hello");
        let socket = attached(owner);
        assert_refusal(&socket.ask(&[0xff; 40_000]), "cannot read a request");
        assert_eq!(socket.ask(&[CHECK_HEALTH]), [OK]);
        drop(socket);
        eventually(|| owner.server.status().clients.is_empty());
    });
}

#[test]
fn a_client_cannot_name_anothers_objects() {
    with_owner(|owner| {
        let mut honest = Client::of(owner);
        let (mut srq, mut target) = (honest.srq().unwrap(), XrcTarget::new(&honest.domain).unwrap());
        let (mut initiator, socket) = (honest.connect_to(&mut target).unwrap(), attached(owner));
        for handle in 0..128 {
            assert_refusal(&socket.ask(&[DESTROY, handle, 0]), "holds no object");
            assert_refusal(&socket.ask(&[RESET_QP, handle]), "holds no object");
        }
        initiator.post(srq.number(), message(b"intact")).unwrap();
        assert_eq!(honest.receive(&mut srq).unwrap(), b"intact");
        drop(socket);
        eventually(|| owner.server.status().clients.len() == 1);
    });
}

#[test]
fn what_an_object_needs_outlasts_a_client_that_gives_it_back_too_soon() {
    const REGION: u8 = 3;
    const CQ: u8 = 5;
    const PAGES: u8 = 1;
    /// More than a quarter of the model's bus addresses.
    const BYTES: u64 = 1 << 37;
    fn number(socket: &Socket, request: impl serde::Serialize) -> u64 {
        let answer = socket.ask(&postcard::to_stdvec(&request).unwrap());
        assert_eq!(answer[0], OK, "{}", answer.escape_ascii());
        postcard::from_bytes(&answer[1..]).unwrap_or(0)
    }
    with_owner(|owner| {
        let (socket, no_options, pinned) =
            (attached(owner), [0_u8; 4], || owner.server.status().pinned_bytes);
        for _ in 0..8 {
            let iova = number(&socket, (ALLOCATE_IOVA, BYTES, 0_u64));
            let page = (PAGES, iova, 4096_u64, 12_u32);
            let cq = number(&socket, (CREATE, CQ, Vec::<u64>::new(), page, no_options));
            let region = number(&socket, (CREATE, REGION, vec![cq], page, no_options));
            assert_refusal(&socket.ask(&postcard::to_stdvec(&(DESTROY, cq, false)).unwrap()), "still in use");
            number(&socket, (FREE_IOVA, iova));
            assert_eq!(pinned(), BYTES);
            [region, cq].into_iter().for_each(|handle| _ = number(&socket, (DESTROY, handle, false)));
            assert_eq!(pinned(), 0);
        }
        drop(socket);
        eventually(|| owner.server.status().clients.is_empty());
    });
}

#[test]
fn clients_that_flood_or_say_nothing_delay_nobody_and_are_dropped() {
    with_owner(|owner| {
        let (silent, deaf) = (Socket::connect(owner.server.path()), attached(owner));
        let request = [CHECK_HEALTH][..].into();
        // The owner stops taking requests once it has no room for its answers.
        for _ in 0..100 {
            while deaf.send(&request, SendFlags::DONTWAIT) {}
            std::thread::sleep(Duration::from_millis(1));
        }
        serves_others(owner);
        eventually(|| owner.server.status().clients.is_empty());
        assert!(silent.receive().is_none());
    });
}

/// A damaged context can break the model's rules, as it could on a card. The owner must stay whole.
#[test]
fn damaged_requests_never_harm_the_owner() {
    let seeds = std::env::var("MLX4_FUZZ_SEEDS").map_or(150, |count| count.parse().unwrap());
    let (owner, _) = owner_on("model");
    let proxy = Proxy::before(&owner);
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let (first, burst) = (random.usize(..90), random.usize(1..8));
        let damage = |nth, request: &mut proxy::Message| {
            let bytes = &mut request.bytes;
            // Most of a request's meaning is in its first bytes.
            let at = random.usize(..bytes.len().min(if seed % 4 == 0 { usize::MAX } else { 12 }));
            match random.u8(..6) {
                _ if nth < first => {}
                _ if nth >= first + burst => return Verdict::HangUp,
                0 => bytes[at] ^= 1 << random.u8(..8),
                1 => bytes[at] = random.u8(..),
                2 => drop(bytes.splice(at..at, [0xff; 9][..random.usize(1..10)].iter().copied())),
                3 => bytes.truncate(at + 1),
                4 => bytes[0] = random.u8(..30),
                _ => {}
            }
            Verdict::Pass
        };
        std::thread::scope(|scope| {
            scope.spawn(|| proxy.relay(Duration::from_millis(200), damage));
            drop(deaths::whole_run(&proxy.name(), owner.directory.path()));
        });
        eventually(|| {
            Some(owner.server.status())
                .is_some_and(|all| all.clients.is_empty() && all.objects + all.pinned_bytes == 0)
        });
    }
    serves_others(&owner);
    owner.close().unwrap();
}
