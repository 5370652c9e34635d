//! The flags that choose a card, and its life from opening to closing.

mod advice;
pub mod link;
pub mod owner;
pub mod roce;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use mlx4_vfio::inspect::{Console, Inspector};
use mlx4_vfio::{Device, Error, LinkLayer, Locator, OpenOptions, Profile, Reset, Stage};
use serde::{Deserialize, Serialize};

use crate::files::trace::{Event, Writer};
use crate::files::{capture, dump};
use crate::terminal::{Usage, catch_interrupts, progress};
use crate::text::quoted;

const ETHERNET_MTU: u16 = 1500;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "The card")]
pub struct CardArgs {
    /// A PCI address, mlx4_N, shared:PATH, unix:PATH, or model[:OPTION=VALUE,...] [default: the one card on vfio-pci,
    /// through its owner if it has one, or the model on a host without a ConnectX]
    #[arg(short, long, visible_alias = "ib-dev")]
    device: Option<Locator>,
    /// How to reset the card: soft, reopen or function
    #[arg(long, default_value_t)]
    pub reset: Reset,
    /// Use Linux's profile, and answer subnet managers from software as Linux does
    #[arg(long)]
    pub like_linux: bool,
    /// What the ports speak: one value for both, or one for each. `auto` goes by the cable
    #[arg(long, value_name = "TYPE[,TYPE]", value_delimiter = ',', ignore_case = true)]
    port_type: Vec<PortType>,
    /// The MTU of Ethernet ports. RoCE packets of 2048 bytes need 2200, and those of 4096 need 4200
    #[arg(long, value_name = "BYTES", default_value_t = ETHERNET_MTU)]
    eth_mtu: u16,
    /// Look for events ten times a second, and leave MSI-X off
    #[arg(long)]
    no_interrupts: bool,
    /// Record every reset, configuration access and command, for `mlx4ctl trace`
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Where a failure or SIGUSR1 writes the card's state [default: mlx4-dump-PID-N.json]
    #[arg(long, value_name = "FILE")]
    pub dump: Option<PathBuf>,
    /// Capture the packets of `-d model`, for Wireshark
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Fail if small requests cannot be written into the card [default: write them there if the host allows it, which needs root]
    #[arg(long)]
    blueflame: bool,
    /// Ring the doorbell for every request
    #[arg(long, conflicts_with = "blueflame")]
    no_blueflame: bool,
    /// Whether the job needs QP1.
    #[arg(skip)]
    management: bool,
    /// Whether the job handles SIGINT and SIGTERM itself.
    #[arg(skip)]
    takes_signals: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PortType {
    Auto,
    Ib,
    Eth,
}

/// What a result was measured on. It heads every report.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    pub device: String,
    /// If so, no rate in the report is a card's.
    pub model: bool,
    pub firmware: String,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.model { " (a software model, not a card)" } else { "" };
        write!(f, "device:     {}{kind}, firmware {}", self.device, self.firmware)
    }
}

/// A card that can be opened any number of times, into the same trace and capture.
pub struct Subject {
    pub locator: Locator,
    trace: Option<Arc<Writer>>,
    /// Called before each action on the card, and so never if the card does not open.
    pub on_action: Option<Arc<dyn Fn() + Send + Sync>>,
}

impl CardArgs {
    pub fn locator(&self) -> Result<Locator> {
        Ok(self.device.clone().map_or_else(Locator::discover, Ok)?)
    }

    pub fn with(&self, reset: Reset, like_linux: bool) -> Self {
        Self { reset, like_linux, ..self.clone() }
    }

    pub fn without_interrupts(&self) -> Self {
        Self { no_interrupts: true, ..self.clone() }
    }

    pub fn with_management(&self, management: bool) -> Self {
        Self { management, ..self.clone() }
    }

