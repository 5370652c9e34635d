//! One event queue: its context, its ring and its doorbell.

use zerocopy::FromZeros;
use zerocopy::big_endian::U32;

use super::eqe::{Eqe, Report};
use crate::cmd::opcode::{HW2SW_EQ, SW2HW_EQ};
use crate::cmd::{Command, Commands};
use crate::dma::{ENTRY_BYTES, EntryRing, PAGE, barrier};
use crate::error::Result;
use crate::fw::{Capabilities, Features, Firmware};
use crate::icm::{Icm, Translation};
use crate::ids::MASK_24;
use crate::platform::{Bar, Doorbell};
use crate::snapshot::Subject;
use crate::stage::Stage;

layout! {
    struct EqContext[0x40] {
        0x00 => U32 { state[11:8] },
        0x0c => log_entries: u8,
        0x17 => vector: u8,
        0x18 => translation: Translation,
    }
}

const STATE_ARMED: u32 = 9;
const STATE_FIRED: u32 = 10;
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
        let mtt = icm.translate_own(firmware, ring.buffer())?;
        let context = EqContext {
            log_entries: entries.ilog2() as u8,
            vector,
            translation: mtt.place().translation(),
            ..EqContext::new_zeroed().with_state(state)
        };
        let place = mtt.memory();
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
    use crate::dma::{Dma, IovaSpace};
    use crate::eq::dispatch::Dispatch;
    use crate::event::{Event, Listeners};
    use crate::platform::linux::EventFd;
    use crate::platform::model::{Card, Model};
    use crate::platform::{Platform, RemoteBar};

    const ENTRIES: u32 = 256;

    /// Keeps what is written.
    #[derive(Default)]
    struct Page(std::sync::Mutex<std::collections::BTreeMap<u64, Vec<u8>>>);

    impl RemoteBar for Page {
        fn read(&self, offset: u64, into: &mut [u8]) {
            into.copy_from_slice(self.0.lock().unwrap().get(&offset).map_or(&[0; 4], Vec::as_slice));
        }

        fn write(&self, offset: u64, from: &[u8]) {
            self.0.lock().unwrap().insert(offset, from.into());
        }
    }

    /// Two empty queues, and the page that has their doorbells.
    fn queues() -> ([EventQueue; 2], Bar) {
        let platform: Arc<dyn Platform> = Arc::new(Model::open(&Card::new(&Default::default())).unwrap());
        let dma = Dma::new(platform.clone(), Arc::new(IovaSpace::new(&*platform).unwrap()));
        let page = Bar::remote(Page::default(), PAGE as u64);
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
        assert!(!Dispatch::default().drain(&mut queues, 0b10));
        assert_eq!([0, 1].map(|eqn| page.read32(doorbell_offset(eqn))), [0, REARM]);
    }

    #[test]
    fn a_queue_that_was_full_reports_a_loss_after_its_entries() {
        const UNKNOWN: u8 = 0x30;
        for (written, lost) in [(ENTRIES - 1, None), (ENTRIES, Some(Event::Lost(1)))] {
            let ((mut queues, _), listeners) = (queues(), Listeners::new(0));
            let stream = listeners.stream(Arc::new(EventFd::new().unwrap()));
            let mut entry = [0; ENTRY_BYTES];
            entry[1] = UNKNOWN;
            queues[0].ring.buffer().write(0, &entry.repeat(written as usize));
            let mut dispatch = Dispatch::default();
            dispatch.add_session(0, listeners);
            assert_eq!([(); 2].map(|()| dispatch.drain(&mut queues, 0)), [true, false]);
            let expected = (0..written).map(|_| Event::Other(UNKNOWN, 0)).chain(lost);
            assert!(std::iter::from_fn(|| stream.next_event()).eq(expected));
        }
    }
}
