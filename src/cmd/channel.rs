//! The host command register (HCR): one command at a time, polled to its end.

use std::sync::{Arc, Mutex, TryLockError};
use std::time::Duration;

use vm_memory::Bytes;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::opcode::Opcode;
use super::{Health, status};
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

const GO: u32 = 1 << 23;
const EVENT: u32 = 1 << 22;
const TOGGLE: u32 = 1 << 21;
const OP_MODIFIER_SHIFT: u32 = 12;
const STATUS_SHIFT: u32 = 24;
const POLLING_TOKEN: u16 = 0xffff;

/// As long as Linux allows. RUN_FW alone takes seconds.
const TIMEOUT: Duration = Duration::from_secs(60);
/// Most commands end within a few reads of the register, each about a microsecond; a sleep takes fifty.
const EAGER_READS: u32 = 64;

/// Whether the register looks as it does after a reset: idle, and expecting the toggle to be set.
pub(crate) fn ready_for_first_command(bar0: &Bar) -> Result<bool> {
    match bar0.read32(CONTROL) {
        Bar::ALL_ONES => Err(Error::NotResponding),
        control => Ok(control & (GO | TOGGLE) == 0),
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Command {
    opcode: Opcode,
    op_modifier: u8,
    in_modifier: u32,
    in_param: u64,
    /// If set, the firmware also reports the end as an event with this token.
    event_token: Option<u16>,
}

impl Command {
    pub(crate) const fn new(opcode: Opcode, in_modifier: u32) -> Self {
        Self { opcode, op_modifier: 0, in_modifier, in_param: 0, event_token: None }
    }

    pub(crate) const fn variant(self, op_modifier: u8) -> Self {
        Self { op_modifier, ..self }
    }

    pub(crate) const fn param(self, in_param: u64) -> Self {
        Self { in_param, ..self }
    }

    pub(crate) const fn with_event(self, token: u16) -> Self {
        Self { event_token: Some(token), ..self }
    }

    /// A HW2SW command, in the variant that does not return the context.
    pub(crate) const fn take_back(opcode: Opcode, number: u32) -> Self {
        Self::new(opcode, number).variant(1)
    }
}

struct State {
    /// As the last command had it.
    toggle: u32,
    /// The command that never finished. The firmware may yet write its mailbox, so none follows it.
    halted_by: Option<&'static str>,
}

pub(crate) struct Channel {
    platform: Arc<dyn Platform>,
    bar0: Bar,
    inbox: Arc<DmaBuf>,
    outbox: Arc<DmaBuf>,
    pub(crate) health: Arc<Health>,
    tracer: Tracer,
    state: Mutex<State>,
}

impl Channel {
    /// The card must have just been reset.
    pub(crate) fn new(platform: Arc<dyn Platform>, dma: &Arc<Dma>, tracer: Tracer) -> Result<Self> {
        Ok(Self {
            bar0: platform.map_bar(0)?,
            health: Arc::new(Health::new(platform.clone(), tracer.clone())),
            platform,
            inbox: dma.allocate(PAGE)?,
            outbox: dma.allocate(PAGE)?,
            tracer,
            state: Mutex::new(State { toggle: 0, halted_by: None }),
        })
    }

    /// Whether a command is still, as far as anyone knows, running.
    pub(super) fn is_halted(&self) -> bool {
        lock(&self.state).halted_by.is_some()
    }

    /// Whether no thread is waiting for a command.
    pub(super) fn is_free(&self) -> bool {
        !matches!(self.state.try_lock(), Err(TryLockError::WouldBlock))
    }

    /// A command without mailboxes. Gives its immediate output.
    pub(crate) fn run(&self, command: Command) -> Result<u64> {
        self.execute(command, &[], &mut [])
    }

    /// A command with an input mailbox.
    pub(crate) fn send(&self, command: Command, input: &(impl IntoBytes + Immutable + ?Sized)) -> Result<()> {
        self.execute(command, input.as_bytes(), &mut []).map(drop)
    }

    /// A command with an input mailbox and an immediate output.
    pub(crate) fn compute(&self, command: Command, input: &[u8]) -> Result<u64> {
        self.execute(command, input, &mut [])
    }

    /// A command with an output mailbox.
    pub(crate) fn query<T: FromBytes + IntoBytes>(&self, command: Command) -> Result<T> {
        self.exchange(command, &())
    }

    /// A command with both mailboxes.
    pub(crate) fn exchange<T: FromBytes + IntoBytes>(
        &self,
        command: Command,
        input: &(impl IntoBytes + Immutable),
    ) -> Result<T> {
        let mut output = T::new_zeroed();
        self.execute(command, input.as_bytes(), output.as_mut_bytes())?;
        Ok(output)
    }

    /// An empty `input` or `output` stands for no mailbox.
    pub(crate) fn execute(&self, mut command: Command, input: &[u8], output: &mut [u8]) -> Result<u64> {
        let Opcode { code: opcode, name } = command.opcode;
        let mailbox_error =
            |cause| Error::io(format!("using the mailbox of {name}"))(std::io::Error::other(cause));
        let mut state = lock(&self.state);
        self.health.so_far()?;
        if let Some(command) = state.halted_by {
            self.health.check()?;
            return Err(Error::Halted { command });
        }
        if !input.is_empty() {
            self.inbox.fill(0);
            self.inbox.slice().write_slice(input, 0).map_err(mailbox_error)?;
            command.in_param = self.inbox.iova();
        }
        let mut out_param = 0;
        if !output.is_empty() {
            self.outbox.fill(0);
            out_param = self.outbox.iova();
        }

        let Command { op_modifier, in_modifier, in_param, .. } = command;
        log::trace!("{name} {in_modifier:#x} variant {op_modifier}");
        self.tracer.report(Event::Command { opcode, name, op_modifier, in_modifier, in_param, input });
        state.toggle ^= TOGGLE;
        state.halted_by = Some(name);
        self.post(command, out_param, state.toggle);
        let status = self.await_status(name, state.toggle)?;
        state.halted_by = None;

        barrier::after_reads();
        let output = if status == status::OK { output } else { &mut [] };
        if !output.is_empty() {
            self.outbox.slice().read_slice(output, 0).map_err(mailbox_error)?;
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

    fn post(&self, command: Command, out_param: u64, toggle: u32) {
        // The register takes only 32-bit accesses.
        for (offset, value) in [(IN_PARAM, command.in_param), (OUT_PARAM, out_param)] {
            self.bar0.write32(offset, (value >> 32) as u32);
            self.bar0.write32(offset + 4, value as u32);
        }
        self.bar0.write32(IN_MODIFIER, command.in_modifier);
        self.bar0.write32(TOKEN, u32::from(command.event_token.unwrap_or(POLLING_TOKEN)) << 16);
        // The firmware starts on the go bit, and must then find the mailbox and the six dwords in place.
        barrier::after_writes();
        let event = if command.event_token.is_some() { EVENT } else { 0 };
        let what = u32::from(command.op_modifier) << OP_MODIFIER_SHIFT | u32::from(command.opcode.code);
        self.bar0.write32(CONTROL, GO | event | toggle | what);
    }

    fn await_status(&self, name: &str, toggle: u32) -> Result<u8> {
        let status = || match self.bar0.read32(CONTROL) {
            Bar::ALL_ONES => Err(Error::NotResponding),
            // The go bit alone would also be clear if our write had not landed yet.
            control => Ok((control & (GO | TOGGLE) == toggle).then_some((control >> STATUS_SHIFT) as u8)),
        };
        if let Some(outcome) = (0..EAGER_READS).find_map(|_| status().transpose()) {
            return outcome;
        }
        let outcome = self.platform.wait(TIMEOUT, || match status()? {
            None => self.health.check().map(|()| None),
            done => Ok(done),
        })?;
        outcome.ok_or_else(|| Error::Timeout {
            waiting_for: format!("the firmware command {name}"),
            after: TIMEOUT,
            hint: "open the device again to reset it, and look for IOMMU faults in the kernel's log",
        })
    }
}