    /// For an owner, which has chosen its card. Once it listens, it would otherwise find itself there.
    pub fn as_owner_of(&self, locator: &Locator) -> Self {
        Self { device: Some(locator.clone()), management: true, ..self.clone() }
    }

    pub fn taking_signals(self) -> Self {
        Self { takes_signals: true, ..self }
    }

    fn options(&self) -> Result<OpenOptions> {
        let mut options = OpenOptions::new().management(self.management).ethernet_mtu(self.eth_mtu);
        let types = match self.port_type[..] {
            [] => [PortType::Auto; 2],
            [both] => [both; 2],
            [first, second] => [first, second],
            _ => return Err(Usage("--port-type takes one value or two".into()).into()),
        };
        for (port, kind) in (1..).zip(types) {
            options = match kind {
                PortType::Auto => options,
                PortType::Ib => options.link_layer(port, LinkLayer::InfiniBand),
                PortType::Eth => options.link_layer(port, LinkLayer::Ethernet),
            };
        }
        let options = if self.like_linux { options.like_linux() } else { options };
        let options = options.reset(self.reset).interrupts(!self.no_interrupts);
        Ok(if self.blueflame || self.no_blueflame { options.blueflame(self.blueflame) } else { options })
    }

    /// One that was given, and that a client cannot honour.
    fn flag_of_the_owners(&self) -> Option<&'static str> {
        let given = [
            ("--trace", self.trace.is_some()),
            ("--pcap", self.pcap.is_some()),
            ("--reset", self.reset != Reset::default()),
            ("--like-linux", self.like_linux),
            ("--port-type", !self.port_type.is_empty()),
            ("--eth-mtu", self.eth_mtu != ETHERNET_MTU),
            ("--no-interrupts", self.no_interrupts),
        ];
        given.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }

    /// For a command that must boot the card itself.
    pub fn require_own_card(&self) -> Result<()> {
        match self.locator()?.shared_socket() {
            Some(socket) => bail!(
                "this must boot the card, which is shared at {}; end its owner first, or send that SIGUSR1 for a dump",
                socket.display()
            ),
            None => Ok(()),
        }
    }

    /// Does all that comes before the first opening.
    pub fn prepare(&self) -> Result<Subject> {
        if !self.takes_signals {
            catch_interrupts()?;
        }
        dump::listen(self.dump.clone())?;
        let locator = self.locator()?;
        if let (Some(_), Some(flag)) = (locator.shared_socket(), self.flag_of_the_owners()) {
            return Err(
                Usage(format!("{flag} is for the card's owner, so give it to `mlx4ctl share`")).into()
            );
        }
        if let Some(path) = &self.pcap {
            let advice =
                "--pcap needs `-d model`; give it to `mlx4ctl model serve`, or use ibdump at the far end";
            capture::start(path, std::slice::from_ref(locator.model().ok_or(Usage(advice.into()))?))?;
        }
        // Only a card can hang the host.
        let create = |path: &PathBuf| Writer::create(path, "driver", !locator.is_model()).map(Arc::new);
        let trace = self.trace.as_ref().map(create).transpose()?;
        if let (Some(card), Some(trace)) = (locator.model(), trace.clone()) {
            card.observe(Some(Box::new(move |event| {
                Event::from_model(event)
                    .into_iter()
                    .filter(Event::is_only_the_cards)
                    .for_each(|event| trace.write(event));
            })));
        }
        Ok(Subject { locator, trace, on_action: None })
    }

    /// Boots the card, runs `job`, and shuts the card down.
    pub fn run<T>(
        &self,
        enlarge: impl FnOnce(Profile) -> Profile,
        job: impl FnOnce(&Device, Origin) -> Result<T>,
    ) -> Result<T> {
        self.run_on(&self.prepare()?, enlarge, job)
    }

    pub fn run_on<T>(
        &self,
        subject: &Subject,
        enlarge: impl FnOnce(Profile) -> Profile,
        job: impl FnOnce(&Device, Origin) -> Result<T>,
    ) -> Result<T> {
        let locator = &subject.locator;
        let profile = enlarge(if self.like_linux { Profile::linux() } else { Profile::default() });
        self.supervise(
            subject,
            |_| (),
            |options, _| {
                let device =
                    options.profile(profile).open(locator).map_err(|error| point_to_owner(locator, error))?;
                let firmware = device.identity().firmware.to_string();
                let origin = Origin { device: locator.to_string(), model: locator.is_model(), firmware };
                // A job sees a crash only as flushed requests.
                let outcome = job(&device, origin)
                    .map_err(|error| device.check_health().map_or_else(Into::into, |()| error));
                let (outcome, closed) = (dump::witness(outcome), device.close());
                outcome.and_then(|value| Ok(closed.map(|()| value)?))
            },
        )
    }

    /// Boots the card up to the stage `last`, and runs `job` there. `watcher` hears of all that the driver does.
    pub fn hold<T>(
        &self,
        last: Stage,
        watcher: impl Fn(&mlx4_vfio::trace::Event<'_>) + Send + Sync + 'static,
        job: impl FnOnce(&Console, &Inspector) -> Result<T>,
    ) -> Result<T> {
        self.require_own_card()?;
        self.hold_on(&self.prepare()?, last, watcher, job)
    }

    pub fn hold_on<T>(
        &self,
        subject: &Subject,
        last: Stage,
        watcher: impl Fn(&mlx4_vfio::trace::Event<'_>) + Send + Sync + 'static,
        job: impl FnOnce(&Console, &Inspector) -> Result<T>,
    ) -> Result<T> {
        self.supervise(subject, watcher, |options, inspector| {
            let console = options
                .boot(&subject.locator, last)
                .map_err(|error| point_to_owner(&subject.locator, error))?;
            let (outcome, closed) = (dump::witness(job(&console, inspector)), console.close());
            outcome.and_then(|value| Ok(closed.map(|()| value)?))
        })
    }

    /// Runs one life of the card. A broken rule of the model is a failure, and a failure leaves a dump.
    fn supervise<T>(
        &self,
        Subject { locator, trace, on_action }: &Subject,
        watcher: impl Fn(&mlx4_vfio::trace::Event<'_>) + Send + Sync + 'static,
        life: impl FnOnce(OpenOptions, &Inspector) -> Result<T>,
    ) -> Result<T> {
        let (inspector, trace) = (dump::begin(locator.to_string()), trace.clone());
        let on_action = on_action.clone();
        let options = self.options()?.inspector(inspector.clone()).trace(move |event| {
            on_action.iter().for_each(|tell| tell());
            watcher(event);
            if let Some(event) = Event::from_driver(event) {
                trace.iter().for_each(|trace| trace.write(event.clone()));
                dump::remember(event);
            }
        });
        let violations = || locator.model().map(|card| card.violations()).unwrap_or_default();
        let earlier = violations().len();
        let doing = if locator.shared_socket().is_some() { "attaching to" } else { "resetting and booting" };
        progress(format_args!("{doing} {locator}"));
        let outcome = dump::witness(life(options, &inspector));
        dump::write_failure(self.dump.as_deref());

        let broken = violations().split_off(earlier);
        broken.iter().for_each(|violation| log::error!("the model reports: {violation}"));
        let value = outcome.map_err(|error| self.advise(error))?;
        ensure!(broken.is_empty(), "the driver broke {} of the model's rules", broken.len());
        Ok(value)
    }
}

/// A card that does not open may have an owner.
fn point_to_owner(locator: &Locator, error: Error) -> anyhow::Error {
    match (error.root(), locator.function().and_then(|_| locator.owner())) {
        (Error::Host { .. }, Some(owner)) => {
            anyhow!("{locator} has an owner; attach to it with `-d {}`", quoted(owner.to_string()))
        }
        _ => error.into(),
    }
}
