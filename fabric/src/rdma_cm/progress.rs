//! Turning what comes from the wire, and the passing of time, into events.

use std::net::SocketAddr;
use std::time::Duration;

use mlx4_vfio::{Mad, Qpn};
use rustix::io::Errno;
use zerocopy::FromZeros;

use super::abi::{self, AhAttr, ConnParam, Event, UdParam, event, qp_type};
use super::core::{Core, Member, Waiting};
use super::id::{Id, Stage, Told};
use super::network::{Network, errno};
use crate::channel::{Outcome, require};
use crate::cm::exchange::{Exchange, Failure, Phase, time};
use crate::cm::message::{Offer, RESPONSE_TIME, reason};
use crate::cm::{IpHeader, PortSpace, Transport, sidr};
use crate::sa::PathRecord;
use crate::service::{Context, Protocol};

fn conn_param(data: &[u8]) -> ConnParam {
    let (private_data, private_data_len) = abi::private_data(data);
    ConnParam { private_data, private_data_len, ..ConnParam::new_zeroed() }
}

/// The counts of reads are turned round, so that they are ours to match.
fn offered(theirs: &Offer, data: &[u8]) -> ConnParam {
    ConnParam {
        qp_num: theirs.qpn.get(),
        srq: theirs.has_srq.into(),
        responder_resources: theirs.reads_outstanding,
        initiator_depth: theirs.reads_served,
        flow_control: theirs.has_flow_control.into(),
        rnr_retry_count: theirs.rnr_retries,
        ..conn_param(data)
    }
}

fn ud_param(data: &[u8]) -> UdParam {
    let (private_data, private_data_len) = abi::private_data(data);
    UdParam { private_data, private_data_len, ..UdParam::new_zeroed() }
}

/// The next thing to tell of a connection.
fn news(exchange: &Exchange, told: Told) -> Option<(Option<Told>, Event)> {
    Some(match (&exchange.failure, &exchange.theirs, exchange.phase) {
        (Some(Failure::Silence), ..) => (None, Event::failed(event::UNREACHABLE, Errno::TIMEDOUT)),
        (Some(Failure::Rejected(reason, data)), ..) => {
            (None, Event { status: (*reason).into(), ..Event::new(event::REJECTED) }.with(conn_param(data)))
        }
        (_, Some(theirs), Phase::Deciding) if exchange.is_active && told < Told::Response => (
            Some(Told::Response),
            Event::new(event::CONNECT_RESPONSE).with(offered(theirs, &theirs.private_data)),
        ),
        _ if !exchange.was_established => return None,
        _ if told < Told::Established => (Some(Told::Established), Event::new(event::ESTABLISHED)),
        (.., Phase::TimeWait | Phase::Closed) if told < Told::Disconnected => {
            (Some(Told::Disconnected), Event::new(event::DISCONNECTED))
        }
        (.., Phase::Closed) => (None, Event::new(event::TIMEWAIT_EXIT)),
        _ => return None,
    })
}

/// What is due for an id that waits for an address, a path or a SIDR reply.
fn advance(id: &mut Id, network: &Network, context: &mut Context) -> Option<Event> {
    let (stage, event) = match &mut id.stage {
        Stage::FindingAddress { deadline } => match network.find(id.source?.ip(), id.destination?.ip()) {
            Ok(None) if context.now < *deadline => return None,
            Ok(None) => (Stage::Bound, Event::failed(event::ADDR_ERROR, Errno::TIMEDOUT)),
            Err(errno) => (Stage::Bound, Event::failed(event::ADDR_ERROR, errno)),
            Ok(peer) => {
                (id.peer, id.names_card) = (peer, true);
                (Stage::HasAddress, Event::new(event::ADDR_RESOLVED))
            }
        },
        Stage::FindingRoute(query) => match query.wait(Duration::ZERO).transpose()? {
            Err(error) => (Stage::HasAddress, Event::failed(event::ROUTE_ERROR, errno(error))),
            Ok(path) => {
                id.path = Some(path);
                (Stage::HasRoute, Event::new(event::ROUTE_RESOLVED))
            }
        },
        Stage::Asking { due, .. } if context.now < *due => return None,
        Stage::Asking { repetitions: 0, .. } => {
            (Stage::Over, Event::failed(event::UNREACHABLE, Errno::TIMEDOUT))
        }
        Stage::Asking { request, due, repetitions, .. } => {
            context.send(Mad::clone(request));
            (*due, *repetitions) = (context.now + time(RESPONSE_TIME), *repetitions - 1);
            return None;
        }
        _ => return None,
    };
    id.stage = stage;
    Some(event)
}

