//! The running adapter, as its owner has it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::multicast::{MEMBERS, Multicast};
use super::resource::{Name, Resource};
use super::roce::{Resolver, Roce};
use super::{CardInfo, Counts, Kind, Quotas, UarAllocator};
use crate::eq::Events;
use crate::error::Result;
use crate::fw::{Capabilities, Clock, Firmware};
use crate::icm::{ContextKind, Icm, Number, Numbers};

/// The numbers that the firmware leaves to software.
struct Pools {
    qps: Arc<Numbers>,
    srqs: Arc<Numbers>,
    cqs: Arc<Numbers>,
    mpts: Arc<Numbers>,
    pds: Arc<Numbers>,
    xrcds: Arc<Numbers>,
}

impl Pools {
    fn new(icm: &Icm, caps: &Capabilities) -> Self {
        /// As many as Linux uses.
        const PDS: u32 = 1 << 15;
        let (layout, reserved) = (&icm.layout, &caps.reserved);
        Self {
            qps: Numbers::new("QP numbers", layout.ordinary_qps()),
            srqs: Numbers::new("SRQ numbers", reserved.srqs..layout.srqc.entries),
            cqs: Numbers::new("CQ numbers", reserved.cqs..layout.cqc.entries),
            mpts: Numbers::new("memory keys", reserved.mpts..layout.dmpt.entries),
            pds: Numbers::new("protection domains", reserved.pds..caps.max_pds.min(PDS)),
            xrcds: Numbers::new("XRC domains", caps.plain_srq_xrcd() + 1..caps.max_xrc_domains),
        }
    }
}

/// The kinds that [`Counts`] has, in its order.
pub(super) const COUNTED: [Kind; 4] = [Kind::Qp, Kind::Srq, Kind::Cq, Kind::Mpt];

pub(crate) struct Hca {
    /// Before `firmware`, so that the interrupt handler has ended when shutdown begins.
    pub(crate) events: Events,
    pub(crate) firmware: Firmware,
    pub(crate) icm: Icm,
    pub(crate) caps: Capabilities,
    pub(crate) uars: UarAllocator,
    pools: Pools,
    pub(super) clock: Clock,
    pub(super) multicast: Multicast,
    pub(super) roce: [OnceLock<Roce>; 2],
    pub(crate) resolver: OnceLock<Arc<dyn Resolver>>,
    /// The objects that any process can open.
    pub(super) shared: Mutex<BTreeMap<Name, Weak<Resource>>>,
    /// How many objects that clients made have not been destroyed.
    pub(crate) objects_of_clients: AtomicU64,
    /// The bus addresses that clients have been dealt, in bytes.
    pub(crate) bytes_of_clients: AtomicU64,
    cqe_bytes: usize,
    last_id: AtomicU64,
}

impl Hca {
    pub(crate) fn new(
        firmware: Firmware,
        icm: Icm,
        caps: Capabilities,
        uars: UarAllocator,
        events: Events,
        clock: Clock,
        cqe_bytes: usize,
    ) -> Self {
        let (pools, multicast) = (Pools::new(&icm, &caps), Multicast::new(icm.layout.multicast));
        let (roce, resolver, shared, objects_of_clients, bytes_of_clients, last_id) = Default::default();
        Self {
            events,
            firmware,
            icm,
            caps,
            uars,
            pools,
            clock,
            multicast,
            roce,
            resolver,
            shared,
            objects_of_clients,
            bytes_of_clients,
            cqe_bytes,
            last_id,
        }
    }

    /// The ports must have been configured.
    pub(crate) fn info(&self) -> CardInfo {
        CardInfo {
            caps: self.caps.clone(),
            cqe_bytes: self.cqe_bytes,
            quotas: Quotas {
                qps: self.pools.qps.capacity(),
                srqs: self.pools.srqs.capacity(),
                cqs: self.pools.cqs.capacity(),
                regions: self.pools.mpts.capacity(),
                pds: self.pools.pds.capacity(),
                multicast_groups: self.icm.layout.multicast.entries,
                multicast_members: MEMBERS as u32,
                reads_served: self.icm.layout.max_dest_rd_atomic,
            },
            first_completion_eqn: self.events.first_completion_eqn,
            completion_vectors: self.events.completion_vectors,
            event_burst: self.icm.layout.async_eq_entries,
            ethernet: self.roce.each_ref().map(|roce| roce.get().map(|roce| roce.port)),
        }
    }

    /// For sessions and handles. None is used twice, and none is zero.
    pub(super) fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    fn pool(&self, kind: Kind) -> (&Arc<Numbers>, Option<ContextKind>) {
        match kind {
            Kind::Qp => (&self.pools.qps, Some(ContextKind::Qp)),
            Kind::Srq => (&self.pools.srqs, Some(ContextKind::Srq)),
            Kind::Cq => (&self.pools.cqs, Some(ContextKind::Cq)),
            Kind::Mw | Kind::Mpt => (&self.pools.mpts, Some(ContextKind::Mpt)),
            // The card has no context for a domain: it only compares the numbers in other contexts.
            Kind::Pd => (&self.pools.pds, None),
            Kind::Xrcd => (&self.pools.xrcds, None),
        }
    }

    /// The next number of this kind, or QP0's or QP1's, with context memory behind it.
    pub(super) fn allocate(&self, kind: Kind, special_qp: Option<u8>) -> Result<Number> {
        let (pool, context) = self.pool(kind);
        let number = match special_qp.map(|place| self.icm.layout.special_qps + u32::from(place)) {
            Some(qpn) => Numbers::new("special QPs", qpn..qpn + 1).allocate()?,
            None => pool.allocate()?,
        };
        context.map_or(Ok(()), |kind| self.icm.back(&self.firmware, kind, number.get()..number.get() + 1))?;
        Ok(number)
    }

    pub(super) fn numbers_in_use(&self) -> [u32; 4] {
        COUNTED.map(|kind| self.pool(kind).0.in_use())
    }

    pub(super) fn counts(&self, objects: [u32; 4]) -> Counts {
        let each = COUNTED.map(|kind| self.pool(kind).1.map_or(0, |kind| self.icm.context_bytes(kind)));
        let context_bytes =
            objects.into_iter().zip(each).map(|(count, bytes)| u64::from(count) * bytes).sum();
        Counts { objects, context_bytes, table_bytes: self.icm.lent_bytes(), idle_bytes: 0 }
    }
}
