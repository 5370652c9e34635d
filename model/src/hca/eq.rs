//! Event queues, and the interrupts that they raise.

use super::{Class, Hca, Ring, not_owned};
use crate::figures::flag;
use crate::layout::boot::dev_cap;
use crate::layout::context::eqc;
use crate::layout::mad::port_info;
use crate::layout::queue::{eqe, event, management_event, port_event};
use crate::options::Output;
use crate::packet::MASK_24;
use crate::port::{Change, agent};
use crate::rules::{self, Checked, only_named_bits, ranged, require, unmodelled};

// An EQ's states.
const ARMED: u32 = 9;
const FIRED: u32 = 10;
const ALWAYS_ARMED: u32 = 11;

pub(crate) type Eqe = [u8; eqe::SIZE];

pub(crate) struct Eq {
    /// Its state and indices are kept up to date.
    context: [u8; eqc::SIZE],
    ring: Ring,
    /// Its doorbell has armed it at least once.
    was_rung: bool,
    /// The CQs that report to it.
    pub users: u32,
}

impl Eq {
    fn pending(&self) -> u32 {
        eqc::PRODUCER_INDEX.get32(&self.context).wrapping_sub(eqc::CONSUMER_INDEX.get32(&self.context))
            & MASK_24
    }

    /// The vector to raise, if the EQ is armed and holds an event.
    fn fire(&mut self) -> Option<u16> {
        let state = eqc::STATE.get32(&self.context);
        if state == FIRED || self.pending() == 0 {
            return None;
        }
        if state == ARMED {
            eqc::STATE.set(&mut self.context, FIRED);
        }
        Some(eqc::VECTOR.get(&self.context) as u16)
    }
}

impl Hca {
    /// SW2HW_EQ.
    pub fn create_eq(&mut self, eqn: u32, mailbox: &[u8]) -> Checked<()> {
        require!(self.objects.eqs.get(eqn).is_none(), OBJECT_STATE, "the card already owns it");
        self.claim(Class::Eq, eqn)?;
        self.log.warn(only_named_bits(&eqc::LAYOUT, mailbox));
        unmodelled(
            mailbox,
            &[eqc::COALESCE, eqc::PERIOD, eqc::MAX_COUNT, eqc::CONSUMER_INDEX, eqc::PRODUCER_INDEX],
        )?;
        ranged(mailbox, eqc::STATUS, 0..=0)?;
        ranged(mailbox, eqc::STATE, ARMED..=ALWAYS_ARMED)?;
        ranged(mailbox, eqc::VECTOR, 0..=u32::from(self.figures.identity.vectors) - 1)?;
        let log_slots = ranged(mailbox, eqc::LOG_SIZE, 1..=22)?;
        let fields = [eqc::MTT_ADDRESS, eqc::LOG_PAGE_SIZE, eqc::PAGE_OFFSET];
        let ring = self.ring(mailbox, fields, log_slots, self.objects.profile.eqe.log_size)?;
        self.fill_ring(ring, 0, 0xee)?;
        let mut context = [0; eqc::SIZE];
        context.copy_from_slice(mailbox);
        self.objects.eqs.insert(eqn, Eq { context, ring, was_rung: false, users: 0 });
        Ok(())
    }

    /// QUERY_EQ.
    pub fn query_eq(&mut self, eqn: u32) -> Checked<Vec<u8>> {
        let context = self.objects.eqs.get(eqn).ok_or_else(not_owned)?.context;
        Ok(self.with_junk(&eqc::LAYOUT, &context))
    }

    /// HW2SW_EQ.
    pub fn destroy_eq(&mut self, eqn: u32) -> Checked<Vec<u8>> {
        let users = self.objects.eqs.get(eqn).ok_or_else(not_owned)?.users;
        require!(users == 0, OBJECT_IN_USE, "{users} CQs report to it");
        require!(
            self.objects.event_map.values().all(|&to| to != eqn),
            OBJECT_IN_USE,
            "MAP_EQ still sends it events"
        );
        let context = self.query_eq(eqn)?;
        self.objects.eqs.remove(eqn);
        Ok(context)
    }

    /// MAP_EQ.
    pub fn map_events(&mut self, mask: u64, in_modifier: u32) -> Checked<()> {
        const UNMAP: u32 = 1 << 31;
        let eqn = in_modifier & !UNMAP;
        self.objects.eqs.get(eqn).ok_or_else(not_owned)?;
        let types = (0..64).filter(|kind| mask >> kind & 1 != 0);
        if in_modifier & UNMAP == 0 {
            self.objects.event_map.extend(types.map(|kind| (kind, eqn)));
        } else {
            self.objects.event_map.retain(|kind, to| *to != eqn || mask >> kind & 1 == 0);
        }
        Ok(())
    }

