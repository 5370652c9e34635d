//! One event queue: its context, its ring and its doorbell.

use zerocopy::FromZeros;
use zerocopy::big_endian::U32;

use super::event::{Eqe, Report};
use crate::cmd::opcode::{HW2SW_EQ, SW2HW_EQ};
use crate::cmd::{Capabilities, Command, Features, Firmware, Subject};
use crate::dma::{ENTRY_BYTES, EntryRing, PAGE, barrier};
use crate::error::Result;
use crate::icm::{Icm, Translation};
use crate::ids::MASK_24;
use crate::platform::{Bar, Doorbell};
use crate::stage::Stage;

layout! {
    struct EqContext[0x40] {
        0x00 => flags: U32,
        0x0c => log_entries: u8,
        0x17 => vector: u8,
        0x18 => translation: Translation,
    }
}

const STATE_ARMED: u32 = 9 << 8;
const REARM: u32 = 1 << 31;
/// The card learns of free entries only from the doorbell, so a ring has this many more than it needs,
/// and the doorbell rings at least this often.
const SPARE_ENTRIES: u32 = 128;

/// Each UAR page has the doorbells of four EQs.
fn doorbell_offset(eqn: u32) -> u64 {
    u64::from(eqn / 4) * PAGE as u64 + 0x800 + 8 * u64::from(eqn % 4)
}

pub(super) struct EventQueue {
    ring: EntryRing,
    index: u32,
    doorbell: Doorbell,
}

/// What creating a queue needs.
pub(super) struct Builder<'a> {
    pub(super) firmware: &'a Firmware,
    pub(super) icm: &'a Icm,
    pub(super) caps: &'a Capabilities,
    pub(super) uars: &'a Bar,
}

impl Builder<'_> {
    /// An armed queue with room for `events`, which lasts until shutdown.
    pub(super) fn create(&self, eqn: u32, vector: u8, events: u32) -> Result<EventQueue> {
        let Self { firmware, icm, caps, uars } = self;
        let entries = (events + SPARE_ENTRIES).next_power_of_two();
        let stride = if caps.features.contains(Features::EQE_64) { 2 * ENTRY_BYTES } else { ENTRY_BYTES };
        let ring =
            EntryRing::new(firmware.dma.allocate_pages(entries as usize * stride)?, entries, stride, 0);
        let doorbell = uars.doorbell(doorbell_offset(eqn))?;
        let mtt = icm.translate(firmware, ring.buffer(), PAGE)?;
        let context = EqContext {
            flags: STATE_ARMED.into(),
            log_entries: entries.ilog2() as u8,
            vector,
            translation: mtt.translation(),
            ..EqContext::new_zeroed()
        };
        let place = mtt.place();
        firmware.keep(mtt);
        firmware.send(Command::new(SW2HW_EQ, eqn), &context)?;
        firmware.on_shutdown(Stage::EventQueues, Command::take_back(HW2SW_EQ, eqn));
        firmware.enlist(Subject::Eq, eqn, place);
        Ok(EventQueue { ring, index: 0, doorbell })
    }
}

impl EventQueue {
    /// Hands over the waiting entries, at most one lap of them, and says whether there were any.
    pub(super) fn drain(&mut self, mut handle: impl FnMut(Report)) -> bool {
        let start = self.index;
        while self.index.wrapping_sub(start) < self.ring.entries()
            && let Some((eqe, _)) = self.ring.get::<Eqe>(self.index)
        {
            handle(eqe.decode());
            self.index = self.index.wrapping_add(1);
            if self.index.is_multiple_of(SPARE_ENTRIES) {
                self.ring_doorbell(0);
            }
        }
        if self.index != start {
            self.arm();
        }
        self.index != start
    }

    /// Asks for an interrupt as soon as the queue is not empty.
    pub(super) fn arm(&self) {
        self.ring_doorbell(REARM);
    }

    fn ring_doorbell(&self, flags: u32) {
        // The card may overwrite the entries that the index gives back.
        barrier::after_reads();
        self.doorbell.ring(self.index & MASK_24 | flags);
    }
}
