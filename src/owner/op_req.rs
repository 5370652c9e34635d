//! Work that the firmware asks of the driver, by an event and GET_OP_REQ.
//!
//! A card that shares a port with a management controller (BMC) has QPs of its own in multicast groups. Only
//! the driver may write that table.

use zerocopy::big_endian::U16;

use super::Hca;
use super::multicast::{ETHERNET, GroupEntry, Multicast};
use crate::addresses::Gid;
use crate::bits::{Bits, bits};
use crate::cmd::opcode::{GET_OP_REQ, WRITE_MCG};
use crate::cmd::{Command, Commands, Hcr};
use crate::error::{Error, Result};
use crate::ids::Qpn;

layout! {
    struct Request[0x420] {
        0x14 => token: U16,
        0x1a => U16 { opcode[11:0] },
        0x20 => group: GroupEntry,
    }
}

/// In the input modifier of an answer, above its status.
const TOKEN: Bits = bits(31, 16);
/// The op modifier of GET_OP_REQ that ends a request.
const ANSWER: u8 = 1;
const DONE: u32 = 0;
/// Linux answers with an error number. This is EINVAL.
const REFUSED: u32 = 22;

/// From now on the interrupt thread answers them, also those that have come already.
pub(crate) fn serve(hca: &Hca) {
    let (hcr, multicast) = (hca.firmware.hcr.clone(), hca.multicast.clone());
    let steers_frames = hca.caps.steers_frames();
    hca.events.on_op_request(move || {
        if let Err(error) = answer(&hcr, &multicast, steers_frames) {
            log::warn!("a request of the firmware went unanswered: {error}");
        }
    });
}

fn answer(hcr: &Hcr, multicast: &Multicast, steers_frames: bool) -> Result<()> {
    let request: Request = hcr.query(Command::new(GET_OP_REQ, 0))?;
    let outcome = carry_out(&request, hcr, multicast, steers_frames)
        .inspect_err(|error| log::warn!("refused a request of the firmware: {error}"));
    let verdict = TOKEN.place(request.token.get()) | if outcome.is_ok() { DONE } else { REFUSED };
    hcr.run(Command::new(GET_OP_REQ, verdict).op_modifier(ANSWER)).map(drop)
}

fn carry_out(request: &Request, hcr: &Hcr, multicast: &Multicast, steers_frames: bool) -> Result<()> {
    let (kind, entry) = (request.opcode(), &request.group);
    if kind != WRITE_MCG.code {
        return Err(Error::Unsupported(format!("its type, {kind:#x}, is unknown")));
    }
    let (group, count) = ((Gid(entry.gid), entry.protocol() as u8), entry.count());
    let too_many = || Error::Unsupported(format!("no multicast group has room for its {count} QPs"));
    let members = entry.members.get(..count as usize).ok_or_else(too_many)?;
    if group.1 == ETHERNET && !steers_frames {
        return Ok(());
    }
    members.iter().map(|member| Qpn::from_word(member.get())).try_for_each(|qpn| match entry.leaves() {
        false => multicast.add(hcr, group, qpn.into()),
        true => multicast.remove(hcr, group, qpn),
    })
}
