//! The rules that a driver can break, and the record of those it did.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use crate::layout::command::status;
use crate::layout::{Field, Layout};

/// One of the model's rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    /// Its name, as in [`Violation::rule`].
    pub name: &'static str,
    /// The section of `docs/hw-notes.md` that has the facts behind it.
    pub section: &'static str,
    /// The status of a command that breaks it.
    status: u8,
}

macro_rules! rules {
    ($($constant:ident $name:literal $status:ident $section:literal;)*) => {
        $(pub(crate) const $constant: Rule = Rule { name: $name, section: $section, status: status::$status };)*

        /// Every rule. `docs/model.md` explains each.
        pub const RULES: &[Rule] = &[$($constant),*];
    };
}

rules! {
    REGISTER_ACCESS "register-access" INTERNAL_ERROR "reset";
    MEMORY_DECODE_OFF "memory-decode-off" INTERNAL_ERROR "reset";
    ACCESS_DURING_RESET "access-during-reset" INTERNAL_ERROR "reset";
    SEMAPHORE "semaphore" INTERNAL_ERROR "reset";
    BUS_MASTER_OFF "bus-master-off" INTERNAL_ERROR "reset";
    DMA_UNMAPPED "dma-unmapped" INTERNAL_ERROR "context-memory";
    COMMAND_BUSY "command-busy" INTERNAL_ERROR "commands";
    COMMAND_TOGGLE "command-toggle" INTERNAL_ERROR "commands";
    COMMAND_UNKNOWN "command-unknown" BAD_OPCODE "commands";
    COMMAND_ORDER "command-order" BAD_SYSTEM_STATE "commands";
    COMMAND_PARAMETER "command-parameter" BAD_PARAMETER "commands";
    PAGE_LIST "page-list" BAD_PARAMETER "context-memory";
    ICM_LAYOUT "icm-layout" BAD_PARAMETER "context-memory";
    ICM_UNBACKED "icm-unbacked" ICM_ERROR "context-memory";
    ICM_UNMAP "icm-unmap" INTERNAL_ERROR "context-memory";
    RESERVED_BITS "reserved-bits" BAD_PARAMETER "commands";
    FIELD_RANGE "field-range" BAD_PARAMETER "objects";
    OBJECT_NUMBER "object-number" BAD_INDEX "objects";
    OBJECT_STATE "object-state" BAD_RESOURCE_STATE "objects";
    OBJECT_MISSING "object-missing" BAD_RESOURCE "objects";
    OBJECT_IN_USE "object-in-use" RESOURCE_BUSY "objects";
    MTT_ENTRY "mtt-entry" BAD_PARAMETER "context-memory";
    DOORBELL_RECORD "doorbell-record" BAD_PARAMETER "work-queues";
    RING_OWNERSHIP "ring-ownership" BAD_PARAMETER "work-queues";
    QP_TRANSITION "qp-transition" BAD_RESOURCE_STATE "objects";
    QP_OPTIONAL_MASK "qp-optional-mask" BAD_PARAMETER "objects";
    DOORBELL "doorbell" INTERNAL_ERROR "work-queues";
    CONSUMER_INDEX "consumer-index" INTERNAL_ERROR "completions-and-events";
    EQ_OVERRUN "eq-overrun" INTERNAL_ERROR "completions-and-events";
    SEND_HEADROOM "send-headroom" BAD_PARAMETER "work-queues";
    STALE_PREFETCH "stale-prefetch" INTERNAL_ERROR "work-queues";
    WQE_FORMAT "wqe-format" INTERNAL_ERROR "work-queues";
    RECEIVE_COUNT "receive-count" INTERNAL_ERROR "work-queues";
    SRQ_LINK "srq-link" INTERNAL_ERROR "work-queues";
    XRC_DOMAIN "xrc-domain" BAD_PARAMETER "xrc";
    PORT_TYPE "port-type" BAD_PARAMETER "ethernet";
    PORT_TABLE "port-table" BAD_PARAMETER "ethernet";
    NOT_MODELLED "not-modelled" BAD_PARAMETER "commands";
}

