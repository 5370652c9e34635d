//! The firmware's verdict on a command, in words.

pub(crate) const OK: u8 = 0x00;
pub(crate) const OVER_LIMIT: u8 = 0x08;
pub(crate) const BAD_SIZE: u8 = 0x40;

pub(crate) fn meaning(status: u8) -> &'static str {
    match status {
        0x01 => "internal error; the card may have been unable to reach host memory",
        0x02 => "this firmware lacks the command or its modifier",
        0x03 => "a parameter is unsupported or out of range",
        0x04 => "the card is in the wrong state for it; try another kind of reset",
        0x05 => "the object is reserved, or was never created",
        0x06 => "the object is busy",
        OVER_LIMIT => "it asks for more than the card's limits",
        0x09 => "the object is in the wrong state, or has the wrong owner",
        0x0a => "the index is out of range",
        0x0b => "the firmware image is corrupt; burn it again with mstflint",
        0x0c => "context memory is missing or badly mapped",
        0x10 => "the QP is not in the state that the command presumes; query it",
        0x20 => "a segment has a bad address or size",
        0x21 => "memory windows are still bound to the region",
        0x22 => "the card has no memory of its own",
        0x30 => "the management packet is bad",
        BAD_SIZE => "a size is not acceptable",
        0x50 => "it needs a multi-function device",
        _ => "a status that Linux has no name for",
    }
}
