//! The choices of card and behaviour, and the faults that can be injected.

use std::fmt::{self, Display};
use std::str::FromStr;

use crate::layout::command::{COMMANDS, Command, status};

const SETTINGS: &str = "card=cx3pro|cx3|cx2, flr=on|off, cable=on|off, clock=real|virtual, timing=fast|real, \
    doorbells=mmio|memory, loopback=active|forced, activation=free|paired, manager=off|on, \
    prefetch=doorbell|eager, iommu=intel|amd, link=ib|eth, port1=ib|eth|vpi, port2=ib|eth|vpi, ports=2|1, \
    silence=late|prompt, seed=N";
const FAULTS: &str = "fail=COMMAND[@NTH][:STATUS], hang=COMMAND[@NTH], loss=PERCENT, flap=PORT, fatal=now, restart=manager, \
    interrupts=lost|delivered, semaphore=held|free, bus=dead|alive, reset=fails|works, msix=off, mappings=MOST, \
    map=NTH, alloc=NTH, corrupt=cqe|eqe|reply[@NTH], unmap=ignored|obeyed, wake=MS, sense=MS|fails, overheat=now, \
    bad-cable=PORT, unsupported-cable=now, request=join|leave|unknown";

/// Which card the model is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Generation {
    /// ConnectX-3 Pro, firmware 2.42.5000.
    #[default]
    Cx3Pro,
    /// ConnectX-3, firmware 2.11.500.
    Cx3,
    /// ConnectX-2, firmware 2.9.1200.
    Cx2,
}

/// What a port can speak.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PortKind {
    InfiniBand,
    Ethernet,
    /// Either, as the driver chooses.
    Vpi,
}

/// How a card is built. Parse it from `key=value,key=value`; `docs/model.md` lists the keys.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) card: Generation,
    /// Whether it has function-level reset, if not as the real card.
    pub(crate) flr: Option<bool>,
    pub(crate) unplugged: bool,
    pub(crate) virtual_clock: bool,
    pub(crate) real_timing: bool,
    pub(crate) doorbell_memory: bool,
    pub(crate) forced_loopback: bool,
    pub(crate) paired_activation: bool,
    pub(crate) manager: bool,
    pub(crate) eager_prefetch: bool,
    pub(crate) amd_iommu: bool,
    /// What a port that can speak either senses on its cable.
    pub(crate) ethernet_link: bool,
    pub(crate) ports: [Option<PortKind>; 2],
    pub(crate) one_port: bool,
    /// Config space reads all ones from the first moment of a soft reset.
    pub(crate) prompt_silence: bool,
    pub(crate) seed: u64,
    pub(crate) faults: Vec<Fault>,
}

impl Options {
    /// Whether time passes only in [`Card::sleep`](crate::Card::sleep).
    pub fn has_virtual_clock(&self) -> bool {
        self.virtual_clock
    }

    /// Checks that a fault can strike a card that was built so.
    ///
    /// # Errors
    /// If it would do nothing. The message says what it needs.
    pub fn check(&self, fault: Fault) -> Result<(), OptionError> {
        let (name, needs) = match fault {
            Fault::Flap(2) if self.one_port => ("flap=2", "`ports=2`"),
            Fault::BadCable(2) if self.one_port => ("bad-cable=2", "`ports=2`"),
            Fault::Flap(_) if self.unplugged => ("flap", "`cable=on`"),
            Fault::Loss(1..) if self.doorbell_memory => ("loss", "`doorbells=mmio`"),
            Fault::RestartManager if !self.manager => ("restart=manager", "`manager=on`"),
            Fault::BadCable(_) | Fault::UnsupportedCable if self.card != Generation::Cx3Pro => (
                if fault == Fault::UnsupportedCable { "unsupported-cable" } else { "bad-cable" },
                "`card=cx3pro`: older firmware does not report cables",
            ),
            _ => return Ok(()),
        };
        Err(OptionError(format!("model fault `{name}` needs {needs}")))
    }

