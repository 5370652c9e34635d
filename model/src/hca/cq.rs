//! Completion queues: overrun, arming, moderation and resizing.

use std::cmp::Reverse;
use std::time::Duration;

use super::{Class, Hca, Ring, Timer, not_owned};
use crate::figures::CORE_CLOCK_MHZ;
use crate::layout::Field;
use crate::layout::boot::{dev_cap, diagnostics};
use crate::layout::command::status;
use crate::layout::context::cqc;
use crate::layout::queue::{cq_error_event, cqe, cqe_opcode, cqe_timestamp, eqe, event};
use crate::observer::Event;
use crate::options::Output;
use crate::packet::MASK_24;
use crate::rules::{self, Checked, Failure, advise, only_named_bits, ranged, require, unmodelled};

const RING: [Field; 3] = [cqc::MTT_ADDRESS, cqc::LOG_PAGE_SIZE, cqc::PAGE_OFFSET];
const FILLER: u8 = 0xcc;

// A CQ's statuses.
const OVERRUN: u8 = 9;
const WRITE_FAILED: u8 = 10;

pub(crate) type Cqe = [u8; cqe::SIZE];

/// Which completion raises the next event, by its state in the context.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    No = 0,
    Solicited = 6,
    Any = 9,
}

pub(crate) struct Cq {
    context: [u8; cqc::SIZE],
    ring: Ring,
    producer: u32,
    /// The index after the last solicited or failed completion.
    solicited: u32,
    armed: Armed,
    /// The completion events so far.
    events: u64,
    /// When moderation lets an event go, and the completions that it has held back.
    held: Option<(Duration, u32)>,
    /// The index of the last resize's entry, which the consumer record may still count.
    resized_at: Option<u32>,
    /// The QPs and SRQs that report to it.
    pub users: u32,
}

impl Cq {
    pub fn producer_index(&self) -> u32 {
        self.producer & MASK_24
    }

    fn behind(&self, index: u32) -> u32 {
        self.producer.wrapping_sub(index) & MASK_24
    }
}

impl Hca {
    /// SW2HW_CQ. If `prepared`, software says that it has set the owner bits.
    pub fn create_cq(&mut self, cqn: u32, mailbox: &[u8], prepared: bool) -> Checked<()> {
        require!(self.objects.cqs.get(cqn).is_none(), OBJECT_STATE, "the card already owns it");
        self.claim(Class::Cq, cqn)?;
        self.log.warn(only_named_bits(&cqc::LAYOUT, mailbox));
        unmodelled(mailbox, &[cqc::COLLAPSED, cqc::CONSUMER_INDEX, cqc::PRODUCER_INDEX])?;
        ranged(mailbox, cqc::STATUS, 0..=0)?;
        self.check_uar(mailbox, cqc::UAR)?;
        self.check_record(mailbox, cqc::DOORBELL_RECORD, 8)?;
        let eqn = cqc::EQN.get32(mailbox);
        require!(
            self.objects.eqs.get(eqn).is_some(),
            OBJECT_MISSING in cqc::EQN,
            "the card does not own EQ {eqn:#x}"
        );
        let ring = self.cq_ring(mailbox)?;
        if prepared {
            require!(
                self.figures.cap(dev_cap::SOFTWARE_CQ_INIT) != 0,
                COMMAND_PARAMETER,
                "this card lacks op modifier 1"
            );
            let mut entry = [0; cqe::SIZE];
            for index in (0..ring.slots()).take_while(|_| !self.bus.blind) {
                self.read_slot(ring, index, self.objects.profile.cqe.content as usize, &mut entry)?;
                let is_empty = cqe::OWNER.is_set(&entry);
                advise!(self.log, is_empty, RING_OWNERSHIP, "entry {index} already looks like a completion");
                if !is_empty {
                    break;
                }
            }
        } else {
            self.fill_ring(ring, 0, FILLER)?;
        }
        let mut context = [0; cqc::SIZE];
        context.copy_from_slice(mailbox);
        let armed =
            [Armed::Solicited, Armed::Any].into_iter().find(|&state| state as u64 == cqc::STATE.get(mailbox));
        let armed = armed.unwrap_or(Armed::No);
        let cq = Cq {
            context,
            ring,
            producer: 0,
            solicited: 0,
            armed,
            events: 0,
            held: None,
            resized_at: None,
            users: 0,
        };
        self.objects.cqs.insert(cqn, cq);
        if let Some(eq) = self.objects.eqs.get_mut(eqn) {
            eq.users += 1;
        }
        Ok(())
    }

