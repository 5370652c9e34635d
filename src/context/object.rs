//! One process's hold on an object. The rule behind every handle: no memory is freed until the owner has confirmed that
//! the card has let go of it.
//!
//! An object holds its memory, and the objects that its context names. So handles can be dropped in any order.

use std::any::Any;
use std::sync::{Arc, Weak};

use super::Context;
use crate::cmd::{Command, Commands};
use crate::dma::DmaBuf;
use crate::error::{Error, Result};
use crate::owner::{Grant, Handle, Memory, Spec};

/// Something that another object's context can name.
pub(crate) trait Parent: Send + Sync {
    fn object(&self) -> &Object;
}

/// For an object's MTTs.
pub(crate) fn pages_of(buffer: &DmaBuf, page_size: usize) -> Memory {
    Memory::Pages { iova: buffer.iova(), len: buffer.len() as u64, log_page_size: page_size.ilog2() }
}

pub(crate) struct Object {
    pub(crate) grant: Grant,
    is_destroyed: bool,
    memory: Vec<Box<dyn Any + Send + Sync>>,
    _parents: Vec<Arc<dyn Parent>>,
    pub(crate) context: Arc<Context>,
}

impl Object {
    /// Asks the owner for an object. The card has it once its context has been sent.
    pub(crate) fn new(context: &Arc<Context>, mut spec: Spec, parents: Vec<Arc<dyn Parent>>) -> Result<Self> {
        for parent in parents.iter().map(|parent| parent.object()) {
            parent.require_device(context)?;
            spec.parents.push(parent.handle());
        }
        Ok(Self::granted(context, context.owner.create(&spec)?, parents))
    }

    /// For a hold that the owner has granted on an object that exists.
    pub(crate) fn granted(context: &Arc<Context>, grant: Grant, parents: Vec<Arc<dyn Parent>>) -> Self {
        Self { grant, is_destroyed: false, memory: Vec::new(), _parents: parents, context: context.clone() }
    }

    pub(crate) fn number(&self) -> u32 {
        self.grant.number
    }

    pub(crate) fn handle(&self) -> Handle {
        self.grant.handle
    }

    /// Keeps memory that the context points at. It must not hold an [`Object`].
    pub(crate) fn hold(&mut self, memory: impl Any + Send + Sync) {
        self.memory.push(Box::new(memory));
    }

    pub(crate) fn require_device(&self, context: &Arc<Context>) -> Result<()> {
        let mixed = || Error::Invalid("objects of two different devices cannot be used together".into());
        Arc::ptr_eq(&self.context, context).then_some(()).ok_or_else(mixed)
    }

    /// Ends the object's life, and gives its number to a caller that must delay the number's reuse.
    /// If the card does not let go, number and memory stay out of use until it has been stopped.
    pub(crate) fn destroy(&mut self) -> Option<HeldNumber> {
        let (context, handle) = (Arc::downgrade(&self.context), self.handle());
        self.ask_to_destroy(true).then(|| HeldNumber { context, handle, last_key_tag: None })
    }

    fn ask_to_destroy(&mut self, keep_number: bool) -> bool {
        let owner = &self.context.owner;
        !std::mem::replace(&mut self.is_destroyed, true)
            && owner
                .destroy(self.grant.handle, keep_number)
                .inspect_err(|_| owner.keep(Box::new(std::mem::take(&mut self.memory))))
                .is_ok()
    }
}

impl Commands for Object {
    fn execute(&self, command: Command, input: &[u8], output: &mut [u8]) -> Result<u64> {
        self.context.owner.command(Some(self.handle()), command, input, output)
    }
}

impl Parent for Object {
    fn object(&self) -> &Object {
        self
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.ask_to_destroy(false);
    }
}

/// The number of an object that has been destroyed. It is free again when this is dropped.
pub(crate) struct HeldNumber {
    /// The owner may end up keeping this, with the memory of a QP that is stuck.
    context: Weak<Context>,
    pub(crate) handle: Handle,
    pub(crate) last_key_tag: Option<u8>,
}

impl Drop for HeldNumber {
    fn drop(&mut self) {
        if let Some(context) = self.context.upgrade() {
            context.owner.free_number(self.handle, self.last_key_tag);
        }
    }
}
