//! Datagram services, which have no connection: a client only asks which QP serves one (SIDR).

use std::time::{Duration, Instant};

use mlx4_vfio::{Mad, Qpn};

use super::exchange::time;
use super::handles::{check_data, silence};
use super::message::{CLASS, RESPONSE_TIME, reason};
use super::sidr::{self, Body, Message, status};
use super::{Call, ConnectionManager, Listener};
use crate::error::{Error, Result};
use crate::sa::PathRecord;

impl ConnectionManager {
    /// Asks for the QP and the Q_Key of a datagram service.
    ///
    /// # Errors
    /// [`Rejected`](Error::Rejected), [`Timeout`](Error::Timeout), and those of [`ConnectionManager::start`].
    pub fn look_up(
        &self,
        Call { path, service, private_data, .. }: Call<'_>,
        timeout: Duration,
    ) -> Result<(Qpn, u32)> {
        check_data(private_data, sidr::REQUEST_DATA)?;
        let request = Message::request(service, path.pkey, private_data.into());
        let (mad, start) = (path.datagram(&self.port, CLASS)?.reply(request.encode()), Instant::now());
        self.service.with(|table, _| table.lookups.asked.insert(request.id, (mad.clone(), None)));
        let reply = loop {
            self.service.with(|_, context| context.send(mad.clone()));
            let wait = time(RESPONSE_TIME).min(timeout.saturating_sub(start.elapsed()));
            match self.service.wait(wait, |table| table.lookups.asked.get(&request.id)?.1.clone()) {
                Ok(None) if start.elapsed() < timeout => {}
                outcome => break outcome,
            }
        };
        self.service.with(|table, _| table.lookups.asked.remove(&request.id));
        let rejected = |reason| Err(Error::Rejected { reason, private_data: Vec::new() });
        match reply?.ok_or_else(|| silence(timeout))? {
            Body::Reply { status: status::SUCCESS, qpn, qkey } => Ok((Qpn::new(qpn)?, qkey)),
            Body::Reply { status: status::UNSUPPORTED, .. } => rejected(reason::UNKNOWN_SERVICE),
            _ => rejected(reason::DECLINED),
        }
    }
}

impl Listener {
    /// Answers the oldest question for a datagram service, and sleeps for up to `timeout` if there is none yet. Gives the
    /// way to whoever asked.
    ///
    /// # Errors
    /// [`Driver`](Error::Driver) if the card has failed, or the port is no longer ACTIVE.
    pub fn answer_lookup(&self, qpn: Qpn, qkey: u32, timeout: Duration) -> Result<Option<PathRecord>> {
        let ConnectionManager { service, port, .. } = &self.manager;
        let answer = |(mad, request): (Mad, Message)| {
            service.with(|_, context| {
                context.send(mad.reply(request.reply(status::SUCCESS, qpn.get(), qkey, &[])))
            });
            PathRecord::back(port, &mad)
        };
        service
            .wait(timeout, |table| table.lookups.backlogs.get_mut(&self.service)?.pop_front())?
            .map(answer)
            .transpose()
    }
}