    /// Checks that the faults in these options, and `more`, can strike a card that is served to another process.
    ///
    /// # Errors
    /// If one would do nothing. The message says what it needs.
    pub fn check_served(&self, more: Option<Fault>) -> Result<(), OptionError> {
        self.faults.iter().copied().chain(more).try_for_each(|fault| {
            let name = match fault {
                Fault::ResetFails(true) => "reset=fails",
                Fault::NoMsix => "msix=off",
                Fault::FailBuffer(_) => "alloc",
                _ => return self.check(fault),
            };
            Err(OptionError(format!("model fault `{name}` is the host's, so it works only with `-d model`")))
        })
    }

    pub(crate) fn port_count(&self) -> usize {
        if self.one_port { 1 } else { 2 }
    }

    pub(crate) fn port_kind(&self, index: usize) -> PortKind {
        self.ports[index].unwrap_or(if self.ethernet_link { PortKind::Vpi } else { PortKind::InfiniBand })
    }

    fn set(&mut self, item: &str) -> Result<(), OptionError> {
        let (key, value) = item.split_once('=').unwrap_or((item, ""));
        match (key, value) {
            ("card", "cx3pro") => self.card = Generation::Cx3Pro,
            ("card", "cx3") => self.card = Generation::Cx3,
            ("card", "cx2") => self.card = Generation::Cx2,
            ("flr", "on" | "off") => self.flr = Some(value == "on"),
            ("cable", "on" | "off") => self.unplugged = value == "off",
            ("clock", "real" | "virtual") => self.virtual_clock = value == "virtual",
            ("timing", "fast" | "real") => self.real_timing = value == "real",
            ("doorbells", "mmio" | "memory") => self.doorbell_memory = value == "memory",
            ("loopback", "active" | "forced") => self.forced_loopback = value == "forced",
            ("activation", "free" | "paired") => self.paired_activation = value == "paired",
            ("manager", "off" | "on") => self.manager = value == "on",
            ("prefetch", "doorbell" | "eager") => self.eager_prefetch = value == "eager",
            ("iommu", "intel" | "amd") => self.amd_iommu = value == "amd",
            ("link", "ib" | "eth") => self.ethernet_link = value == "eth",
            ("port1" | "port2", "ib" | "eth" | "vpi") => {
                self.ports[usize::from(key == "port2")] = Some(match value {
                    "ib" => PortKind::InfiniBand,
                    "eth" => PortKind::Ethernet,
                    _ => PortKind::Vpi,
                });
            }
            ("ports", "1" | "2") => self.one_port = value == "1",
            ("silence", "late" | "prompt") => self.prompt_silence = value == "prompt",
            ("seed", _) if let Some(seed) = number(value) => self.seed = seed,
            ("fail" | "hang", _) => self.faults.push(item.parse()?),
            _ => self.faults.push(item.parse().map_err(|_| {
                OptionError(format!("bad model option `{item}`; the options are {SETTINGS}, {FAULTS}"))
            })?),
        }
        Ok(())
    }
}

impl FromStr for Options {
    type Err = OptionError;

    fn from_str(text: &str) -> Result<Options, OptionError> {
        let mut options = Options::default();
        text.split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty())
            .try_for_each(|item| options.set(item))?;
        if options.doorbell_memory && !options.virtual_clock {
            return Err(OptionError("model option `doorbells=memory` needs `clock=virtual`".into()));
        }
        if options.eager_prefetch && options.virtual_clock {
            return Err(OptionError("model option `prefetch=eager` needs `clock=real`".into()));
        }
        if options.one_port && options.ports[1].is_some() {
            return Err(OptionError("model option `port2` needs `ports=2`".into()));
        }
        for (nth, &fault) in options.faults.iter().enumerate() {
            options.check(fault)?;
            if let Some(name) = options.faults[..nth].iter().find_map(|&earlier| fault.replaces(earlier)) {
                return Err(OptionError(format!(
                    "model fault `{name}` is given twice, and only one can strike"
                )));
            }
        }
        Ok(options)
    }
}

