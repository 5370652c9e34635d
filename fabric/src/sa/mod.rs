//! The subnet administrator (SA): the manager's service that knows paths and multicast groups.
//!
//! A request is sent up to five times, a second apart. At most 1024 wait at once, and a port is in at most 512
//! groups. For a partition's place in the port's table, see [`Port::find_pkey`](mlx4_vfio::Port::find_pkey).

mod client;
mod records;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use client::{Client, Failure, GroupKey, PATIENCE};
use mlx4_vfio::{Device, Gid, Port};
pub(crate) use records::EXACTLY;
pub use records::{GroupRecord, Join, PathRecord, Role};

use crate::error::Result;
use crate::service::Service;

/// The partition that every port is in.
pub const DEFAULT_PKEY: u16 = 0xffff;

/// One port's client of the subnet administrator. Clones share it, and a port can have only one.
#[derive(Clone)]
pub struct SubnetAdmin {
    service: Arc<Service<Client>>,
    port: Port,
}

impl SubnetAdmin {
    /// Starts the client. The port need not be ACTIVE yet.
    ///
    /// # Errors
    /// Those of [`Device::management_class`].
    pub fn new(device: &Device, port: u8) -> Result<Self> {
        let (class, port) = (device.management_class(port, records::CLASS)?, device.port(port)?);
        Ok(Self {
            service: Service::start("mlx4-sa", class, Client::new(port.clone(), device.event_stream()?))?,
            port,
        })
    }

    /// Its port.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// A number that grows whenever the port's link or its manager changes. Earlier paths may then be wrong.
    pub fn epoch(&self) -> u64 {
        self.service.look(|client| client.epoch)
    }

    /// The path to the port with `destination`, in the partition `pkey`.
    ///
    /// # Errors
    /// Those of [`SubnetAdmin::start_path`] and [`PathQuery::wait`].
    pub fn path(&self, destination: Gid, pkey: u16) -> Result<PathRecord> {
        let query = self.start_path(destination, pkey)?;
        query.wait(2 * PATIENCE)?.ok_or_else(|| query.failed(Failure::Silence))
    }

    /// Like [`SubnetAdmin::path`], without the wait.
    ///
    /// # Errors
    /// [`Invalid`](crate::Error::Invalid) if too many requests wait, or a failure of the driver.
    pub fn start_path(&self, destination: Gid, pkey: u16) -> Result<PathQuery> {
        let request = |source| PathRecord::request(source, destination, pkey);
        let transaction = self.service.with(|client, context| client.ask(context.now, request))?;
        Ok(PathQuery { admin: self.clone(), transaction, destination })
    }

    /// Joins a multicast group. To receive from it, a QP must also [attach](mlx4_vfio::UdQp::attach).
    ///
    /// # Errors
    /// Those of [`SubnetAdmin::start_join`] and [`Membership::wait`].
    pub fn join(&self, join: Join) -> Result<(Membership, GroupRecord)> {
        let membership = self.start_join(join)?;
        let record = membership.wait(2 * PATIENCE)?.ok_or_else(|| membership.failed(Failure::Silence))?;
        Ok((membership, record))
    }

    /// Like [`SubnetAdmin::join`], without the wait. A join that fails is tried again for as long as it is kept.
    ///
    /// # Errors
    /// [`Invalid`](crate::Error::Invalid) if the GID is no group's, or the port is in too many.
    pub fn start_join(&self, join: Join) -> Result<Membership> {
        let key = self.service.with(|client, context| client.join(context.now, join))?;
        Ok(Membership { admin: self.clone(), key })
    }
}

impl fmt::Debug for SubnetAdmin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SubnetAdmin").field("port", &self.port).finish_non_exhaustive()
    }
}

/// A question that is on its way. Dropping it withdraws it.
#[derive(Debug)]
pub struct PathQuery {
    admin: SubnetAdmin,
    transaction: u64,
    destination: Gid,
}

impl PathQuery {
    fn failed(&self, failure: Failure) -> crate::Error {
        failure.about(format!("the path to {}", self.destination))
    }

    /// The answer, if it comes within `timeout`.
    ///
    /// # Errors
    /// [`Refused`](crate::Error::Refused) if there is no such path, and [`Timeout`](crate::Error::Timeout) once
    /// every attempt has gone unanswered. [`Driver`](crate::Error::Driver) if the card has failed.
    pub fn wait(&self, timeout: Duration) -> Result<Option<PathRecord>> {
        let outcome = self.admin.service.wait(timeout, |client| client.outcome(self.transaction))?;
        let parse = |bytes| {
            PathRecord::parse(&bytes)
                .filter(|path| path.destination == self.destination)
                .ok_or(Failure::Nonsense)
        };
        outcome.map(|outcome| outcome.and_then(parse)).transpose().map_err(|failure| self.failed(failure))
    }
}

impl Drop for PathQuery {
    fn drop(&mut self) {
        self.admin.service.with(|client, _| client.forget(self.transaction));
    }
}

/// A port's place in a multicast group. It is renewed when the link returns or the manager restarts. The port
/// leaves when its last membership of the group in that role is dropped.
#[derive(Debug)]
pub struct Membership {
    admin: SubnetAdmin,
    key: GroupKey,
}

impl Membership {
    fn failed(&self, failure: Failure) -> crate::Error {
        failure.about(format!("the join of {}", self.key.0))
    }

    /// The group as it was last granted, if that is so within `timeout`. Ask again after the port's
    /// [epoch](SubnetAdmin::epoch) has grown, since its LID may change.
    ///
    /// # Errors
    /// As for [`PathQuery::wait`], while no join has ever succeeded.
    pub fn wait(&self, timeout: Duration) -> Result<Option<GroupRecord>> {
        let look = |client: &mut Client| {
            let group = client.groups.get(&self.key)?;
            group.record.map(Ok).or(group.failure.map(Err))
        };
        self.admin.service.wait(timeout, look)?.transpose().map_err(|failure| self.failed(failure))
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.admin.service.with(|client, context| client.leave(context.now, self.key));
    }
}
