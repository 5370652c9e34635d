//! One connection serves several processes: each has its own SRQ, and all hold one target.
//!
//! The first process owns the card, and starts the others as its clients.

mod common;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use common::{Result, next};
use mlx4_vfio::*;

const PROCESSES: u32 = 4;

fn receive(directory: &Path, target: Qpn) -> Result {
    let device = Device::open(&format!("shared:{}", directory.join("socket").display()))?;
    // Any file can name a domain. Every process that opens it gets the same one.
    let domain = device.open_xrc_domain(File::open(directory)?)?;
    // The connection now lasts for as long as this process needs it, even if its creator dies.
    let _target = XrcTarget::open(&domain, target)?;
    let (pd, mut cq) = (device.protection_domain()?, device.completion_queue(1)?);
    let srq = domain.owned_srq(&pd, &cq, OwnedSrqConfig::new(1, 4))?;
    println!("{}", srq.number().get());

    let ticket = next(&mut cq)?.into_ticket().ok_or("not a receive")?;
    assert_eq!(srq.payload(&ticket)?, std::process::id().to_be_bytes());
    Ok(())
}

fn main() -> Result {
    if let [_, directory, target] = &std::env::args().collect::<Vec<_>>()[..] {
        return receive(directory.as_ref(), Qpn::new(target.parse()?)?);
    }
    let ((device, lid), directory) = (common::open()?, tempfile::tempdir()?);
    let _server = device.share(share::Listener::bind(directory.path().join("socket"))?)?;
    let (pd, mut cq) = (device.protection_domain()?, device.completion_queue(1)?);
    let mut target = XrcTarget::new(&device.open_xrc_domain(File::open(&directory)?)?)?;
    let mut initiator = XrcInitiator::new(&pd, &cq, SendQueueConfig::new(1))?;
    target.connect(&QpAttributes::to(lid, initiator.number()))?;
    initiator.connect(&QpAttributes::to(lid, target.number()))?;

    let mut command = Command::new(std::env::current_exe()?);
    command.arg(directory.path()).arg(target.number().get().to_string()).stdout(Stdio::piped());
    for mut receiver in (0..PROCESSES).map(|_| command.spawn()).collect::<std::io::Result<Vec<_>>>()? {
        let line = receiver.stdout.take().and_then(|output| BufReader::new(output).lines().next());
        let srqn = Srqn::new(line.ok_or("a receiver has failed")??.parse()?)?;
        initiator.post(srqn, SendRequest::inline(0, &receiver.id().to_be_bytes()))?;
        next(&mut cq)?.status()?;
        assert!(receiver.wait()?.success());
        println!("target {} delivered to SRQ {srqn} of process {}", target.number(), receiver.id());
    }
    Ok(())
}
