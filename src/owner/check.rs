//! Checking a client's requests. A client is trusted with the card, but it may have bugs.
//!
//! Linux: the `mlx4_*_wrapper` functions of `resource_tracker.c`.

use super::resource::Resource;
use super::{Kind, Memory, Spec};
use crate::cmd::Command;
use crate::cmd::opcode::*;
use crate::dma::PAGE;
use crate::error::{Error, Result};
use crate::fw::Capabilities;
use crate::fw::smp::is_local_get;
use crate::ids::MASK_24;
use crate::platform::HUGE_PAGE;

/// What a field of a mailbox must name.
#[derive(Clone, Copy)]
enum Names {
    /// In its low 24 bits, or for a domain 16: one of the object's parents, or none.
    Parent(Kind),
    /// In its low 24 bits.
    Itself,
    Uar,
    /// In the low 40 bits of two dwords.
    Mtt,
}

use Names::*;

// By their offsets in the mailbox. The contexts themselves lie above the owner, in `qp`, `srq`, `cq` and `mr`. A QP's starts at 8.
const QP_FIELDS: &[(usize, Names)] = &[
    (0x0c, Parent(Kind::Pd)),
    (0x14, Uar),
    (0x18, Itself),
    (0x84, Parent(Kind::Cq)), // Of sends.
    (0xa0, Parent(Kind::Xrcd)),
    (0xa4, Parent(Kind::Cq)), // Of receives.
    (0xb4, Parent(Kind::Srq)),
];
const QP_RING: &[(usize, Names)] = &[(0xd0, Mtt)];
const SRQ_FIELDS: &[(usize, Names)] = &[
    (0x00, Itself),
    (0x04, Parent(Kind::Xrcd)),
    (0x08, Parent(Kind::Cq)),
    (0x10, Mtt),
    (0x18, Parent(Kind::Pd)),
];
const CQ_RING: &[(usize, Names)] = &[(0x18, Mtt)];
const CQ_FIELDS: &[(usize, Names)] = &[(0x0c, Uar)];
const MPT_FIELDS: &[(usize, Names)] = &[(0x08, Itself), (0x0c, Parent(Kind::Pd))];
const MPT_PAGES: &[(usize, Names)] = &[(0x2c, Mtt)];

fn refuse<T>(what: impl std::fmt::Display) -> Result<T> {
    Err(Error::Invalid(format!("the card's owner refuses {what}")))
}

pub(super) fn spec(spec: &Spec, parents: &[Kind]) -> Result<()> {
    /// Only such bits leave the choice of a context alone, in every profile.
    const QPN_TAG: u32 = 1 << 23;
    let is_plain = spec.qpn_tag == 0 && !spec.blueflame;
    let fits = match (spec.kind, spec.memory) {
        (Kind::Pd | Kind::Xrcd | Kind::Mw, Memory::None) | (Kind::Cq, Memory::Idle(_)) => is_plain,
        (Kind::Mpt, Memory::Unwritten(count)) => is_plain && count > 0,
        (Kind::Mpt | Kind::Cq | Kind::Srq, Memory::Pages { .. }) => is_plain,
        (Kind::Qp, Memory::Pages { .. } | Memory::Idle(_)) => spec.qpn_tag & !QPN_TAG == 0,
        _ => false,
    };
    if !fits
        || spec.special_qp.is_some()
        || spec.succeeds.is_some() && spec.kind != Kind::Mpt
        || parents.len() > 4
        || parents.iter().any(|&kind| kind <= spec.kind)
    {
        return refuse(format_args!("such a {:?}", spec.kind));
    }
    memory(spec.memory)
}

pub(super) fn memory(memory: Memory) -> Result<()> {
    match memory {
        Memory::Pages { iova, len, log_page_size }
            if len == 0
                || iova.checked_add(len).is_none()
                || !(PAGE.ilog2()..=HUGE_PAGE.ilog2()).contains(&log_page_size) =>
        {
            refuse(format_args!("{len} bytes at {iova:#x} in pages of 2^{log_page_size}"))
        }
        _ => Ok(()),
    }
}

/// A command that names no object may only ask about a port.
pub(super) fn query(command: Command, input: &[u8], output: &[u8], caps: &Capabilities) -> Result<()> {
    let is_query = match command.opcode {
        QUERY_PORT => command == Command::new(QUERY_PORT, command.in_modifier) && input.is_empty(),
        MAD_IFC => is_local_get(command, input),
        _ => false,
    };
    match is_query && !output.is_empty() && (1..=caps.ports.into()).contains(&command.in_modifier) {
        true => Ok(()),
        false => refuse(format_args!(
            "this {} from a client, which may only ask about a port",
            command.opcode.name
        )),
    }
}

pub(super) fn command(
    object: &Resource,
    command: Command,
    input: &[u8],
    output: &[u8],
    caps: &Capabilities,
) -> Result<()> {
    const RESIZE: u8 = 0;
    // The last two say which mailboxes it has.
    let (kind, fields, has_input, has_output): (_, &[_], _, _) = match command.opcode {
        SW2HW_MPT if object.kind == Kind::Mw => (Kind::Mw, &[MPT_FIELDS], true, false),
        SW2HW_MPT => (Kind::Mpt, &[MPT_FIELDS, MPT_PAGES], true, false),
        SW2HW_CQ => (Kind::Cq, &[CQ_FIELDS, CQ_RING], true, false),
        MODIFY_CQ if command.op_modifier == RESIZE => (Kind::Cq, &[CQ_RING], true, false),
        MODIFY_CQ => (Kind::Cq, &[], true, false),
        SW2HW_SRQ => (Kind::Srq, &[SRQ_FIELDS], true, false),
        ARM_SRQ => (Kind::Srq, &[], false, false),
        QUERY_SRQ => (Kind::Srq, &[], false, true),
        RST2INIT_QP => (Kind::Qp, &[QP_FIELDS, QP_RING], true, false),
        INIT2INIT_QP | INIT2RTR_QP | RTR2RTS_QP | RTS2RTS_QP | SQERR2RTS_QP | RTS2SQD_QP | SQD2SQD_QP
        | SQD2RTS_QP | TO_ERR_QP => (Kind::Qp, &[QP_FIELDS], true, false),
        QUERY_QP => (Kind::Qp, &[], false, true),
        other => return refuse(format_args!("{} from a client", other.name)),
    };
    let dword = |at: usize| input.get(at..)?.first_chunk().copied().map(u32::from_be_bytes);
    let holds = |&(at, names): &(usize, Names)| {
        let value = dword(at)? & MASK_24;
        Some(match names {
            Parent(Kind::Xrcd) if kind == Kind::Srq && value & 0xffff == caps.plain_srq_xrcd() => true,
            Parent(kind) => {
                let value = if kind == Kind::Xrcd { value & 0xffff } else { value };
                value == 0 || object.descends_from(kind, value)
            }
            Itself => value == object.value,
            Uar => Some(value) == object.uar,
            Mtt => object.has_mtt_at(u64::from(value & 0xff) << 32 | u64::from(dword(at + 4)?)),
        })
    };
    let fits = (kind, command.in_modifier & MASK_24) == (object.kind, object.value)
        && (has_input, has_output) == (!input.is_empty(), !output.is_empty())
        && fields.iter().copied().flatten().all(|field| holds(field) == Some(true));
    if fits { Ok(()) } else { refuse(format_args!("a {} that does not fit its object", command.opcode.name)) }
}
