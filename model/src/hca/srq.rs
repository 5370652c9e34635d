//! Shared receive queues. An SRQ is a list that the card follows by its links, not a ring.

use std::sync::atomic::{Ordering, fence};

use super::{Class, Hca, Ring, not_owned};
use crate::layout::boot::dev_cap;
use crate::layout::context::srqc;
use crate::layout::queue::event;
use crate::layout::wqe::link;
use crate::rules::{Checked, only_named_bits, ranged, require, unmodelled};

pub(crate) const MAX_RECEIVE_WQE: usize = 512;

/// Kept small: a benchmark walks thousands of them between its timed phases.
pub(crate) struct Srq {
    ring: Ring,
    record: u64,
    pub pd: u32,
    /// Where its XRC receives complete; 0 for a plain SRQ.
    pub cqn: u32,
    pub serial: u32,
    /// The QPs that name it in their contexts.
    pub users: u32,
    pub xrcd: u16,
    /// The slot that the next message takes.
    head: u16,
    /// The WQEs taken so far.
    taken: u16,
    limit: u16,
    context: Box<[u8; srqc::SIZE]>,
}

/// A WQE that the card has taken from an SRQ.
pub(crate) struct SrqSlot {
    pub index: u16,
    pub len: usize,
}

impl Hca {
    /// SW2HW_SRQ.
    pub fn create_srq(&mut self, srqn: u32, mailbox: &[u8]) -> Checked<()> {
        require!(self.objects.srqs.get(srqn).is_none(), OBJECT_STATE, "the card already owns it");
        self.claim(Class::Srq, srqn)?;
        self.log.warn(only_named_bits(&srqc::LAYOUT, mailbox));
        unmodelled(mailbox, &[srqc::WQE_COUNT, srqc::WQE_COUNTER])?;
        ranged(mailbox, srqc::STATE, 0..=0)?;
        self.log.warn(ranged(mailbox, srqc::SRQN, srqn..=srqn));
        let log_slots = ranged(mailbox, srqc::LOG_SIZE, 1..=self.figures.cap(dev_cap::LOG_MAX_SRQ_SIZE))?;
        let log_stride = ranged(mailbox, srqc::LOG_STRIDE, 1..=MAX_RECEIVE_WQE.ilog2() - 4)? + 4;
        let mut context = Box::new([0; srqc::SIZE]);
        context.copy_from_slice(mailbox);
        self.serial = self.serial.wrapping_add(1);
        let fields = [srqc::MTT_ADDRESS, srqc::LOG_PAGE_SIZE, srqc::PAGE_OFFSET];
        let srq = Srq {
            ring: self.ring(mailbox, fields, log_slots, log_stride)?,
            record: self.check_record(mailbox, srqc::DOORBELL_RECORD, 4)?,
            pd: self.check_pd(mailbox, srqc::PD)?,
            cqn: if srqc::CQN.is_set(mailbox) { self.check_cq(mailbox, srqc::CQN)? } else { 0 },
            serial: self.serial,
            users: 0,
            xrcd: srqc::XRCD.get(mailbox) as u16,
            head: 0,
            taken: 0,
            limit: srqc::LIMIT.get(mailbox) as u16,
            context,
        };
        self.use_cq(srq.cqn, 1);
        self.objects.srqs.insert(srqn, srq);
        self.objects.recent_srqn = srqn;
        Ok(())
    }

    /// QUERY_SRQ.
    pub fn query_srq(&mut self, srqn: u32) -> Checked<Vec<u8>> {
        let posted = self.posted(srqn)?;
        let srq = self.objects.srqs.get(srqn).ok_or_else(not_owned)?;
        let mut context = *srq.context;
        srqc::LIMIT.set(&mut context, srq.limit);
        srqc::WQE_COUNT.set(&mut context, posted);
        srqc::WQE_COUNTER.set(&mut context, srq.taken);
        Ok(self.with_junk(&srqc::LAYOUT, &context))
    }

    /// HW2SW_SRQ.
    pub fn destroy_srq(&mut self, srqn: u32) -> Checked<Vec<u8>> {
        let srq = self.objects.srqs.get(srqn).ok_or_else(not_owned)?;
        require!(srq.users == 0, OBJECT_IN_USE, "{} QPs still receive from it", srq.users);
        self.check_ring(srq.ring)?;
        let context = self.query_srq(srqn)?;
        self.objects.srqs.remove(srqn);
        self.use_cq(srqc::CQN.get32(&context), -1);
        Ok(context)
    }

    /// ARM_SRQ.
    pub fn arm_srq(&mut self, srqn: u32, limit: u64) -> Checked<()> {
        let srq = self.objects.srqs.get_mut(srqn).ok_or_else(not_owned)?;
        require!(
            limit < srq.ring.slots().into(),
            COMMAND_PARAMETER,
            "a limit of {limit} is more than it holds"
        );
        srq.limit = limit as u16;
        Ok(())
    }

    /// The WQEs that wait in an SRQ: its doorbell record counts posts.
    pub fn posted(&self, srqn: u32) -> Checked<u16> {
        let srq = self.objects.srqs.get(srqn).ok_or_else(not_owned)?;
        let count = self.bus.read_u32(srq.record)? as u16;
        let posted = count.wrapping_sub(srq.taken);
        // The last slot of the list is never posted, since its link is not yet known.
        require!(
            u32::from(posted) < srq.ring.slots(),
            RECEIVE_COUNT in srqc::DOORBELL_RECORD,
            "it says that {posted} WQEs wait in {} slots",
            srq.ring.slots()
        );
        Ok(posted)
    }

    /// Reads the next WQE, if one is posted, and follows its link.
    pub fn take_from_srq(&mut self, srqn: u32, wqe: &mut [u8; MAX_RECEIVE_WQE]) -> Checked<Option<SrqSlot>> {
        let posted = self.posted(srqn)?;
        if posted == 0 {
            return Ok(None);
        }
        fence(Ordering::Acquire);
        let srq = self.objects.srqs.get(srqn).ok_or_else(not_owned)?;
        let (ring, index) = (srq.ring, srq.head);
        self.read_slot(ring, index.into(), 0, &mut wqe[..ring.stride()])?;
        let next = link::NEXT.get32(wqe);
        require!(
            next < ring.slots() && next != u32::from(index),
            SRQ_LINK in link::NEXT,
            "slot {index} links to slot {next}"
        );

        let srq = self.objects.srqs.get_mut(srqn).ok_or_else(not_owned)?;
        (srq.head, srq.taken) = (next as u16, srq.taken.wrapping_add(1));
        self.objects.recent_srqn = srqn;
        if posted <= srq.limit {
            srq.limit = 0;
            self.raise_about(event::SRQ_LIMIT, srqn);
        }
        Ok(Some(SrqSlot { index, len: ring.stride() }))
    }
}