    fn cq_ring(&self, mailbox: &[u8]) -> Checked<Ring> {
        let log_slots = ranged(mailbox, cqc::LOG_SIZE, 1..=self.figures.cap(dev_cap::LOG_MAX_CQ_SIZE))?;
        self.ring(mailbox, RING, log_slots, self.objects.profile.cqe.log_size)
    }

    /// QUERY_CQ.
    pub fn query_cq(&mut self, cqn: u32) -> Checked<Vec<u8>> {
        let consumer = self.consumer_index(cqn)?;
        let cq = self.objects.cqs.get(cqn).ok_or_else(not_owned)?;
        let mut context = cq.context;
        cqc::STATE.set(&mut context, cq.armed as u8);
        cqc::SOLICITED_INDEX.set(&mut context, cq.solicited);
        cqc::CONSUMER_INDEX.set(&mut context, consumer);
        cqc::PRODUCER_INDEX.set(&mut context, cq.producer);
        Ok(self.with_junk(&cqc::LAYOUT, &context))
    }

    /// HW2SW_CQ.
    pub fn destroy_cq(&mut self, cqn: u32) -> Checked<Vec<u8>> {
        let cq = self.objects.cqs.get(cqn).ok_or_else(not_owned)?;
        require!(cq.users == 0, OBJECT_IN_USE, "QPs or SRQs still report to it");
        self.check_ring(cq.ring)?;
        let context = self.query_cq(cqn)?;
        self.objects.cqs.remove(cqn);
        if let Some(eq) = self.objects.eqs.get_mut(cqc::EQN.get32(&context)) {
            eq.users -= 1;
        }
        Ok(context)
    }

    /// MODIFY_CQ with op modifier 1.
    pub fn moderate_cq(&mut self, cqn: u32, mailbox: &[u8]) -> Checked<()> {
        self.log.warn(only_named_bits(&cqc::LAYOUT, mailbox));
        let cq = self.objects.cqs.get_mut(cqn).ok_or_else(not_owned)?;
        [cqc::PERIOD, cqc::MAX_COUNT].iter().for_each(|field| field.copy(mailbox, &mut cq.context));
        Ok(())
    }

    /// MODIFY_CQ with op modifier 0. A marker ends the old ring; software moves what is before it.
    pub fn resize_cq(&mut self, cqn: u32, mailbox: &[u8]) -> Checked<()> {
        self.log.warn(only_named_bits(&cqc::LAYOUT, mailbox));
        let new = self.cq_ring(mailbox)?;
        let pending = self.pending(cqn)?;
        let cq = self.objects.cqs.get(cqn).ok_or_else(not_owned)?;
        if cqc::STATUS.is_set(&cq.context) {
            return Err(Failure::Code(status::BAD_RESOURCE_STATE));
        } else if pending >= new.slots() {
            return Err(Failure::Code(status::BAD_SIZE));
        }
        let (old, index) = (cq.ring, cq.producer);
        self.fill_ring(new, index.wrapping_add(1), FILLER)?;
        let mut marker = self.cqe();
        cqe::OPCODE.set(&mut marker, cqe_opcode::RESIZE);
        cqe::IS_SEND.set(&mut marker, false);
        cqe::OWNER.set(&mut marker, old.lap(index));
        self.publish(old, index, self.objects.profile.cqe.content, &marker)?;
        let cq = self.objects.cqs.get_mut(cqn).ok_or_else(not_owned)?;
        (cq.ring, cq.producer, cq.resized_at) = (new, index.wrapping_add(1), Some(index));
        RING.iter().chain(&[cqc::LOG_SIZE]).for_each(|field| field.copy(mailbox, &mut cq.context));
        Ok(())
    }

