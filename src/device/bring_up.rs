//! From a PCI function to training links, in the order of Linux's `mlx4_load_one`.
//!
//! Each stage tells [`Firmware`] how to undo it, so a failure anywhere unwinds just as shutdown does.

use std::sync::Arc;
use std::time::Duration;

use super::init_hca::InitHca;
use super::{CqeSize, Device, Locator, OpenOptions, Side, ports};
use crate::cmd::opcode::{CLOSE_HCA, INIT_HCA, MAD_DEMUX, MAP_FA, MOD_STAT_CFG, RUN_FW, UNMAP_FA};
use crate::cmd::{Command, Commands};
use crate::eq::{Events, Interrupts};
use crate::error::{Error, Result};
use crate::fw::{Capabilities, Features, Firmware, FirmwareInfo, Identity};
use crate::icm::{Icm, Layout};
use crate::owner::{Bar2, Hca, UarAllocator, op_req};
use crate::platform::Platform;
use crate::platform::pci::DEVICE_ID;
use crate::snapshot::Inspector;
use crate::stage::Stage;
use crate::sync::lock;
use crate::trace::Event;

/// ConnectX and ConnectX-2 have the ids from here up. They can sense a cable, whether or not they say so.
const FIRST_OLD_DEVICE_ID: u16 = 0x6340;

/// Why bring-up did not reach its end.
pub(super) enum Halt {
    Failed(Error),
    /// As asked. The firmware keeps all that it has been lent, so nothing else need outlive the stop.
    Stopped(Box<Firmware>, Vec<(Stage, Duration)>),
}

impl Halt {
    pub(super) fn into_error(self) -> Error {
        match self {
            Self::Failed(error) => error,
            Self::Stopped(..) => Error::Invalid("bring-up ended early".into()),
        }
    }
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Stops after the stage `last`, if that is not the last of all.
pub(super) fn run(
    mut platform: Box<dyn Platform>,
    options: &OpenOptions,
    last: Option<Stage>,
    locator: Option<&Locator>,
) -> Result<Device, Halt> {
    let start = platform.now();
    options.reset.run(&mut *platform, &options.tracer).map_err(failed(Stage::Reset))?;
    let platform = Arc::<dyn Platform>::from(platform);
    let mut stages = Stages { platform: &*platform, options, last, last_end: start, times: Vec::new() };
    let firmware = stages.run(Stage::Reset, || {
        Firmware::new(platform.clone(), options.tracer.clone(), options.inspector.clone())
    })?;

    let firmware = stages.go_on(firmware)?;
    let FirmwareInfo { version, pages, error_buffer, clock } =
        stages.run(Stage::QueryFirmware, || FirmwareInfo::query(&firmware, &*platform))?;

    let firmware = stages.go_on(firmware)?;
    stages.run(Stage::RunFirmware, || {
        firmware.lend_pages(Stage::RunFirmware, MAP_FA, UNMAP_FA, pages)?;
        firmware.run(Command::new(RUN_FW, 0))?;
        // Until firmware runs, the buffer may hold anything.
        firmware.catas.watch(error_buffer);
        set_page_size(&firmware)
    })?;

    let firmware = stages.go_on(firmware)?;
    let (mut caps, layout, cqe_size) = stages.run(Stage::QueryCapabilities, || {
        let mut caps = Capabilities::query(&firmware)?;
        if device_id(&firmware)? >= FIRST_OLD_DEVICE_ID {
            caps.features |= Features::PORT_SENSING;
        }
        let (layout, cqe_size) = (Layout::plan(&options.profile, &caps)?, choose_cqe_size(options, &caps)?);
        lock(&firmware.inventory).tables = layout.describe();
        Ok((caps, layout, cqe_size))
    })?;

    let firmware = stages.go_on(firmware)?;
    let icm = stages.run(Stage::MapIcm, || Icm::map(&firmware, layout, &caps.reserved))?;

    let firmware = stages.go_on(firmware)?;
    let uars = stages.run(Stage::InitHca, || {
        firmware.send(Command::new(INIT_HCA, 0), &InitHca::new(&icm.layout, &caps, cqe_size))?;
        firmware.on_shutdown(Stage::InitHca, Command::new(CLOSE_HCA, 0));
        caps.correct_after_init(&firmware)?;
        if caps.mad_demux {
            confirm_mad_demux(&firmware)?;
        }
        UarAllocator::new(Bar2::map(&*platform, &caps, options.blueflame)?, &caps)
    })?;

    let firmware = stages.go_on(firmware)?;
    let interrupts =
        Interrupts { enabled: options.interrupts, completion_vectors: options.completion_vectors };
    let events = stages
        .run(Stage::EventQueues, || Events::start(&firmware, &icm, &caps, &uars.bar.uars, interrupts))?;

    let firmware = stages.go_on(firmware)?;
    let hca = Arc::new(Hca::new(firmware, icm, caps, uars, events, clock, cqe_size as usize));
    op_req::serve(&hca);
    let ((context, events, agent), identity) = stages.run(Stage::Ports, || {
        Ok((
            ports::start(&hca, options)?,
            Identity::query(&hca.firmware, version, device_id(&hca.firmware)?)?,
        ))
    })?;
    let (name, is_model) = locator.map_or(("a platform".into(), false), |at| (at.to_string(), at.is_model()));
    Ok(Device {
        side: Side::Owner { agent, hca, name, is_model },
        context,
        events,
        identity,
        stages: stages.times,
    })
}

struct Stages<'a> {
    platform: &'a dyn Platform,
    options: &'a OpenOptions,
    last: Option<Stage>,
    last_end: Duration,
    times: Vec<(Stage, Duration)>,
}

