//! From a PCI function to training links, in the order of Linux's `mlx4_load_one`.
//!
//! Each stage tells [`Firmware`] how to undo it, so a failure anywhere unwinds just as shutdown does.

use std::sync::Arc;
use std::time::Duration;

use super::console::Reached;
use super::init_hca::InitHca;
use super::{CqeSize, Device, Identity, OpenOptions, ports, requests};
use crate::cmd::opcode::{CLOSE_HCA, INIT_HCA, MAD_DEMUX, MAP_FA, MOD_STAT_CFG, RUN_FW, UNMAP_FA};
use crate::cmd::{
    Capabilities, Command, Features, Firmware, FirmwareInfo, FirmwareVersion, Inspector, query_board_id,
};
use crate::eq::{Events, Interrupts};
use crate::error::{Error, Result};
use crate::hca::{Hca, Uars};
use crate::icm::{Icm, Layout};
use crate::ids::MASK_24;
use crate::platform::Platform;
use crate::platform::pci::DEVICE_ID;
use crate::port::NodeInfo;
use crate::stage::Stage;
use crate::sync::lock;
use crate::trace::Event;

/// ConnectX and ConnectX-2 have the ids from here up. They can sense a cable, whether or not they say so.
const FIRST_OLD_DEVICE_ID: u16 = 0x6340;

pub(super) fn run(mut platform: Box<dyn Platform>, options: &OpenOptions, last: Stage) -> Result<Reached> {
    let start = platform.now();
    options.reset.run(&mut *platform, &options.tracer).map_err(failed(Stage::Reset))?;
    let platform = Arc::<dyn Platform>::from(platform);
    let mut stages = Stages { platform: &*platform, options, last_end: start, times: Vec::new() };
    let firmware = stages.run(Stage::Reset, || {
        Firmware::new(platform.clone(), options.tracer.clone(), options.inspector.clone())
    })?;
    // The firmware keeps all that it has been lent, so nothing else need outlive a stop.
    macro_rules! may_stop {
        () => {
            if stages.times.last().is_some_and(|&(stage, _)| stage == last) {
                return Ok(Reached::Stage(firmware, stages.times));
            }
        };
    }
    may_stop!();

    let FirmwareInfo { version, pages, error_buffer } =
        stages.run(Stage::QueryFirmware, || FirmwareInfo::query(&firmware, &*platform))?;
    may_stop!();

    stages.run(Stage::RunFirmware, || {
        firmware.lend_pages(Stage::RunFirmware, MAP_FA, UNMAP_FA, pages)?;
        firmware.run(Command::new(RUN_FW, 0))?;
        // Until firmware runs, the buffer may hold anything.
        firmware.health.watch(error_buffer);
        set_page_size(&firmware)
    })?;
    may_stop!();

    let (mut caps, layout, cqe_size) = stages.run(Stage::QueryCapabilities, || {
        let mut caps = Capabilities::query(&firmware)?;
        if device_id(&firmware)? >= FIRST_OLD_DEVICE_ID {
            caps.features |= Features::PORT_SENSING;
        }
        let (layout, cqe_size) = (Layout::plan(&options.profile, &caps)?, choose_cqe_size(options, &caps)?);
        lock(&firmware.roster).tables = layout.describe();
        Ok((caps, layout, cqe_size))
    })?;
    may_stop!();

    let icm = stages.run(Stage::MapIcm, || Icm::map(&firmware, layout, &caps.reserved))?;
    may_stop!();

    let uars = stages.run(Stage::InitHca, || {
        firmware.send(Command::new(INIT_HCA, 0), &InitHca::new(&icm.layout, &caps, cqe_size))?;
        firmware.on_shutdown(Stage::InitHca, Command::new(CLOSE_HCA, 0));
        caps.correct_after_init(&firmware)?;
        if caps.mad_demux {
            confirm_mad_demux(&firmware)?;
        }
        Uars::new(&*platform, &caps, options.blueflame)
    })?;
    may_stop!();

    let interrupts =
        Interrupts { enabled: options.interrupts, completion_vectors: options.completion_vectors };
    let events =
        stages.run(Stage::EventQueues, || Events::start(&firmware, &icm, &caps, &uars.bar, interrupts))?;
    may_stop!();

    let hca = Arc::new(Hca::new(firmware, icm, caps, uars, events, cqe_size as usize));
    requests::serve(&hca);
    let (agent, identity) =
        stages.run(Stage::Ports, || Ok((ports::start(&hca, options)?, identify(&hca.firmware, version)?)))?;
    Ok(Reached::End(Device { agent, hca, identity, stages: stages.times }))
}

struct Stages<'a> {
    platform: &'a dyn Platform,
    options: &'a OpenOptions,
    last_end: Duration,
    times: Vec<(Stage, Duration)>,
}

impl Stages<'_> {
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
    firmware.send(command, &firmware.query::<[u8; 256]>(command.variant(QUERY_RESTRICTIONS))?)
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

fn identify(firmware: &Firmware, version: FirmwareVersion) -> Result<Identity> {
    let node = NodeInfo::query(firmware)?;
    Ok(Identity {
        vendor_oui: node.vendor.get() & MASK_24,
        device_id: device_id(firmware)?,
        hardware_version: node.revision.get(),
        firmware: version,
        board_id: query_board_id(firmware)?,
        node_guid: node.node_guid.get(),
        system_image_guid: node.system_image_guid.get(),
    })
}