    /// Checks that a context names a CQ that the card owns.
    pub fn check_cq(&self, context: &[u8], field: Field) -> Checked<u32> {
        let cqn = field.get32(context);
        require!(
            self.objects.cqs.get(cqn).is_some(),
            OBJECT_MISSING in field,
            "the card does not own CQ {cqn:#x}"
        );
        Ok(cqn)
    }

    /// Adds or removes a queue that reports to a CQ.
    pub fn use_cq(&mut self, cqn: u32, change: i32) {
        if let Some(cq) = self.objects.cqs.get_mut(cqn) {
            cq.users = cq.users.saturating_add_signed(change);
        }
    }

    pub fn consumer_index(&self, cqn: u32) -> Checked<u32> {
        let cq = self.objects.cqs.get(cqn).ok_or_else(not_owned)?;
        Ok(self.bus.read_u32(cqc::DOORBELL_RECORD.get(&cq.context))? & MASK_24)
    }

    /// The completions that the doorbell record has not released.
    fn pending(&mut self, cqn: u32) -> Checked<u32> {
        let consumer = self.consumer_index(cqn)?;
        let cq = self.objects.cqs.get_mut(cqn).ok_or_else(not_owned)?;
        let (behind, producer) = (cq.behind(consumer), cq.producer_index());
        require!(
            behind <= MASK_24 / 2,
            CONSUMER_INDEX,
            "{consumer:#x} is ahead of the producer, {producer:#x}"
        );
        cq.resized_at = cq.resized_at.filter(|&marker| cq.behind(marker) <= behind);
        Ok(behind.saturating_sub(cq.resized_at.is_some().into()))
    }

    /// A completion that is all junk. Where an XRC receive has its SRQ, it names a live one.
    pub fn cqe(&mut self) -> Cqe {
        let mut entry = [0; cqe::SIZE];
        self.rng.fill(&mut entry);
        cqe::REMOTE_QPN_OR_SRQN.set(&mut entry, self.objects.recent_srqn);
        entry
    }

    /// Appends a completion. If the CQ cannot take it, the CQ fails for good, with an event.
    pub fn complete(&mut self, cqn: u32, entry: Cqe, solicited: bool) -> bool {
        let Some(cq) = self.objects.cqs.get(cqn).filter(|cq| !cqc::STATUS.is_set(&cq.context)) else {
            return false;
        };
        let mut entry = entry;
        if cqc::TIMESTAMPS.is_set(&cq.context) {
            cqe_timestamp::HIGH.set(&mut entry, self.ticks() >> 16);
            cqe_timestamp::LOW.set(&mut entry, self.ticks());
        }
        let Err(failure) = self.append(cqn, entry, solicited) else { return true };
        let overrun = matches!(failure, Failure::Code(_));
        self.log.record(failure.about(format_args!("CQ {cqn:#x}")));
        if overrun {
            self.count(0, diagnostics::CQ_OVERRUNS);
        }
        if let Some(cq) = self.objects.cqs.get_mut(cqn) {
            cqc::STATUS.set(&mut cq.context, if overrun { OVERRUN } else { WRITE_FAILED });
        }
        let mut entry = self.eqe(event::CQ_ERROR);
        eqe::NUMBER.set(&mut entry, cqn);
        cq_error_event::SYNDROME.set(&mut entry, if overrun { 1_u8 } else { 2 });
        self.raise(entry);
        false
    }

    /// The card's clock.
    pub fn ticks(&self) -> u64 {
        (self.now.as_nanos() * u128::from(CORE_CLOCK_MHZ) / 1000) as u64
    }

    fn append(&mut self, cqn: u32, mut entry: Cqe, solicited: bool) -> Checked<()> {
        let pending = self.pending(cqn)?;
        let cq = self.objects.cqs.get_mut(cqn).ok_or_else(not_owned)?;
        let (ring, index) = (cq.ring, cq.producer);
        // One slot stays free for a resize's marker.
        if pending + 1 >= ring.slots() && !cqc::IGNORE_OVERRUN.is_set(&cq.context) {
            return Err(Failure::Code(OVERRUN));
        }
        cq.producer = index.wrapping_add(1);
        if solicited {
            cq.solicited = cq.producer;
        }
        let wakes = cq.armed == Armed::Any || cq.armed == Armed::Solicited && solicited;
        self.corrupt(Output::Cqe, &mut entry);
        cqe::OWNER.set(&mut entry, ring.lap(index));
        self.log.tell(Event::Completion { cqn, cqe: &entry });
        self.publish(ring, index, self.objects.profile.cqe.content, &entry)?;
        if wakes {
            self.notify(cqn, 1);
        }
        Ok(())
    }

