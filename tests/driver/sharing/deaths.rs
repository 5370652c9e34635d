//! Nothing that dies takes others with it.

use std::io::Read;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::proxy::{Proxy, Verdict};
use super::*;

/// Makes a rerun of a test a client of this device.
const CLIENT_OF: &str = "MLX4_TEST_CLIENT_OF";

/// The device, and the directory that has its socket.
fn role_of_client() -> Option<(String, std::path::PathBuf)> {
    let name = std::env::var(CLIENT_OF).ok()?;
    let directory = std::path::Path::new(name.strip_prefix("shared:")?).parent()?.into();
    Some((name, directory))
}

/// Makes and uses an object of every kind.
pub(super) fn whole_run(name: &str, directory: &std::path::Path) -> Result<()> {
    let mut client = Client::open(name, directory)?;
    let (mut srq, mut target) = (client.srq()?, XrcTarget::new(&client.domain)?);
    let mut initiator = client.connect_to(&mut target)?;
    let (region, mut fast) =
        (Region::with_access(&client.pd, 1 << 20, RemoteAccess::WRITE)?, FastRegion::new(&client.pd, 1)?);
    let plain = OwnedSrq::new(&client.pd, &client.cq, OwnedSrqConfig::new(4, 64))?;
    let mut rc = RcQp::new(&client.pd, &client.cq, &plain, SendQueueConfig::new(4).fast_registration(true))?;
    rc.connect(&QpAttributes::to(LID, rc.number()).remote_access(RemoteAccess::WRITE))?;
    let mut ud = UdQp::new(&client.pd, &client.cq, Receives::own(&client.cq, 1), SendQueueConfig::new(1))?;
    ud.connect(&QpAttributes::default())?;
    ud.attach(Gid([0xff; 16]))?;
    let _class = client.device.management_class(1, 0x30)?;
    client.cq.resize(127)?;

    initiator.post(srq.number(), message(b"whole"))?;
    assert_eq!(client.receive(&mut srq)?, b"whole");
    rc.register(0, &mut fast, region.piece(0, 8, RemoteAccess::READ))?;
    // This is still on its way while the next requests are made.
    rc.post(SendRequest::gather(0, &[region.source(0, 1 << 19)?]).write_to(region.remote().offset(1 << 19)))?;
    client.device.port(1)?.query()?;
    client.next()?.status()?;
    rc.reset()
}

#[test]
fn a_client_that_is_killed_at_any_request_leaves_nothing_and_costs_a_survivor_nothing() {
    const NAME: &str =
        "sharing::deaths::a_client_that_is_killed_at_any_request_leaves_nothing_and_costs_a_survivor_nothing";
    if let Some((name, directory)) = role_of_client() {
        return whole_run(&name, &directory).unwrap();
    }
    with_owner(|owner| {
        let (mut survivor, proxy, is_over) =
            (Client::of(owner), Proxy::before(owner), AtomicBool::new(false));
        let (mut srq, mut target) = (survivor.srq().unwrap(), XrcTarget::new(&survivor.domain).unwrap());
        let mut initiator = survivor.connect_to(&mut target).unwrap();
        let totals =
            || Some(owner.server.status()).map(|all| (all.clients.len(), all.objects, all.pinned_bytes));
        let (first, mut random) = (totals(), fastrand::Rng::with_seed(12));
        let mut kill_at = |last: usize| {
            let mut victim = rerun(NAME).env(CLIENT_OF, proxy.name()).stdout(Stdio::null()).spawn().unwrap();
            let requests = proxy.relay(TIMEOUT, |nth, _| {
                if nth < last {
                    return Verdict::Pass;
                }
                victim.kill().and_then(|()| victim.wait()).unwrap();
                if random.bool() { Verdict::PassAndHangUp } else { Verdict::HangUp }
            });
            assert!(victim.wait().unwrap().success() || requests > last);
            eventually(|| totals() == first);
            requests > last
        };
        std::thread::scope(|scope| {
            let stream = scope.spawn(|| {
                let numbers = (0_u64..).take_while(|_| !is_over.load(Relaxed));
                numbers
                    .inspect(|number| {
                        initiator.post(srq.number(), SendRequest::inline(0, &number.to_le_bytes())).unwrap();
                        let both = [(); 2]
                            .map(|()| survivor.next().unwrap())
                            .map(|done| done.status().map(|()| done).unwrap());
                        let ticket = both.into_iter().find_map(Completion::into_ticket).unwrap();
                        assert_eq!(srq.payload(&ticket).unwrap(), number.to_le_bytes());
                        srq.repost(ticket).unwrap();
                        std::thread::sleep(Duration::from_millis(1));
                    })
                    .count()
            });
            let kills = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                (0..).take_while(|&last| kill_at(last)).count()
            }));
            is_over.store(true, Relaxed);
            assert!(kills.unwrap() > 60 && stream.join().unwrap() > 60);
        });
    });
}