impl Core {
    /// Makes an id for a request, and tells the listener that has room for it. `fill` gets what the program sent.
    fn admit(
        &mut self,
        (service, qp_type, path): (u64, u8, PathRecord),
        private_data: &[u8],
        stage: Stage,
        fill: impl FnOnce(Event, &[u8]) -> Event,
    ) -> Outcome {
        let (IpHeader { source, destination }, data) = IpHeader::parse(private_data).ok_or(Errno::NOENT)?;
        // A listener on loopback is not for other hosts.
        require(
            self.network.has(destination) || destination.is_loopback() && self.network.is_here(&path),
            Errno::NOENT,
        )?;
        let takes = |id: &Id| {
            let has = |own: SocketAddr| {
                let is_of_its_family = !id.has_one_family || own.is_ipv4() == destination.is_ipv4();
                own.ip() == destination || own.ip().is_unspecified() && is_of_its_family
            };
            matches!(id.stage, Stage::Listening { .. })
                && [qp_type, qp_type::ANY].contains(&id.qp_type)
                && id.source.is_some_and(has)
        };
        let (owner, listener) = self.holders(service).find(|(_, id)| takes(id)).ok_or(Errno::NOENT)?;
        let (channel, uid) = (listener.channel, listener.uid);
        require(matches!(listener.stage, Stage::Listening { room: 1.. }), Errno::NOMEM)?;
        let id = self.add(Id {
            stage,
            source: Some((destination, service as u16).into()),
            destination: Some(source),
            names_card: true,
            peer: Some(path.destination),
            path: Some(path),
            ack_timeout: listener.ack_timeout,
            ..Id::new(channel, 0, listener.space, qp_type)
        })?;
        if let Stage::Listening { room } = &mut self.id(owner)?.stage {
            *room -= 1;
        }
        let event = fill(Event { uid, id, ..Event::new(event::CONNECT_REQUEST) }, data);
        self.events.entry(channel).or_default().push_back(Waiting { owner, group: None, event });
        Ok(())
    }

    fn admit_connection(&mut self, number: u32) {
        let Some(Exchange { terms, theirs: Some(theirs), .. }) = self.table.exchanges.get(&number) else {
            return;
        };
        let (terms, theirs) = (*terms, theirs.clone());
        let qp_type = if theirs.transport == Transport::Rc { qp_type::RC } else { qp_type::XRC_RECV };
        let fill = |event: Event, data: &[u8]| {
            event.with(ConnParam { retry_count: terms.retries, ..offered(&theirs, data) })
        };
        let stage = Stage::Connection(number, Told::Nothing);
        if let Err(errno) =
            self.admit((terms.service, qp_type, terms.path), &theirs.private_data, stage, fill)
        {
            let reason = if errno == Errno::NOENT { reason::UNKNOWN_SERVICE } else { reason::NO_RESOURCES };
            self.table
                .exchanges
                .entry(number)
                .and_modify(|exchange| exchange.end(&mut self.context, reason, &[]));
            self.table.release(&mut self.context, number);
        }
    }

    fn admit_lookup(&mut self, mad: &Mad, request: &sidr::Message) {
        let is_repeated = |id: &Id| matches!(&id.stage, Stage::Asked(old, same) if same.id == request.id && old.has_peer_of(mad));
        if self.ids.values().any(is_repeated) {
            return;
        }
        let outcome = PathRecord::back(&self.network.port, mad).map_err(errno).and_then(|path| {
            let stage = Stage::Asked(mad.clone().into(), request.clone());
            self.admit((request.service, qp_type::UD, path), &request.private_data, stage, |event, data| {
                event.with(ud_param(data))
            })
        });
        if let Err(errno) = outcome {
            let status =
                if errno == Errno::NOENT { sidr::status::UNSUPPORTED } else { sidr::status::REJECTED };
            self.context.send(mad.reply(request.reply(status, 0, 0, &[])));
        }
    }

