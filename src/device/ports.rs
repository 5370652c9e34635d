//! The last stage of bring-up: the ports, and who answers their management packets.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::OpenOptions;
use crate::agent::{self, Agent};
use crate::cmd::{Features, Subject};
use crate::error::{Error, Result};
use crate::hca::Hca;
use crate::port::{LinkLayer, Port};

fn choose(hca: &Arc<Hca>, wishes: &BTreeMap<u8, LinkLayer>) -> Result<Vec<(Port, LinkLayer)>> {
    let start = hca.firmware.platform.now();
    let one = |number| {
        let port = Port::new(hca, number)?;
        port.choose_link_layer(wishes.get(&number).copied(), start).map(|layer| (port, layer))
    };
    let ports = (1..=hca.caps.ports).map(one).collect::<Result<Vec<_>>>()?;
    if ports.iter().any(|(_, layer)| *layer != ports[0].1)
        && !hca.caps.features.contains(Features::MIXED_PORTS)
    {
        return Err(Error::Unsupported("this card's ports must be of one type; choose it for both".into()));
    }
    Ok(ports)
}

pub(super) fn start(hca: &Arc<Hca>, options: &OpenOptions) -> Result<Option<Arc<Agent>>> {
    if options.management {
        agent::take_special_qps(hca)?;
    }
    let (mut usable, mut infiniband) = (Vec::new(), Vec::new());
    for (port, layer) in choose(hca, &options.link_layers)? {
        infiniband.extend((layer == LinkLayer::InfiniBand).then_some(port.number()));
        usable.extend(port.configure(layer, options.ethernet_mtu)?.then_some(port));
    }
    let agent = options.management.then(|| Agent::start(hca, &infiniband).map(Arc::new)).transpose()?;
    usable.iter().try_for_each(Port::start)?;

    let mut subjects = vec![(Subject::TransportCounters, 0)];
    for number in 1..=hca.caps.ports {
        subjects.push((Subject::Port, number));
        subjects.extend(hca.caps.counts_ports().then_some((Subject::Traffic, number)));
    }
    subjects.extend(
        infiniband.iter().flat_map(|&number| [(Subject::PortInfo, number), (Subject::PortCounters, number)]),
    );
    subjects.into_iter().for_each(|(subject, number)| hca.firmware.enlist(subject, number.into(), 0..0));
    Ok(agent)
}