/// Runs `life` as a client through a proxy, which then hangs up as the client's death would. Gives what `life` kept.
fn die_after<T: Send>(owner: &Owner, life: impl FnOnce(&Client) -> T + Send) -> (Client, T) {
    let (proxy, is_over, clients) =
        (Proxy::before(owner), AtomicBool::new(false), owner.server.status().clients.len());
    let remains = std::thread::scope(|scope| {
        scope.spawn(|| {
            proxy.relay(TIMEOUT, |_, _| if is_over.load(Relaxed) { Verdict::HangUp } else { Verdict::Pass })
        });
        let client = Client::open(&proxy.name(), owner.directory.path()).unwrap();
        let kept = life(&client);
        is_over.store(true, Relaxed);
        assert!(matches!(client.device.check_health(), Err(Error::OwnerGone)));
        (client, kept)
    });
    eventually(|| owner.server.status().clients.len() == clients);
    remains
}

#[test]
fn a_dead_creators_target_serves_survivors_until_a_message_names_the_dead_ones_srq() {
    with_owner(|owner| {
        let (mut sender, mut holder) = (Client::of(owner), Client::of(owner));
        let mut srq = holder.srq().unwrap();
        let (_dead, (dead_srq, _, held, mut initiator)) = die_after(owner, |creator| {
            let mut target = XrcTarget::new(&creator.domain).unwrap();
            let held = XrcTarget::open(&holder.domain, target.number()).unwrap();
            let initiator = sender.connect_to(&mut target).unwrap();
            (creator.srq().unwrap(), target, held, initiator)
        });
        initiator.post(srq.number(), message(b"alive")).unwrap();
        assert_eq!(holder.receive(&mut srq).unwrap(), b"alive");

        initiator.post(dead_srq.number(), message(b"dead")).unwrap();
        assert_eq!(sender.next().unwrap().status().unwrap_err().syndrome, Syndrome::RemoteInvalidRequest);
        let failure = Event::QpError(held.number(), QpFault::InvalidRequest);
        eventually(|| holder.device.next_event() == Some(failure));
        assert!(std::iter::from_fn(|| sender.device.next_event()).all(|event| event != failure));
    });
}

#[test]
fn a_dead_clients_names_groups_and_classes_are_free_again() {
    const WRITE_MCG: u16 = 0x26;
    let ((owner, card), (sender, commands)) = (owner_on("model"), std::sync::mpsc::channel());
    let (other, file) = (Client::of(&owner), tempfile::tempfile().unwrap());
    let (_dead, (_, target, ..)) = die_after(&owner, |dying| {
        let (domain, target) =
            (dying.device.open_xrc_domain(&file).unwrap(), XrcTarget::new(&dying.domain).unwrap());
        let mut ud =
            UdQp::new(&dying.pd, &dying.cq, Receives::own(&dying.cq, 1), SendQueueConfig::new(1)).unwrap();
        ud.connect(&QpAttributes::default()).and_then(|()| ud.attach(Gid([0xff; 16]))).unwrap();
        card.observe(Some(Box::new(move |event| {
            if let model::Event::Command { opcode, .. } = event {
                _ = sender.send(*opcode);
            }
        })));
        (domain, target, ud, dying.device.management_class(1, 0x30).unwrap())
    });
    assert!(commands.try_iter().any(|opcode| opcode == WRITE_MCG));
    assert_fails(raw::xrc_domain_of(&other.device, &file, None), "XRC domain");
    assert_fails(XrcTarget::open(&other.domain, target.number()), "has no target");
    other.device.management_class(1, 0x30).unwrap();
}