    fn receive_lookup(&mut self, mad: &Mad, message: &sidr::Message) {
        let sidr::Body::Reply { status, qpn, qkey } = message.body else {
            return self.admit_lookup(mad, message);
        };
        let has_asked = |id: &Id| matches!(&id.stage, Stage::Asking { request, id, .. } if *id == message.id && request.has_peer_of(mad));
        let Some((&number, id)) = self.ids.iter_mut().find(|(_, id)| has_asked(id)) else { return };
        id.stage = Stage::Over;
        let param = ud_param(&message.private_data);
        let event = match id.path.ok_or(Errno::INVAL).and_then(|path| self.network.ah_attr(&path)) {
            Ok(ah_attr) if status == sidr::status::SUCCESS => {
                Event::new(event::ESTABLISHED).with(UdParam { qp_num: qpn, qkey, ah_attr, ..param })
            }
            Ok(_) => Event { status: status.into(), ..Event::new(event::UNREACHABLE) }.with(param),
            Err(errno) => Event::failed(event::UNREACHABLE, errno),
        };
        self.raise(number, event);
    }

    pub(super) fn receive(&mut self, mad: &Mad) {
        if let Some(message) = sidr::Message::parse(&mad.bytes) {
            return self.receive_lookup(mad, &message);
        }
        self.table.receive(&mut self.context, mad);
        let requests: Vec<_> =
            self.table.backlogs.values_mut().flat_map(|backlog| backlog.drain(..)).collect();
        requests.into_iter().for_each(|request| self.admit_connection(request));
    }

    /// Does what is due, and says whether an id waits for another thread, which does not wake this one.
    pub(super) fn tick(&mut self) -> bool {
        self.table.tick(&mut self.context);
        let (mut events, mut is_waiting) = (Vec::new(), false);
        for (&number, id) in &mut self.ids {
            events.extend(advance(id, &self.network, &mut self.context).map(|event| (number, event)));
            while let Stage::Connection(exchange, told) = id.stage
                && let Some((told, event)) =
                    self.table.exchanges.get(&exchange).and_then(|found| news(found, told))
            {
                events.push((number, event));
                id.stage = told.map_or(Stage::Over, |told| Stage::Connection(exchange, told));
                told.is_none().then(|| self.table.release(&mut self.context, exchange));
            }
            is_waiting |= matches!(id.stage, Stage::FindingAddress { .. } | Stage::FindingRoute(_));
        }
        events.into_iter().for_each(|(number, event)| self.raise(number, event));
        self.tell_of_groups();
        is_waiting
    }

    fn tell_of_groups(&mut self) {
        for (&number, group) in self.groups.iter_mut().filter(|(_, group)| !group.is_told) {
            let outcome = match &group.membership {
                Member::Ethernet(way) => Some(Ok((*way, PortSpace::QKEY))),
                Member::InfiniBand(membership) => membership.wait(Duration::ZERO).transpose().map(|found| {
                    let port = self.network.port.number();
                    found.map(|found| {
                        (
                            AhAttr::new(
                                port,
                                found.lid,
                                found.service_level,
                                found.rate,
                                Some(found.global_route()),
                            ),
                            found.qkey,
                        )
                    })
                }),
            };
            let Some((outcome, id)) = outcome.zip(self.ids.get(&group.id)) else { continue };
            let event = match outcome {
                Ok((ah_attr, qkey)) => Event::new(event::MULTICAST_JOIN).with(UdParam {
                    qp_num: Qpn::MULTICAST.get(),
                    qkey,
                    ah_attr,
                    ..ud_param(&[])
                }),
                Err(error) => Event::failed(event::MULTICAST_ERROR, errno(error)),
            };
            let event = Event { uid: group.uid, id: number, ..event };
            self.events.entry(id.channel).or_default().push_back(Waiting {
                owner: group.id,
                group: Some(number),
                event,
            });
            group.is_told = true;
        }
    }
}
