//! A card that is held at a stage of bring-up, and takes commands by hand.

use std::sync::Arc;
use std::time::Duration;

use super::Device;
use super::bring_up::Halt;
use crate::cmd::opcode::{CLOSE_HCA, HW2SW_EQ, Opcode};
use crate::cmd::{Command, Commands};
use crate::dma::PAGE;
use crate::error::{Result, check_range};
use crate::fw::Firmware;
use crate::owner::Hca;
use crate::stage::Stage;

/// How far bring-up went.
enum Reached {
    Stage(Box<Firmware>, Vec<(Stage, Duration)>),
    End(Box<Device>, Arc<Hca>),
}

/// One firmware command.
#[derive(Clone, Debug)]
pub struct Call {
    opcode: u16,
    op_modifier: u8,
    in_modifier: u32,
    in_param: u64,
    input: Vec<u8>,
    output_bytes: usize,
}

impl Call {
    /// The command with this 12-bit opcode, with zeroes for the rest and no mailbox.
    pub fn new(opcode: u16) -> Self {
        Self { opcode, op_modifier: 0, in_modifier: 0, in_param: 0, input: Vec::new(), output_bytes: 0 }
    }

    setters! {
        /// Sets the four bits that choose among the command's variants.
        op_modifier: u8,
        /// Sets the input modifier, which is usually an object's or a port's number.
        in_modifier: u32,
        /// Sets the immediate input. An input mailbox takes its place.
        in_param: u64,
        /// Sets the start of the input mailbox, up to 4096 bytes. The rest is zero.
        input: Vec<u8>,
        /// Gives the command an output mailbox, of which this many bytes come back, up to 4096.
        output_bytes: usize,
    }
}

/// What a command that succeeded gave.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// Its immediate output, if it had no output mailbox.
    pub out_param: u64,
    /// Its output mailbox.
    pub output: Vec<u8>,
}

/// A card for a bring-up engineer. [`OpenOptions::boot`](crate::OpenOptions::boot) gives one.
///
/// It makes no queues, so a wrong command cannot reach the program's memory. It can do all else that firmware
/// can, such as writing flash.
pub struct Console(Reached);

impl Console {
    pub(super) fn new(outcome: Result<Device, Halt>) -> Result<Self> {
        match outcome {
            Ok(device) => {
                let hca = device.hca().cloned().ok_or(crate::error::Error::OwnerGone)?;
                Ok(Self(Reached::End(Box::new(device), hca)))
            }
            Err(Halt::Stopped(firmware, stages)) => Ok(Self(Reached::Stage(firmware, stages))),
            Err(Halt::Failed(error)) => Err(error),
        }
    }

    fn firmware(&self) -> &Firmware {
        match &self.0 {
            Reached::Stage(firmware, _) => firmware,
            Reached::End(_, hca) => &hca.firmware,
        }
    }

    /// The stages that have run, and how long each took.
    pub fn stages(&self) -> &[(Stage, Duration)] {
        match &self.0 {
            Reached::Stage(_, stages) => stages,
            Reached::End(device, _) => device.stages(),
        }
    }

    /// Runs one command.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for what the command register cannot hold,
    /// [`Command`](crate::Error::Command) if the firmware refuses, or [`Timeout`](crate::Error::Timeout).
    pub fn call(&self, call: &Call) -> Result<Reply> {
        let opcode = Opcode::by_code(check_range("an opcode", call.opcode, 0..=0xfff)?);
        let op_modifier = check_range("an op modifier", call.op_modifier, 0..=0xf)?;
        check_range("a mailbox's size in bytes", call.input.len().max(call.output_bytes), 0..=PAGE)?;
        // The commands that would undo bring-up may no longer fit the card's state.
        self.firmware().end_by_reset();
        if let (Reached::End(_, hca), CLOSE_HCA | HW2SW_EQ) = (&self.0, opcode) {
            // The interrupt handler would ring the doorbell of a queue that the card no longer has.
            hca.events.forget_queues();
        }
        let command = Command::new(opcode, call.in_modifier).op_modifier(op_modifier).in_param(call.in_param);
        let mut output = vec![0; call.output_bytes];
        let out_param = self.firmware().execute(command, &call.input, &mut output)?;
        Ok(Reply { out_param: if output.is_empty() { out_param } else { 0 }, output })
    }

    /// Gives the bus address of `bytes` zeroed bytes, which is aligned to their size. They last until the card closes.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for no bytes or more than 1 GiB, or a failure to pin them.
    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let memory =
            self.firmware().dma.allocate_pages(check_range("a size in bytes", bytes, 1..=1 << 30)?)?;
        let address = memory.iova();
        self.firmware().keep(memory);
        Ok(address)
    }

    /// As [`Device::sleep`].
    pub fn sleep(&self, time: Duration) {
        self.firmware().platform.sleep(time);
    }

    /// Undoes the stages, or resets the card if it was given any command.
    ///
    /// # Errors
    /// [`Shutdown`](crate::Error::Shutdown).
    pub fn close(self) -> Result<()> {
        match self.0 {
            Reached::Stage(mut firmware, _) => firmware.shut_down(),
            Reached::End(device, hca) => {
                drop(hca);
                device.close()
            }
        }
    }
}

debug_by!(Console: stages);
