//! The memory of one connection: what it sends from, where things land, and the checks of `--verify`.
//!
//! A check wipes what it has read, so that an earlier message cannot pass for a later one.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use mlx4_vfio::{
    BoundsError, Destination, Grh, ProtectionDomain, Region, RemoteAccess, RemoteAddress, Source,
};

use super::exchange::Cycle;
use super::flags::Connection;
use super::plan::{Plan, Verb};
use crate::pattern;

/// Offsets that go round a buffer.
#[derive(Clone, Copy, Default)]
pub(super) struct Rotor {
    at: usize,
    step: usize,
    end: usize,
}

impl Rotor {
    #[inline(always)]
    pub(super) fn next(&mut self) -> usize {
        let at = self.at;
        self.at = if at + self.step < self.end { at + self.step } else { 0 };
        at
    }
}

/// One connection's part of a region.
pub(super) struct Memory {
    region: Arc<Region>,
    base: usize,
}

impl Memory {
    /// One for each QP. As in perftest, they share one region, so that the card caches one key.
    pub(super) fn for_all(pd: &ProtectionDomain, plan: &Plan, layout: &Layout) -> Result<Vec<Self>> {
        let (bytes, qps) = (layout.span * (1 + layout.slots), plan.qps as usize);
        let (mut all, each) = (Vec::new(), if plan.mr_per_qp { 1 } else { qps });
        while all.len() < qps {
            let region = Arc::new(Region::with_access(pd, bytes * each, remote_access(plan))?);
            all.extend((0..each).map(|nth| Self { region: region.clone(), base: nth * bytes }));
        }
        // The source comes first, and then the landing slots.
        all.iter().try_for_each(|memory| memory.write(0, &layout.payload))?;
        Ok(all)
    }

    #[inline(always)]
    pub(super) fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), BoundsError> {
        self.region.read(self.base + offset, into)
    }

    #[inline(always)]
    pub(super) fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), BoundsError> {
        self.region.write(self.base + offset, bytes)
    }

    #[inline(always)]
    pub(super) fn source(&self, offset: usize, len: usize) -> Result<Source, BoundsError> {
        self.region.source(self.base + offset, len)
    }

    #[inline(always)]
    pub(super) fn destination(&self, offset: usize, len: usize) -> Result<Destination, BoundsError> {
        self.region.destination(self.base + offset, len)
    }
}

/// What all connections of a thread have in common.
pub(super) struct Layout {
    cycle: Cycle,
    /// The bytes of the source, and of each landing slot.
    span: usize,
    slots: usize,
    verify: bool,
    /// What is sent: the pattern, or zeroes. Inline requests copy it from here.
    pub(super) payload: Vec<u8>,
    scratch: Vec<u8>,
}

impl Layout {
    pub(super) fn new(plan: &Plan, cycle: Cycle) -> Self {
        let largest = plan.largest() as usize;
        let (line, round) = (cycle.line as usize, if plan.verify { 0 } else { cycle.bytes as usize });
        // A receive that starts anywhere in the cycle has room for the largest message, and for a GRH.
        let span = (largest + round + Grh::BYTES).next_multiple_of(line.next_multiple_of(8));
        let mut payload = vec![0; if plan.verify { largest } else { largest.min(plan.inline as usize) }];
        if plan.verify && !matches!(plan.verb, Verb::Atomic(_)) {
            pattern::fill(0, &mut payload);
        }
        let scratch = vec![0; if plan.verify { largest } else { 0 }];
        Self { cycle, span, slots: plan.landing_slots() as usize, verify: plan.verify, payload, scratch }
    }

    #[inline(always)]
    pub(super) fn landing(&self) -> usize {
        self.span
    }

    /// A peer writes to the landing slots. It reads the source, whose first word is also that of its atomics.
    pub(super) fn exposed(&self, memory: &Memory, plan: &Plan) -> RemoteAddress {
        memory
            .region
            .remote()
            .offset((memory.base + if plan.verb == Verb::Write { self.span } else { 0 }) as u64)
    }

