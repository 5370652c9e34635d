//! One card, many processes. Most clients here are in the test's own process, which the owner cannot tell.

mod bad_clients;
mod costs;
mod deaths;
mod proxy;

use std::fs::File;
use std::process::Command;
use std::time::{Duration, Instant};

use mlx4_vfio::*;

use crate::rig::{Owner, TIMEOUT, assert_fails};

const LID: u16 = 7;

/// A model in real time, with an ACTIVE port.
fn owner_on(model: &str) -> (Owner, model::Card) {
    let locator: Locator = model.parse().unwrap();
    let device = OpenOptions::new().management(true).open(&locator).unwrap();
    device.port(1).unwrap().activate(LID, TIMEOUT).unwrap();
    (Owner::of(device), locator.model().unwrap().clone())
}

/// Runs `test` beside an owner, and requires that it leaves nothing and breaks no rule.
fn with_owner(test: impl FnOnce(&Owner)) {
    let (owner, card) = owner_on("model");
    test(&owner);
    owner.close().unwrap();
    assert!(card.violations().is_empty(), "{:#?}", card.violations());
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "it never came to hold");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// This program again, for the one test `name`.
fn rerun(name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", name, "--nocapture"]);
    command
}

/// A client in the XRC domain of the owner's directory.
struct Client {
    cq: CompletionQueue,
    domain: XrcDomain,
    pd: ProtectionDomain,
    device: Device,
}

impl Client {
    fn of(owner: &Owner) -> Self {
        Self::open(&owner.name(), owner.directory.path()).unwrap()
    }

    fn open(name: &str, directory: &std::path::Path) -> Result<Self> {
        let device = Device::open(name)?;
        let domain = device.open_xrc_domain(File::open(directory).unwrap())?;
        Ok(Self { cq: device.completion_queue(63)?, domain, pd: device.protection_domain()?, device })
    }

    fn srq(&self) -> Result<OwnedSrq> {
        self.domain.owned_srq(&self.pd, &self.cq, OwnedSrqConfig::new(4, 8))
    }

    fn connect_to(&self, target: &mut XrcTarget) -> Result<XrcInitiator> {
        let mut initiator = XrcInitiator::new(&self.pd, &self.cq, SendQueueConfig::new(4))?;
        target.connect(&QpAttributes::to(LID, initiator.number()))?;
        initiator.connect(&QpAttributes::to(LID, target.number())).map(|()| initiator)
    }

    fn next(&mut self) -> Result<Completion> {
        self.cq.wait(TIMEOUT).map(|completion| completion.expect("nothing came"))
    }

    /// The next completion must be a receive of `srq`.
    fn receive(&mut self, srq: &mut OwnedSrq) -> Result<Vec<u8>> {
        let completion = self.next()?;
        completion.status()?;
        let ticket = completion.into_ticket().expect("not a receive");
        let bytes = srq.payload(&ticket)?.to_vec();
        Ok(srq.repost(ticket).map(|()| bytes)?)
    }
}

fn message(bytes: &[u8]) -> SendRequest<'_> {
    SendRequest::inline(0, bytes).signaled(false)
}

#[test]
fn the_drivers_other_tests_pass_as_a_client() {
    const MODULES: &str =
        "blueflame connections events fast_registration ownership rdma sends srq_buffers unreliable xrc";
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(MODULES.split(' ').map(|module| format!("{module}::"))).env("MLX4_TEST_AS_CLIENT", "1");
    let output = command.env_remove("MLX4_TEST_DEVICE").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.matches("... ok").count() > 50, "{text}");
}

