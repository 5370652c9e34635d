//! The owner's record of one object: its number, its MTTs, its parents, and whether the card has it.
//!
//! Nothing is freed until the card has confirmed letting go of it. A record holds those of its parents, so the card sees
//! children go first, whoever drops the last hold.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use zerocopy::FromBytes;

use super::multicast::Member;
use super::uar::Register;
use super::{Grant, Handle, Hca, Kind, Membership, Memory, Spec};
use crate::addresses::Gid;
use crate::cmd::opcode::*;
use crate::cmd::{Command, Commands};
use crate::dma::{DoorbellRecord, PAGE};
use crate::error::{Error, Result};
use crate::icm::{Mtt, MttPlace, Number};
use crate::ids::Qpn;
use crate::snapshot::Subject;
use crate::sync::lock;

layout! {
    /// All that the owner reads of a QP command.
    struct QpMailboxHead[12] {
        0x08 => u8 { next_state[7:4] },
    }
}

// A QP's states, in the card's numbering.
const RESET: u8 = 0;
const READY_TO_RECEIVE: u8 = 2;
const ERROR: u8 = 6;
/// The op modifier of 2RST_QP that has no mailbox.
const WITHOUT_MAILBOX: u8 = 2;
/// The op modifier of MODIFY_CQ that changes the ring.
const RESIZE: u8 = 0;

/// How other processes find a shared object.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Name {
    /// An XRC domain's, as in verbs: a file's device and inode.
    Inode(u64, u64),
    Target(u32),
}

#[derive(Default)]
struct State {
    /// The first is the one in the context. A CQ has more during a resize, or after one that never ended.
    mtts: Vec<Mtt>,
    /// The card has the object, or may have.
    is_handed_over: bool,
    qp_state: u8,
    /// It takes WQEs from SRQs, and has been able to since it was last reset.
    may_hold_srq_wqe: bool,
    groups: BTreeSet<Gid>,
    /// The card would not let go of an object that names this one.
    has_stuck_child: bool,
    /// With the file, whose inode number could otherwise be reused.
    name: Option<(Name, Option<File>)>,
}

pub(super) struct Resource {
    pub(super) kind: Kind,
    /// As commands and the wire have it.
    pub(super) value: u32,
    pub(super) uar: Option<u32>,
    pub(super) parents: Vec<Arc<Resource>>,
    /// Its MTTs describe no memory of a holder's.
    pub(super) can_outlive_holder: bool,
    /// `None` once it has been destroyed.
    number: Option<Number>,
    is_clients: bool,
    key_tag: u8,
    register: Option<Register>,
    idle_record: Option<DoorbellRecord>,
    state: Mutex<State>,
    hca: Arc<Hca>,
}

impl Resource {
    pub(super) fn new(
        hca: &Arc<Hca>,
        spec: &Spec,
        parents: Vec<Arc<Self>>,
        kept_number: Option<Number>,
        is_clients: bool,
    ) -> Result<Self> {
        let (kind, is_idle) = (spec.kind, matches!(spec.memory, Memory::Idle(_)));
        let mtts = translate(hca, spec.memory)?.into_iter().collect();
        let has_new_key = matches!(kind, Kind::Mw | Kind::Mpt) && kept_number.is_none();
        let number = kept_number.map_or_else(|| hca.allocate(kind, spec.special_qp), Ok)?;
        let register = spec.blueflame.then(|| hca.uars.take_register()).flatten();
        let inherited = || parents.iter().find_map(|parent| parent.uar);
        let uar =
            if kind == Kind::Cq { Some(hca.uars.next_page()) } else { register.as_ref().map(|r| r.uar) };
        let idle_record =
            (is_idle && kind == Kind::Cq).then(|| DoorbellRecord::alone(&hca.firmware.dma)).transpose()?;
        hca.objects_of_clients.fetch_add(is_clients.into(), Relaxed);
        Ok(Self {
            kind,
            is_clients,
            value: number.get() | spec.qpn_tag,
            uar: uar.or_else(inherited),
            can_outlive_holder: (is_idle || matches!(kind, Kind::Pd | Kind::Xrcd))
                && parents.iter().all(|parent| parent.can_outlive_holder),
            parents,
            key_tag: if has_new_key { number.next_tag() } else { 0 },
            number: Some(number),
            register,
            idle_record,
            state: Mutex::new(State { mtts, ..State::default() }),
            hca: hca.clone(),
        })
    }