/// Something that goes wrong with a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// One command has no effect and ends with an error.
    Fail {
        /// The command.
        opcode: u16,
        /// Which of them fails, counting from 1 at the injection.
        nth: u32,
        /// Its status.
        status: u8,
    },
    /// One command never ends, and firmware takes no other until the card is reset.
    Hang {
        /// The command.
        opcode: u16,
        /// Which of them hangs, counting from 1 at the injection.
        nth: u32,
    },
    /// This percentage of the packets that the card sends is lost, apart from subnet management's.
    Loss(u8),
    /// This port's link goes down at both ends and trains again.
    Flap(u8),
    /// Firmware fills its error buffer, and the card stops until it is reset.
    Fatal,
    /// The built-in subnet manager restarts, and forgets who is in which group.
    RestartManager,
    /// Whether interrupts are lost.
    InterruptsLost(bool),
    /// Whether someone else holds the flash semaphore.
    SemaphoreHeld(bool),
    /// Whether the card has left the bus, so that its BARs read all ones.
    BusDead(bool),
    /// Whether the host fails to reset the function.
    ResetFails(bool),
    /// The host cannot enable MSI-X.
    NoMsix,
    /// The host allows only so many DMA mappings.
    MappingLimit(u32),
    /// One DMA mapping fails, counting from 1 at the injection.
    FailMapping(u32),
    /// The host refuses one DMA buffer, counting from 1 at the injection.
    FailBuffer(u32),
    /// Random bytes replace some of one thing that the card writes, counting from 1 at the injection.
    Corrupt(Output, u32),
    /// Whether unmapping does nothing.
    UnmapIgnored(bool),
    /// The flash semaphore reads all ones for so many milliseconds after power-on and after each reset.
    SlowWaking(u32),
    /// SENSE_PORT finds nothing for so many milliseconds after it first asks about a port.
    SlowSensing(u32),
    /// Every SENSE_PORT fails.
    SensingFails,
    /// Firmware warns that the card is too hot.
    Overheat,
    /// Firmware reports a bad cable in this port.
    BadCable(u8),
    /// Firmware reports a cable that it does not support.
    UnsupportedCable,
    /// Firmware asks something of the driver, as it does for a BMC that shares a port.
    Request(Request),
}

impl Fault {
    /// The fault's name, if it would keep an `earlier` one from striking.
    fn replaces(self, earlier: Fault) -> Option<&'static str> {
        use Fault::*;
        match (self, earlier) {
            (FailMapping(_), FailMapping(_)) => Some("map"),
            (FailBuffer(_), FailBuffer(_)) => Some("alloc"),
            (Corrupt(output, _), Corrupt(other, _)) if output == other => Some("corrupt"),
            (SlowSensing(_), SensingFails) | (SensingFails, SlowSensing(_)) => Some("sense"),
            (
                Fail { opcode, nth, .. } | Hang { opcode, nth },
                Fail { opcode: other, nth: other_nth, .. } | Hang { opcode: other, nth: other_nth },
            ) if (opcode, nth) == (other, other_nth) => {
                Some(if matches!(self, Hang { .. }) { "hang" } else { "fail" })
            }
            _ => None,
        }
    }
}

/// What firmware asks for with GET_OP_REQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Request {
    /// To attach a QP of its own to port 1's Ethernet broadcasts.
    Join,
    /// To detach it again.
    Leave,
    /// Something that no driver knows.
    Unknown,
}

/// Counts down to the one time that a fault strikes. Zero is never.
pub(crate) fn strikes(countdown: &mut u32) -> bool {
    std::mem::replace(countdown, countdown.saturating_sub(1)) == 1
}

/// Something that the card writes for the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// A completion.
    Cqe,
    /// An event.
    Eqe,
    /// A command's output mailbox, or its immediate output.
    Reply,
}

impl FromStr for Fault {
    type Err = OptionError;

