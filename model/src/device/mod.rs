//! One card as the host meets it: config space, BARs, resets and faults.

mod command;
mod config;
mod ingress;
mod registers;
mod uar;

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use crate::bus::HostMemory;
use crate::hca::{Hca, Timer};
use crate::host::HostFaults;
use crate::layout::command::Stage;
use crate::layout::queue::event;
use crate::observer::{Event, Subject};
use crate::options::{Fault, Options};
use crate::port::{Port, State};
use crate::qp::Qps;
use crate::rules::{Checked, require};

/// How many QPs run before packets are delivered.
const QPS_PER_STEP: usize = 16;

pub(crate) struct Device {
    pub hca: Hca,
    pub qps: Qps,
    pub commands: command::CommandRegister,
    /// The UAR pages, if they are plain memory.
    pub doorbell_memory: Option<Arc<dyn HostMemory>>,
    /// The packets that it has sent.
    pub packets: u64,
    /// The bytes that have left its ports.
    pub link_bytes: u64,
    pub loss: u8,
    pub host: HostFaults,
    /// Faults that wait until the card is far enough up to suffer them.
    waiting: Vec<Fault>,
    config: config::Config,
    locks: registers::Locks,
    uars: uar::Latches,
    /// When the soft reset that is under way was asked for.
    resetting: Option<Duration>,
    /// Firmware has met a fatal error.
    dead: bool,
    /// It has left the bus.
    gone: bool,
}

impl Device {
    pub fn new(options: &Options, index: usize) -> Device {
        let hca = Hca::new(options, index);
        let identity = hca.figures.identity;
        let mut device = Device {
            config: config::Config::new(identity, options.flr.unwrap_or(identity.flr), hca.node.guid),
            hca,
            qps: Qps::default(),
            commands: command::CommandRegister::at_power_on(),
            doorbell_memory: None,
            packets: 0,
            link_bytes: 0,
            loss: 0,
            waiting: Vec::new(),
            locks: registers::Locks::default(),
            uars: uar::Latches::default(),
            resetting: None,
            dead: false,
            gone: false,
            host: HostFaults::default(),
        };
        for &fault in &options.faults {
            match fault {
                // A driver begins with a reset, which would undo these.
                Fault::Fatal | Fault::Flap(_) | Fault::RestartManager => device.waiting.push(fault),
                _ => device.inject(fault),
            }
        }
        device
    }

    /// Stops everything at once. A soft reset clears config space only when it ends.
    pub fn reset(&mut self, kind: &'static str) {
        self.hca.log.tell(Event::Reset { kind });
        self.hca.reset();
        self.qps = Qps::default();
        self.commands.reset();
        self.locks.reset(self.hca.now);
        self.uars = uar::Latches::default();
        self.dead = false;
        self.resetting = (kind == "soft").then_some(self.hca.now);
        if self.resetting.is_none() {
            self.config.reset();
        }
        let bus = &mut self.hca.bus;
        (bus.master, bus.msix_enabled, bus.intx_disabled) = (false, false, false);
    }

    pub fn set_time(&mut self, now: Duration) {
        self.hca.now = now;
        let takes = self.hca.figures.timing.reset_ends;
        if self.resetting.take_if(|start| now >= *start + takes).is_some() {
            self.config.reset();
        }
    }

    pub fn config_read(&self, offset: usize, into: &mut [u8]) {
        // For a while the card answers as if the reset had not begun.
        if self.resetting.is_some_and(|start| self.hca.now >= start + self.hca.figures.timing.reset_starts) {
            into.fill(0xff);
        } else {
            self.config.read(offset, into, self.hca.bus.intx);
        }
    }

    pub fn config_write(&mut self, offset: usize, from: &[u8]) {
        if self.resetting.is_some() {
            return;
        }
        if self.config.write(offset, from) {
            self.reset("function");
        }
        let (bus, config) = (&mut self.hca.bus, &self.config);
        let was_asserted = bus.asserts_intx();
        bus.master = config.is_bus_master();
        (bus.msix_enabled, bus.intx_disabled) = (config.enables_msix(), config.disables_intx());
        if !was_asserted {
            bus.signal_intx();
        }
    }

    pub fn bar_read(&mut self, bar: u8, offset: u64, into: &mut [u8]) {
        into.fill(0xff);
        if self.gone || self.resetting.is_none() && !self.config.decodes_memory() {
            return;
        }
        let outcome = self.check_access(bar).and_then(|()| {
            require!(bar == 0, REGISTER_ACCESS, "doorbells cannot be read");
            self.read_register(offset, into)
        });
        self.hca.note(outcome, format_args!("BAR{bar} + {offset:#x}"));
    }

    pub fn bar_write(&mut self, bar: u8, offset: u64, from: &[u8]) {
        // No driver can know of a crash in time to stop its threads' doorbells.
        if self.gone || self.dead && bar == 2 {
            return;
        }
        self.hca.log.subject = Subject::Register(bar, offset);
        let outcome = self.check_access(bar).and_then(|()| {
            if bar == 0 { self.write_register(offset, from) } else { self.write_uar(offset, from) }
        });
        self.hca.note(outcome, format_args!("BAR{bar} + {offset:#x}"));
    }

