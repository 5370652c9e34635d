//! What the driver does to a card, reported as it happens.
//!
//! See [`OpenOptions::trace`](crate::OpenOptions::trace).

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::stage::Stage;

/// One action. All but a reply and the end of a stage are reported *before* the card sees them, so that a host which
/// hangs leaves a trail.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A read of PCI configuration space.
    #[non_exhaustive]
    ConfigRead {
        /// The first byte.
        offset: usize,
        /// How many bytes.
        len: usize,
    },
    /// A write to PCI configuration space.
    #[non_exhaustive]
    ConfigWrite {
        /// The first byte.
        offset: usize,
        /// The bytes, in bus order.
        data: &'a [u8],
    },
    /// A reset.
    #[non_exhaustive]
    Reset {
        /// `soft`, `reopen` or `function`.
        kind: &'static str,
    },
    /// A firmware command.
    #[non_exhaustive]
    Command {
        /// The command's number.
        opcode: u16,
        /// The command's name, as Linux spells it.
        name: &'static str,
        /// Chooses among the command's variants.
        op_modifier: u8,
        /// Usually the number of the object or port.
        in_modifier: u32,
        /// The immediate input, or the input mailbox's bus address.
        in_param: u64,
        /// The input mailbox; the rest of it is zero. Empty if there is none.
        input: &'a [u8],
    },
    /// The firmware's answer to the last command.
    #[non_exhaustive]
    Reply {
        /// The command's number.
        opcode: u16,
        /// Zero for success.
        status: u8,
        /// The immediate output.
        out_param: u64,
        /// The output mailbox. Empty if there is none, or if the command failed.
        output: &'a [u8],
    },
    /// The end of a stage of bring-up.
    #[non_exhaustive]
    Stage {
        /// Which one.
        stage: Stage,
        /// How long it took.
        time: Duration,
    },
}

type Observer = dyn Fn(&Event<'_>) + Send + Sync;

/// The user's observer, if there is one.
#[derive(Clone, Default)]
pub(crate) struct Tracer(Option<Arc<Observer>>);

impl Tracer {
    pub(crate) fn new(observer: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(observer)))
    }

    pub(crate) fn report(&self, event: Event<'_>) {
        if let Some(observer) = &self.0 {
            observer(&event);
        }
    }
}

impl fmt::Debug for Tracer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "on" } else { "off" })
    }
}