    fn from_str(text: &str) -> Result<Fault, OptionError> {
        let bad = || OptionError(format!("bad model fault `{text}`; the faults are {FAULTS}"));
        let nth_command = |spec| {
            let (name, nth) = counted(spec).ok_or_else(bad)?;
            Ok((command(name)?, nth))
        };
        match text.split_once('=').ok_or_else(bad)? {
            ("fail", value) => {
                let (spec, status) = match value.split_once(':') {
                    Some((spec, code)) => {
                        (spec, number(code).filter(|&code| code != status::OK).ok_or_else(bad)?)
                    }
                    None => (value, status::INTERNAL_ERROR),
                };
                nth_command(spec).map(|(opcode, nth)| Fault::Fail { opcode, nth, status })
            }
            ("hang", spec) => nth_command(spec).map(|(opcode, nth)| Fault::Hang { opcode, nth }),
            ("loss", value) if let Some(percent @ 0..=100) = number(value) => Ok(Fault::Loss(percent)),
            ("flap", value) if let Some(port @ 1..=2) = number(value) => Ok(Fault::Flap(port)),
            ("restart", "manager") => Ok(Fault::RestartManager),
            ("fatal", "now") => Ok(Fault::Fatal),
            ("interrupts", value @ ("lost" | "delivered")) => Ok(Fault::InterruptsLost(value == "lost")),
            ("semaphore", value @ ("held" | "free")) => Ok(Fault::SemaphoreHeld(value == "held")),
            ("bus", value @ ("dead" | "alive")) => Ok(Fault::BusDead(value == "dead")),
            ("reset", value @ ("fails" | "works")) => Ok(Fault::ResetFails(value == "fails")),
            ("msix", "off") => Ok(Fault::NoMsix),
            ("mappings", value) if let Some(most) = number(value) => Ok(Fault::MappingLimit(most)),
            ("map", value) if let Some(nth @ 1..) = number(value) => Ok(Fault::FailMapping(nth)),
            ("alloc", value) if let Some(nth @ 1..) = number(value) => Ok(Fault::FailBuffer(nth)),
            ("corrupt", spec) => match counted(spec) {
                Some(("cqe", nth)) => Ok(Fault::Corrupt(Output::Cqe, nth)),
                Some(("eqe", nth)) => Ok(Fault::Corrupt(Output::Eqe, nth)),
                Some(("reply", nth)) => Ok(Fault::Corrupt(Output::Reply, nth)),
                _ => Err(bad()),
            },
            ("unmap", value @ ("ignored" | "obeyed")) => Ok(Fault::UnmapIgnored(value == "ignored")),
            ("wake", value) if let Some(milliseconds) = number(value) => Ok(Fault::SlowWaking(milliseconds)),
            ("sense", value) if let Some(milliseconds) = number(value) => {
                Ok(Fault::SlowSensing(milliseconds))
            }
            ("sense", "fails") => Ok(Fault::SensingFails),
            ("overheat", "now") => Ok(Fault::Overheat),
            ("bad-cable", value) if let Some(port @ 1..=2) = number(value) => Ok(Fault::BadCable(port)),
            ("unsupported-cable", "now") => Ok(Fault::UnsupportedCable),
            ("request", "join") => Ok(Fault::Request(Request::Join)),
            ("request", "leave") => Ok(Fault::Request(Request::Leave)),
            ("request", "unknown") => Ok(Fault::Request(Request::Unknown)),
            _ => Err(bad()),
        }
    }
}

/// Splits `NAME[@NTH]`.
fn counted(spec: &str) -> Option<(&str, u32)> {
    let (name, nth) = spec.split_once('@').unwrap_or((spec, "1"));
    Some((name, number(nth).filter(|&nth| nth > 0)?))
}

fn command(name: &str) -> Result<u16, OptionError> {
    Command::by_name(name).map(|command| command.opcode).ok_or_else(|| {
        let names: Vec<_> = COMMANDS.iter().map(|command| command.name).collect();
        OptionError(format!("the model has no command `{name}`; its commands are {}", names.join(", ")))
    })
}

fn number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let parsed = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    parsed.ok()?.try_into().ok()
}

/// An option or a fault that could not be parsed. Its message lists the good ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OptionError(String);

impl Display for OptionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for OptionError {}
