//! The reliable multi-packet protocol (RMPP): a message of many MADs, in windows that the receiver acknowledges
//! (InfiniBand, volume 1, section 13.6). Linux: `core/mad_rmpp.c`.

use mlx4_vfio::{Mad, MadHeader};
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::wire::{self, Bytes};

pub(super) const IS_RESPONSE: u8 = 0x80;
pub(super) const VENDOR_CLASSES_WITH_OUI: std::ops::RangeInclusive<u8> = 0x30..=0x4f;
/// Where the RMPP header ends. Lengths count from there, so they include each segment's copy of its class's header.
pub(super) const PAYLOAD_AT: usize = MadHeader::BYTES + size_of::<Header>();
const PAYLOAD: usize = size_of::<Bytes>() - PAYLOAD_AT;
/// Half of what QP1 has posted.
const WINDOW: u32 = 32;

const VERSION: u8 = 1;
const ACTIVE: u8 = 1;
const FIRST: u8 = 2;
const LAST: u8 = 4;

pub(super) mod kind {
    pub const DATA: u8 = 1;
    pub const ACK: u8 = 2;
    pub const STOP: u8 = 3;
    pub const ABORT: u8 = 4;
}

pub(super) mod status {
    pub const NO_RESOURCES: u8 = 1;
    pub const TOO_SLOW: u8 = 118;
    pub const BAD_SEGMENT: u8 = 120;
    pub const BAD_TYPE: u8 = 121;
    pub const WINDOW_TOO_SMALL: u8 = 122;
    pub const SEGMENT_TOO_BIG: u8 = 123;
    pub const BAD_STATUS: u8 = 124;
    pub const BAD_VERSION: u8 = 125;
}

