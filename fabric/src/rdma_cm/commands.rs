//! What each command does. None waits: what takes time ends in an event.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use mlx4_vfio::Qpn;
use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::abi::{self, ConnParam, Event, command::*, event, port_space, qp_type};
use super::core::{Core, Group, Member, free_number};
use super::id::{Id, Stage, Told};
use super::network::errno;
use crate::channel::{Outcome, read, require};
use crate::cm::exchange::{Exchange, Phase};
use crate::cm::message::{self, Offer, Terms, reason};
use crate::cm::{IpHeader, Transport, sidr};
use crate::ipoib::group_of;
use crate::sa::{DEFAULT_PKEY, Join, Membership};

/// Linux's default, and its limit.
const BACKLOG: u32 = 1024;

fn respond(response: impl IntoBytes + Immutable) -> Vec<u8> {
    response.as_bytes().into()
}

/// The same kind of address as `like`: IPv4's or IPv6's.
fn of_family(like: SocketAddr, ipv4: Ipv4Addr, ipv6: Ipv6Addr) -> IpAddr {
    if like.is_ipv4() { ipv4.into() } else { ipv6.into() }
}

impl Core {
    /// Gives the response, which most commands do not have. `from` is the other channel of a migration.
    pub(super) fn execute(&mut self, channel: u64, from: Option<u64>, bytes: &[u8]) -> Outcome<Vec<u8>> {
        let (abi::Header { command, .. }, body) =
            abi::Header::read_from_prefix(bytes).or(Err(Errno::INVAL))?;
        let on = |channel, id| {
            let found = self.ids.get(&id).ok_or(Errno::NOENT)?;
            require(Some(found.channel) == channel, Errno::INVAL).map(|()| id)
        };
        let own = |id| on(Some(channel), id);
        let query = || read(body).and_then(|abi::Query { id, argument, .. }| Ok((own(id)?, argument)));
        if matches!(command, RESOLVE_IP | RESOLVE_ROUTE) {
            self.check_room(channel)?;
        }
        match command {
            CREATE_ID => return self.create(channel, read(body)?).map(respond),
            DESTROY_ID => return query().map(|(id, _)| respond(self.destroy(id))),
            QUERY_ROUTE => return query().and_then(|(id, _)| self.route(id)).map(respond),
            INIT_QP_ATTR => return query().and_then(|(id, state)| self.qp_attr(id, state)).map(respond),
            GET_EVENT => return self.take_event(channel).map(respond),
            MIGRATE_ID => return self.migrate(on(from, read::<abi::Query>(body)?.id)?, channel).map(respond),
            JOIN_IP_MCAST => {
                let abi::JoinIp { uid, address, id, .. } = read(body)?;
                return self.join(own(id)?, uid, address.read()?.ok_or(Errno::INVAL)?.ip()).map(respond);
            }
            LEAVE_MCAST => {
                let group = read::<abi::Query>(body)?.id;
                own(self.groups.get(&group).ok_or(Errno::NOENT)?.id)?;
                self.withdraw(channel, |waiting| waiting.group == Some(group));
                return self
                    .groups
                    .remove(&group)
                    .map(|group| respond(group.events_reported))
                    .ok_or(Errno::NOENT);
            }
            BIND_IP => {
                let abi::BindIp { address, id, .. } = read(body)?;
                self.bind(own(id)?, address.read()?.ok_or(Errno::INVAL)?)
            }
            RESOLVE_IP => read(body)
                .and_then(|request: abi::ResolveIp| Ok((own(request.id)?, request)))
                .and_then(|(id, request)| self.resolve_address(id, &request)),
            RESOLVE_ROUTE => self.resolve_route(own(read(body)?)?),
            LISTEN => {
                let abi::Order { id, argument } = read(body)?;
                self.listen(own(id)?, argument)
            }
            CONNECT => {
                let abi::Connect { param, id, .. } = read(body)?;
                self.connect(own(id)?, &param)
            }
            ACCEPT => {
                let abi::Accept { uid, param, id, .. } = read(body)?;
                self.accept(own(id)?, uid, &param)
            }
            REJECT => {
                let abi::Reject { id, private_data, private_data_len, reason, .. } = read(body)?;
                self.reject(own(id)?, reason, &private_data[..private_data_len.into()])
            }
            DISCONNECT => self.disconnect(own(read(body)?)?),
            NOTIFY => {
                const COMM_EST: u32 = 4;
                let abi::Order { id, argument } = read(body)?;
                let id = require(argument == COMM_EST, Errno::INVAL).and(own(id))?;
                self.exchange(id).and_then(|exchange| require(exchange.establish(), Errno::ISCONN))
            }
            SET_OPTION => {
                let option: abi::SetOption = read(body)?;
                self.set_option(own(option.id)?, &option)
            }
            // librdmacm tries BIND with AF_IB first, and after this keeps to the commands for IP.
            _ => Err(Errno::NOSYS),
        }
        .map(|()| Vec::new())
    }

