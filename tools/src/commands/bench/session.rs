//! One end of a test, from the greeting to the last barrier, in the order of perftest's programs.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mlx4_fabric::sa::SubnetAdmin;
use mlx4_vfio::{Device, Mtu, ProtectionDomain, QpAttributes, Qpn, Srqn};

use super::bandwidth::{self, Tally};
use super::buffers::{Layout, Memory, remote_access};
use super::crew::{Crew, GRACE};
use super::exchange::{Cycle, Exchange, Record, terms};
use super::flags::{Args, Connection};
use super::lane::Lane;
use super::latency::{self, Samples};
use super::multicast::Groups;
use super::plan::{Plan, Side, Verb};
use super::sheet::{Flight, Sheet};
use super::statistics::Rates;
use crate::card::link::Link;
use crate::failure::{HungUp, Silence};
use crate::peer::{Peer, Sign};
use crate::terminal::check_interrupt;

/// How long a silence ends the wait for unreliable messages, once the peer has moved on, and in any case.
const STRAGGLERS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(10)];

/// The port, as a test uses it.
pub(super) struct Way<'a> {
    pub(super) link: &'a Link,
    /// The largest that this end will take.
    pub(super) mtu: Mtu,
    /// For a multicast test on a fabric with a manager.
    pub(super) admin: Option<SubnetAdmin>,
}

pub(super) struct Session<'a> {
    args: &'a Args,
    plan: &'a Plan,
    crew: &'a Crew<'a>,
    exchange: Exchange<'a>,
    lanes: Vec<Lane<'a>>,
    groups: Groups<'a>,
    /// In perftest's order: with pairs, all initiators and then all targets.
    ours: Vec<Record>,
    theirs: Vec<Record>,
}

/// Runs the whole test. Only one end of a loopback has a `sheet`.
pub(super) fn run(
    args: &Args,
    mut plan: Plan,
    (crew, way): (&Crew<'_>, &Way<'_>),
    (peer, side): (&mut Peer, Side),
    mut sheet: Option<&mut Sheet<'_>>,
) -> Result<()> {
    let mut exchange = Exchange::new(peer, side);
    exchange.greet(&terms(&plan, way.link, args.style.gbits))?;
    ensure!(
        exchange.is_ours || !plan.verify,
        "--verify needs mlx4ctl at both ends, since perftest sends no known payload"
    );
    let cycle = exchange.cycle()?;
    let mtu = exchange.mtu(way.mtu)?;
    let is_cut = plan.fit(mtu)?;

    let ((lanes, ours, theirs), groups) = (Default::default(), Groups::new(way.admin.as_ref()));
    let mut session = Session { args, plan: &plan, crew, exchange, lanes, groups, ours, theirs };
    let mtu = session.connect(way.link, cycle, mtu)?;
    if let Some(sheet) = &mut sheet {
        sheet.begin(&plan, (mtu, is_cut), crew, [&session.ours, &session.theirs])?;
    }
    let mut report = |size, flight| sheet.as_mut().map_or(Ok(()), |sheet| sheet.add(&plan, size, flight));
    // The last size counts only if the peer stays to the end.
    let mut last = None;
    let mut report_or_hold = |size, flight| {
        if size != plan.largest() || plan.is_endless {
            return report(size, flight);
        }
        last = Some(flight);
        Ok(())
    };
    let outcome = if plan.is_latency {
        session.latency(&mut report_or_hold)
    } else if plan.is_endless {
        session.endless(&mut report_or_hold)
    } else {
        session.bandwidth(&mut report_or_hold)
    };
    let outcome = match session.exchange.peer.explain(outcome) {
        // Ctrl-C is how an endless run ends, and its server learns of that as the client leaves.
        Err(error)
            if plan.is_endless
                && (check_interrupt().is_err() || side == Side::Server && error.is::<HungUp>()) =>
        {
            Ok(())
        }
        outcome => outcome,
    };
    crate::files::dump::witness(outcome)?;
    last.map_or(Ok(()), |flight| report(plan.largest(), flight))
}

