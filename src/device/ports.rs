//! The last stage of bring-up: the ports, and who answers for them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::OpenOptions;
use crate::agent::{self, Agent};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::event::{EventStream, Listeners};
use crate::fw::Features;
use crate::link::LinkLayer;
use crate::owner::{Hca, Session};
use crate::snapshot::Subject;

fn choose(hca: &Hca, wishes: &BTreeMap<u8, LinkLayer>) -> Result<Vec<(u8, LinkLayer)>> {
    let start = hca.firmware.platform.now();
    let one =
        |port| hca.choose_link_layer(port, wishes.get(&port).copied(), start).map(|layer| (port, layer));
    let ports = (1..=hca.caps.ports).map(one).collect::<Result<Vec<_>>>()?;
    if ports.iter().any(|(_, layer)| *layer != ports[0].1)
        && !hca.caps.features.contains(Features::MIXED_PORTS)
    {
        return Err(Error::Unsupported("this card's ports must be of one type; choose it for both".into()));
    }
    Ok(ports)
}

/// With the owner's own context, its events and its agent, which must all be there before a link trains.
pub(super) fn start(
    hca: &Arc<Hca>,
    options: &OpenOptions,
) -> Result<(Arc<Context>, EventStream, Option<Arc<Agent>>)> {
    let (firmware, listeners) = (&hca.firmware, Listeners::new(hca.icm.layout.async_eq_entries));
    let events = listeners.stream(firmware.platform.event_counter()?);
    let session = Session::of_owner(hca, listeners.clone());
    if options.management {
        agent::take_special_qps(hca)?;
    }
    let (mut usable, mut infiniband) = (Vec::new(), Vec::new());
    for (port, layer) in choose(hca, &options.link_layers)? {
        infiniband.extend((layer == LinkLayer::InfiniBand).then_some(port));
        usable.extend(hca.configure_port(port, layer, options.ethernet_mtu)?.then_some(port));
    }
    let context = Arc::new(Context {
        owner: Box::new(session),
        is_client: false,
        card: hca.info(),
        dma: firmware.dma.clone(),
        bar2: hca.uars.bar.clone(),
        listeners,
        failure: firmware.catas.failure.clone(),
        platform: firmware.platform.clone(),
    });
    let needs_agent = options.management || usable.len() > infiniband.len();
    let agent = needs_agent
        .then(|| Agent::start(hca, &context, &usable, options.management).map(Arc::new))
        .transpose()?;
    usable.into_iter().try_for_each(|port| hca.start_port(port))?;

    let mut subjects = vec![(Subject::TransportCounters, 0)];
    for number in 1..=hca.caps.ports {
        subjects.push((Subject::Port, number));
        subjects.extend(hca.caps.counts_ports().then_some((Subject::Traffic, number)));
    }
    subjects.extend(
        infiniband.iter().flat_map(|&number| [(Subject::PortInfo, number), (Subject::PortCounters, number)]),
    );
    subjects.into_iter().for_each(|(subject, number)| hca.firmware.enlist(subject, number.into(), 0..0));
    Ok((context, events, agent))
}
