//! The send ring: owner bits, doorbells, and the read-ahead that makes stamping necessary.

use std::sync::atomic::{Ordering, fence};

use super::{Qp, State};
use crate::hca::{Hca, Ring};
use crate::layout::context::qpc;
use crate::layout::wqe::control;
use crate::rules::{Checked, advise, require};

/// The card reads WQEs in blocks of this size, each of which is valid unless it is stamped.
pub(super) const BLOCK: usize = 64;
const STAMP: [u8; 4] = [0xff; 4];
/// How far the card reads ahead.
const PREFETCH: usize = 2048;
const LARGEST_SLOT: usize = 1024;

/// A later block of a WQE that looked valid when the card read ahead.
struct Prefetched {
    index: u32,
    offset: usize,
    bytes: [u8; BLOCK],
}

pub(super) struct SendQueue {
    pub ring: Ring,
    /// The index of the next WQE to fetch.
    pub next: u32,
    /// A doorbell has come since the card last found the ring empty.
    pub rung: bool,
    /// A doorbell has come at some time. Before that the card never looks at the ring.
    pub used: bool,
    /// The slots that the card reads ahead.
    ahead: u32,
    /// Whether stamps are checked.
    stamped: bool,
    /// A WQE may take several slots, as `mlx4_en`'s do.
    spans: bool,
    prefetched: Vec<Prefetched>,
}

impl SendQueue {
    pub fn new(ring: Ring, prefetch: bool) -> SendQueue {
        let ahead = if prefetch { (PREFETCH / ring.stride()) as u32 } else { 0 };
        SendQueue {
            ring,
            next: 0,
            rung: false,
            used: false,
            ahead,
            stamped: prefetch,
            spans: false,
            prefetched: Vec::new(),
        }
    }

    /// `mlx4_en` prepares its ring only once the QP is ready, and stamps in its own way.
    pub fn raw(ring: Ring) -> SendQueue {
        SendQueue { spans: true, ..SendQueue::new(ring, false) }
    }

    /// Reads bytes of a WQE that lie within one block.
    fn read(&self, hca: &Hca, index: u32, offset: usize, into: &mut [u8]) -> Checked<()> {
        let stride = self.ring.stride();
        hca.read_slot(self.ring, index.wrapping_add((offset / stride) as u32), offset % stride, into)
    }

    fn first_dword(&self, hca: &Hca, index: u32, offset: usize) -> Checked<[u8; 4]> {
        let mut dword = [0; 4];
        self.read(hca, index, offset, &mut dword)?;
        fence(Ordering::Acquire);
        Ok(dword)
    }

    pub fn is_posted(&self, hca: &Hca, index: u32) -> Checked<bool> {
        Ok(control::OWNER.is_set(&self.first_dword(hca, index, 0)?) == self.ring.lap(index))
    }

    /// Checks that nothing in a new ring looks like work.
    pub fn check_prepared(&mut self, hca: &Hca) -> Checked<()> {
        let slots = self.ring.slots();
        advise!(
            hca.log,
            slots > self.ahead,
            SEND_HEADROOM in qpc::LOG_SQ_SIZE,
            "the card reads {} of its {slots} slots ahead",
            self.ahead
        );
        if hca.bus.blind {
            return Ok(());
        }
        // Linux stamps no slot of the largest size, since that size overflows the field that it stamps by.
        self.stamped &= self.ring.stride() < LARGEST_SLOT || self.first_dword(hca, 0, BLOCK)? == STAMP;
        // Each slot is within reach by now, so only the first that looks like work can fail.
        hca.log.warn(self.check_empty(hca));
        Ok(())
    }

    fn check_empty(&self, hca: &Hca) -> Checked<()> {
        for index in 0..self.ring.slots() {
            require!(!self.is_posted(hca, index)?, RING_OWNERSHIP, "send slot {index} already looks posted");
            for offset in (BLOCK..self.ring.stride()).step_by(BLOCK).filter(|_| self.stamped) {
                let stamped = self.first_dword(hca, index, offset)? == STAMP;
                require!(stamped, RING_OWNERSHIP, "byte {offset} of send slot {index} is not stamped");
            }
        }
        Ok(())
    }

    /// Reads a block, its first dword first, unless it is stamped.
    fn block(&self, hca: &Hca, index: u32, offset: usize) -> Checked<Option<[u8; BLOCK]>> {
        let mut bytes = [0; BLOCK];
        let first = self.first_dword(hca, index, offset)?;
        if first == STAMP {
            return Ok(None);
        }
        bytes[..4].copy_from_slice(&first);
        self.read(hca, index, offset + 4, &mut bytes[4..])?;
        Ok(Some(bytes))
    }