    pub(super) fn grant(&self, handle: Handle) -> Grant {
        Grant {
            handle,
            number: self.value,
            parents: self.parents.iter().map(|parent| parent.value).collect(),
            mtt: lock(&self.state).mtts.first().map(Mtt::place).unwrap_or_default(),
            uar: self.uar.unwrap_or(0),
            blueflame: self.register.as_ref().map(|register| register.offset),
            key_tag: self.key_tag,
            idle_record: self.idle_record.as_ref().map_or(0, DoorbellRecord::iova),
        }
    }

    /// How events and snapshots know its kind.
    pub(super) fn subject(&self) -> Option<Subject> {
        match self.kind {
            Kind::Qp => Some(Subject::Qp),
            Kind::Srq => Some(Subject::Srq),
            Kind::Cq => Some(Subject::Cq),
            Kind::Mw | Kind::Mpt => Some(Subject::Mpt),
            Kind::Pd | Kind::Xrcd => None,
        }
    }

    /// Whether its context may name this object.
    pub(super) fn descends_from(&self, kind: Kind, value: u32) -> bool {
        self.parents
            .iter()
            .any(|parent| (parent.kind, parent.value) == (kind, value) || parent.descends_from(kind, value))
    }

    fn has_parent(&self, kind: Kind) -> bool {
        self.parents.iter().any(|parent| parent.kind == kind)
    }

    pub(super) fn has_mtt_at(&self, offset: u64) -> bool {
        lock(&self.state).mtts.iter().any(|mtt| mtt.place().offset == offset)
    }

    pub(super) fn qp_state(&self) -> u8 {
        lock(&self.state).qp_state
    }

    /// Notes the name under which the caller lists it, so that the entry goes with it.
    pub(super) fn set_name(&self, name: Name, file: Option<File>) -> Result<()> {
        let mut state = lock(&self.state);
        if state.name.is_some() || !self.can_outlive_holder {
            return Err(Error::Invalid(format!("{:?} {:#x} cannot be shared", self.kind, self.value)));
        }
        state.name = Some((name, file));
        Ok(())
    }

    pub(super) fn add_ring(&self, memory: Memory) -> Result<MttPlace> {
        /// The ring in use, one whose resize never ended, and the next.
        const MOST: usize = 3;
        let mut state = lock(&self.state);
        let mtt = translate(&self.hca, memory)?.filter(|_| state.mtts.len() < MOST);
        let mtt = mtt.ok_or_else(|| Error::Invalid(format!("CQ {:#x} takes no such ring", self.value)))?;
        Ok(state.mtts.push_mut(mtt).place())
    }

