//! The rule behind every handle: nothing is freed until the card has confirmed letting go of it.
//!
//! An object holds its number, its memory and the objects that its context names. So handles can be
//! dropped in any order, and the card still sees children go before their parents.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use zerocopy::{Immutable, IntoBytes};

use super::Hca;
use crate::cmd::{Command, RingPlace, Subject};
use crate::error::{Error, Result};
use crate::icm::Number;
use crate::sync::lock;

/// Something that another object's context can name.
pub(crate) trait Parent: Send + Sync {
    fn object(&self) -> &Object;
}

pub(crate) struct Object {
    value: u32,
    number: Option<Number>,
    loans: Vec<Box<dyn Any + Send + Sync>>,
    parents: Vec<Arc<dyn Parent>>,
    /// What takes the object back, while the card owns it.
    closing: Option<Command>,
    /// How snapshots know it: its kind, its number on the wire, and its ring.
    listing: Option<(Subject, u32, RingPlace)>,
    /// The card would not let go of this object, or of one that names it.
    stuck: AtomicBool,
    pub(crate) hca: Arc<Hca>,
}

impl Object {
    pub(crate) fn new(hca: &Arc<Hca>, number: Number) -> Self {
        let (loans, parents, stuck) = Default::default();
        Self {
            value: number.get(),
            number: Some(number),
            loans,
            parents,
            closing: None,
            listing: None,
            stuck,
            hca: hca.clone(),
        }
    }

    pub(crate) fn number(&self) -> u32 {
        self.value
    }

    /// Makes it appear in snapshots whenever the card owns it.
    pub(crate) fn list_as(&mut self, subject: Subject, number: u32, ring: RingPlace) {
        self.listing = Some((subject, number, ring));
    }

    fn enlist(&self) {
        if let Some((subject, number, ring)) = self.listing.clone() {
            self.hca.firmware.enlist(subject, number, ring);
        }
    }

    /// Keeps memory that the context points at.
    pub(crate) fn hold(&mut self, loan: impl Any + Send + Sync) {
        self.loans.push(Box::new(loan));
    }

    pub(crate) fn require_same_device(&self, other: &Object) -> Result<()> {
        let mixed = || Error::Invalid("objects of two different devices cannot be used together".into());
        Arc::ptr_eq(&self.hca, &other.hca).then_some(()).ok_or_else(mixed)
    }

    /// Keeps an object that the context names, and gives its number.
    pub(crate) fn depend_on(&mut self, parent: &Arc<impl Parent + 'static>) -> Result<u32> {
        self.require_same_device(parent.object())?;
        self.parents.push(parent.clone());
        Ok(parent.object().value)
    }

    /// Gives the object to the card.
    pub(crate) fn hand_over(
        &mut self,
        opening: Command,
        context: &(impl IntoBytes + Immutable),
        closing: Command,
    ) -> Result<()> {
        let outcome = self.hca.firmware.send(opening, context);
        // Only a refusal proves that the card has not taken it.
        if !matches!(outcome, Err(Error::Command { .. })) {
            self.closing = Some(closing);
            self.enlist();
        }
        outcome
    }

    /// Takes the object back, so that it can be handed over again.
    pub(crate) fn take_back(&mut self) -> Result<()> {
        if let Some(closing) = self.closing {
            if let Some((subject, number, _)) = self.listing {
                lock(&self.hca.firmware.roster).subjects.remove(&(subject, number));
            }
            self.hca.firmware.run(closing).inspect_err(|_| self.enlist())?;
            self.closing = None;
        }
        Ok(())
    }

    /// Notes that the card, for the reason in `error`, may use the object until it is reset.
    pub(crate) fn strand(&self, error: Error) {
        let level =
            if matches!(error, Error::Command { .. }) { log::Level::Error } else { log::Level::Debug };
        log::log!(level, "{error}; the object's number and memory stay out of use");
        self.stuck.store(true, Relaxed);
        self.hca.firmware.spoil(error);
    }

    /// Ends the object's life, and gives its number to a caller that must delay the number's reuse.
    /// If the card does not let go, number and memory stay out of use until it has been reset.
    pub(crate) fn close(&mut self) -> Option<Number> {
        let number = self.number.take()?;
        if !self.stuck.load(Relaxed) {
            let Err(error) = self.take_back() else { return Some(number) };
            self.strand(error);
        }
        self.parents.iter().for_each(|parent| parent.object().stuck.store(true, Relaxed));
        self.hca.firmware.keep((number, std::mem::take(&mut self.loans)));
        None
    }
}

impl Parent for Object {
    fn object(&self) -> &Object {
        self
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.close();
    }
}
