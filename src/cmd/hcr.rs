//! The host command register (HCR): one command at a time, polled to its end.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, TryLockError};
use std::time::Duration;

use zerocopy::big_endian::U32;
use zerocopy::{FromZeros, transmute};

use super::opcode::Opcode;
use super::{Catas, Command, Commands, status};
use crate::dma::{Dma, DmaBuf, PAGE, barrier};
use crate::error::{Error, Result};
use crate::platform::{Bar, Platform};
use crate::sync::lock;
use crate::trace::{Event, Tracer};

// Seven dwords in BAR0. The dword after them is the ownership word, which a read would claim.
const HCR: u64 = 0x80680;
const IN_PARAM: u64 = HCR;
const IN_MODIFIER: u64 = HCR + 0x08;
const OUT_PARAM: u64 = HCR + 0x0c;
const TOKEN: u64 = HCR + 0x14;
const CONTROL: u64 = HCR + 0x18;

layout! {
    /// The register's last two dwords.
    struct Control[8] {
        0x00 => U32 { token[31:16] },
        0x04 => U32 { status[31:24], go[23], event[22], toggle[21], op_modifier[15:12], opcode[11:0] },
    }
}

impl Control {
    fn read(bar0: &Bar) -> Result<Self> {
        match bar0.read32(CONTROL) {
            Bar::ALL_ONES => Err(Error::NotResponding),
            word => Ok(transmute!([U32::ZERO, U32::new(word)])),
        }
    }
}

const POLLING_TOKEN: u16 = 0xffff;

/// As long as Linux allows. RUN_FW alone takes seconds.
const TIMEOUT: Duration = Duration::from_secs(60);
/// Most commands end within a few reads of the register, each about a microsecond; a sleep takes fifty.
const EAGER_READS: u32 = 64;

/// Whether the register looks as it does after a reset: idle, and expecting the toggle to be set.
pub(crate) fn ready_for_first_command(bar0: &Bar) -> Result<bool> {
    Control::read(bar0).map(|control| !control.go() && !control.toggle())
}

struct State {
    /// As the last command had it.
    toggle: bool,
    /// The command that never finished. The firmware may yet write its mailbox, so none follows it.
    halted_by: Option<&'static str>,
}

pub(crate) struct Hcr {
    platform: Arc<dyn Platform>,
    bar0: Bar,
    input: Arc<DmaBuf>,
    output: Arc<DmaBuf>,
    pub(crate) catas: Arc<Catas>,
    tracer: Tracer,
    state: Mutex<State>,
    /// How many commands have had `state`.
    turns: AtomicU64,
}

impl Hcr {
    /// The card must have just been reset.
    pub(crate) fn new(platform: Arc<dyn Platform>, dma: &Arc<Dma>, tracer: Tracer) -> Result<Self> {
        Ok(Self {
            turns: AtomicU64::new(0),
            bar0: platform.map_bar(0)?,
            catas: Arc::new(Catas::new(platform.clone(), tracer.clone())),
            platform,
            input: dma.allocate(PAGE)?,
            output: dma.allocate(PAGE)?,
            tracer,
            state: Mutex::new(State { toggle: false, halted_by: None }),
        })
    }

    /// Whether a command is still, as far as anyone knows, running.
    pub(crate) fn is_halted(&self) -> bool {
        lock(&self.state).halted_by.is_some()
    }

    /// Whether the command that is running now, if there is one, ends within `patience`. Another may follow it at once.
    pub(crate) fn moves_on(&self, patience: Duration) -> bool {
        let turn = self.turns.load(Relaxed);
        let is_free = || !matches!(self.state.try_lock(), Err(TryLockError::WouldBlock));
        let has_ended = || Ok((is_free() || self.turns.load(Relaxed) != turn).then_some(()));
        matches!(self.platform.wait(patience, has_ended), Ok(Some(())))
    }
}

impl Commands for Hcr {
    fn execute(&self, mut command: Command, input: &[u8], output: &mut [u8]) -> Result<u64> {
        let Opcode { code: opcode, name } = command.opcode;
        let mut state = lock(&self.state);
        self.turns.fetch_add(1, Relaxed);
        self.catas.failure.check()?;
        if let Some(command) = state.halted_by {
            self.catas.check()?;
            return Err(Error::Halted { command });
        }
        if !input.is_empty() {
            self.input.fill(0);
            self.input.store(0, input)?;
            command.in_param = self.input.iova();
        }
        let mut out_param = 0;
        if !output.is_empty() {
            self.output.fill(0);
            out_param = self.output.iova();
        }

        let Command { op_modifier, in_modifier, in_param, .. } = command;
        log::trace!("{name} {in_modifier:#x} op modifier {op_modifier}");
        self.tracer.report(Event::Command { opcode, name, op_modifier, in_modifier, in_param, input });
        state.toggle = !state.toggle;
        state.halted_by = Some(name);
        self.post(command, out_param, state.toggle);
        let status = self.await_status(name, state.toggle)?;
        state.halted_by = None;

        barrier::after_reads();
        let output = if status == status::OK { output } else { &mut [] };
        if !output.is_empty() {
            self.output.load(0, output)?;
        } else if out_param == 0 {
            out_param =
                u64::from(self.bar0.read32(OUT_PARAM)) << 32 | u64::from(self.bar0.read32(OUT_PARAM + 4));
        }
        self.tracer.report(Event::Reply { opcode, status, out_param, output });
        match status {
            status::OK => Ok(out_param),
            _ => Err(Error::Command {
                command: name,
                modifier: in_modifier,
                status,
                meaning: status::meaning(status),
            }),
        }
    }
}

impl Hcr {
    fn post(&self, command: Command, out_param: u64, toggle: bool) {
        // The register takes only 32-bit accesses.
        for (offset, value) in [(IN_PARAM, command.in_param), (OUT_PARAM, out_param)] {
            self.bar0.write32(offset, (value >> 32) as u32);
            self.bar0.write32(offset + 4, value as u32);
        }
        self.bar0.write32(IN_MODIFIER, command.in_modifier);
        let control = Control::new_zeroed()
            .with_token(command.event_token.unwrap_or(POLLING_TOKEN))
            .with_go(true)
            .with_event(command.event_token.is_some())
            .with_toggle(toggle)
            .with_op_modifier(command.op_modifier)
            .with_opcode(command.opcode.code);
        let [token, control]: [U32; 2] = transmute!(control);
        self.bar0.write32(TOKEN, token.get());
        // The firmware starts on the go bit, and must then find the mailbox and the six dwords in place.
        barrier::after_writes();
        self.bar0.write32(CONTROL, control.get());
    }

    fn await_status(&self, name: &str, toggle: bool) -> Result<u8> {
        // The go bit alone would also be clear if our write had not landed yet.
        let status = || {
            Control::read(&self.bar0)
                .map(|control| (!control.go() && control.toggle() == toggle).then(|| control.status() as u8))
        };
        if let Some(outcome) = (0..EAGER_READS).find_map(|_| status().transpose()) {
            return outcome;
        }
        let outcome = self.platform.wait(TIMEOUT, || match status()? {
            None => self.catas.check().map(|()| None),
            done => Ok(done),
        })?;
        outcome.ok_or_else(|| Error::Timeout {
            waiting_for: format!("the firmware command {name}"),
            after: TIMEOUT,
            hint: "open the device again to reset it, and look for IOMMU faults in the kernel's log",
        })
    }
}