    /// Runs a holder's command, and notes what it does to the object.
    pub(super) fn command(&self, command: Command, input: &[u8], output: &mut [u8]) -> Result<u64> {
        let state = &mut *lock(&self.state);
        let hands_over = [SW2HW_MPT, SW2HW_CQ, SW2HW_SRQ, RST2INIT_QP].contains(&command.opcode);
        if hands_over == state.is_handed_over {
            let has = if hands_over { "already has" } else { "does not have" };
            return Err(Error::Invalid(format!("the card {has} {:?} {:#x}", self.kind, self.value)));
        }
        let starts_on_srq =
            command.opcode == INIT2RTR_QP && (self.has_parent(Kind::Srq) || self.has_parent(Kind::Xrcd));
        if starts_on_srq && !std::mem::replace(&mut state.may_hold_srq_wqe, true) {
            self.hca.events.drained(|dispatch| dispatch.track_last_wqe(self.qpn()));
        }
        let outcome = self.hca.firmware.execute(command, input, output);
        // Only a refusal proves that the card has not acted.
        let is_refused = matches!(outcome, Err(Error::Command { .. }));
        if command.opcode == MODIFY_CQ && command.op_modifier == RESIZE && state.mtts.len() > 1 {
            if outcome.is_ok() {
                state.mtts.drain(..state.mtts.len() - 1);
                self.enter_in_inventory(state);
            } else if is_refused {
                state.mtts.pop();
            }
        }
        if hands_over && !is_refused {
            state.is_handed_over = true;
            self.enter_in_inventory(state);
        }
        if let (Kind::Qp, Ok((mailbox, _)), Ok(_)) =
            (self.kind, QpMailboxHead::ref_from_prefix(input), &outcome)
        {
            state.qp_state = mailbox.next_state();
        }
        outcome
    }

    /// Makes it appear in snapshots. A region's bytes are the user's, and stay out of bug reports.
    fn enter_in_inventory(&self, state: &State) {
        let ring = state.mtts.first().filter(|_| self.kind != Kind::Mpt).map_or(0..0, Mtt::memory);
        self.subject()
            .into_iter()
            .for_each(|subject| self.hca.firmware.enlist(subject, self.value, ring.clone()));
    }

    fn qpn(&self) -> Qpn {
        Qpn::from_word(self.value)
    }

    pub(super) fn set_membership(&self, group: Gid, membership: Membership) -> Result<()> {
        let (hca, qpn, mut state) = (&self.hca, self.qpn(), lock(&self.state));
        match (membership != Membership::Detached, state.groups.contains(&group)) {
            (true, _) if !state.is_handed_over => {
                Err(Error::Invalid(format!("QP {qpn} must leave the reset state to join a group")))
            }
            (true, true) => Ok(()),
            (true, false) => {
                let member =
                    Member { qpn, blocks_loopback: membership == Membership::AttachedWithoutLoopback };
                hca.multicast.attach(&hca.firmware, group, member).map(|()| _ = state.groups.insert(group))
            }
            (false, true) => {
                hca.multicast.detach(&hca.firmware, group, qpn).map(|()| _ = state.groups.remove(&group))
            }
            (false, false) => Err(Error::Invalid(format!("QP {qpn} is not attached to {group}"))),
        }
    }

    pub(super) fn reset(&self) -> Result<()> {
        let state = &mut *lock(&self.state);
        self.flush_srq_wqe(state)?;
        self.take_back(state)
    }

    /// A QP holds a WQE of its SRQ from the first packet of a message to the last, and 2RST_QP completes nothing.
    /// So, as IPoIB does, first go to the error state, and wait until the card says that the last WQE is done.
    fn flush_srq_wqe(&self, state: &mut State) -> Result<()> {
        const PATIENCE: Duration = Duration::from_secs(1);
        /// No source says that an XRC target raises the event. A card flushes one WQE in microseconds.
        const TARGET_PATIENCE: Duration = Duration::from_micros(250);
        let (Hca { events, firmware, .. }, qpn) = (&*self.hca, self.qpn());
        let has_come = || events.drained(|dispatch| dispatch.claim_last_wqe(qpn));
        if !state.may_hold_srq_wqe || state.qp_state < READY_TO_RECEIVE || has_come() {
            return Ok(());
        } else if state.qp_state != ERROR {
            // The firmware reads no context for this: Linux passes none on for a virtual function.
            firmware.run(Command::new(TO_ERR_QP, self.value))?;
            state.qp_state = ERROR;
        }
        let is_target = self.has_parent(Kind::Xrcd);
        let probe = || firmware.catas.failure.check().map(|()| has_come().then_some(()));
        if firmware.platform.wait(if is_target { TARGET_PATIENCE } else { PATIENCE }, probe)?.is_none()
            && !is_target
        {
            log::warn!("QP {qpn} never reported its last WQE, so its SRQ may have lost a buffer");
        }
        Ok(())
    }

