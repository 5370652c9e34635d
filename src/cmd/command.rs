//! One command, and the ways to run it.

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::opcode::Opcode;
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Command {
    pub(crate) opcode: Opcode,
    pub(crate) op_modifier: u8,
    pub(crate) in_modifier: u32,
    pub(crate) in_param: u64,
    /// If set, the firmware also reports the end as an event with this token.
    #[serde(skip)]
    pub(super) event_token: Option<u16>,
}

impl Command {
    pub(crate) const fn new(opcode: Opcode, in_modifier: u32) -> Self {
        Self { opcode, op_modifier: 0, in_modifier, in_param: 0, event_token: None }
    }

    pub(crate) const fn op_modifier(self, op_modifier: u8) -> Self {
        Self { op_modifier, ..self }
    }

    pub(crate) const fn in_param(self, in_param: u64) -> Self {
        Self { in_param, ..self }
    }

    pub(crate) const fn with_event(self, token: u16) -> Self {
        Self { event_token: Some(token), ..self }
    }

    /// A HW2SW command that does not return the context.
    pub(crate) const fn take_back(opcode: Opcode, number: u32) -> Self {
        Self::new(opcode, number).op_modifier(1)
    }
}

/// A way to the firmware: the command register itself, or the card's owner.
pub(crate) trait Commands {
    /// Gives the immediate output. An empty `input` or `output` stands for no mailbox.
    fn execute(&self, command: Command, input: &[u8], output: &mut [u8]) -> Result<u64>;

    /// A command without mailboxes. Gives its immediate output.
    fn run(&self, command: Command) -> Result<u64> {
        self.execute(command, &[], &mut [])
    }

    /// A command with an input mailbox.
    fn send(&self, command: Command, input: &(impl IntoBytes + Immutable + ?Sized)) -> Result<()> {
        self.execute(command, input.as_bytes(), &mut []).map(drop)
    }

    /// A command with an output mailbox.
    fn query<T: FromBytes + IntoBytes>(&self, command: Command) -> Result<T> {
        self.exchange(command, &())
    }

    /// A command with both mailboxes.
    fn exchange<T: FromBytes + IntoBytes>(
        &self,
        command: Command,
        input: &(impl IntoBytes + Immutable),
    ) -> Result<T> {
        let mut output = T::new_zeroed();
        self.execute(command, input.as_bytes(), output.as_mut_bytes())?;
        Ok(output)
    }
}