    fn check_access(&self, bar: u8) -> Checked<()> {
        require!(self.resetting.is_none(), ACCESS_DURING_RESET, "the soft reset is not over");
        require!(
            self.config.decodes_memory(),
            MEMORY_DECODE_OFF,
            "the Memory Space bit of config space is clear"
        );
        require!(matches!(bar, 0 | 2), REGISTER_ACCESS, "the card has BARs 0 and 2");
        Ok(())
    }

    pub fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::Fail { .. } | Fault::Hang { .. } => self.commands.faults.push(fault),
            Fault::Loss(percent) => self.loss = percent,
            Fault::Flap(number) => {
                if let Some(port) = self.hca.node.ports.get_mut(usize::from(number).wrapping_sub(1)) {
                    port.restart(port.is_enabled(), self.hca.now);
                }
            }
            Fault::Fatal => {
                let entry = self.hca.eqe(event::CARD_FATAL);
                self.hca.raise(entry);
                self.dead = true;
            }
            Fault::RestartManager => {}
            Fault::Corrupt(output, nth) => self.hca.until_corruption[output as usize] = nth,
            Fault::InterruptsLost(lost) => self.hca.bus.interrupts_lost = lost,
            Fault::SemaphoreHeld(held) => self.locks.stranger_holds_semaphore = held,
            Fault::BusDead(gone) => (self.gone, self.dead) = (gone, self.dead || gone),
            Fault::SlowWaking(milliseconds) => {
                self.locks.waking_takes = Duration::from_millis(milliseconds.into())
            }
            Fault::SlowSensing(milliseconds) => {
                self.hca.sensing_takes = Some(Duration::from_millis(milliseconds.into()))
            }
            Fault::SensingFails => self.hca.sensing_takes = None,
            Fault::Overheat | Fault::BadCable(_) | Fault::UnsupportedCable | Fault::Request(_) => {
                if self.is_ready_for(fault) { self.hca.announce(fault) } else { self.waiting.push(fault) }
            }
            _ => self.host.inject(fault),
        }
    }

    fn is_ready_for(&self, fault: Fault) -> bool {
        let is_active = |port: &Port| port.state == State::Active;
        let ports = &self.hca.node.ports;
        !self.dead
            && self.hca.bus.master
            && match fault {
                Fault::Fatal => self.hca.stage == Stage::Open,
                Fault::Flap(number) => ports.get(usize::from(number).wrapping_sub(1)).is_some_and(is_active),
                Fault::RestartManager => ports.iter().any(is_active),
                _ => self.hca.can_announce(fault),
            }
    }

    /// Takes a fault that has waited and can now strike.
    pub fn take_ready_fault(&mut self) -> Option<Fault> {
        let place = self.waiting.iter().position(|&fault| self.is_ready_for(fault))?;
        Some(self.waiting.remove(place))
    }

    /// Whether the transport can run. Without bus mastering it stands still, as when a process is killed.
    fn is_live(&self) -> bool {
        self.hca.bus.master && !self.dead && !self.hca.options.doorbell_memory
    }

    /// Does a bounded amount of what is due.
    pub fn step(&mut self) {
        if self.dead {
            return;
        }
        self.poll_eq_doorbells();
        self.run_command();
        let now = self.hca.now;
        self.hca.node.ports.iter_mut().for_each(|port| port.advance(now));
        self.hca.announce_port_changes();
        if !self.is_live() {
            return;
        }
        let (hca, qps) = (&mut self.hca, &mut self.qps);
        while let Some(&Reverse((at, timer))) =
            hca.objects.timers.peek().filter(|Reverse((at, _))| *at <= now)
        {
            hca.objects.timers.pop();
            match timer {
                Timer::Cq(cqn) => hca.cq_timer(cqn),
                Timer::Qp(qpn) => qps.find(hca, qpn).into_iter().for_each(|qp| qp.alarm(hca, at)),
            }
        }
        for _ in 0..hca.objects.ready.len().min(QPS_PER_STEP) {
            if let Some(qp) = hca.objects.ready.pop_front().and_then(|qpn| qps.find(hca, qpn)) {
                qp.run(hca);
            }
        }
    }

    /// When it next has something to do.
    pub fn next_due(&self) -> Option<Duration> {
        if self.dead {
            return None;
        }
        let Hca { now, node, objects, .. } = &self.hca;
        let ports = node.ports.iter().map(|port| if port.changes.is_empty() { port.due } else { Some(*now) });
        let timer = objects.timers.peek().map(|Reverse((at, _))| *at);
        let transport = if objects.ready.is_empty() { timer } else { Some(*now) };
        ports.chain([self.command_due(), transport.filter(|_| self.is_live())]).flatten().min()
    }
}