impl Stages<'_> {
    /// Gives the firmware back, unless the stage that has just run is the one to stop after.
    fn go_on(&mut self, firmware: Firmware) -> Result<Firmware, Halt> {
        match self.times.last() {
            Some(&(stage, _)) if Some(stage) == self.last => {
                Err(Halt::Stopped(Box::new(firmware), std::mem::take(&mut self.times)))
            }
            _ => Ok(firmware),
        }
    }

    fn run<T>(&mut self, stage: Stage, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = work().inspect_err(|_| self.options.inspector.iter().for_each(Inspector::note_failure));
        let outcome = outcome.map_err(failed(stage))?;
        let end = self.platform.now();
        let time = end.saturating_sub(std::mem::replace(&mut self.last_end, end));
        log::info!("stage {stage} took {time:.1?}");
        self.options.tracer.report(Event::Stage { stage, time });
        self.times.push((stage, time));
        Ok(outcome)
    }
}

fn failed(stage: Stage) -> impl FnOnce(Error) -> Error {
    move |cause| Error::BringUp { stage, cause: Box::new(cause) }
}

/// Asks for the firmware's smallest pages. Linux carries on if this is refused.
fn set_page_size(firmware: &Firmware) -> Result<()> {
    const MODIFY_PAGE_SIZE: u8 = 1;
    const SMALLEST: u8 = 0;
    match firmware.send(Command::new(MOD_STAT_CFG, 0), &[0, 0, MODIFY_PAGE_SIZE, SMALLEST]) {
        Err(error @ Error::Command { .. }) => log::warn!("{error}"),
        outcome => outcome?,
    }
    Ok(())
}

/// Asks which subnet management packets the firmware insists on handling itself, and leaves those to it.
fn confirm_mad_demux(firmware: &Firmware) -> Result<()> {
    const SUBNET_CLASS: u32 = 1;
    const QUERY_RESTRICTIONS: u8 = 2;
    let command = Command::new(MAD_DEMUX, SUBNET_CLASS);
    firmware.send(command, &firmware.query::<[u8; 256]>(command.op_modifier(QUERY_RESTRICTIONS))?)
}

fn device_id(firmware: &Firmware) -> Result<u16> {
    firmware.config().read(DEVICE_ID).map(u16::from_le_bytes)
}

fn choose_cqe_size(options: &OpenOptions, caps: &Capabilities) -> Result<CqeSize> {
    match (options.cqe_size, caps.features.contains(Features::CQE_64)) {
        (Some(CqeSize::Bytes64), false) => {
            Err(Error::Unsupported("this card has only 32-byte CQ entries".into()))
        }
        (Some(size), _) => Ok(size),
        (None, true) => Ok(CqeSize::Bytes64),
        (None, false) => Ok(CqeSize::Bytes32),
    }
}