    /// The places of successive messages in the source. As in perftest, small ones avoid each other's cache lines.
    pub(super) fn sources(&self, plan: &Plan, size: u32) -> Rotor {
        let (step, round) = (size.next_multiple_of(self.cycle.line) as usize, self.cycle.bytes as usize);
        let goes_round = !plan.is_latency && !self.verify && size as usize <= round / 2;
        Rotor { at: 0, step, end: if goes_round { round / step * step } else { 0 } }
    }

    /// The same for the landing slots.
    pub(super) fn landings(&self, plan: &Plan, size: u32) -> Rotor {
        match self.verify && !(plan.is_latency && plan.verb == Verb::Write) {
            true => Rotor { at: 0, step: self.span, end: self.span * self.slots },
            false => self.sources(plan, size),
        }
    }

    /// Undoes what write_lat has counted into the source.
    pub(super) fn restore(&mut self, memory: &Memory) -> Result<()> {
        pattern::fill(0, &mut self.payload);
        Ok(memory.write(0, &self.payload)?)
    }

    /// Requires the first `len` bytes of the pattern at `offset`.
    pub(super) fn check(&mut self, memory: &Memory, offset: usize, len: usize) -> Result<()> {
        let (found, expected) = (&mut self.scratch[..len], &self.payload[..len]);
        memory.read(offset, found)?;
        if found != expected {
            let at = found.iter().zip(expected).take_while(|(found, expected)| found == expected).count();
            bail!(
                "--verify: byte {at} of a message is {:#04x}, and should be {:#04x}",
                found[at],
                expected[at]
            );
        }
        found.fill(0);
        Ok(memory.write(offset, found)?)
    }
}

/// Atomic number `n` of a QP must find `n`.
pub(super) fn check_counter(memory: &Memory, offset: usize, expected: u64) -> Result<()> {
    let mut old = [0; 8];
    memory.read(offset, &mut old)?;
    let old = u64::from_ne_bytes(old);
    ensure!(old == expected, "--verify: an atomic found {old}, and should have found {expected}");
    Ok(memory.write(offset, &[0xff; 8])?)
}

pub(super) fn remote_access(plan: &Plan) -> RemoteAccess {
    match plan.verb {
        Verb::Send => RemoteAccess::empty(),
        Verb::Write => RemoteAccess::WRITE,
        Verb::Read => RemoteAccess::READ,
        Verb::Atomic(_) => RemoteAccess::ATOMIC,
    }
}

/// What comes before the payload in a receive.
pub(super) fn header_bytes(plan: &Plan) -> usize {
    if plan.connection == Connection::Ud { Grh::BYTES } else { 0 }
}

#[cfg(test)]
mod tests {
    use mlx4_vfio::Device;

    use super::*;

    #[test]
    fn a_wrong_byte_and_a_message_that_never_came_are_both_found() {
        let device = Device::open("model:clock=virtual").unwrap();
        let region = Arc::new(Region::new(&device.protection_domain().unwrap(), 128).unwrap());
        let memory = Memory { region, base: 64 };
        let (cycle, payload) = (Cycle { bytes: 4096, line: 64 }, vec![1, 2, 3]);
        let mut layout = Layout { cycle, span: 64, slots: 1, verify: true, payload, scratch: vec![0; 3] };
        let mut check = |arrived: &[u8]| {
            memory.write(8, arrived).unwrap();
            layout.check(&memory, 8, 3).map_err(|error| error.to_string())
        };
        assert_eq!(check(&[1, 2, 3]), Ok(()));
        assert!(check(&[]).unwrap_err().contains("byte 0 of a message is 0x00"));
        assert!(check(&[1, 2, 4]).unwrap_err().contains("byte 2 of a message is 0x04, and should be 0x03"));

        memory.write(0, &7_u64.to_ne_bytes()).unwrap();
        assert!(check_counter(&memory, 0, 6).is_err());
        assert!(check_counter(&memory, 0, 7).is_ok() && check_counter(&memory, 0, 7).is_err());
    }
}