    fn create(
        &mut self,
        channel: u64,
        abi::CreateId { uid, space, qp_type, .. }: abi::CreateId,
    ) -> Outcome<u32> {
        let qp_type = match space {
            port_space::TCP => qp_type::RC,
            port_space::UDP | port_space::IPOIB => qp_type::UD,
            port_space::IB => qp_type,
            _ => return Err(Errno::INVAL),
        };
        self.add(Id::new(channel, uid, space, qp_type))
    }

    /// Its waiting events go with it, and so do the ids of the requests among them.
    fn migrate(&mut self, number: u32, channel: u64) -> Outcome<u32> {
        let old = std::mem::replace(&mut self.id(number)?.channel, channel);
        for waiting in self.withdraw(old, |waiting| waiting.owner == number) {
            if waiting.event.kind == event::CONNECT_REQUEST {
                self.id(waiting.event.id).into_iter().for_each(|new| new.channel = channel);
            }
            self.events.entry(channel).or_default().push_back(waiting);
        }
        Ok(self.id(number)?.events_reported)
    }

    fn set_option(&mut self, number: u32, option: &abi::SetOption) -> Outcome {
        const OF_THE_ID: u32 = 0;
        const TOS: u32 = 0;
        const REUSEADDR: u32 = 1;
        const AFONLY: u32 = 2;
        const ACK_TIMEOUT: u32 = 3;
        let (id, is_on) = (self.id(number)?, option.value != [0; _]);
        match (option.level, option.name, option.len, &id.stage) {
            (OF_THE_ID, TOS, 1, _) => id.type_of_service = option.value[0],
            (OF_THE_ID, REUSEADDR, 4, Stage::Listening { .. }) => return Err(Errno::INVAL),
            (OF_THE_ID, REUSEADDR, 4, _) => id.reuses_address = is_on,
            (OF_THE_ID, AFONLY, 4, Stage::Idle | Stage::Bound) => id.has_one_family = is_on,
            (OF_THE_ID, ACK_TIMEOUT, 1, _) => id.ack_timeout = Some(option.value[0]),
            (OF_THE_ID, TOS..=ACK_TIMEOUT, ..) => return Err(Errno::INVAL),
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    fn route(&self, number: u32) -> Outcome<abi::Route> {
        let (id, network) = (self.ids.get(&number).ok_or(Errno::NOENT)?, &self.network);
        let mut route = abi::Route {
            source: id.source.into(),
            destination: id.destination.into(),
            ..abi::Route::new_zeroed()
        };
        if id.names_card {
            (route.node_guid, route.port_num) = (network.guid.into(), network.port.number());
            let [first, _] = &mut route.paths;
            (first.sgid, first.pkey) =
                (network.gid_of(id.source.ok_or(Errno::INVAL)?.ip())?.0, DEFAULT_PKEY.into());
            first.dgid = id.peer.map_or([0; _], |peer| peer.0);
            id.path.iter().for_each(|path| (*first, route.num_paths) = (path.into(), 1));
        }
        Ok(route)
    }

    fn listen(&mut self, number: u32, backlog: u32) -> Outcome {
        if matches!(self.id(number)?.stage, Stage::Idle) {
            self.bind(number, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let id = self.id(number)?;
        let source = id.source.filter(|_| matches!(id.stage, Stage::Bound)).ok_or(Errno::INVAL)?;
        let service = id.service(source);
        self.check_port(number, source, false)?;
        self.network.class.claim_service(service, true).or(Err(Errno::ADDRINUSE))?;
        self.table.backlogs.entry(service).or_default();
        let (id, room) = (self.id(number)?, if (1..BACKLOG).contains(&backlog) { backlog } else { BACKLOG });
        (id.stage, id.reuses_address) = (Stage::Listening { room }, false);
        Ok(())
    }

    fn resolve_address(&mut self, number: u32, request: &abi::ResolveIp) -> Outcome {
        let mut destination = request.destination.read()?.ok_or(Errno::INVAL)?;
        if destination.ip().is_unspecified() {
            destination.set_ip(of_family(destination, Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST));
        }
        if matches!(self.id(number)?.stage, Stage::Idle) {
            let any = of_family(destination, Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED);
            self.bind(number, request.source.read()?.unwrap_or((any, 0).into()))?;
        }
        let (now, ours) = (self.context.now, self.network.source_for(destination.ip()));
        let id = self.id(number)?;
        let source = id.source.as_mut().filter(|source| source.is_ipv4() == destination.is_ipv4());
        let source = source.filter(|_| matches!(id.stage, Stage::Bound)).ok_or(Errno::INVAL)?;
        let ours = ours.ok_or(Errno::NETUNREACH)?;
        if source.ip().is_unspecified() {
            source.set_ip(ours);
        }
        // The first question may be lost while the port joins a group.
        let deadline = now + Duration::from_millis(request.timeout_ms.clamp(1000, 60_000).into());
        (id.stage, id.destination) = (Stage::FindingAddress { deadline }, Some(destination));
        Ok(())
    }

    fn resolve_route(&mut self, number: u32) -> Outcome {
        let (id, network) = (self.ids.get_mut(&number).ok_or(Errno::NOENT)?, &self.network);
        let peer = id.peer.filter(|_| matches!(id.stage, Stage::HasAddress)).ok_or(Errno::INVAL)?;
        if let Some(mut path) = network.direct_path(id.source.ok_or(Errno::INVAL)?.ip(), peer)? {
            // On InfiniBand only an administrator with a QoS policy would act on it.
            path.traffic_class = if network.is_ethernet() { id.type_of_service } else { 0 };
            (id.path, id.stage) = (Some(path), Stage::HasRoute);
            self.raise(number, Event::new(event::ROUTE_RESOLVED));
        } else {
            id.stage = Stage::FindingRoute(network.admin()?.start_path(peer, DEFAULT_PKEY).map_err(errno)?);
        }
        Ok(())
    }

    fn exchange(&mut self, number: u32) -> Outcome<&mut Exchange> {
        match self.id(number)?.stage {
            Stage::Connection(exchange, _) => self.table.exchanges.get_mut(&exchange).ok_or(Errno::INVAL),
            _ => Err(Errno::INVAL),
        }
    }

    fn offer(&self, id: &Id, param: &ConnParam, private_data: Vec<u8>) -> Outcome<Offer> {
        let transport = match id.qp_type {
            qp_type::RC => Transport::Rc,
            qp_type::XRC_SEND | qp_type::XRC_RECV => Transport::Xrc,
            _ => return Err(Errno::OPNOTSUPP),
        };
        Ok(Offer {
            transport,
            guid: self.network.guid,
            qpn: Qpn::new(param.qp_num).or(Err(Errno::INVAL))?,
            psn: id.psn,
            reads_served: param.responder_resources,
            reads_outstanding: param.initiator_depth,
            rnr_retries: param.rnr_retry_count.min(7),
            has_srq: param.srq != 0,
            has_flow_control: param.flow_control != 0,
            private_data,
        })
    }

    fn connect(&mut self, number: u32, param: &ConnParam) -> Outcome {
        let id = self.ids.get(&number).ok_or(Errno::NOENT)?;
        let (Stage::HasRoute, Some(source), Some(destination), Some(path)) =
            (&id.stage, id.source, id.destination, id.path)
        else {
            return Err(Errno::INVAL);
        };
        let private_data = IpHeader { source, destination: destination.ip() }.encode(param.data());
        let most = if id.is_datagram() { sidr::REQUEST_DATA } else { message::REQUEST_DATA };
        require(param.valid != 0 && private_data.len() <= most, Errno::INVAL)?;
        let (service, peer, now) = (
            id.service(destination),
            path.datagram(&self.network.port, message::CLASS).map_err(errno)?,
            self.context.now,
        );
        self.id(number)?.stage = if id.is_datagram() {
            let message = sidr::Message::request(service, path.pkey, private_data);
            Stage::Asking {
                request: peer.reply(message.encode()).into(),
                id: message.id,
                due: now,
                repetitions: message::REPETITIONS + 1,
            }
        } else {
            let (terms, offer) =
                (Terms::new(service, path, param.retry_count), self.offer(id, param, private_data)?);
            Stage::Connection(self.table.request(now, terms, offer, peer).map_err(errno)?, Told::Nothing)
        };
        Ok(())
    }

    /// With no parameters, it is the active end that accepts the reply.
    fn accept(&mut self, number: u32, uid: u64, param: &ConnParam) -> Outcome {
        let id = self.ids.get(&number).ok_or(Errno::NOENT)?;
        if let Stage::Asked(..) = id.stage {
            let qkey = if param.qkey == 0 { id.qkey(&self.network)? } else { param.qkey };
            return self.answer(number, sidr::status::SUCCESS, [param.qp_num, qkey], param.data());
        }
        let Stage::Connection(exchange, _) = id.stage else { return Err(Errno::INVAL) };
        let offer = (param.valid != 0).then(|| self.offer(id, param, param.data().into())).transpose()?;
        let offer = offer.map(|offer| (self.table.free_at(self.context.now, offer.qpn), offer));
        let found = self.table.exchanges.get_mut(&exchange).filter(|found| found.phase == Phase::Deciding);
        match (found, offer) {
            (Some(found), _) if found.is_active => {
                found.ready(&mut self.context);
                self.id(number)?.stage = Stage::Connection(exchange, Told::Established);
            }
            (Some(found), Some((at, offer))) if offer.private_data.len() <= message::REPLY_DATA => {
                found.reply(offer, at);
                self.id(number)?.uid = uid;
            }
            _ => return Err(Errno::INVAL),
        }
        Ok(())
    }

    fn answer(&mut self, number: u32, status: u8, [qpn, qkey]: [u32; 2], private_data: &[u8]) -> Outcome {
        require(private_data.len() <= sidr::REPLY_DATA, Errno::INVAL)?;
        if let Stage::Asked(mad, request) = std::mem::replace(&mut self.id(number)?.stage, Stage::Over) {
            self.context.send(mad.reply(request.reply(status, qpn, qkey, private_data)));
        }
        Ok(())
    }

    fn reject(&mut self, number: u32, why: u8, private_data: &[u8]) -> Outcome {
        let exchange = match self.id(number)?.stage {
            Stage::Asked(..) => return self.answer(number, sidr::status::REJECTED, [0; _], private_data),
            Stage::Connection(exchange, _) if private_data.len() <= message::REJECT_DATA => exchange,
            _ => return Err(Errno::INVAL),
        };
        let found = self.table.exchanges.get_mut(&exchange).filter(|found| found.phase < Phase::Established);
        let why = if why == 0 { reason::DECLINED } else { why.into() };
        found.map(|found| found.end(&mut self.context, why, private_data)).ok_or(Errno::INVAL)
    }

    /// The end that was disconnected calls it too, which is no mistake.
    fn disconnect(&mut self, number: u32) -> Outcome {
        let Stage::Connection(exchange, _) = self.id(number)?.stage else {
            return require(matches!(self.id(number)?.stage, Stage::Over), Errno::INVAL);
        };
        if let Some(found) =
            self.table.exchanges.get_mut(&exchange).filter(|found| found.phase == Phase::Established)
        {
            found.end(&mut self.context, reason::DECLINED, &[]);
        }
        Ok(())
    }

    fn join(&mut self, number: u32, uid: u64, address: IpAddr) -> Outcome<u32> {
        let (id, network) = (self.ids.get(&number).ok_or(Errno::NOENT)?, &self.network);
        require(id.is_datagram() && id.names_card && address.is_multicast(), Errno::INVAL)?;
        let membership = match id.source.filter(|_| network.is_ethernet()) {
            Some(source) => Member::Ethernet(network.ethernet_group(source.ip(), address)?),
            None => Member::InfiniBand(self.join_on_infiniband(id, address)?),
        };
        let group = free_number(&self.groups)?;
        self.groups.insert(group, Group { id: number, uid, membership, is_told: false, events_reported: 0 });
        Ok(group)
    }

    fn join_on_infiniband(&self, id: &Id, address: IpAddr) -> Outcome<Membership> {
        let network = &self.network;
        let (mut gid, broadcast) = (group_of(address, DEFAULT_PKEY), network.broadcast_group()?);
        if id.space == port_space::UDP {
            // The signature of rdma_cm's groups, in place of IPoIB's.
            gid.0[3] = 0x01;
        }
        // Only IPoIB's groups must have the broadcast group's MTU and rate. Asking for those would miss a group of Linux's.
        let join = match (Join::new(gid, DEFAULT_PKEY), id.space) {
            (join, port_space::IPOIB) => join.or_create_like(broadcast),
            (join, _) => join.or_create(id.qkey(network)?),
        };
        network.admin()?.start_join(join).map_err(errno)
    }
}
