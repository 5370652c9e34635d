//! Work that the firmware asks of the driver, by an event and GET_OP_REQ.
//!
//! A card that shares a port with a management controller (BMC) has QPs of its own in multicast groups. Only
//! the driver may write that table.

use zerocopy::big_endian::{U16, U32};

use crate::addresses::Gid;
use crate::cmd::opcode::{GET_OP_REQ, WRITE_MCG};
use crate::cmd::{Channel, Command};
use crate::error::{Error, Result};
use crate::hca::{Hca, Multicast};
use crate::ids::{MASK_24, Qpn};

layout! {
    /// From 0x20 on it is an entry of the multicast table.
    struct Request[0x420] {
        0x14 => token: U16,
        /// Bits 11:0, as a command's opcode.
        0x1a => kind: U16,
        /// With the protocol in bits 31:30.
        0x24 => count: U32,
        0x30 => gid: [u8; 16],
        0x40 => members: [U32; 248],
    }
}

/// In the count.
const LEAVE: u32 = 1 << 24;
const ETHERNET: u8 = 1;
/// The variant of GET_OP_REQ that ends a request.
const ANSWER: u8 = 1;
const DONE: u32 = 0;
/// Linux answers with an error number. This is EINVAL.
const REFUSED: u32 = 22;

/// From now on the interrupt thread answers them, also those that have come already.
pub(super) fn serve(hca: &Hca) {
    let (channel, multicast) = (hca.firmware.channel(), hca.multicast.clone());
    let steers_frames = hca.caps.steers_frames();
    hca.events.on_request(move || {
        if let Err(error) = answer(&channel, &multicast, steers_frames) {
            log::warn!("a request of the firmware went unanswered: {error}");
        }
    });
}

fn answer(channel: &Channel, multicast: &Multicast, steers_frames: bool) -> Result<()> {
    let request: Request = channel.query(Command::new(GET_OP_REQ, 0))?;
    let outcome = carry_out(&request, channel, multicast, steers_frames)
        .inspect_err(|error| log::warn!("refused a request of the firmware: {error}"));
    let verdict = u32::from(request.token.get()) << 16 | if outcome.is_ok() { DONE } else { REFUSED };
    channel.run(Command::new(GET_OP_REQ, verdict).variant(ANSWER)).map(drop)
}

fn carry_out(request: &Request, channel: &Channel, multicast: &Multicast, steers_frames: bool) -> Result<()> {
    let (kind, word) = (request.kind.get() & 0xfff, request.count.get());
    if kind != WRITE_MCG.code {
        return Err(Error::Unsupported(format!("its type, {kind:#x}, is unknown")));
    }
    let (group, count) = ((Gid(request.gid), (word >> 30) as u8), word & MASK_24);
    let too_many = || Error::Unsupported(format!("no multicast group has room for its {count} QPs"));
    let members = request.members.get(..count as usize).ok_or_else(too_many)?;
    if group.1 == ETHERNET && !steers_frames {
        return Ok(());
    }
    members.iter().map(|member| Qpn::from_word(member.get())).try_for_each(|qpn| match word & LEAVE {
        0 => multicast.add(channel, group, qpn),
        _ => multicast.remove(channel, group, qpn),
    })
}
