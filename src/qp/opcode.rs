//! What a send WQE asks for. Its CQE repeats the code.

pub(crate) const SEND_INVALIDATE: u8 = 0x01;
pub(crate) const WRITE: u8 = 0x08;
pub(crate) const WRITE_IMMEDIATE: u8 = 0x09;
pub(crate) const SEND: u8 = 0x0a;
pub(crate) const SEND_IMMEDIATE: u8 = 0x0b;
pub(crate) const READ: u8 = 0x10;
pub(crate) const COMPARE_SWAP: u8 = 0x11;
pub(crate) const FETCH_ADD: u8 = 0x12;
pub(crate) const BIND: u8 = 0x18;
pub(crate) const REGISTER: u8 = 0x19;
pub(crate) const INVALIDATE: u8 = 0x1b;

#[inline(always)]
pub(crate) fn is_known(opcode: u8) -> bool {
    matches!(opcode, SEND_INVALIDATE | WRITE..=SEND_IMMEDIATE | READ..=FETCH_ADD | BIND | REGISTER | INVALIDATE)
}
