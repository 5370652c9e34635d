//! Looking at a card from outside the code that drives it.
//!
//! Nothing here reads the flash semaphore or the ownership word: a read would take them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{IcmTable, Inventory, Subject};
use crate::cmd::{Commands, Hcr};
use crate::dma::Dma;
use crate::error::Result;
use crate::platform::Platform;
use crate::platform::pci::Config;
use crate::sync::lock;
use crate::trace::Tracer;

/// Of each subject, a snapshot has the lowest so many.
const MOST_RECORDS: usize = 256;
const MOST_RING_BYTES: usize = 16 << 20;
/// How long a snapshot waits for someone else's command.
const PATIENCE: Duration = Duration::from_secs(1);

/// What the card said about one subject.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Record {
    /// Its kind.
    pub subject: Subject,
    /// The object's or the port's number.
    pub number: u32,
    /// The card's reply, or why there is none.
    pub reply: Result<Vec<u8>, String>,
    /// A queue's memory. Empty for the rest, for a client's, and once the snapshot has 16 MiB of rings.
    pub ring: Vec<u8>,
}

/// A card's state, for a bug report. Its queues keep running while it is taken.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// The firmware's last words. They are all zero unless it has crashed, and missing before it runs.
    pub error_buffer: Vec<u32>,
    /// PCI's and PCI Express's status and error registers, by name.
    pub pci_status: Vec<(&'static str, u32)>,
    /// The bus addresses that the card can reach.
    pub mappings: Vec<std::ops::Range<u64>>,
    /// The tables of context memory, in address order.
    pub tables: Vec<IcmTable>,
    /// Up to 256 of each subject.
    pub records: Vec<Record>,
    /// How many more there were.
    pub omitted: usize,
}

/// The parts of a running card that a snapshot reads.
pub(crate) struct View {
    pub(crate) hcr: Arc<Hcr>,
    pub(crate) inventory: Arc<Mutex<Inventory>>,
    pub(crate) dma: Arc<Dma>,
    pub(crate) platform: Arc<dyn Platform>,
}

impl View {
    fn snapshot(&self) -> Snapshot {
        let config = Config { platform: &*self.platform, tracer: &Tracer::default() };
        let takes_commands = self.hcr.moves_on(PATIENCE);
        // While this is held, no object can be taken back from the card.
        let inventory = lock(&self.inventory);
        let (mut counts, mut budget) = (HashMap::new(), MOST_RING_BYTES);
        let mut records = Vec::new();
        for (&(subject, number), place) in &inventory.subjects {
            if *counts.entry(subject).and_modify(|count| *count += 1).or_insert(1) > MOST_RECORDS {
                continue;
            }
            let reply = match takes_commands {
                true => self.ask(subject, number).map_err(|error| error.to_string()),
                false => Err("another command is still running".into()),
            };
            let ring = Some(place)
                .filter(|place| place.end - place.start <= budget as u64)
                .and_then(|place| self.dma.peek(place))
                .unwrap_or_default();
            budget -= ring.len();
            records.push(Record { subject, number, reply, ring });
        }
        Snapshot {
            error_buffer: self.hcr.catas.words(),
            pci_status: config.status().unwrap_or_default(),
            mappings: self.dma.mappings(),
            tables: inventory.tables.clone(),
            omitted: inventory.subjects.len() - records.len(),
            records,
        }
    }

    fn ask(&self, subject: Subject, number: u32) -> Result<Vec<u8>> {
        let (command, input, bytes) = subject.query(number);
        let mut reply = vec![0; bytes];
        self.hcr.catas.check()?;
        self.hcr.execute(command, &input, &mut reply).map(|_| reply)
    }
}

#[derive(Default)]
struct State {
    view: Option<View>,
    at_failure: Option<Snapshot>,
}

/// Takes snapshots of a card from any thread, also while it boots. See
/// [`OpenOptions::inspector`](crate::OpenOptions::inspector).
///
/// It does not keep the card open. Clones look at the same card.
#[derive(Clone, Default)]
pub struct Inspector(Arc<Mutex<State>>);

impl Inspector {
    /// One that has no card yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The card as it is now, or as it was when its bring-up or shutdown failed. `None` until it has been
    /// reset, and after an orderly shutdown.
    pub fn snapshot(&self) -> Option<Snapshot> {
        let state = lock(&self.0);
        state.at_failure.clone().or_else(|| state.view.as_ref().map(View::snapshot))
    }

    pub(crate) fn attach(&self, view: View) {
        *lock(&self.0) = State { view: Some(view), at_failure: None };
    }

    /// Keeps the evidence that unwinding is about to destroy.
    pub(crate) fn note_failure(&self) {
        let State { view, at_failure } = &mut *lock(&self.0);
        if at_failure.is_none() {
            *at_failure = view.as_ref().map(View::snapshot);
        }
    }

    /// Waits for a snapshot that is being taken.
    pub(crate) fn detach(&self) {
        lock(&self.0).view = None;
    }
}

debug_by!(Inspector:);