    /// A write to an EQ's doorbell: its consumer index, and whether to arm it.
    pub fn ring_eq(&mut self, eqn: u32, doorbell: u32) -> Checked<()> {
        const ARM: u32 = 1 << 31;
        let eq = self
            .objects
            .eqs
            .get_mut(eqn)
            .ok_or_else(|| rules::DOORBELL.broken("the card does not own this EQ"))?;
        let (producer, consumer) = (eqc::PRODUCER_INDEX.get32(&eq.context), doorbell & MASK_24);
        let pending = producer.wrapping_sub(consumer) & MASK_24;
        require!(
            pending <= eq.ring.slots(),
            CONSUMER_INDEX,
            "{consumer:#x} is ahead of the producer, {producer:#x}"
        );
        eqc::CONSUMER_INDEX.set(&mut eq.context, consumer);
        eq.was_rung |= doorbell & ARM != 0;
        if doorbell & ARM != 0 && eqc::STATE.get32(&eq.context) == FIRED {
            eqc::STATE.set(&mut eq.context, ARMED);
            if let Some(vector) = eq.fire() {
                self.bus.interrupt(vector);
            }
        }
        Ok(())
    }

    /// An event of this type whose other bytes are junk.
    pub fn eqe(&mut self, kind: u8) -> Eqe {
        let mut entry = [0; eqe::SIZE];
        self.rng.fill(&mut entry);
        eqe::TYPE.set(&mut entry, kind);
        eqe::SUBTYPE.set(&mut entry, 0_u8);
        entry
    }

    pub fn is_mapped(&self, kind: u8) -> bool {
        self.objects.event_map.contains_key(&kind)
    }

    /// Sends an event to the EQ that MAP_EQ chose for its type, if any.
    pub fn raise(&mut self, entry: Eqe) {
        if let Some(&eqn) = self.objects.event_map.get(&(eqe::TYPE.get(&entry) as u8)) {
            self.post_event(eqn, entry);
        }
    }

    /// Raises an event about a QP or an SRQ.
    pub fn raise_about(&mut self, kind: u8, number: u32) {
        let mut entry = self.eqe(kind);
        eqe::NUMBER.set(&mut entry, number);
        self.raise(entry);
    }

    pub(super) fn post_event(&mut self, eqn: u32, entry: Eqe) {
        if self.bus.master {
            let outcome = self.append_event(eqn, entry);
            self.note(outcome, format_args!("EQ {eqn:#x}"));
        }
    }

    fn append_event(&mut self, eqn: u32, mut entry: Eqe) -> Checked<()> {
        let eq = self.objects.eqs.get_mut(eqn).ok_or_else(not_owned)?;
        let (ring, index) = (eq.ring, eqc::PRODUCER_INDEX.get32(&eq.context));
        let room = eq.pending() < ring.slots() || eqc::IGNORE_OVERRUN.is_set(&eq.context);
        require!(room, EQ_OVERRUN, "its doorbell has released none of the last {} events", ring.slots());
        eqc::PRODUCER_INDEX.set(&mut eq.context, index + 1);
        // Linux creates its EQs armed, and still rings each before it expects the vector.
        let vector = eq.fire().filter(|_| eq.was_rung || !self.bus.uses_msix());
        self.corrupt(Output::Eqe, &mut entry);
        eqe::OWNER.set(&mut entry, ring.lap(index));
        self.publish(ring, index, self.objects.profile.eqe.content, &entry)?;
        if let Some(vector) = vector {
            self.bus.interrupt(vector);
        }
        Ok(())
    }

    /// Turns what happened to the ports into events. None marks a port's arrival in INIT.
    pub fn announce_port_changes(&mut self) {
        for index in 0..self.node.ports.len() {
            for change in std::mem::take(&mut self.node.ports[index].changes) {
                if let Some(entry) = self.port_event(index, change) {
                    self.raise(entry);
                }
            }
        }
    }

    fn port_event(&mut self, index: usize, change: Change) -> Option<Eqe> {
        let (kind, subtype) = match change {
            Change::Down => (event::PORT_CHANGE, 1),
            Change::Active => (event::PORT_CHANGE, 4),
            _ if !self.figures.has(flag::MANAGEMENT_EVENTS) => return None,
            Change::Table(id, _)
                if u16::from(id) == agent::SL_TO_VL && self.figures.cap(dev_cap::SL_TO_VL_EVENT) == 0 =>
            {
                return None;
            }
            Change::Info(_) => (event::MANAGEMENT_CHANGE, 0x15),
            Change::Table(attribute, _) => (event::MANAGEMENT_CHANGE, attribute),
        };
        let mut entry = self.eqe(kind);
        eqe::SUBTYPE.set(&mut entry, subtype);
        let port = if kind == event::PORT_CHANGE { port_event::PORT } else { management_event::PORT };
        port.set(&mut entry, index as u64 + 1);
        match change {
            Change::Info(changed) => {
                management_event::CHANGED.set(&mut entry, changed);
                for (from, into) in [
                    (port_info::MANAGER_LID, management_event::MANAGER_LID),
                    (port_info::LID, management_event::LID),
                    (port_info::MANAGER_SL, management_event::MANAGER_SL),
                    (port_info::GID_PREFIX, management_event::GID_PREFIX),
                ] {
                    into.set(&mut entry, from.get(&self.node.ports[index].info));
                }
            }
            Change::Table(_, table) => management_event::TABLE.set(&mut entry, table),
            Change::Down | Change::Active => {}
        }
        Some(entry)
    }
}
