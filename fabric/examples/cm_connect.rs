//! A client that finds its server as a virtual NIC finds its gateway, with no network but InfiniBand.
//!
//! It asks for the path, connects with its receives posted beforehand, listens to a multicast group on a QP that
//! never sends, and connects again when the connection fails. The server runs on the same port.
//!
//! Usage: `cm_connect [DEVICE]`. A card needs a subnet manager on its fabric.

mod common;

use common::{Result, TIMEOUT, next};
use mlx4_fabric::cm::{Call, Connection, ConnectionManager, Listener, State};
use mlx4_fabric::sa::{DEFAULT_PKEY, GroupRecord, Join, SubnetAdmin};
use mlx4_vfio::*;

const SERVICE: u64 = 0x0200_0000_0000_0001;
const GROUP: Gid = Gid([0xff, 0x12, 0x56, 0x4e, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]);
const QKEY: u32 = 0x1234;
const ROUNDS: u8 = 3;

/// Greets each client at once, and announces it to the group. Then its QP fails.
fn serve(device: &Device, listener: &Listener, group: GroupRecord) -> Result {
    let (pd, mut cq) = (device.protection_domain()?, device.completion_queue(15)?);
    let (mut announcer, way) =
        (UdQp::new(&pd, &cq, Receives::own(&cq, 1), SendQueueConfig::new(1))?, group.address(&pd, 1)?);
    announcer.connect(&QpAttributes::default().qkey(group.qkey))?;
    for _ in 0..ROUNDS {
        let request = listener.next_request(TIMEOUT)?.ok_or("no client came")?;
        let (round, mut qp) =
            (request.private_data()[0], RcQp::new(&pd, &cq, Receives::own(&cq, 1), SendQueueConfig::new(1))?);
        // With no retries, a client that has no receive posted makes the greeting fail.
        let connection = request.accept(&mut qp, &QpAttributes::default(), b"gateway")?;
        connection.wait_established(TIMEOUT)?;
        qp.post(SendRequest::inline(0, &[round]))?;
        announcer.post(way.qp(Qpn::MULTICAST, group.qkey), SendRequest::inline(0, &[round]))?;
        drop((next(&mut cq)?, next(&mut cq)?));
        qp.flush()?;
        connection.wait_for(State::TimeWait, TIMEOUT)?;
    }
    Ok(())
}

/// The path is asked for each time, since the failure may have been the fabric's.
fn connect(
    admin: &SubnetAdmin,
    manager: &ConnectionManager,
    qp: &mut RcQp,
    inbox: &Region,
    round: u8,
) -> Result<Connection> {
    let path = admin.path(admin.port().gid(0)?, DEFAULT_PKEY)?;
    qp.reset()?;
    qp.modify(QpState::Init, &QpAttributes::default())?;
    qp.post_receive(0, &[inbox.destination(0, 1)?])?;
    let (wishes, data) = (QpAttributes::default().retries(0).rnr_retries(0), [round]);
    Ok(manager.connect(qp, Call::new(path, SERVICE).wishes(wishes).private_data(&data), TIMEOUT)?)
}

fn run_client(
    device: &Device,
    admin: &SubnetAdmin,
    manager: &ConnectionManager,
    group: GroupRecord,
) -> Result {
    let (pd, mut cq, mut group_cq) =
        (device.protection_domain()?, device.completion_queue(7)?, device.completion_queue(15)?);
    let mut news = OwnedSrq::new(&pd, &group_cq, OwnedSrqConfig::new(4, Grh::BYTES as u32 + 1))?;
    let mut ear = UdQp::new(&pd, &group_cq, &news, SendQueueConfig::new(1))?;
    for state in [QpState::Init, QpState::ReadyToReceive] {
        ear.modify(state, &QpAttributes::default().qkey(group.qkey))?;
    }
    ear.attach(GROUP)?;

    let (mut qp, inbox) =
        (RcQp::new(&pd, &cq, Receives::own(&cq, 1), SendQueueConfig::new(1))?, Region::new(&pd, 1)?);
    for round in 0..ROUNDS {
        let connection = connect(admin, manager, &mut qp, &inbox, round)?;
        assert!(connection.private_data().starts_with(b"gateway"));
        let mut greeting = [u8::MAX];
        next(&mut cq).and_then(|_| Ok(inbox.read(0, &mut greeting)?))?;
        let ticket = next(&mut group_cq)?.into_ticket().ok_or("not a receive")?;
        assert_eq!([greeting[0], news.payload(&ticket)?[Grh::BYTES]], [round; 2]);
        news.repost(ticket)?;

        // The server has no receive posted, so this fails one way or another.
        qp.post(SendRequest::inline(0, b"anyone there?"))?;
        println!(
            "connection {round} was greeted and announced, and then: {}",
            next(&mut cq).err().ok_or("the send arrived")?
        );
    }
    Ok(())
}

fn main() -> Result {
    let (device, admin, manager) =
        common::open(&std::env::args().nth(1).unwrap_or("model:manager=on".into()))?;
    let (_membership, group) = admin.join(Join::new(GROUP, DEFAULT_PKEY).or_create(QKEY))?;
    let listener = manager.listen(SERVICE)?;
    std::thread::scope(|scope| {
        let server = scope.spawn(|| serve(&device, &listener, group));
        run_client(&device, &admin, &manager, group)?;
        server.join().map_err(|_| "the server panicked")?
    })
}
