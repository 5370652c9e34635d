//! The card's state apart from its QPs: context memory, keys, queues and ports.
//!
//! Contexts live in the model, as in a card's cache. Their places in ICM must be backed, and are
//! filled with junk. Only MTTs are read from ICM, on every use.

mod cq;
mod eq;
mod icm;
mod keys;
mod multicast;
mod notices;
mod pages;
mod profile;
mod srq;
mod windows;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::time::Duration;

pub(crate) use cq::Cqe;
pub(crate) use icm::Area;
pub(crate) use keys::Domain;
pub use keys::Segment;
pub(crate) use multicast::Protocol;
pub(crate) use pages::Ring;
pub(crate) use profile::Class;
pub(crate) use srq::{MAX_RECEIVE_WQE, SrqSlot};

use crate::bus::Bus;
use crate::figures::Figures;
use crate::layout::boot::{config_dev, dev_cap, diagnostics};
use crate::layout::command::Stage;
use crate::layout::{Field, Layout};
use crate::observer::Log;
use crate::options::{Options, Output, strikes};
use crate::packet::Packet;
use crate::port::{Node, Traffic};
use crate::rules::{self, Checked, ranged, require};
use crate::table::Table;

/// Whose time is up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Qp(u32),
    Cq(u32),
}

/// All that exists between INIT_HCA and CLOSE_HCA.
#[derive(Default)]
pub(crate) struct Objects {
    pub profile: profile::Profile,
    pub eqs: Table<eq::Eq>,
    pub cqs: Table<cq::Cq>,
    pub srqs: Table<srq::Srq>,
    pub mpts: Table<keys::Mpt>,
    /// The entries that HW2SW_MPT has left in ICM, and the last of them.
    pub released_mpts: BTreeSet<u32>,
    last_released_mpt: Option<(u32, keys::Mpt)>,
    /// For each bound window: its region, and the address there of its first byte.
    bindings: BTreeMap<u32, (u32, u64)>,
    /// The EQ of each type of event.
    event_map: BTreeMap<u8, u32>,
    groups: BTreeMap<u32, Vec<u8>>,
    /// Who gets the frames that no entry names, by WRITE_MCG's in modifier.
    default_groups: BTreeMap<u32, Vec<u8>>,
    pub requests: notices::Requests,
    /// The SRQ that was made or used last: the most misleading junk for a CQE.
    recent_srqn: u32,
    /// The first of the special QPs, once software has taken them.
    pub special_qps: Option<u32>,
    /// What QPs sent and received, by the counter in their path.
    pub counters: BTreeMap<u8, (Traffic, Traffic)>,
    /// The QPs whose send queues have work.
    pub ready: VecDeque<u32>,
    pub timers: BinaryHeap<Reverse<(Duration, Timer)>>,
}

pub(crate) struct Hca {
    pub options: Options,
    pub figures: Figures,
    /// Only while a script runs [without regions](crate::Script::without_regions).
    pub skips_keys: bool,
    pub now: Duration,
    pub bus: Bus,
    pub log: Log,
    pub rng: fastrand::Rng,
    pub stage: Stage,
    pub icm: icm::Icm,
    pub objects: Objects,
    pub node: Node,
    /// The transport's error counters, by port.
    pub diagnostics: [[u8; diagnostics::SIZE]; 2],
    pub settings: [u8; config_dev::SIZE],
    /// Packets on their way to a port.
    pub outbox: VecDeque<Packet>,
    /// By [`Output`], the countdowns to what will be corrupted.
    pub until_corruption: [u32; 3],
    /// How long SENSE_PORT finds nothing, or none if it fails.
    pub sensing_takes: Option<Duration>,
    /// Tells an object from an earlier one with the same number.
    serial: u32,
    /// The card's place on the fabric.
    index: usize,
}

