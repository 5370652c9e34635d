//! The driver on a host that is not Linux. The test counts the process's threads, so it has a program to itself.

mod host;

use std::sync::Arc;
use std::time::Duration;

use host::Host;
use mlx4_vfio::model::Card;
use mlx4_vfio::*;

/// The process's threads, and its descriptors that only Linux has.
fn what_linux_lends() -> (usize, usize) {
    let list = |name| std::fs::read_dir(name).unwrap().flatten();
    let is_anonymous = |entry: &std::fs::DirEntry| {
        entry.path().read_link().is_ok_and(|file| file.to_string_lossy().starts_with("anon_inode"))
    };
    (list("/proc/self/task").count(), list("/proc/self/fd").filter(is_anonymous).count())
}

#[test]
fn the_driver_runs_on_nothing_but_its_platform() -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(30);
    let (card, before) = (Card::new(&"clock=virtual".parse().unwrap()), what_linux_lends());
    let device = OpenOptions::new().management(true).open_on(Host::new(&card, Arc::new(|_| ())))?;
    let lid = device.port(1)?.activate(1, TIMEOUT)?.lid;
    {
        let (pd, domain, mut cq) =
            (device.protection_domain()?, device.xrc_domain()?, device.completion_queue(8)?);
        let (srq, mut target) =
            (domain.owned_srq(&pd, &cq, OwnedSrqConfig::new(1, 8))?, XrcTarget::new(&domain)?);
        let mut initiator = XrcInitiator::new(&pd, &cq, SendQueueConfig::new(4))?;
        target.connect(&QpAttributes::to(lid, initiator.number()))?;
        initiator.connect(&QpAttributes::to(lid, target.number()))?;
        // The second needs the buffer of the first, whose ticket is only dropped.
        for text in [b"first", b"again"] {
            initiator.post(srq.number(), SendRequest::inline(0, text).signaled(false))?;
            let ticket = cq.wait(TIMEOUT)?.and_then(Completion::into_ticket).unwrap();
            assert_eq!(srq.payload(&ticket)?, text);
        }
        assert_eq!(what_linux_lends(), before);
    }
    device.close()?;
    assert_eq!((card.violations().len(), card.census().dma_bytes), (0, 0));
    Ok(())
}
