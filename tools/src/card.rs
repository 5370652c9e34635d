//! The flags that choose a card, and its life from opening to closing.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use mlx4_vfio::{Device, Error, Locator, OpenOptions, Profile, Reset, Stage};
use serde::{Deserialize, Serialize};

use crate::terminal::{catch_interrupts, progress};

#[derive(clap::Args)]
#[command(next_help_heading = "The card")]
pub struct CardArgs {
    /// A PCI address, mlx4_N, unix:PATH, or model[:OPTION=VALUE,...] [default: the one card on vfio-pci, or the model on
    /// a host without a ConnectX]
    #[arg(short, long, visible_alias = "ib-dev")]
    device: Option<Locator>,
    /// How to reset the card: soft, reopen or function
    #[arg(long, default_value_t)]
    reset: Reset,
    /// Use Linux's profile, and answer subnet managers from software as Linux does
    #[arg(long)]
    like_linux: bool,
    /// Look for events ten times a second, and leave MSI-X off
    #[arg(long)]
    no_interrupts: bool,
    /// Record every reset, configuration access and command, for `mlx4ctl trace`
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write lone requests into the card, through sysfs's mapping of BAR2. Needs root
    #[arg(long)]
    pub blueflame: bool,
}

/// What a result was measured on. It heads every report.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    pub device: String,
    /// If so, no rate in the report is a card's.
    pub model: bool,
    pub firmware: String,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.model { " (a software model, not a card)" } else { "" };
        write!(f, "device:     {}{kind}, firmware {}", self.device, self.firmware)
    }
}

impl CardArgs {
    pub fn locator(&self) -> Result<Locator> {
        Ok(self.device.clone().map_or_else(Locator::discover, Ok)?)
    }

    /// Boots the card, runs `job`, and shuts the card down. A broken rule of the model is a failure.
    pub fn run<T>(
        &self,
        enlarge: impl FnOnce(Profile) -> Profile,
        job: impl FnOnce(&Device, Origin) -> Result<T>,
    ) -> Result<T> {
        catch_interrupts()?;
        let locator = self.locator()?;
        let (options, profile) = match self.like_linux {
            true => (OpenOptions::new().like_linux(), Profile::linux()),
            false => (OpenOptions::new(), Profile::default()),
        };
        let mut options = options.profile(enlarge(profile)).reset(self.reset).interrupts(!self.no_interrupts);
        options = options.blueflame(self.blueflame);
        if let Some(path) = &self.trace {
            options = options.trace(crate::trace::recorder(path)?);
        }
        progress(format_args!("resetting and booting {locator}"));
        let device = options.open(&locator).map_err(|error| self.advise(error))?;
        let firmware = device.identity().firmware.to_string();
        let outcome =
            job(&device, Origin { device: locator.to_string(), model: locator.is_model(), firmware });
        let closed = device.close();

        let broken = locator.model().map(|card| card.violations()).unwrap_or_default();
        broken.iter().for_each(|violation| log::error!("the model reports: {violation}"));
        let value = outcome?;
        closed?;
        if !broken.is_empty() {
            bail!("the driver broke {} of the model's rules", broken.len());
        }
        Ok(value)
    }

    /// A card may dislike what this driver does differently from Linux.
    fn advise(&self, error: Error) -> anyhow::Error {
        let firmware_objects =
            matches!(error.root(), Error::Command { .. } | Error::Timeout { .. } | Error::Fatal { .. });
        match error {
            Error::BringUp { stage, .. }
                if firmware_objects && stage >= Stage::MapIcm && !self.like_linux =>
            {
                anyhow!("{error}. Try --like-linux, and --trace FILE for a report")
            }
            _ => error.into(),
        }
    }
}
