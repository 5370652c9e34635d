//! The connection manager (CM): how two hosts connect RC or XRC QPs with no other network between them.
//!
//! A message is sent up to 16 times, about a second apart. A port has at most 4096 connections, and 128 requests wait
//! for a listener; later ones are rejected. There are no alternate paths, and no UC.
//!
//! The example `cm_connect` shows both ends, and `stock_peer` talks to `librdmacm`'s programs.

pub(crate) mod exchange;
mod handles;
mod ip;
mod lookup;
pub(crate) mod message;
pub(crate) mod sidr;
pub(crate) mod table;
#[cfg(test)]
mod tests;

use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use handles::{ActiveQp, Attempt, Connection, PassiveQp, Request, State};
use handles::{Handle, check_data, silence};
pub use ip::{IpHeader, PortSpace};
pub use message::Transport;
use message::{Offer, REQUEST_DATA, Terms};
use mlx4_vfio::{Device, Port, QpAttributes, QueuePair};
use table::Table;

use crate::error::{Error, Result};
use crate::sa::PathRecord;
use crate::service::Service;

/// One port's connection manager. Clones share it, and a process can have only one for a port.
#[derive(Clone)]
pub struct ConnectionManager {
    service: Arc<Service<Table>>,
    port: Port,
    guid: u64,
}

impl ConnectionManager {
    /// Starts the manager. It rejects every request until something listens.
    ///
    /// # Errors
    /// Those of [`Device::management_class`].
    pub fn new(device: &Device, port: u8) -> Result<Self> {
        let (class, guid) = (device.management_class(port, message::CLASS)?, device.identity().node_guid);
        Ok(Self {
            service: Service::start("mlx4-cm", class, Table::new(guid))?,
            port: device.port(port)?,
            guid,
        })
    }

    /// Its port.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Takes the requests for `service`, which is any number that both ends know: see [`PortSpace`].
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) if the service has a listener, and [`Driver`](Error::Driver) if it has one in another process.
    pub fn listen(&self, service: u64) -> Result<Listener> {
        self.service.class().claim_service(service, true)?;
        self.service.with(|table, _| match table.backlogs.entry(service) {
            Entry::Occupied(_) => Err(Error::Invalid(format!("service {service:#x} already has a listener"))),
            Entry::Vacant(place) => {
                place.insert_entry(Default::default());
                table.lookups.backlogs.entry(service).or_default();
                Ok(())
            }
        })?;
        Ok(Listener { manager: self.clone(), service })
    }

    /// Connects `qp`, which must be in the reset state, or in `Init` to have receives posted beforehand.
    ///
    /// # Errors
    /// Those of [`ConnectionManager::start`] and [`Attempt::finish`], and [`Timeout`](Error::Timeout).
    pub fn connect(&self, qp: &mut impl ActiveQp, call: Call<'_>, timeout: Duration) -> Result<Connection> {
        self.start(qp, call)?.finish(qp, timeout)?.ok_or_else(|| silence(timeout))
    }

    /// Like [`ConnectionManager::connect`], without the wait.
    ///
    /// # Errors
    /// [`Invalid`](Error::Invalid) for too much data or too many connections, and [`Driver`](Error::Driver) if the
    /// port is not in the path's partition.
    pub fn start<Q: ActiveQp>(
        &self,
        qp: &Q,
        Call { path, service, wishes, private_data }: Call<'_>,
    ) -> Result<Attempt> {
        check_data(private_data, REQUEST_DATA)?;
        let terms = Terms::new(service, path, wishes.retries);
        let peer = path.datagram(&self.port, message::CLASS)?;
        let offer = self.offer(Q::TRANSPORT, qp, &wishes, private_data);
        let id = self.service.with(|table, context| table.request(context.now, terms, offer, peer))?;
        Ok(Attempt { handle: Some(Handle { manager: self.clone(), id }), wishes })
    }

    fn offer(
        &self,
        transport: Transport,
        qp: &impl QueuePair,
        wishes: &QpAttributes,
        private_data: &[u8],
    ) -> Offer {
        Offer {
            transport,
            guid: self.guid,
            qpn: qp.number(),
            psn: fastrand::u32(..1 << 24),
            reads_served: wishes.reads_served,
            reads_outstanding: wishes.reads_outstanding,
            rnr_retries: wishes.rnr_retries.min(7),
            has_srq: false,
            has_flow_control: false,
            private_data: private_data.into(),
        }
    }
}

impl fmt::Debug for ConnectionManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionManager").field("port", &self.port).finish_non_exhaustive()
    }
}

/// Whom to connect to, and how.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    path: PathRecord,
    service: u64,
    wishes: QpAttributes,
    private_data: &'a [u8],
}

impl<'a> Call<'a> {
    /// To `service`, on the port at the end of `path`.
    pub fn new(path: PathRecord, service: u64) -> Self {
        Self { path, service, wishes: QpAttributes::default(), private_data: &[] }
    }

    /// Sets the QP's `remote_access`, `rnr_timer` and `retries`, and its counts of reads as far as the peer agrees.
    /// The *peer* gets `rnr_retries`. The rest comes from the path.
    #[must_use]
    pub fn wishes(self, wishes: QpAttributes) -> Self {
        Self { wishes, ..self }
    }

    /// Sets up to 92 bytes for the peer's program.
    #[must_use]
    pub fn private_data(self, private_data: &'a [u8]) -> Self {
        Self { private_data, ..self }
    }
}

/// Takes the requests for one service. Dropping it rejects those that wait.
#[derive(Debug)]
pub struct Listener {
    manager: ConnectionManager,
    service: u64,
}

impl Listener {
    /// Takes the oldest request, and sleeps for up to `timeout` if there is none yet.
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the card has failed.
    pub fn next_request(&self, timeout: Duration) -> Result<Option<Request>> {
        let found = self.manager.service.wait(timeout, |table| {
            let id = table.backlogs.get_mut(&self.service)?.pop_front()?;
            let exchange = table.exchanges.get(&id)?;
            Some((id, exchange.terms, exchange.theirs.clone()?))
        })?;
        Ok(found.map(|(id, terms, theirs)| Request {
            handle: Handle { manager: self.manager.clone(), id },
            terms,
            theirs,
        }))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // It fails only with the card.
        drop(self.manager.service.class().claim_service(self.service, false));
        self.manager.service.with(|table, context| {
            table.lookups.backlogs.remove(&self.service);
            table
                .backlogs
                .remove(&self.service)
                .into_iter()
                .flatten()
                .for_each(|id| table.release(context, id));
        });
    }
}
