//! What every card must do. Each runs from a port to itself.

use anyhow::{Context, Result, ensure};
use mlx4_vfio::*;

use super::bench::{Bench, DEPTH, WHILE, contents};

type Scenario = fn(&mut Bench<'_>) -> Result<()>;

pub(super) const ALL: [(&str, Scenario); 12] = [
    ("xrc-routing", |bench| crate::commands::xrc::exercise(bench.device, bench.link)),
    ("rc-send", rc_send),
    ("rdma", rdma),
    ("atomics", atomics),
    ("xrc-rdma", xrc_rdma),
    ("uc", unreliable),
    ("ud", datagram),
    ("fast-registration", fast_registration),
    ("completion-event", completion_event),
    ("cq-resize", cq_resize),
    ("srq-limit", srq_limit),
    ("errors", errors),
];

const MESSAGE: &[u8; 8] = b"mlx4ctl\0";

fn rc_send(bench: &mut Bench<'_>) -> Result<()> {
    let ([mut one, mut other], buffer) = (bench.rc_pair()?, Region::new(&bench.pd, 8)?);
    other.post_receive(7, &[buffer.destination(0, 8)?])?;
    one.post(SendRequest::inline(0, MESSAGE).immediate(0x1234_5678))?;
    bench.sent()??;
    let got = bench.received()?;
    ensure!(
        (got.token(), got.byte_count(), got.immediate()) == (7, 8, Some(0x1234_5678)),
        "the completion is {got:?}"
    );
    ensure!(contents(&buffer, 0)? == *MESSAGE, "the payload is wrong");
    Ok(())
}

fn rdma(bench: &mut Bench<'_>) -> Result<()> {
    const BYTES: usize = 100_000;
    let [mut one, _other] = bench.rc_pair()?;
    let (near, far) =
        (Region::new(&bench.pd, 2 * BYTES)?, Region::with_access(&bench.pd, BYTES, RemoteAccess::all())?);
    near.write(BYTES - 8, MESSAGE)?;
    one.post(SendRequest::gather(0, &[near.source(0, BYTES)?]).write_to(far.remote()).signaled(false))?;
    one.post(SendRequest::read(0, far.remote(), &[near.destination(BYTES, BYTES)?]))?;
    bench.sent()??;
    ensure!(contents(&near, 2 * BYTES - 8)? == *MESSAGE, "a read did not find what a write had left");
    Ok(())
}

fn atomics(bench: &mut Bench<'_>) -> Result<()> {
    let ([mut one, _other], memory) =
        (bench.rc_pair()?, Region::with_access(&bench.pd, 24, RemoteAccess::all())?);
    // Their bytes are alike, so byte order plays no part.
    let (first, second) = (u64::from_ne_bytes([1; 8]), u64::from_ne_bytes([7; 8]));
    one.post(SendRequest::fetch_add(0, memory.remote(), first, memory.destination(8, 8)?).signaled(false))?;
    one.post(
        SendRequest::compare_swap(0, memory.remote(), first, second, memory.destination(16, 8)?).fenced(true),
    )?;
    bench.sent()??;
    let words = contents::<24>(&memory, 0)?;
    ensure!(
        words == *[[7; 8], [0; 8], [1; 8]].as_flattened(),
        "the word and its old values are {words:02x?}"
    );
    Ok(())
}

/// Each request names an SRQ, in whose PD its key is checked.
fn xrc_rdma(bench: &mut Bench<'_>) -> Result<()> {
    let (mut xrc, memory) = (bench.xrc()?, Region::with_access(&bench.pd, 40, RemoteAccess::all())?);
    let (srq, word) = (bench.srq(&xrc)?, memory.remote());
    let [one, two, seven] = [1, 2, 7].map(|byte| u64::from_ne_bytes([byte; 8]));
    memory.write(8, &[1; 8])?;
    let (source, result) = ([memory.source(8, 8)?], [memory.destination(32, 8)?]);
    for request in [
        SendRequest::gather(0, &source).write_to(word),
        SendRequest::fetch_add(0, word, one, memory.destination(16, 8)?),
        SendRequest::compare_swap(0, word, two, seven, memory.destination(24, 8)?),
        SendRequest::read(0, word, &result),
    ] {
        xrc.initiator.post(srq.number(), request)?;
        bench.sent()??;
    }
    let words = contents::<40>(&memory, 0)?;
    ensure!(
        words == *[7, 1, 1, 2, 7].map(|byte| [byte; 8]).as_flattened(),
        "the word and its copies are {words:02x?}"
    );
    Ok(())
}

fn unreliable(bench: &mut Bench<'_>) -> Result<()> {
    let new = || UcQp::new(&bench.pd, &bench.sends, bench.own_receives(), SendQueueConfig::new(1));
    let (mut one, mut other, buffer) = (new()?, new()?, Region::new(&bench.pd, 8)?);
    bench.connect(&mut one, &mut other)?;
    other.post_receive(0, &[buffer.destination(0, 8)?])?;
    one.post(SendRequest::inline(0, MESSAGE))?;
    ensure!(bench.received()?.byte_count() == 8 && contents(&buffer, 0)? == *MESSAGE, "the payload is wrong");
    Ok(())
}

fn datagram(bench: &mut Bench<'_>) -> Result<()> {
    const QKEY: u32 = 0x1111_1111;
    let mut qp = UdQp::new(&bench.pd, &bench.sends, bench.own_receives(), SendQueueConfig::new(1))?;
    let (buffer, way) = (Region::new(&bench.pd, Grh::BYTES + 8)?, bench.link.way_to_local(&bench.pd)?);
    qp.connect(&bench.link.attributes().qkey(QKEY))?;
    qp.post_receive(0, &[buffer.destination(0, buffer.size())?])?;
    qp.post(way.qp(qp.number(), QKEY), SendRequest::inline(0, MESSAGE))?;
    let source = bench.received()?.source().context("the completion has no source")?;
    ensure!(
        source.qpn == qp.number() && contents(&buffer, Grh::BYTES)? == *MESSAGE,
        "it came from {source:?}"
    );
    Ok(())
}

fn fast_registration(bench: &mut Bench<'_>) -> Result<()> {
    let ([mut owner, mut peer], memory) = (bench.rc_pair()?, Region::new(&bench.pd, 8192)?);
    let mut fast = FastRegion::new(&bench.pd, 2)?;
    let place = owner.register(0, &mut fast, memory.piece(4092, 8, RemoteAccess::WRITE))?;
    bench.sent()??;
    owner.post_receive(0, &[])?;
    peer.post(SendRequest::inline(0, MESSAGE).write_to(place).signaled(false))?;
    peer.post(SendRequest::inline(0, &[]).invalidate(place.key))?;
    ensure!(bench.received()?.invalidated_key() == Some(place.key), "the key was not invalidated");
    ensure!(contents(&memory, 4092)? == *MESSAGE, "the write across two pages went astray");
    Ok(())
}

fn completion_event(bench: &mut Bench<'_>) -> Result<()> {
    let mut xrc = bench.xrc()?;
    let srq = bench.srq(&xrc)?;
    // The arming's sequence number has two bits, so this takes it round.
    for _ in 0..6 {
        bench.receives.arm(Notify::Any)?;
        xrc.initiator.post(srq.number(), SendRequest::inline(0, MESSAGE).signaled(false))?;
        ensure!(bench.fires(10 * WHILE)?, "an armed CQ raised no event");
        drop(bench.received()?);
    }
    Ok(())
}

fn cq_resize(bench: &mut Bench<'_>) -> Result<()> {
    let mut xrc = bench.xrc()?;
    let srq = bench.srq(&xrc)?;
    for number in 0..6 {
        xrc.initiator.post(srq.number(), SendRequest::inline(0, &[]).immediate(number))?;
        bench.sent()??;
        bench.receives.resize(if number % 2 == 0 { 1000 } else { DEPTH })?;
    }
    for number in 0..6 {
        ensure!(bench.received()?.immediate() == Some(number), "completion {number} is out of order");
    }
    Ok(())
}

fn srq_limit(bench: &mut Bench<'_>) -> Result<()> {
    let mut xrc = bench.xrc()?;
    let srq = bench.srq(&xrc)?;
    srq.handle().arm_limit(DEPTH - 4)?;
    (0..DEPTH - 1).try_for_each(|_| xrc.initiator.post(srq.number(), SendRequest::inline(0, &[])))?;
    bench.expect(Event::SrqLimit(srq.number()))
}

fn errors(bench: &mut Bench<'_>) -> Result<()> {
    let ([mut one, _other], closed) = (bench.rc_pair()?, Region::new(&bench.pd, 8)?);
    (0..2).try_for_each(|_| one.post(SendRequest::inline(0, MESSAGE).write_to(closed.remote())))?;
    let outcomes = [bench.sent()?, bench.sent()?].map(|outcome| outcome.map_err(|error| error.syndrome));
    ensure!(
        outcomes == [Err(Syndrome::RemoteAccess), Err(Syndrome::Flushed)],
        "two forbidden writes gave {outcomes:?}"
    );
    ensure!(contents(&closed, 0)? == [0; 8], "a forbidden write changed memory");
    Ok(())
}
