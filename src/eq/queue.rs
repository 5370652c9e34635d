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
const STATE_FIRED: u32 = 10 << 8;
const REARM: u32 = 1 << 31;
/// The card learns of free entries only from the doorbell, so a ring has this many more than it needs,
/// and the doorbell rings at least this often.
pub(super) const SPARE_ENTRIES: u32 = 128;

/// Each UAR page has the doorbells of four EQs.
fn doorbell_offset(eqn: u32) -> u64 {
    u64::from(eqn / 4) * PAGE as u64 + 0x800 + 8 * u64::from(eqn % 4)
}

pub(super) struct EventQueue {
    ring: EntryRing,
    index: u32,
    /// The index that the card last heard of.
    released: u32,
    was_full: bool,
    doorbell: Doorbell,
    /// Without MSI-X, an armed queue would assert INTx, which nobody clears.
    interrupts: bool,
}

/// What creating a queue needs.
pub(super) struct Builder<'a> {
    pub(super) firmware: &'a Firmware,
    pub(super) icm: &'a Icm,
    pub(super) caps: &'a Capabilities,
    pub(super) uars: &'a Bar,
    pub(super) interrupts: bool,
}

impl Builder<'_> {
    /// A queue that lasts until shutdown. `entries` is a power of two.
    pub(super) fn create(&self, eqn: u32, vector: u8, entries: u32) -> Result<EventQueue> {
        let &Self { firmware, icm, caps, uars, interrupts } = self;
        let (state, vector) = if interrupts { (STATE_ARMED, vector) } else { (STATE_FIRED, 0) };
        let stride = if caps.features.contains(Features::EQE_64) { 2 * ENTRY_BYTES } else { ENTRY_BYTES };
        let ring =
            EntryRing::new(firmware.dma.allocate_pages(entries as usize * stride)?, entries, stride, 0);
        let doorbell = uars.doorbell(doorbell_offset(eqn))?;
        let mtt = icm.translate(firmware, ring.buffer(), PAGE)?;
        let context = EqContext {
            flags: state.into(),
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
        Ok(EventQueue::new(ring, doorbell, interrupts))
    }
}

impl EventQueue {
    fn new(ring: EntryRing, doorbell: Doorbell, interrupts: bool) -> Self {
        Self { ring, index: 0, released: 0, was_full: false, doorbell, interrupts }
    }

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
        self.index != start
    }

    /// Gives back the entries that have been read, and asks for an interrupt as soon as there is another.
    pub(super) fn arm(&mut self) {
        self.ring_doorbell(if self.interrupts { REARM } else { 0 });
    }

    /// Whether the card has been without room since this was last asked.
    pub(super) fn take_overrun(&mut self) -> bool {
        std::mem::take(&mut self.was_full)
    }

    fn ring_doorbell(&mut self, flags: u32) {
        // The card may overwrite the entries that the index gives back.
        barrier::after_reads();
        self.doorbell.ring(self.index & MASK_24 | flags);
        // Until it heard of that, it could write no further than this.
        let last = std::mem::replace(&mut self.released, self.index).wrapping_add(self.ring.entries() - 1);
        self.was_full |= self.ring.is_written(last);
    }
}

#[cfg(all(test, feature = "model"))]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::dma::Dma;
    use crate::eq::Event;
    use crate::eq::backlog::Readers;
    use crate::eq::dispatch::Recipients;
    use crate::platform::{HostMemory, Locator};

    const ENTRIES: u32 = 256;

    /// Two empty queues, and the page that has their doorbells.
    fn queues() -> ([EventQueue; 2], Bar) {
        let dma = Dma::new("model".parse::<Locator>().unwrap().open().unwrap().into()).unwrap();
        let page = Bar::in_memory(Arc::new(HostMemory::private(PAGE).unwrap()));
        let queues = [0, 1].map(|eqn| {
            let memory = dma.allocate(ENTRIES as usize * ENTRY_BYTES).unwrap();
            let doorbell = page.doorbell(doorbell_offset(eqn)).unwrap();
            EventQueue::new(EntryRing::new(memory, ENTRIES, ENTRY_BYTES, 0), doorbell, true)
        });
        (queues, page)
    }

    #[test]
    fn an_interrupt_arms_its_queue_even_if_that_is_empty() {
        let (mut queues, page) = queues();
        assert!(!Recipients::new(Readers::new(0)).drain(&mut queues, 0b10));
        assert_eq!([0, 1].map(|eqn| page.read32(doorbell_offset(eqn))), [0, REARM]);
    }

    #[test]
    fn a_queue_that_was_full_reports_a_loss_after_its_entries() {
        const UNKNOWN: u8 = 0x30;
        for (written, lost) in [(ENTRIES - 1, None), (ENTRIES, Some(Event::Lost(1)))] {
            let ((mut queues, _), readers) = (queues(), Readers::new(0));
            let stream = readers.stream().unwrap();
            let mut entry = [0; ENTRY_BYTES];
            entry[1] = UNKNOWN;
            queues[0].ring.buffer().write(0, &entry.repeat(written as usize));
            let mut recipients = Recipients::new(readers);
            assert_eq!([(); 2].map(|()| recipients.drain(&mut queues, 0)), [true, false]);
            let expected = (0..written).map(|_| Event::Other(UNKNOWN, 0)).chain(lost);
            assert!(std::iter::from_fn(|| stream.next_event()).eq(expected));
        }
    }
}