    /// The firmware refuses to give back what it does not have; then this does nothing.
    fn take_back(&self, state: &mut State) -> Result<()> {
        let (Some(subject), true) = (self.subject(), state.is_handed_over) else { return Ok(()) };
        let command = match self.kind {
            Kind::Qp => Command::new(TO_RST_QP, self.value).op_modifier(WITHOUT_MAILBOX),
            Kind::Srq => Command::take_back(HW2SW_SRQ, self.value),
            Kind::Cq => Command::take_back(HW2SW_CQ, self.value),
            _ => Command::take_back(HW2SW_MPT, self.value),
        };
        lock(&self.hca.firmware.inventory).subjects.remove(&(subject, self.value));
        self.hca.firmware.run(command).inspect_err(|_| self.enter_in_inventory(state))?;
        (state.is_handed_over, state.qp_state) = (false, RESET);
        if std::mem::take(&mut state.may_hold_srq_wqe) {
            self.hca.events.drained(|dispatch| dispatch.forget_last_wqe(self.qpn()));
        }
        Ok(())
    }

    /// Ends the object's life, and gives its number to a caller that must delay the number's reuse.
    /// If the card does not let go, the number, the MTTs and the parents stay out of use until it has been stopped.
    pub(super) fn destroy(&mut self) -> Result<Option<Number>> {
        let Some(number) = self.number.take() else { return Ok(None) };
        let (hca, mut state) = (self.hca.clone(), std::mem::take(&mut *lock(&self.state)));
        if let Some((name, _)) = state.name {
            // Another object may have taken the name since this one's last holder left.
            lock(&hca.shared).extract_if(name..=name, |_, named| named.strong_count() == 0).count();
        }
        let detach = |group: &Gid| hca.multicast.detach(&hca.firmware, *group, self.qpn());
        let outcome = state.groups.iter().try_for_each(detach).and_then(|()| {
            if state.has_stuck_child {
                return Err(Error::Invalid("an object that names it is stuck".into()));
            }
            self.flush_srq_wqe(&mut state)
                .unwrap_or_else(|error| hca.firmware.forbid_orderly_shutdown(error));
            self.take_back(&mut state)
        });
        if self.kind == Kind::Cq {
            hca.events.drained(|dispatch| dispatch.forget_cq(self.value));
        }
        let Err(error) = outcome else {
            hca.objects_of_clients.fetch_sub(self.is_clients.into(), Relaxed);
            return Ok(Some(number));
        };
        let level =
            if matches!(error, Error::Command { .. }) { log::Level::Error } else { log::Level::Debug };
        log::log!(level, "{error}; the object's number and memory stay out of use");
        let stuck = Error::Invalid(format!(
            "the card would not let go of {:?} {:#x}: {error}",
            self.kind, self.value
        ));
        hca.firmware.forbid_orderly_shutdown(error);
        hca.firmware.keep((number, state.mtts, self.register.take(), self.idle_record.take()));
        self.parents.iter().for_each(|parent| lock(&parent.state).has_stuck_child = true);
        Err(stuck)
    }
}

impl Drop for Resource {
    fn drop(&mut self) {
        // `destroy` has reported any failure.
        drop(self.destroy());
    }
}

fn translate(hca: &Hca, memory: Memory) -> Result<Option<Mtt>> {
    let Hca { firmware, icm, .. } = hca;
    match memory {
        Memory::None => Ok(None),
        Memory::Pages { iova, len, log_page_size } => {
            icm.translate(firmware, iova..iova + len, log_page_size).map(Some)
        }
        Memory::Unwritten(count) => icm.reserve_mtts(firmware, count.into()).map(Some),
        Memory::Idle(pattern) => {
            let page = firmware.dma.allocate(PAGE)?;
            page.store(0, &pattern.repeat(PAGE / pattern.len())[..])?;
            icm.translate_own(firmware, &page).map(Some)
        }
    }
}