impl Hca {
    pub fn new(options: &Options, index: usize) -> Hca {
        let figures = Figures::new(options);
        Hca {
            skips_keys: false,
            options: options.clone(),
            now: Duration::ZERO,
            bus: Bus::new(figures.identity.vectors),
            log: Log::default(),
            rng: fastrand::Rng::with_seed(options.seed.wrapping_add(index as u64)),
            stage: Stage::Boot,
            icm: icm::Icm::default(),
            objects: Objects::default(),
            node: Node::new(options, &figures, index),
            diagnostics: [[0; diagnostics::SIZE]; 2],
            settings: [0; config_dev::SIZE],
            outbox: VecDeque::new(),
            until_corruption: [0; 3],
            sensing_takes: Some(Duration::ZERO),
            serial: 0,
            index,
            figures,
        }
    }

    /// Forgets all that came after INIT_HCA.
    pub fn close(&mut self) {
        self.stage = Stage::Running;
        self.objects = Objects::default();
        self.node = Node::new(&self.options, &self.figures, self.index);
        self.diagnostics = [[0; diagnostics::SIZE]; 2];
        self.settings.fill(0);
        self.outbox.clear();
    }

    /// Forgets all that came after power-on.
    pub fn reset(&mut self) {
        self.close();
        self.stage = Stage::Boot;
        self.icm = icm::Icm::default();
        self.bus.clear_pending();
    }

    /// Records a broken rule that nobody waits to hear of.
    pub fn note<T>(&mut self, outcome: Checked<T>, object: impl std::fmt::Display) -> Option<T> {
        outcome.map_err(|failure| self.log.record(failure.about(object))).ok()
    }

    /// Adds one to an error counter of a port.
    pub fn count(&mut self, port: usize, counter: Field) {
        let count = counter.get(&self.diagnostics[port]) + 1;
        counter.set(&mut self.diagnostics[port], count);
    }

    /// Damages `bytes` if that fault strikes now. Extreme values find the most.
    pub fn corrupt(&mut self, output: Output, bytes: &mut [u8]) {
        if !bytes.is_empty() && strikes(&mut self.until_corruption[output as usize]) {
            for _ in 0..self.rng.usize(1..=8) {
                let byte = &mut bytes[self.rng.usize(..bytes.len())];
                *byte = [0, 0xff, self.rng.u8(..), *byte ^ 1 << self.rng.u8(..8)][self.rng.usize(..4)];
            }
        }
    }

    /// A reply that is 0 in every field and junk elsewhere.
    pub fn blank(&mut self, layout: &Layout) -> Vec<u8> {
        layout.named_bits().iter().map(|named| self.rng.u8(..) & !named).collect()
    }

    /// A context as a query returns it, with junk between the fields.
    pub fn with_junk(&mut self, layout: &Layout, context: &[u8]) -> Vec<u8> {
        self.blank(layout).iter().zip(context).map(|(junk, byte)| junk | byte).collect()
    }

    /// A context's protection domain. iPXE's is far beyond those that a ConnectX-3 reports.
    pub fn check_pd(&self, context: &[u8], field: Field) -> Checked<u32> {
        let first = self.figures.cap(dev_cap::RESERVED_PDS);
        self.log.warn(ranged(context, field, first..=self.figures.count(dev_cap::LOG_MAX_PDS) - 1));
        Ok(field.get32(context))
    }

    /// A doorbell page that the driver may use.
    pub fn check_uar(&self, context: &[u8], field: Field) -> Checked<u32> {
        let uars = &self.objects.profile.uars;
        ranged(context, field, uars.start..=uars.end - 1)
    }

    /// A doorbell record of `size` bytes that is aligned and within the card's reach.
    pub fn check_record(&self, context: &[u8], field: Field, size: u64) -> Checked<u64> {
        let iova = field.get(context);
        require!(iova.is_multiple_of(size), DOORBELL_RECORD in field, "{iova:#x} is not {size}-byte aligned");
        self.bus.probe(iova, size).map_err(|failure| failure.in_field(field))?;
        Ok(iova)
    }
}

/// The failure of a command on an object that the card does not own.
fn not_owned() -> rules::Failure {
    rules::OBJECT_STATE.broken("the card does not own it")
}