#[test]
fn one_target_delivers_to_the_srqs_of_several_clients() {
    with_owner(|owner| {
        let [sender, mut one, mut other] = [(); 3].map(|()| Client::of(owner));
        assert_eq!([one.domain.number(), other.domain.number()], [sender.domain.number(); 2]);
        let (mut first, mut second) = (one.srq().unwrap(), other.srq().unwrap());
        let mut target = XrcTarget::new(&one.domain).unwrap();
        let mut initiator =
            sender.connect_to(&mut XrcTarget::open(&sender.domain, target.number()).unwrap()).unwrap();
        initiator.post(second.number(), message(b"second")).unwrap();
        initiator.post(first.number(), message(b"first")).unwrap();
        assert_eq!(one.receive(&mut first).unwrap(), b"first");
        assert_eq!(other.receive(&mut second).unwrap(), b"second");
        // Each holder sees what another has done to it.
        assert_eq!(target.query().unwrap().state, QpState::ReadyToSend);
        target.reset().unwrap();

        let status = share::status(owner.server.path()).unwrap();
        assert_eq!(
            status.clients.iter().map(|client| (client.pid, client.objects)).collect::<Vec<_>>(),
            [4, 6, 5].map(|objects| (std::process::id(), objects))
        );
        assert_eq!(
            status.pinned_bytes,
            [&sender, &one, &other].map(|client| client.device.usage().pinned_bytes).iter().sum::<u64>()
        );
    });
}

#[test]
fn a_domain_and_a_target_live_until_their_last_holder_has_gone() {
    with_owner(|owner| {
        let (creator, heir) = (Client::of(owner), Client::of(owner));
        let (xrcd, target) = (creator.domain.number(), XrcTarget::new(&creator.domain).unwrap());
        let (qpn, held) = (target.number(), XrcTarget::open(&heir.domain, target.number()).unwrap());
        let elsewhere = heir.device.open_xrc_domain(tempfile::tempfile().unwrap()).unwrap();
        assert_eq!(XrcTarget::open(&elsewhere, qpn).unwrap_err().kind(), ErrorKind::NotFound);

        drop((target, creator));
        XrcTarget::open(&heir.domain, qpn).unwrap();
        drop(held);
        assert_fails(XrcTarget::open(&heir.domain, qpn), "has no target with the number");
        assert_eq!(Client::of(owner).domain.number(), xrcd);
        drop(heir);
        assert_ne!(Client::of(owner).domain.number(), xrcd);
    });
}

#[test]
fn a_client_never_changes_the_port() {
    with_owner(|owner| {
        let client = Device::open(&owner.name()).unwrap();
        assert_eq!(client.port(1).unwrap().activate(99, TIMEOUT).unwrap().lid, LID);
        assert_fails(
            client.share(share::Listener::bind(owner.directory.path().join("more")).unwrap()),
            "is a client",
        );
    });
    let owner = Owner::of(Device::open("model:link=eth").unwrap());
    let address = |last| RoceAddress::new(std::net::IpAddr::from([10, 0, 0, last]).into(), RoceVersion::V1);
    let index = owner.device.port(1).unwrap().add_gid(address(1)).unwrap();
    let port = Device::open(&owner.name()).unwrap().port(1).unwrap();
    assert_eq!(port.add_gid(address(1)).unwrap(), index);
    assert_fails(port.add_gid(address(2)), "belongs to the card's owner");
    assert_fails(port.remove_gid(index), "belongs to the card's owner");
}

#[test]
fn a_clients_errors_are_the_owners_variants() {
    let (owner, card) = owner_on("model");
    let client = Client::of(&owner);
    card.inject("fail=SW2HW_SRQ:8".parse().unwrap());
    let error = client.srq().unwrap_err();
    assert!(matches!(error, Error::Command { command: "SW2HW_SRQ", status: 8, .. }), "{error:?}");
    assert_eq!(error.kind().errno(), nix::libc::ENOMEM);
}

#[test]
fn a_stale_socket_is_replaced_and_a_second_owner_refused() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("card's socket");
    assert_fails(Device::open(&format!("shared:{}", path.display())), "mlx4ctl share --socket");
    drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
    let first = share::Listener::bind(&path).unwrap();
    assert_fails(share::Listener::bind(&path), "already shares a card");
    drop(first);
    std::fs::write(&path, "notes").unwrap();
    assert_fails(share::Listener::bind(&path), "is not a socket");
    assert_eq!(std::fs::read(&path).unwrap(), b"notes");
}