    /// The next WQE, if it is posted. A WQE that is refused counts as fetched too.
    pub fn fetch(&mut self, hca: &Hca) -> Checked<Option<Vec<u8>>> {
        let index = self.next;
        if !self.is_posted(hca, index).inspect_err(|_| self.next = index.wrapping_add(1))? {
            return Ok(None);
        }
        self.next = index.wrapping_add(1);
        let mut wqe = vec![0; BLOCK.min(self.ring.stride())];
        hca.read_slot(self.ring, index, 0, &mut wqe)?;
        let (size, stride) = (control::SIZE_16.get(&wqe) as usize * 16, self.ring.stride());
        require!(
            size >= 16 && (size <= stride || self.spans),
            WQE_FORMAT in control::SIZE_16,
            "WQE {index:#x} has {size} bytes in a slot of {stride}"
        );
        self.next = index.wrapping_add(size.div_ceil(stride) as u32);
        for offset in (BLOCK..size).step_by(BLOCK) {
            let block = self.block(hca, index, offset)?;
            require!(block.is_some(), WQE_FORMAT, "byte {offset} of WQE {index:#x} is still stamped");
            wqe.extend(block.iter().flatten());
        }
        wqe.truncate(size);
        self.read_ahead(hca, index, &wqe)?;
        Ok(Some(wqe))
    }

    /// Checks a WQE against what the card had read of it, and reads the slot that now comes into reach.
    fn read_ahead(&mut self, hca: &Hca, index: u32, wqe: &[u8]) -> Checked<()> {
        if self.ahead == 0 {
            return Ok(());
        }
        let spare = self.ahead + 1;
        let crowded = self.is_posted(hca, index.wrapping_add(self.ring.slots()).wrapping_sub(spare))?;
        advise!(
            hca.log,
            !crowded,
            SEND_HEADROOM,
            "fewer than {spare} slots were left free behind WQE {index:#x}"
        );

        let due = |old: &mut Prefetched| index.wrapping_sub(old.index) as i32 >= 0;
        for old in self.prefetched.extract_if(.., due).filter(|old| old.index == index) {
            let now = wqe.get(old.offset..).unwrap_or_default();
            // iPXE never stamps a slot again.
            advise!(
                hca.log,
                now.iter().zip(old.bytes).all(|(now, then)| *now == then),
                STALE_PREFETCH,
                "byte {} of WQE {index:#x} looked valid before it was written",
                old.offset
            );
        }
        self.prefetch(hca, index.wrapping_add(self.ahead))
    }

    /// Reads the later blocks of a slot. It keeps each the first time that it looks valid.
    pub fn prefetch(&mut self, hca: &Hca, index: u32) -> Checked<()> {
        for offset in (BLOCK..self.ring.stride()).step_by(BLOCK).filter(|_| self.stamped) {
            if let Some(bytes) = self.block(hca, index, offset)?
                && !self.prefetched.iter().any(|old| (old.index, old.offset) == (index, offset))
            {
                self.prefetched.push(Prefetched { index, offset, bytes });
            }
        }
        Ok(())
    }
}

impl Qp {
    /// The QP's send doorbell was written to a UAR.
    pub fn ring(&mut self, hca: &mut Hca, uar: u32) -> Checked<()> {
        require!(
            uar == self.get(qpc::UAR),
            DOORBELL in qpc::UAR,
            "QP {:#x} belongs to another UAR",
            self.number
        );
        let early = matches!(self.state, State::Init | State::Rtr);
        require!(!early, DOORBELL, "QP {:#x} cannot send in {:?}", self.number, self.state);
        (self.sq.rung, self.sq.used) = (true, true);
        self.schedule(hca);
        Ok(())
    }

    /// Reads the slot that the driver may be writing at this moment.
    pub fn read_ahead(&mut self, hca: &Hca) -> Checked<()> {
        self.sq.prefetch(hca, self.sq.next)
    }

    /// The ring is empty. An eager card keeps reading it, and needs no other doorbell.
    pub(super) fn idle(&mut self, hca: &mut Hca) {
        const READS_A_TURN: usize = 16;
        self.sq.rung = false;
        if hca.options.eager_prefetch {
            let outcome = (0..READS_A_TURN).try_for_each(|_| self.read_ahead(hca));
            self.sq.rung = hca.note(outcome, format_args!("QP {:#x}", self.number)).is_some();
            self.schedule(hca);
        }
    }

    /// A WQE was written to a BlueFlame register. If the card has passed it, it is only a doorbell.
    pub fn blueflame(&mut self, hca: &mut Hca, uar: u32, wqe: &[u8]) -> Checked<()> {
        self.ring(hca, uar)?;
        if control::BLUEFLAME_INDEX.get(wqe) as u16 == self.sq.next as u16 {
            let mut posted = vec![0; wqe.len()];
            for (nth, unit) in posted.chunks_mut(16).enumerate() {
                self.sq.read(hca, self.sq.next, nth * 16, unit)?;
            }
            advise!(
                hca.log,
                posted == wqe,
                DOORBELL,
                "the BlueFlame WQE of QP {:#x} differs from the one in its ring",
                self.number
            );
        }
        Ok(())
    }
}
