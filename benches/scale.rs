//! Whether cost grows in step with size, and whether a long run's memory stays flat.
//!
//! It runs on the model, whose own work and memory are in every figure. Each measurement has a process of its own.

use std::collections::VecDeque;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use mlx4_vfio::*;
use procfs_core::FromRead;
use procfs_core::process::{MemoryMaps, VmFlags};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Each is measured at this size and at about a tenth of it.
const KINDS: [(&str, usize); 11] = [
    ("srqs", 65_536),
    ("qps", 65_536),
    ("regions", 65_536),
    ("region-bytes", 4 << 30),
    ("programs-bytes", 1 << 30),
    // Even a tenth must not fit in the CPU's cache, where each takes a quarter less.
    ("cq-for-each-qp", 32_000),
    ("cq-for-each-srq", 32_000),
    ("drain-after-drops", 16_000),
    ("drop-while-draining", 16_000),
    ("fast-registrations", 8000),
    ("clients", 64),
];
const MOST_GROWTH: f64 = 12.0;
const SLOWEST_ATTACH_MS: f64 = 50.0;
const RUNS: usize = 9;
/// On a shared machine a long run is seldom left alone, so a row that is over its limit gets more.
const MOST_RUNS: usize = 4 * RUNS;
/// Enough of the model's time for one small message.
const SETTLE: Duration = Duration::from_micros(100);
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> ExitCode {
    // Cargo adds the flag.
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let outcome = match (args.first().map(String::as_str), args.get(1).map(|count| count.parse()), args.len())
    {
        (None, ..) => compare(),
        (Some(kind @ ("soak" | "client-soak")), Some(Ok(messages @ 100_000..)), 2) => {
            without_malloc_cache(&args).and_then(|()| soak(messages, kind != "soak"))
        }
        (Some(kind), Some(Ok(size)), 2) if KINDS.iter().any(|known| known.0 == kind) => measure(kind, size),
        _ => Err(
            "usage: cargo bench --bench scale [-- soak|client-soak MESSAGES], with at least 100000 messages"
                .into(),
        ),
    };
    outcome.inspect_err(|error| eprintln!("scale: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Starts this program again if the cache is on. It fills slowly, which looks like a leak.
fn without_malloc_cache(args: &[String]) -> Result {
    let (name, value) = ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
    if std::env::var_os(name).is_some_and(|found| found == value) {
        return Ok(());
    }
    Err(Command::new(std::env::current_exe()?).args(args).env(name, value).exec().into())
}

/// The process's ordinary memory that is in use, and all DMA memory, which only a real IOMMU would make resident.
fn memory(device: &Device) -> Result<f64> {
    let maps = MemoryMaps::from_file("/proc/self/smaps")?;
    // Only DMA memory is kept from a child process.
    let ordinary = maps.iter().map(|map| &map.extension).filter(|map| !map.vm_flags.contains(VmFlags::DC));
    let resident: u64 = ordinary.filter_map(|map| map.map.get("Anonymous")).sum();
    Ok((resident + device.usage().dma_bytes) as f64 / f64::from(1 << 20))
}

/// A client of `owner`, with what keeps it served.
fn client_of(owner: &Device) -> Result<(Device, impl Sized + use<>)> {
    let directory = tempfile::tempdir()?;
    let server = owner.share(share::Listener::bind(directory.path().join("socket"))?)?;
    Ok((Device::open(&format!("shared:{}", server.path().display()))?, (server, directory)))
}

struct Rig {
    cq: CompletionQueue,
    domain: XrcDomain,
    pd: ProtectionDomain,
    device: Device,
}

/// What has been set up, as the way to take it down.
type Teardown = Box<dyn FnOnce(&mut Rig) -> Result>;

impl Rig {
    fn set_up(&mut self, kind: &str, size: usize) -> Result<Teardown> {
        match kind {
            "drain-after-drops" => self.receives_of_dropped_qps(size),
            "drop-while-draining" => self.qps_with_unpolled_sends(size),
            "fast-registrations" => self.queued_registrations(size as u32),
            "clients" => self.clients(size),
            "programs-bytes" => self.memory_of_a_program(size),
            _ => {
                let count = if kind == "region-bytes" { 1 } else { size };
                let objects = (0..count).map(|_| self.object(kind, size)).collect::<Result<Vec<_>>>()?;
                // The poller's table is part of both.
                assert!(self.cq.poll()?.is_none());
                Ok(Box::new(|_| {
                    drop(objects);
                    Ok(())
                }))
            }
        }
    }

    fn object(&self, kind: &str, size: usize) -> Result<Box<dyn Send>> {
        let (pd, cq) = (&self.pd, &self.cq);
        Ok(match kind {
            "srqs" => Box::new(self.domain.srq(pd, cq, SrqConfig::new(15))?),
            "qps" => {
                let mut qp = XrcInitiator::new(pd, cq, SendQueueConfig::new(15))?;
                qp.connect(&QpAttributes::to(1, qp.number())).map(|()| Box::new(qp))?
            }
            "regions" => Box::new(Region::new(pd, 4096)?),
            "region-bytes" => Box::new(Region::new(pd, size)?),
            _ => {
                let mut cq = self.device.completion_queue(2)?;
                let queue: Box<dyn Send> = match kind {
                    "cq-for-each-qp" => {
                        Box::new(RcQp::new(pd, &cq, Receives::own(&cq, 1), SendQueueConfig::new(1))?)
                    }
                    _ => Box::new(self.domain.srq(pd, &cq, SrqConfig::new(1))?),
                };
                assert!(cq.poll()?.is_none());
                Box::new((queue, cq))
            }
        })
    }

    /// Each attaches, and makes a CQ and an SRQ in one shared domain. The teardown waits for the owner's clean-up.
    fn clients(&self, count: usize) -> Result<Teardown> {
        let directory = tempfile::tempdir()?;
        let server = self.device.share(share::Listener::bind(directory.path().join("socket"))?)?;
        let attach = |_| -> Result<_> {
            let device = Device::open(&format!("shared:{}", server.path().display()))?;
            let (pd, cq) = (device.protection_domain()?, device.completion_queue(15)?);
            Ok(device.open_xrc_domain(std::fs::File::open(&directory)?)?.srq(&pd, &cq, SrqConfig::new(15))?)
        };
        let clients = (0..count).map(attach).collect::<Result<Vec<_>>>()?;
        Ok(Box::new(move |_| {
            drop(clients);
            assert_eq!(server.status().objects, 0);
            drop(directory);
            Ok(())
        }))
    }

    /// A client registers memory that it has not touched, as a verbs program does.
    #[allow(unsafe_code)]
    fn memory_of_a_program(&self, len: usize) -> Result<Teardown> {
        let ((client, server), mut memory) = (client_of(&self.device)?, memmap2::MmapMut::map_anon(len)?);
        let start = memory.as_mut_ptr().expose_provenance();
        let attributes =
            raw::MrAttributes { start, len, address: start as u64, access: raw::Access::LOCAL_WRITE };
        // Unmapping it is the program's own cost, so that is left to the end of the process.
        std::mem::forget(memory);
        // SAFETY: the memory stays, and nothing reads it.
        let region = unsafe { raw::Mr::register(&client.protection_domain()?, attributes) }?;
        Ok(Box::new(|_| {
            drop((region, client, server));
            Ok(())
        }))
    }

    fn looped_qp<'a>(&'a self, receives: impl Into<Receives<'a>>, sends: SendQueueConfig) -> Result<RcQp> {
        let mut qp = RcQp::new(&self.pd, &self.cq, receives, sends)?;
        qp.connect(&QpAttributes::to(1, qp.number()).remote_access(RemoteAccess::WRITE))?;
        Ok(qp)
    }

    fn next(&mut self) -> Result<Completion> {
        let completion = self.cq.wait(TIMEOUT)?.ok_or("a completion is missing")?;
        Ok(completion.status().map(|()| completion)?)
    }

    /// Each QP takes one message from an SRQ and is dropped. The teardown polls those.
    fn receives_of_dropped_qps(&mut self, count: usize) -> Result<Teardown> {
        let mut srq = Srq::new(&self.pd, &self.cq, SrqConfig::new(count as u32))?;
        for token in 0..count as u64 {
            srq.post(token, &[])?;
            let mut qp = self.looped_qp(&srq, SendQueueConfig::new(1))?;
            qp.post(SendRequest::inline(0, &[]).signaled(false))?;
            self.device.sleep(SETTLE);
        }
        Ok(Box::new(move |rig| {
            (0..count as u64).try_for_each(|token| rig.next().map(|done| assert_eq!(done.token(), token)))?;
            drop(srq);
            Ok(())
        }))
    }

    /// Each QP has a completion in each half of the CQ. The teardown drops it at the first, which cleans the second.
    fn qps_with_unpolled_sends(&mut self, count: usize) -> Result<Teardown> {
        let new = |_| self.looped_qp(Receives::own(&self.cq, 1), SendQueueConfig::new(2));
        let mut qps = (0..count).map(new).collect::<Result<Vec<_>>>()?;
        for index in (0..count).chain(0..count) {
            qps[index].post(SendRequest::inline(0, &[]).write_to(RemoteAddress { address: 0, key: 0 }))?;
            self.device.sleep(SETTLE);
        }
        Ok(Box::new(|rig| {
            qps.into_iter().try_for_each(|qp| rig.next().map(|done| assert_eq!(done.qpn(), qp.number())))
        }))
    }

    /// Registrations and invalidations of one key, all queued on one QP. The teardown polls them.
    fn queued_registrations(&mut self, pairs: u32) -> Result<Teardown> {
        let sends = SendQueueConfig::new(2 * pairs).fast_registration(true);
        let mut qp = self.looped_qp(Receives::own(&self.cq, 1), sends)?;
        let (region, mut fast) = (Region::new(&self.pd, 4096)?, FastRegion::new(&self.pd, 1)?);
        for _ in 0..pairs {
            qp.register(0, &mut fast, region.piece(0, 512, RemoteAccess::READ))?;
            qp.invalidate(1, &mut fast)?;
        }
        Ok(Box::new(move |rig| {
            (0..2 * pairs).try_for_each(|_| rig.next().map(drop))?;
            drop((qp, fast));
            Ok(())
        }))
    }
}

/// Prints the milliseconds of set-up and of teardown, and the MiB that were added.
fn measure(kind: &str, size: usize) -> Result {
    let most = 1 << 16;
    let profile = Profile::default().qps(most).srqs(most).cqs(most / 2).regions(most).translations(4 * most);
    let device = OpenOptions::new().profile(profile).open(&"model:clock=virtual".parse()?)?;
    device.port(1)?.activate(1, TIMEOUT)?;
    let (pd, domain, cq) =
        (device.protection_domain()?, device.xrc_domain()?, device.completion_queue(16 * most)?);
    let mut rig = Rig { cq, domain, pd, device };
    let (before, start) = (memory(&rig.device)?, Instant::now());
    let teardown = rig.set_up(kind, size)?;
    let (set_up, added, start) = (start.elapsed(), memory(&rig.device)? - before, Instant::now());
    teardown(&mut rig)?;
    assert!(rig.cq.poll()?.is_none());
    println!("{} {} {added}", set_up.as_secs_f64() * 1e3, start.elapsed().as_secs_f64() * 1e3);
    Ok(())
}

fn measure_in_child(kind: &str, size: usize) -> Result<Vec<f64>> {
    let output = Command::new(std::env::current_exe()?).args([kind, &size.to_string()]).output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    Ok(String::from_utf8(output.stdout)?
        .split_whitespace()
        .map(str::parse)
        .collect::<std::result::Result<_, _>>()?)
}

fn compare() -> Result {
    println!("| What | Sizes | Set-up, ms | Teardown, ms | Memory, MiB |\n|---|--:|--:|--:|--:|");
    let mut worst = 0.0_f64;
    for (kind, size) in KINDS {
        let small = match kind {
            "clients" => size / 10,
            "programs-bytes" => 100 << 20,
            _ => size.div_ceil(10),
        };
        let (sizes, mut best) = ([small, size], [[f64::MAX; 3]; 2]);
        for run in 1..=MOST_RUNS {
            for (best, size) in best.iter_mut().zip(sizes) {
                best.iter_mut()
                    .zip(measure_in_child(kind, size)?)
                    .for_each(|(best, figure)| *best = best.min(figure));
            }
            if run >= RUNS && best[0].iter().zip(best[1]).all(|(small, large)| large / small <= MOST_GROWTH) {
                break;
            }
        }
        print!("| {kind} | {} to {} |", sizes[0], sizes[1]);
        for (small, large) in best[0].into_iter().zip(best[1]) {
            print!(" {small:.2} to {large:.2} (×{:.1}) |", large / small);
            worst = worst.max(large / small);
        }
        println!();
        if kind == "clients" && best[0][0] / sizes[0] as f64 > SLOWEST_ATTACH_MS {
            return Err(format!("a client takes over {SLOWEST_ATTACH_MS} ms to attach").into());
        }
    }
    if worst > MOST_GROWTH { Err(format!("a cost grew {worst:.1} times").into()) } else { Ok(()) }
}

/// Every 1024 messages, the oldest SRQ and the connection make way for new ones, while the CQ is full of entries.
fn soak(messages: usize, as_client: bool) -> Result {
    const ROUND: usize = 1024;
    const SRQS: usize = 16;
    const DEPTH: u32 = (ROUND / SRQS) as u32;
    let owner = Device::open("model:clock=virtual")?;
    let lid = owner.port(1)?.activate(1, TIMEOUT)?.lid;
    let client = as_client.then(|| client_of(&owner)).transpose()?;
    let device = client.as_ref().map_or(&owner, |(client, _)| client);
    let (pd, domain) = (device.protection_domain()?, device.xrc_domain()?);
    let (mut sends, mut receives) =
        (device.completion_queue(ROUND as u32)?, device.completion_queue(2 * ROUND as u32)?);
    let handle = receives.handle();
    let new_srq = || domain.owned_srq(&pd, &handle, OwnedSrqConfig::new(DEPTH, 8));
    let mut srqs = (0..SRQS).map(|_| new_srq()).collect::<mlx4_vfio::Result<VecDeque<_>>>()?;
    let (rounds, start, mut samples) = (messages.div_ceil(ROUND), Instant::now(), Vec::new());
    println!("| Messages | Memory, MiB | Seconds |\n|--:|--:|--:|");
    for round in 0..rounds {
        let mut initiator = XrcInitiator::new(&pd, &sends, SendQueueConfig::new(ROUND as u32))?;
        let mut target = XrcTarget::new(&domain)?;
        target.connect(&QpAttributes::to(lid, initiator.number()))?;
        initiator.connect(&QpAttributes::to(lid, target.number()))?;
        let payload = |index: usize| ((round * ROUND + index) as u64).to_le_bytes();
        for index in 0..ROUND {
            let bytes = payload(index);
            initiator.post(
                srqs[index % SRQS].number(),
                SendRequest::inline(0, &bytes).signaled(index == ROUND - 1),
            )?;
        }
        sends.wait(TIMEOUT)?.ok_or("the sends never completed")?.status()?;

        drop((srqs.pop_front(), initiator, target));
        srqs.push_back(new_srq()?);
        for index in (0..ROUND).filter(|index| index % SRQS != 0) {
            let ticket = receives.poll()?.and_then(Completion::into_ticket).ok_or("a message was lost")?;
            let srq = &mut srqs[index % SRQS - 1];
            assert_eq!(srq.payload(&ticket)?, payload(index));
            srq.repost(ticket)?;
        }
        if (round + 1) * 5 / rounds > round * 5 / rounds {
            let used = memory(device)?;
            println!("| {} | {used:.2} | {:.0} |", (round + 1) * ROUND, start.elapsed().as_secs_f64());
            samples.push(used);
        }
    }
    match samples[..] {
        [first, .., last] if last > first * 1.01 => Err("memory grew by more than 1%".into()),
        _ => Ok(()),
    }
}