    /// A write to the CQ doorbell of a UAR.
    pub fn arm_cq(&mut self, uar: u32, doorbell: u64) -> Checked<()> {
        let (high, consumer) = ((doorbell >> 32) as u32, doorbell as u32);
        let cqn = high & MASK_24;
        let cq = self.objects.cqs.get_mut(cqn);
        let cq =
            cq.ok_or_else(|| rules::DOORBELL.broken(format_args!("the card does not own CQ {cqn:#x}")))?;
        require!(
            cqc::UAR.get32(&cq.context) == uar,
            DOORBELL in cqc::UAR,
            "CQ {cqn:#x} belongs to another UAR"
        );
        let (sequence, command) = (u64::from(high >> 28), high >> 24 & 0xf);
        require!(matches!(command, 1 | 2), DOORBELL, "{command} is no way to arm CQ {cqn:#x}");
        // Linux writes the request to the record first. A later request may have replaced it by now.
        let recorded = self.bus.read_u32(cqc::DOORBELL_RECORD.get(&cq.context) + 4)? >> 24 & 0xf;
        advise!(
            self.log,
            matches!(recorded, 1 | 2),
            DOORBELL_RECORD,
            "CQ {cqn:#x} was armed, but not in its record"
        );
        // The sequence number counts events from 1. With the one before, software has an event still to read.
        if cq.events > 0 && sequence == cq.events % 4 {
            return Ok(());
        }
        let expected = (cq.events + 1) % 4;
        require!(
            sequence == expected,
            DOORBELL,
            "CQ {cqn:#x} was armed with sequence number {sequence}, not {expected}"
        );
        let waiting = cq.behind(consumer);
        require!(
            waiting <= MASK_24 / 2,
            CONSUMER_INDEX,
            "CQ {cqn:#x} was armed at {consumer:#x}, ahead of the producer"
        );
        // A completion that an event has already told of raises no other.
        let waiting = waiting.min(cq.behind(cqc::LAST_NOTIFIED_INDEX.get32(&cq.context)));
        cq.armed = cq.armed.max(if command == 1 { Armed::Solicited } else { Armed::Any });
        if waiting > 0 && cq.held.is_none() && (cq.armed == Armed::Any || cq.behind(cq.solicited) < waiting) {
            self.notify(cqn, waiting);
        }
        Ok(())
    }

    /// Raises an armed CQ's event for `count` more completions, unless moderation holds it back.
    fn notify(&mut self, cqn: u32, count: u32) {
        let Some(cq) = self.objects.cqs.get_mut(cqn) else { return };
        let period = Duration::from_micros(cqc::PERIOD.get(&cq.context));
        let (due, held) = cq.held.unwrap_or((self.now + period, 0));
        if due > self.now && held + count < cqc::MAX_COUNT.get32(&cq.context) {
            if cq.held.replace((due, held + count)).is_none() {
                self.objects.timers.push(Reverse((due, Timer::Cq(cqn))));
            }
            return;
        }
        (cq.armed, cq.held, cq.events) = (Armed::No, None, cq.events + 1);
        cqc::LAST_NOTIFIED_INDEX.set(&mut cq.context, cq.producer);
        let eqn = cqc::EQN.get32(&cq.context);
        let mut entry = self.eqe(event::COMPLETION);
        eqe::NUMBER.set(&mut entry, cqn);
        self.post_event(eqn, entry);
    }

    /// A CQ's moderation period may be over.
    pub fn cq_timer(&mut self, cqn: u32) {
        if self.objects.cqs.get(cqn).is_some_and(|cq| cq.held.is_some()) {
            self.notify(cqn, 0);
        }
    }
}