/// A rule that the driver broke.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The rule's name, such as `icm-unbacked`.
    pub rule: &'static str,
    /// The command, queue or register concerned.
    pub object: String,
    /// The field at fault, if one is.
    pub field: Option<String>,
    /// What the model found.
    pub detail: String,
    /// No source shows that firmware enforces this, so the card went on.
    pub is_warning: bool,
}

impl Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}: {}", if self.is_warning { "warning: " } else { "" }, self.rule, self.object)?;
        if let Some(field) = &self.field {
            write!(f, ", field {field}")?;
        }
        write!(f, ": {}", self.detail)?;
        let rule = Rule::by_name(self.rule);
        rule.map_or(Ok(()), |rule| write!(f, " (see docs/hw-notes.md#{})", rule.section))
    }
}

/// Why a command or a work request did not succeed.
#[derive(Debug)]
pub(crate) enum Failure {
    /// The driver is at fault.
    Broke(Rule, Box<Violation>),
    /// An ordinary refusal: a command's status, or a completion's syndrome.
    Code(u8),
}

pub(crate) type Checked<T> = Result<T, Failure>;

impl Failure {
    /// Names the object, unless a caller nearer to the fault already has.
    pub(crate) fn about(mut self, object: impl Display) -> Failure {
        if let Failure::Broke(_, violation) = &mut self
            && violation.object.is_empty()
        {
            violation.object = object.to_string();
        }
        self
    }

    /// Names the field, unless a caller nearer to the fault already has.
    pub(crate) fn in_field(mut self, field: Field) -> Failure {
        if let Failure::Broke(_, violation) = &mut self {
            violation.field.get_or_insert_with(|| field.name());
        }
        self
    }

    /// The status of a command that fails so.
    pub(crate) fn status(&self) -> u8 {
        match *self {
            Failure::Broke(rule, _) => rule.status,
            Failure::Code(status) => status,
        }
    }
}

impl Rule {
    /// The rule with this name.
    pub fn by_name(name: &str) -> Option<Rule> {
        RULES.iter().find(|rule| rule.name == name).copied()
    }

    #[cold]
    pub(crate) fn broken(self, detail: impl Display) -> Failure {
        let detail = detail.to_string();
        Failure::Broke(
            self,
            Box::new(Violation {
                rule: self.name,
                object: String::new(),
                field: None,
                detail,
                is_warning: false,
            }),
        )
    }
}

/// Returns from the function with a broken rule, in a field if one is named, unless the condition holds.
macro_rules! require {
    ($condition:expr, $rule:ident in $field:expr, $($detail:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::rules::$rule.broken(format_args!($($detail)+)).in_field($field));
        }
    };
    ($condition:expr, $rule:ident, $($detail:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::rules::$rule.broken(format_args!($($detail)+)));
        }
    };
}
pub(crate) use require;

/// Like [`require`] for a rule that firmware is not known to enforce: the log gets a warning, and the card goes on.
macro_rules! advise {
    ($log:expr, $condition:expr, $($rest:tt)+) => {
        $log.warn((|| {
            $crate::rules::require!($condition, $($rest)+);
            Ok(())
        })())
    };
}
pub(crate) use advise;

/// The value of a field that must lie in `range`.
pub(crate) fn ranged(bytes: &[u8], field: Field, range: RangeInclusive<u32>) -> Checked<u32> {
    let value = field.get32(bytes);
    let (low, high) = (range.start(), range.end());
    require!(range.contains(&value), FIELD_RANGE in field, "{value:#x} is outside {low:#x} to {high:#x}");
    Ok(value)
}

/// Refuses a feature that a card has and the model lacks.
pub(crate) fn unmodelled(bytes: &[u8], fields: &[Field]) -> Checked<()> {
    for &field in fields {
        require!(!field.is_set(bytes), NOT_MODELLED in field, "the model lacks this feature");
    }
    Ok(())
}

/// Finds bits that no field names, which is how a misplaced field usually shows.
pub(crate) fn only_named_bits(layout: &Layout, bytes: &[u8]) -> Checked<()> {
    match layout.unnamed(bytes).first() {
        Some((offset, bits)) => Err(RESERVED_BITS.broken(format_args!(
            "bits {bits:#010x} of the dword at {offset:#x} of {} are set",
            layout.name
        ))),
        None => Ok(()),
    }
}