#[test]
#[allow(unsafe_code)]
fn the_owner_does_not_grow_with_the_clients_that_it_has_had() {
    // The heap and the descriptors are the whole process's.
    if role_of_client().is_none() {
        let mut alone = rerun("sharing::deaths::the_owner_does_not_grow_with_the_clients_that_it_has_had");
        let output = alone
            .env(CLIENT_OF, "shared:/alone")
            .env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
            .output()
            .unwrap();
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    let profile = Profile::default().qps(64).srqs(64).cqs(64).regions(64);
    let device = OpenOptions::new().profile(profile).open(&"model:clock=virtual".parse().unwrap()).unwrap();
    let owner = Owner::of(device);
    let [first, last] = [200, 600].map(|clients| {
        for _ in 0..clients {
            let mut client = Client::of(&owner);
            let _domain = client.device.open_xrc_domain(tempfile::tempfile().unwrap()).unwrap();
            client.cq.descriptor().unwrap();
            client.connect_to(&mut XrcTarget::new(&client.domain).unwrap()).unwrap();
        }
        // SAFETY: it only reads malloc's counts.
        [unsafe { nix::libc::mallinfo2() }.uordblks, std::fs::read_dir("/proc/self/fd").unwrap().count()]
    });
    // The last client's thread may still be ending.
    assert!(last[0] < first[0] + 8192 && last[1] <= first[1] + 2 && last[1] < 30, "{first:?}, then {last:?}");
}

/// Its memory must stay mapped, and its number and its parents stay taken, until the card has been stopped.
#[test]
fn what_the_card_keeps_of_a_dead_client_stays_until_the_owner_ends() {
    let (owner, card) = owner_on("model");
    let (_dead, (_, before)) = die_after(&owner, |dying| {
        let srq = dying.srq().unwrap();
        card.inject("fail=HW2SW_SRQ".parse().unwrap());
        (srq, (card.census(), owner.device.usage()))
    });
    let (census, usage) = (card.census(), owner.device.usage());
    assert_eq!([census.srqs, census.cqs, census.mpts], [before.0.srqs, before.0.cqs, before.0.mpts]);
    assert_eq!((census.dma_bytes, usage.srqs, usage.cqs), (before.0.dma_bytes, before.1.srqs, before.1.cqs));
    let Owner { server, device, .. } = owner;
    assert!(server.status().objects > 0 && server.status().pinned_bytes > 0);
    drop(server);
    assert_fails(device.close(), "HW2SW_SRQ");
    assert!(card.census().dma_bytes == 0 && card.violations().is_empty(), "{:#?}", card.violations());
}

/// `end` comes while a client sleeps on its CQ, with a receive posted.
fn error_of_a_wait(model: &str, end: impl FnOnce(&mut Option<Owner>, &model::Card)) -> Error {
    let (owner, card) = owner_on(model);
    let mut client = Client::of(&owner);
    let mut srq = client.domain.srq(&client.pd, &client.cq, SrqConfig::new(1)).unwrap();
    srq.post(5, &[]).unwrap();
    client.cq.arm(Notify::Any).unwrap();
    let mut owner = Some(owner);
    let flushed = std::thread::scope(|scope| {
        let waiter = scope.spawn(|| client.next().unwrap());
        end(&mut owner, &card);
        waiter.join().unwrap()
    });
    assert_eq!((flushed.token(), flushed.status().unwrap_err().syndrome), (5, Syndrome::Flushed));
    eventually(|| client.device.next_event() == Some(Event::Fatal));
    // The client is still there, and keeps nothing from a new owner.
    drop(owner);
    assert_eq!(card.census().dma_bytes, 0);
    OpenOptions::new().open(&card.into()).unwrap().close().unwrap();
    client.next().unwrap_err()
}

#[test]
fn the_owners_end_ends_every_wait() {
    assert!(matches!(error_of_a_wait("model", |owner, _| *owner = None), Error::OwnerGone));
}

#[test]
fn the_cards_failure_ends_every_wait() {
    let error = error_of_a_wait("model", |_, card| card.inject("fatal=now".parse().unwrap()));
    assert!(matches!(error, Error::Fatal { .. }), "{error}");
}

#[test]
#[allow(unsafe_code)]
fn a_forked_child_does_not_keep_its_parents_place() {
    use nix::libc;
    if let Some((name, directory)) = role_of_client() {
        let _client = Client::open(&name, &directory).unwrap();
        // SAFETY: after the fork, both processes only make system calls.
        unsafe {
            if libc::fork() == 0 {
                libc::read(0, [0_u8].as_mut_ptr().cast(), 1);
                libc::write(1, b"outlived".as_ptr().cast(), 8);
            }
            libc::_exit(0);
        }
    }
    with_owner(|owner| {
        let mut command = rerun("sharing::deaths::a_forked_child_does_not_keep_its_parents_place");
        let mut parent = command
            .env(CLIENT_OF, owner.name())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let keeps_the_child = parent.stdin.take();
        assert!(parent.wait().unwrap().success());
        eventually(|| owner.server.status().clients.is_empty());
        drop(keeps_the_child);
        let mut output = String::new();
        parent.stdout.unwrap().read_to_string(&mut output).unwrap();
        assert!(output.ends_with("outlived"), "{output}");
    });
}
