//! `mlx4ctl run`: a stock verbs program, with the library preloaded and an owner to attach to.

mod files;
mod program;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mlx4_vfio::share::{Listener, SOCKET_VARIABLE};
use mlx4_vfio::{Device, Locator, PortState};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Process;
use signal_hook::consts::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use self::files::Files;
use crate::card::CardArgs;
use crate::card::owner::{self, OwnerArgs, PERIOD};
use crate::terminal::{Usage, progress, say};

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    /// Start the command after this long, even if the port is not ACTIVE
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    wait: u16,
    /// Refuse RC QPs and tell libfabric to use XRC, so that an MPI job is sure to
    #[arg(long)]
    only_xrc: bool,
    #[command(flatten)]
    card: CardArgs,
    #[command(flatten)]
    owner: OwnerArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let (code, outcome) = attend(args)?;
    match outcome {
        Err(error) if code == 0 => return Err(error),
        Err(error) => say(format_args!("error: {error:#}")),
        Ok(()) => {}
    }
    std::process::exit(code)
}

/// Gives the command's status, and how the card fared.
fn attend(args: &Args) -> Result<(i32, Result<()>)> {
    let library = program::find_library()?;
    let command = match program::prepare(&args.command) {
        Ok(command) => command,
        Err((code, error)) => return Ok((code, Err(error))),
    };
    let locator = args.card.locator()?;
    let locator = locator.function().and_then(|_| locator.owner()).unwrap_or(locator);
    let directory =
        tempfile::Builder::new().prefix("mlx4-run-").tempdir().context("making a temporary directory")?;
    let mut job = Job { args, command, directory: directory.path(), signals: catch_signals()?, status: None };
    program::preload(&mut job.command, &library, job.directory)?;
    if locator.is_model() {
        say("mlx4ctl: mlx4_0 is a software model, so no rate that the command reports is a card's");
    }

    let card = args.card.as_owner_of(&locator).taking_signals();
    let outcome = match locator.shared_socket() {
        Some(_) if args.owner.are_given() => {
            bail!(Usage(
                "the port and profile flags are for the card's owner, so give them to `mlx4ctl share`".into()
            ))
        }
        Some(socket) => card.run(
            |profile| profile,
            |device, _| {
                job.run(device, socket, |time| {
                    std::thread::sleep(time);
                    Ok(true)
                })
            },
        ),
        None => own(&mut job, &card, &locator),
    };
    let Some(status) = job.status else { return outcome.map(|()| (0, Ok(()))) };
    Ok((status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1), outcome))
}

fn own(job: &mut Job<'_>, card: &CardArgs, locator: &Locator) -> Result<()> {
    owner::check(locator)?;
    ensure!(
        locator.function().is_some() || locator.model().is_some() || !locator.is_model(),
        "a served model cannot reach a program's own memory; use `-d model`, or `mlx4ctl share -d model` and `-d shared`"
    );
    // Others can attach to a card meanwhile. A model is this command's own.
    let socket = if locator.is_model() { job.directory.join("model.sock") } else { locator.default_socket() };
    let (listener, flags) = (Listener::bind(socket)?, &job.args.owner);
    card.run(
        |_| flags.profile(),
        |device, origin| {
            let (mut ports, server) =
                (flags.ports(device, origin.model, listener.path())?, device.share(listener)?);
            job.run(device, server.path(), |time| ports.tend(&server, time, progress))
        },
    )
}

/// One that is ignored, as after `nohup` or in a script's background, stays so for the command to inherit.
fn catch_signals() -> Result<SignalsInfo<WithRawSiginfo>> {
    let ignored = Process::myself().and_then(|process| process.status()).map_or(0, |status| status.sigign);
    let signals = [SIGHUP, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM].into_iter();
    Ok(SignalsInfo::new(signals.filter(|signal| ignored >> (signal - 1) & 1 == 0))?)
}

struct Job<'a> {
    args: &'a Args,
    command: Command,
    directory: &'a Path,
    signals: SignalsInfo<WithRawSiginfo>,
    status: Option<ExitStatus>,
}

impl Job<'_> {
    /// `tend` does the owner's work, if there is any, for the given time, and says whether the owner is ready.
    fn run(
        &mut self,
        device: &Device,
        socket: &Path,
        mut tend: impl FnMut(Duration) -> Result<bool>,
    ) -> Result<()> {
        let (port, wait, start) = (device.port(self.args.owner.port())?, self.args.wait, Instant::now());
        let is_active = || port.query().map(|info| info.state == PortState::Active);
        if !is_active()? {
            progress(format_args!("waiting up to {wait} s for port {} to become ACTIVE", port.number()));
        }
        while !(tend(Duration::ZERO)? && is_active()?) {
            tend(PERIOD)?;
            ensure!(self.signals.pending().all(|signal| signal.si_signo == SIGUSR1), "interrupted");
            if start.elapsed().as_secs() >= wait.into() {
                let lack = if is_active()? {
                    "has no IPoIB, which needs a subnet manager,"
                } else {
                    "is not ACTIVE"
                };
                say(format_args!(
                    "mlx4ctl: port {} {lack} after {wait} s; starting the command anyway",
                    port.number()
                ));
                break;
            }
        }

        let mut files = Files::new(device, &self.directory.join("files"), &self.args.card.locator()?)?;
        self.command.env(SOCKET_VARIABLE, std::path::absolute(socket)?).env("MLX4_FILES", files.root());
        self.command.env("MLX4_BLUEFLAME", if device.has_blueflame() { "1" } else { "0" });
        if self.args.only_xrc {
            self.command
                .envs(["MLX4_ONLY_XRC", "FI_OFI_RXM_USE_SRX", "FI_VERBS_PREFER_XRC"].map(|name| (name, "1")));
        }
        let mut child = self
            .command
            .spawn()
            .with_context(|| format!("cannot run {}", self.command.get_program().display()))?;
        // Only now, so that the command keeps the limit that it would have had.
        let mut outcome = owner::raise_descriptor_limit();
        while self.status.is_none() {
            // What the terminal sends reaches the command by itself. The kernel marks that with a positive code.
            for signal in self.signals.pending().filter(|signal| signal.si_code <= 0) {
                let _ = Signal::try_from(signal.si_signo)
                    .and_then(|signal| kill(Pid::from_raw(child.id() as i32), signal));
            }
            match outcome {
                Ok(()) => outcome = tend(PERIOD).and_then(|_| files.refresh()),
                // The command has been told that the card has failed, and decides when to end.
                Err(_) => std::thread::sleep(PERIOD),
            }
            self.status = child.try_wait()?;
        }
        outcome
    }
}