type Report<'a> = dyn FnMut(u32, Flight) -> Result<()> + 'a;

impl<'a> Session<'a> {
    fn device(&self) -> &'a Device {
        self.crew.device
    }

    /// Gives the MTU in use.
    fn connect(&mut self, link: &Link, cycle: Cycle, mtu: Mtu) -> Result<Mtu> {
        let (device, plan, flags) = (self.device(), self.plan, &self.args.path);
        let pd = device.protection_domain()?;
        let domain = (plan.connection == Connection::Xrc).then(|| device.xrc_domain()).transpose()?;
        let mut memories = Memory::for_all(&pd, plan, &Layout::new(plan, cycle))?.into_iter();
        for thread in 0..plan.threads {
            let count = (plan.qps + plan.threads - 1 - thread) / plan.threads;
            self.lanes.push(Lane::new(
                device,
                (&pd, domain.as_ref()),
                plan,
                self.exchange.side,
                cycle,
                memories.by_ref().take(count as usize).collect(),
            )?);
        }

        let mut path = link.attributes().mtu(mtu).service_level(flags.sl).pkey_index(flags.pkey_index);
        path =
            path.ack_timeout(flags.qp_timeout).retries(flags.retry_count).remote_access(remote_access(plan));
        let servers = plan.by_cm.then(|| self.connect_by_cm(&pd, &mut path)).transpose()?;

        let (gid, halves) = (link.gid(), 1 + usize::from(plan.has_qp_pairs()));
        for nth in 0..halves {
            for Lane { channels, srq, layout, .. } in &mut self.lanes {
                let srqn =
                    srq.as_ref().filter(|_| domain.is_some()).map_or(Srqn::new(0)?, |srq| srq.number());
                for channel in channels {
                    let ((qpn, psn), buffer) = (channel.identify(nth), layout.exposed(&channel.memory, plan));
                    self.ours.push(Record { lid: link.lid, reads: plan.reads, qpn, psn, buffer, gid, srqn });
                }
            }
        }
        let group = plan.group_of(self.exchange.side);
        if let Some(group) = group {
            self.ours[0] = Record {
                lid: self.groups.join(group)?,
                qpn: Qpn::MULTICAST,
                gid: Some(group),
                ..self.ours[0]
            };
        }
        if plan.is_latency && plan.verb != Verb::Send {
            self.exchange.records(&self.ours[..1])?;
        }
        self.theirs = self.exchange.records(&self.ours)?;
        let their_group = self.theirs[0].gid.filter(|gid| gid.is_multicast());
        ensure!(
            their_group.is_some() == (plan.group.is_some() && plan.requests(self.exchange.side)),
            "only one end has --mcg"
        );
        if let Some(group) = their_group {
            self.groups.join(group)?;
            // Switches learn of a member a little after it has been admitted.
            device.sleep(Duration::from_millis(50));
        } else if !self.args.loopback && !plan.by_cm {
            link.check_peer(self.theirs[0].lid, self.theirs[0].gid)?;
        }

        if let Some(servers) = servers {
            self.finish_by_cm(&path, servers)?;
        } else {
            let route = |gid| link.route_to(gid).hop_limit(flags.hop_limit).traffic_class(flags.tclass);
            path.global_route = self.theirs[0].gid.map(route);
            self.connect_channels(&pd, path, halves)?;
        }
        group.map_or(Ok(()), |group| self.lanes[0].channels[0].attach(group))?;
        self.lanes.iter_mut().try_for_each(Lane::fill)?;

        if plan.verb == Verb::Send {
            self.barrier()?;
        }
        self.exchange.repeat(&self.ours, &self.theirs)?;
        if plan.verb != Verb::Send {
            self.barrier()?;
        }
        Ok(path.mtu)
    }

    /// Gives for each channel the server's datagram QP, if this end has been told of one. The MTU becomes the path's.
    fn connect_by_cm(&mut self, pd: &ProtectionDomain, path: &mut QpAttributes) -> Result<Vec<Option<Qpn>>> {
        let (plan, mut servers) = (self.plan, Vec::new());
        let wishes = path.reads_served(plan.reads).reads_outstanding(plan.reads);
        self.exchange.meet_in_cm()?;
        let switchboard = self.exchange.peer.switchboard()?;
        switchboard.set_type_of_service(self.args.tos.unwrap_or(0));
        for Lane { channels, cq, .. } in &mut self.lanes {
            for channel in channels {
                let (found, server) = channel.connect_by_cm(switchboard, pd, &wishes)?;
                path.mtu = if plan.connection == Connection::Ud { path.mtu } else { found.mtu };
                server.iter().try_for_each(|_| channel.start_datagrams(&wishes))?;
                if let Some(server) = server.filter(|_| plan.is_latency || plan.bidirectional) {
                    channel.greet(server)?;
                    cq.wait(self.crew.timeout)?.context("the first datagram has not left")?.status()?;
                }
                servers.push(server);
            }
        }
        self.exchange.meet_in_cm().map(|()| servers)
    }

    /// A server's datagram QPs start only now, so that the client's greetings take no receive.
    fn finish_by_cm(&mut self, path: &QpAttributes, servers: Vec<Option<Qpn>>) -> Result<()> {
        let channels = self.lanes.iter_mut().flat_map(|lane| &mut lane.channels);
        for ((channel, theirs), server) in channels.zip(&self.theirs).zip(servers) {
            channel.set_peer(Record { qpn: server.unwrap_or(theirs.qpn), ..*theirs });
            if server.is_none() {
                channel.start_datagrams(path)?;
            }
        }
        Ok(())
    }

    /// Pairs connect crosswise: each initiator to the peer's target.
    fn connect_channels(&mut self, pd: &ProtectionDomain, path: QpAttributes, halves: usize) -> Result<()> {
        let count = self.plan.qps as usize;
        for (index, channel) in self.lanes.iter_mut().flat_map(|lane| &mut lane.channels).enumerate() {
            for nth in 0..halves {
                let records =
                    [&self.ours[nth * count + index], &self.theirs[(halves - 1 - nth) * count + index]];
                channel.connect(nth, pd, path, records)?;
            }
        }
        Ok(())
    }

    fn barrier(&mut self) -> Result<()> {
        self.exchange.repeat(&self.ours[..1], &self.theirs)
    }

    /// An end that only serves sees nothing of the test. It waits for as long as its QPs take packets.
    fn await_client(&mut self) -> Result<()> {
        let (mut psns, mut since) = (Vec::new(), Instant::now());
        while self.exchange.peer.sign(Duration::from_millis(100)) == Sign::Silent {
            check_interrupt()?;
            self.device().check_health()?;
            if since.elapsed() >= self.crew.timeout {
                let channels = self.lanes.iter_mut().flat_map(|lane| &mut lane.channels);
                let now: Vec<_> = channels.map(|channel| channel.next_psn()).collect::<Result<_>>()?;
                ensure!(
                    now != psns,
                    Silence(format!("the client has sent nothing for {:?}", self.crew.timeout))
                );
                (psns, since) = (now, Instant::now());
            }
        }
        Ok(())
    }

    fn latency(&mut self, report: &mut Report<'_>) -> Result<()> {
        let plan = self.plan;
        if !plan.requests(self.exchange.side) {
            self.await_client()?;
            return self.barrier();
        }
        for &size in &plan.sizes {
            self.lanes[0].begin(size);
            if plan.verb == Verb::Send {
                self.barrier()?;
            }
            let ends_unannounced = plan.verb == Verb::Write && size == plan.largest();
            let samples = self.crew.run(
                &mut self.lanes,
                self.exchange.peer,
                ends_unannounced,
                |_| Samples::new(plan),
                latency::run,
            )?;
            samples.into_iter().try_for_each(|samples| report(size, Flight::Latency(samples)))?;
        }
        if plan.verb != Verb::Write {
            return self.barrier();
        }
        self.exchange.linger(GRACE);
        Ok(())
    }

    fn bandwidth(&mut self, report: &mut Report<'_>) -> Result<()> {
        let (plan, side) = (self.plan, self.exchange.side);
        let (is_send, is_timed) = (plan.verb == Verb::Send, plan.length.count().is_none());
        // The server of a one-way RDMA test hears only of the last size.
        let is_one_sided = !is_send && !plan.bidirectional;
        let mut last = Rates::default();
        for &size in &plan.sizes {
            self.lanes.iter_mut().for_each(|lane| lane.begin(size));
            if !is_one_sided {
                self.barrier()?;
            }
            let tally = if is_send || plan.requests(side) { Some(self.stream()?) } else { None };
            if plan.verify && plan.verb == Verb::Write {
                self.check_writes(size)?;
            }
            let Some(tally) = tally else { continue };
            last = tally.rates(plan, self.crew.clock, size, self.args.style.unit().bytes_a_second());
            if plan.bidirectional && !is_send && plan.is_sweep {
                self.barrier()?;
            }
            // In a run for a time, each end of a send test has counted both ways itself.
            let is_half = plan.bidirectional && !(is_send && is_timed);
            let rates = if is_half { last.plus(self.their_rates(size, &last)?) } else { last };
            report(size, Flight::Bandwidth(rates, Some(tally)))?;
            if is_send && plan.is_sweep {
                self.barrier()?;
            }
        }
        if is_one_sided && side == Side::Server {
            self.await_client()?;
            self.barrier()?;
            report(plan.largest(), Flight::Bandwidth(self.their_rates(plan.largest(), &last)?, None))?;
        } else if is_one_sided {
            self.barrier()?;
            // The server has measured nothing, and perftest's sends whatever its stack holds.
            self.exchange.results(plan.largest(), &last)?;
        }
        self.barrier()
    }

    /// The queues stay full from one period to the next, and the ends exchange nothing more.
    fn endless(&mut self, report: &mut Report<'_>) -> Result<()> {
        let (plan, size) = (self.plan, self.plan.largest());
        self.lanes.iter_mut().for_each(|lane| lane.begin(size));
        if plan.verb == Verb::Send {
            self.barrier()?;
        } else if !plan.requests(self.exchange.side) {
            return self.await_client();
        }
        loop {
            let tally = self.stream()?;
            let rates = tally.rates(plan, self.crew.clock, size, self.args.style.unit().bytes_a_second());
            // perftest takes the other direction to be as fast.
            report(
                size,
                Flight::Bandwidth(if plan.bidirectional { rates.plus(rates) } else { rates }, Some(tally)),
            )?;
        }
    }

    fn stream(&mut self) -> Result<Tally> {
        let crew = self.crew;
        let [short, long] = STRAGGLERS.map(|time| crew.clock.ticks(time));
        let give_up = |silence| silence > long || silence > short && crew.peer_is_ahead.load(Relaxed);
        let tallies = crew.run(
            &mut self.lanes,
            self.exchange.peer,
            false,
            |lane| Ok(Tally::new(lane)),
            |lane, watch, tally| bandwidth::run(lane, watch, tally, give_up),
        )?;
        let tally = Tally::merge(tallies);
        ensure!(
            tally.lost < self.plan.messages().unwrap_or(1),
            "every message was lost; do both ends have the same flags?"
        );
        Ok(tally)
    }

    fn their_rates(&mut self, size: u32, ours: &Rates) -> Result<Rates> {
        let (their_size, theirs) = self.exchange.results(size, ours)?;
        ensure!(
            their_size == u64::from(size) && theirs.is_sane(),
            "the peer's results are not of {size} bytes; do both ends have the same flags?"
        );
        Ok(theirs)
    }

    /// Both ends are ours, so they can take two steps that perftest lacks.
    fn check_writes(&mut self, size: u32) -> Result<()> {
        if !self.plan.requests(self.exchange.side) {
            self.await_client()?;
        }
        self.barrier()?;
        if self.plan.is_lossy() {
            // An unreliable write completes when it has left.
            self.device().sleep(Duration::from_millis(50));
        }
        if self.plan.responds(self.exchange.side) {
            self.lanes.iter_mut().try_for_each(|lane| lane.check_writes(size))?;
        }
        self.barrier()
    }
}
