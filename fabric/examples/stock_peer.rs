//! The other end of `librdmacm`'s programs: `ucmatose` for RC, and `rdma_xserver -c x` or `rdma_xclient -c x` for XRC.
//!
//! Those name hosts by IP address, so this runs an IPoIB interface beside its own queues, and needs root.
//!
//! Usage: `stock_peer DEVICE ADDRESS/PREFIX rc|xrc [SERVER_ADDRESS SERVER_GID]`. Without a server it is one.

mod common;

use std::net::{IpAddr, SocketAddr};

use common::{Result, TIMEOUT, next};
use mlx4_fabric::cm::{Call, Connection, ConnectionManager, IpHeader, PortSpace, Request, State};
use mlx4_fabric::ipoib::{Config, Interface, IpNet};
use mlx4_fabric::sa::DEFAULT_PKEY;
use mlx4_vfio::*;

// The stock programs' defaults.
const PORT: u16 = 7471;
const MESSAGES: u32 = 10;
const MESSAGE: [u8; 100] = [0x5a; _];
const XRC_MESSAGE: [u8; 16] = [0x5a; _];

enum End<'a> {
    Client(&'a ConnectionManager, Call<'a>),
    Server(Box<Request>),
}

/// The server sends first, the client answers, and the server disconnects.
fn play_ucmatose(device: &Device, end: End<'_>) -> Result<Connection> {
    let (pd, mut sends, mut receives) =
        (device.protection_domain()?, device.completion_queue(MESSAGES)?, device.completion_queue(MESSAGES)?);
    let srq = OwnedSrq::new(&pd, &receives, OwnedSrqConfig::new(MESSAGES, MESSAGE.len() as u32))?;
    let mut qp =
        RcQp::new(&pd, &sends, &srq, SendQueueConfig::new(MESSAGES).max_inline(MESSAGE.len() as u32))?;
    let mut receive = || {
        (0..MESSAGES).try_for_each(|_| {
            next(&mut receives).map(|message| assert_eq!(message.byte_count() as usize, MESSAGE.len()))
        })
    };
    let mut send = |qp: &mut RcQp| -> Result {
        (0..MESSAGES).try_for_each(|_| qp.post(SendRequest::inline(0, &MESSAGE)))?;
        (0..MESSAGES).try_for_each(|_| next(&mut sends).map(drop))
    };
    match end {
        End::Client(manager, call) => {
            let connection = manager.connect(&mut qp, call, TIMEOUT)?;
            receive().and_then(|()| send(&mut qp)).map(|()| connection)
        }
        End::Server(request) => {
            let connection = request.accept(&mut qp, &QpAttributes::default(), &[])?;
            connection.wait_established(TIMEOUT)?;
            send(&mut qp).and_then(|()| receive())?;
            connection.disconnect();
            Ok(connection)
        }
    }
}

/// The server's reply names its SRQ, and the client sends one message there.
fn play_xrc(device: &Device, end: End<'_>) -> Result<Connection> {
    let (pd, mut cq) = (device.protection_domain()?, device.completion_queue(1)?);
    let (connection, _qp): (_, Box<dyn QueuePair>) = match end {
        End::Client(manager, call) => {
            let mut initiator = XrcInitiator::new(&pd, &cq, SendQueueConfig::new(1))?;
            let connection = manager.connect(&mut initiator, call, TIMEOUT)?;
            let srqn = Srqn::new(u32::from_be_bytes(connection.private_data()[..4].try_into()?))?;
            initiator.post(srqn, SendRequest::inline(0, &XRC_MESSAGE))?;
            drop(next(&mut cq)?);
            (connection, Box::new(initiator))
        }
        End::Server(request) => {
            let domain = device.xrc_domain()?;
            let srq = domain.owned_srq(&pd, &cq, OwnedSrqConfig::new(1, XRC_MESSAGE.len() as u32))?;
            let mut target = XrcTarget::new(&domain)?;
            let connection =
                request.accept(&mut target, &QpAttributes::default(), &srq.number().get().to_be_bytes())?;
            let message = next(&mut cq)?;
            assert_eq!(
                (message.srqn(), message.byte_count() as usize),
                (Some(srq.number()), XRC_MESSAGE.len())
            );
            (connection, Box::new(target))
        }
    };
    connection.disconnect();
    Ok(connection)
}

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [name, address, transport, server @ ..] = &arguments[..] else {
        return Err("usage: stock_peer DEVICE ADDRESS/PREFIX rc|xrc [SERVER_ADDRESS SERVER_GID]".into());
    };
    let (address, is_xrc): (IpNet, _) = (address.parse()?, transport == "xrc");
    let (device, admin, manager) = common::open(name)?;
    let _interface = Interface::start(&device, &admin, Config::new("mlx4ib%d").address(address))?;
    let service = if is_xrc { PortSpace::Ib } else { PortSpace::Tcp }.service(PORT);
    let play = if is_xrc { play_xrc } else { play_ucmatose };

    let connection = if let [ip, gid] = server {
        let header =
            IpHeader { source: SocketAddr::new(address.addr(), PORT), destination: ip.parse()? }.encode(&[]);
        let path = admin.path(gid.parse::<IpAddr>()?.into(), DEFAULT_PKEY)?;
        play(&device, End::Client(&manager, Call::new(path, service).private_data(&header)))?
    } else {
        let listener = manager.listen(service)?;
        println!("listening");
        let request = listener.next_request(TIMEOUT)?.ok_or("no client came")?;
        println!(
            "a request from {}",
            IpHeader::parse(request.private_data()).ok_or("no IP header")?.0.source
        );
        play(&device, End::Server(Box::new(request)))?
    };
    println!(
        "the messages have crossed, and the connection is in {:?}",
        connection.wait_for(State::TimeWait, TIMEOUT)?
    );
    Ok(())
}