/// Where a class's data starts, if it has RMPP.
pub(super) fn data_offset(class: u8) -> Option<usize> {
    match class {
        // Subnet administration, and the three for devices and booting.
        0x03 => Some(56),
        0x06 | 0x10 | 0x12 => Some(64),
        _ => VENDOR_CLASSES_WITH_OUI.contains(&class).then_some(40),
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    version: u8,
    pub(super) kind: u8,
    flags: u8,
    status: u8,
    segment: U32,
    /// Of data in the first and the last segment, and in an ACK the last segment that may be sent.
    length_or_window: U32,
}

impl Header {
    /// `None` if the MAD is a whole message.
    pub(super) fn of(bytes: &Bytes) -> Option<Self> {
        let (header, _) = Self::read_from_prefix(&bytes[MadHeader::BYTES..]).ok()?;
        data_offset(MadHeader::of(bytes).class).and(Some(header).filter(|header| header.flags & ACTIVE != 0))
    }

    fn new(kind: u8, segment: u32, length_or_window: u32) -> Self {
        Self {
            version: VERSION,
            kind,
            flags: ACTIVE,
            segment: segment.into(),
            length_or_window: length_or_window.into(),
            ..Self::new_zeroed()
        }
    }

    /// Gives the status to abort with.
    pub(super) fn check(&self) -> Result<(), u8> {
        match self.kind {
            _ if self.version != VERSION => Err(status::BAD_VERSION),
            kind::DATA | kind::ACK if self.status != 0 => Err(status::BAD_STATUS),
            kind::DATA if (self.segment == 1) != (self.flags & FIRST != 0) => Err(status::BAD_SEGMENT),
            kind::ACK if self.length_or_window < self.segment => Err(status::WINDOW_TOO_SMALL),
            kind::DATA..=kind::ABORT => Ok(()),
            _ => Err(status::BAD_TYPE),
        }
    }

    pub(super) fn is_first(&self) -> bool {
        self.segment == 1
    }

    /// A packet that goes the other way than `mad`, with its headers and no data.
    fn answering(self, mad: &Mad) -> Mad {
        let (mut bytes, end) = ([0; _], data_offset(MadHeader::of(&mad.bytes).class).unwrap_or(PAYLOAD_AT));
        bytes[..end].copy_from_slice(&mad.bytes[..end]);
        bytes[MadHeader::BYTES..PAYLOAD_AT].copy_from_slice(self.as_bytes());
        wire::edit_header(&mut bytes, |header| header.method ^= IS_RESPONSE);
        mad.reply(bytes)
    }
}

/// Ends the transfer that `mad` belongs to.
pub(super) fn refuse(mad: &Mad, status: u8) -> Mad {
    Header {
        status,
        ..Header::new(if status == status::NO_RESOURCES { kind::STOP } else { kind::ABORT }, 0, 0)
    }
    .answering(mad)
}

/// After the last ACK of a request, this lets the peer send the first segment of its response.
pub(super) fn turn_round(ack: &Mad) -> Mad {
    Header::new(kind::ACK, 0, 1).answering(ack)
}

pub(super) struct Sender {
    /// What follows the headers.
    data: Vec<u8>,
    offset: usize,
    /// Segments count from 1.
    sent: u32,
    acknowledged: u32,
    window: u32,
}

impl Sender {
    pub(super) fn new(message: &[u8], offset: usize) -> Self {
        Self {
            data: message.get(offset..).unwrap_or_default().into(),
            offset,
            sent: 0,
            acknowledged: 0,
            window: 1,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.data.len()
    }

    fn per_segment(&self) -> usize {
        size_of::<Bytes>() - self.offset
    }

    fn count(&self) -> u32 {
        self.data.len().div_ceil(self.per_segment()).max(1) as u32
    }

    pub(super) fn is_done(&self) -> bool {
        self.acknowledged == self.count()
    }

    /// The next segment, if the window has room. `pattern` has the address and the headers.
    pub(super) fn next(&mut self, pattern: &Mad) -> Option<Mad> {
        let (count, number) = (self.count(), self.sent + 1);
        self.sent = Some(number).filter(|&number| number <= count.min(self.window))?;
        let padding = count as usize * self.per_segment() - self.data.len();
        let (flags, length) = match (number == 1, number == count) {
            (is_first, true) => (LAST | if is_first { FIRST } else { 0 }, PAYLOAD - padding),
            (true, false) => (FIRST, count as usize * PAYLOAD - padding),
            (false, false) => (0, 0),
        };
        let mut bytes = pattern.bytes;
        bytes[MadHeader::BYTES..PAYLOAD_AT].copy_from_slice(
            Header { flags: ACTIVE | flags, ..Header::new(kind::DATA, number, length as u32) }.as_bytes(),
        );
        let data = self.data[(number - 1) as usize * self.per_segment()..]
            .iter()
            .copied()
            .chain(std::iter::repeat(0));
        bytes[self.offset..].iter_mut().zip(data).for_each(|(into, byte)| *into = byte);
        Some(pattern.reply(bytes))
    }

    /// Says whether the transfer has moved on, or gives the status to abort with.
    pub(super) fn acknowledge(&mut self, ack: &Header) -> Result<bool, u8> {
        let (segment, window) = (ack.segment.get(), ack.length_or_window.get());
        if segment > self.count().min(self.window) {
            return Err(status::SEGMENT_TOO_BIG);
        } else if window < self.window {
            return Ok(false);
        }
        let is_news = segment > self.acknowledged;
        (self.acknowledged, self.sent, self.window) =
            (self.acknowledged.max(segment), self.sent.max(segment), window);
        Ok(is_news)
    }

    /// Has all that is not acknowledged sent again.
    pub(super) fn rewind(&mut self) {
        self.sent = self.acknowledged;
    }
}

/// It takes segments only in order. After a loss, the sender goes back to the last ACK.
pub(super) struct Receiver {
    /// The first segment, and the data of the others.
    message: Vec<u8>,
    received: u32,
    acknowledged: u32,
    window: u32,
    pub(super) is_done: bool,
}

impl Receiver {
    pub(super) fn new() -> Self {
        Self { message: Vec::new(), received: 0, acknowledged: 0, window: 1, is_done: false }
    }

    pub(super) fn len(&self) -> usize {
        self.message.len()
    }

    /// Gives any ACK that is due, and with the last segment the message.
    pub(super) fn receive(&mut self, mad: &Mad, header: &Header) -> (Option<Mad>, Option<Vec<u8>>) {
        let (segment, offset) =
            (header.segment.get(), data_offset(MadHeader::of(&mad.bytes).class).unwrap_or(PAYLOAD_AT));
        let (is_next, mut whole) = (!self.is_done && segment == self.received + 1, None);
        // The sender repeats itself once for each lost ACK.
        let mut is_due = self.is_done || segment == self.acknowledged.max(1) || segment == self.window;
        if is_next {
            self.message.extend(&mad.bytes[if segment == 1 { 0 } else { offset }..]);
            self.window += if segment == self.window { WINDOW } else { 0 };
            (self.received, self.is_done) = (segment, header.flags & LAST != 0);
        }
        if is_next && self.is_done {
            let padding = PAYLOAD.saturating_sub(header.length_or_window.get() as usize);
            self.message.truncate((self.message.len() - padding).max(offset));
            (is_due, whole) = (true, Some(std::mem::take(&mut self.message)));
        }
        self.acknowledged = if is_due { self.received } else { self.acknowledged };
        (is_due.then(|| Header::new(kind::ACK, self.received, self.window).answering(mad)), whole)
    }
}
