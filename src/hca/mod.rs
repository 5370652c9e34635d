//! The running adapter, which every handle keeps alive, and the life of an object that it owns.

mod blueflame;
mod ethernet;
mod multicast;
mod object;
mod uar;

use std::sync::{Arc, OnceLock};

pub(crate) use blueflame::BlueFlame;
pub(crate) use ethernet::{EthernetPort, Tables};
pub(crate) use multicast::Multicast;
pub(crate) use object::{Object, Parent};
pub(crate) use uar::{Uar, Uars};

use crate::cmd::{Capabilities, Firmware};
use crate::dma::{DmaBuf, PAGE};
use crate::eq::Events;
use crate::error::Result;
use crate::icm::{Icm, Kind, Mtt, Number, Numbers};

/// The numbers that the firmware leaves to software.
pub(crate) struct Pools {
    pub(crate) qps: Arc<Numbers>,
    pub(crate) srqs: Arc<Numbers>,
    pub(crate) cqs: Arc<Numbers>,
    pub(crate) mpts: Arc<Numbers>,
    pub(crate) pds: Arc<Numbers>,
    pub(crate) xrc_domains: Arc<Numbers>,
}

impl Pools {
    pub(crate) fn new(icm: &Icm, caps: &Capabilities) -> Self {
        /// As many as Linux uses.
        const PDS: u32 = 1 << 15;
        let (layout, reserved) = (&icm.layout, &caps.reserved);
        Self {
            qps: Numbers::new("QP numbers", layout.ordinary_qps()),
            srqs: Numbers::new("SRQ numbers", reserved.srqs..layout.srqc.entries),
            cqs: Numbers::new("CQ numbers", reserved.cqs..layout.cqc.entries),
            mpts: Numbers::new("memory keys", reserved.mpts..layout.dmpt.entries),
            pds: Numbers::new("protection domains", reserved.pds..caps.max_pds.min(PDS)),
            // The first free domain is where plain SRQs live. A real domain with that number would let
            // its peers consume their buffers.
            xrc_domains: Numbers::new("XRC domains", reserved.xrc_domains + 1..caps.max_xrc_domains),
        }
    }
}

pub(crate) struct Hca {
    /// Before `firmware`, so that the interrupt thread has ended when shutdown begins.
    pub(crate) events: Events,
    pub(crate) firmware: Firmware,
    pub(crate) icm: Icm,
    pub(crate) caps: Capabilities,
    pub(crate) pools: Pools,
    pub(crate) uars: Uars,
    pub(crate) multicast: Multicast,
    /// The same for every CQ.
    pub(crate) cqe_bytes: usize,
    ethernet: [OnceLock<EthernetPort>; 2],
}

impl Hca {
    pub(crate) fn new(
        firmware: Firmware,
        icm: Icm,
        caps: Capabilities,
        uars: Uars,
        events: Events,
        cqe_bytes: usize,
    ) -> Self {
        let (pools, multicast) = (Pools::new(&icm, &caps), Multicast::new(icm.layout.multicast));
        Self { events, firmware, icm, caps, pools, uars, multicast, cqe_bytes, ethernet: Default::default() }
    }

    /// `None` unless the port runs RoCE. Its number must have been checked.
    pub(crate) fn ethernet(&self, port: u8) -> Option<&EthernetPort> {
        self.ethernet[usize::from(port - 1)].get()
    }

    pub(crate) fn set_ethernet(&self, port: u8, state: EthernetPort) {
        self.ethernet[usize::from(port - 1)].get_or_init(|| state);
    }

    /// A number from `pool`, with context memory behind it.
    pub(crate) fn backed_number(&self, pool: &Arc<Numbers>, kind: Kind) -> Result<Number> {
        let number = pool.allocate()?;
        self.icm.back(&self.firmware, kind, number.get()..number.get() + 1)?;
        Ok(number)
    }

    /// Zeroed memory for a queue's ring, and its translation.
    pub(crate) fn ring_memory(&self, bytes: usize) -> Result<(Arc<DmaBuf>, Mtt)> {
        let memory = self.firmware.dma.allocate_pages(bytes)?;
        let mtt = self.icm.translate(&self.firmware, &memory, PAGE)?;
        Ok((memory, mtt))
    }
}
