//! The last stage of bring-up: the ports, and who answers their management packets.

use std::sync::Arc;

use super::OpenOptions;
use crate::agent::{self, Agent};
use crate::cmd::Subject;
use crate::error::Result;
use crate::hca::Hca;
use crate::port;

/// The part of [`OpenOptions`] that concerns ports.
#[derive(Clone, Debug, Default)]
pub(super) struct PortOptions {
    pub(super) take_special_qps: bool,
}

pub(super) fn start(hca: &Arc<Hca>, options: &OpenOptions) -> Result<Option<Agent>> {
    let options = &options.ports;
    if options.take_special_qps {
        agent::take_special_qps(hca)?;
    }
    let mut ports = Vec::new();
    for number in 1..=hca.caps.ports {
        ports.extend(port::configure(&hca.firmware, number)?.then_some(number));
    }
    let agent = options.take_special_qps.then(|| Agent::start(hca, &ports)).transpose()?;
    ports.iter().try_for_each(|&number| port::start(&hca.firmware, number))?;
    let mut subjects = vec![(Subject::TransportCounters, 0)];
    for number in 1..=hca.caps.ports {
        subjects.push((Subject::Port, number));
        subjects.extend(hca.caps.counts_ports().then_some((Subject::Traffic, number)));
    }
    subjects.extend(
        ports.iter().flat_map(|&number| [(Subject::PortInfo, number), (Subject::PortCounters, number)]),
    );
    subjects.into_iter().for_each(|(subject, number)| hca.firmware.enlist(subject, number.into(), 0..0));
    Ok(agent)
}
