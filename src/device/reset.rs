//! Returning the card to the state in which firmware waits for its first command.

use std::cell::Cell;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::cmd::{FLASH_SEMAPHORE, ready_for_first_command};
use crate::error::{Error, Result};
use crate::platform::pci::*;
use crate::platform::{Bar, Platform};
use crate::trace::{Event, Tracer};

const RESET: u64 = 0xf0010;
const SEMAPHORE_TIMEOUT: Duration = Duration::from_secs(10);
/// The card answers for a while after the reset write, so an early answer would prove nothing.
const HANDS_OFF: Duration = Duration::from_secs(1);
const RETURN_TIMEOUT: Duration = Duration::from_secs(10);

/// How a card is reset when it is opened. None has been tried on a card under VFIO, so there is a choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reset {
    /// The card's own reset, as Linux does it. vfio-pci does not let the PCIe payload size be restored
    /// afterwards, which matters where the host uses more than 128 bytes.
    Soft,
    /// The card's own reset, then closing and opening the function, so that the kernel restores all of it.
    #[default]
    Reopen,
    /// Only the kernel's reset of the function, or of its bus. Whether that restarts the firmware is unknown.
    Function,
}

impl Reset {
    fn name(self) -> &'static str {
        match self {
            Self::Soft => "soft",
            Self::Reopen => "reopen",
            Self::Function => "function",
        }
    }

    /// Leaves the card with memory space on and bus mastering off.
    pub(super) fn run(self, platform: &mut dyn Platform, tracer: &Tracer) -> Result<()> {
        if self != Self::Function {
            soft_reset(Config { platform, tracer })?;
        }
        if self != Self::Soft {
            tracer.report(Event::Reset { kind: self.name() });
            if self == Self::Reopen { platform.reopen() } else { platform.reset_function() }?;
            platform.sleep(HANDS_OFF);
        }
        let config = Config { platform, tracer };
        await_config_space(config)?;
        config.command(MEMORY_SPACE, BUS_MASTER)?;
        let bar0 = platform.map_bar(0)?;
        // The BAR may read all ones for a while, so that is an error only if it lasts.
        let is_ready = || Ok(ready_for_first_command(&bar0).unwrap_or(false));
        wait(config, "the firmware after the reset", "try another kind of reset", RETURN_TIMEOUT, is_ready)
            .map_err(|timeout| ready_for_first_command(&bar0).err().unwrap_or(timeout))
    }
}

fn wait(
    config: Config<'_>,
    what: &str,
    hint: &'static str,
    timeout: Duration,
    done: impl Fn() -> Result<bool>,
) -> Result<()> {
    let outcome = config.platform.wait(timeout, || Ok(done()?.then_some(())))?;
    outcome.ok_or_else(|| Error::Timeout { waiting_for: what.into(), after: timeout, hint })
}

/// vfio-pci answers for the vendor id itself, but passes reads of the class code through.
fn await_config_space(config: Config<'_>) -> Result<()> {
    wait(config, "the card to come back from its reset", "power-cycle the host", RETURN_TIMEOUT, || {
        Ok(config.read(REVISION_AND_CLASS)? != [0xff; 4])
    })
}

/// Linux's `mlx4_reset`. The reset also clears configuration space.
fn soft_reset(config: Config<'_>) -> Result<()> {
    // vfio-pci has just reset the function. Until that is over there is nothing to save.
    await_config_space(config)?;
    config.command(MEMORY_SPACE, BUS_MASTER)?;
    let mut saved: Vec<(usize, Vec<u8>)> = Vec::new();
    if let Some(express) = config.express()? {
        for offset in [express + EXPRESS_DEVICE_CONTROL, express + EXPRESS_LINK_CONTROL] {
            saved.push((offset, config.read::<2>(offset)?.into()));
        }
    }
    for offset in (REVISION_AND_CLASS..HEADER_BYTES).step_by(4) {
        saved.push((offset, config.read::<4>(offset)?.into()));
    }
    // Last, and even if unchanged: this write is what makes vfio-pci restore the real BARs.
    saved.push((COMMAND, config.read::<2>(COMMAND)?.into()));

    let bar0 = config.platform.map_bar(0)?;
    let hint = "a firmware update may be running; otherwise free it with mstflint --clear_semaphore";
    // The BAR may read all ones for longer still.
    let is_silent = Cell::new(false);
    wait(config, "the card's flash semaphore", hint, SEMAPHORE_TIMEOUT, || {
        let held = bar0.read_to_acquire(FLASH_SEMAPHORE);
        is_silent.set(held == Bar::ALL_ONES);
        Ok(held == 0)
    })
    .map_err(|timeout| if is_silent.get() { Error::NotResponding } else { timeout })?;
    config.tracer.report(Event::Reset { kind: Reset::Soft.name() });
    bar0.write32(RESET, 1);
    config.platform.sleep(HANDS_OFF);
    await_config_space(config)?;
    saved.iter().try_for_each(|(offset, bytes)| config.write(*offset, bytes))
}

impl fmt::Display for Reset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Reset {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::Soft, Self::Reopen, Self::Function].into_iter().find(|reset| reset.name() == text);
        found.ok_or_else(|| Error::Invalid(format!("a reset is soft, reopen or function, not {text:?}")))
    }
}
