//! `mlx4ctl bind` and `unbind`: moving a card between drivers, all the way or not at all.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;
use std::{fmt, fs, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use mlx4_vfio::inspect::PciFunction;
use nix::unistd::{Uid, User};

use super::{Host, VFIO, owner_of, users};
use crate::machine::attribute;
use crate::terminal::{Usage, catch_interrupts, print};
use crate::text::quoted;

const KERNEL_DRIVER: &str = "mlx4_core";
/// Linux's driver takes seconds to start or stop a card, and a minute if a command hangs.
const STEP_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Clone, clap::Args)]
pub struct Target {
    /// The card's PCI address [default: the only card]
    pub(super) address: Option<String>,
    /// Print the steps, and take none
    #[arg(short = 'n', long)]
    pub(super) dry_run: bool,
    #[command(flatten)]
    pub(super) host: Host,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Let this user, by name or number, open the card
    #[arg(long, value_name = "USER")]
    owner: Option<String>,
    /// Take the card even if its interfaces are in use
    #[arg(short, long)]
    force: bool,
}

#[derive(Clone)]
enum Step {
    Load(&'static str),
    Write(PathBuf, String),
    Chown(PathBuf, Uid),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Load(module) => write!(f, "modprobe {module}"),
            Self::Write(path, text) => write!(f, "echo {} > {}", quoted(text), quoted(path)),
            Self::Chown(path, owner) => write!(f, "chown {owner} {}", quoted(path)),
        }
    }
}

impl Step {
    fn take(&self) -> Result<()> {
        match self {
            Self::Load(module) => {
                ensure!(Command::new("modprobe").arg(module).status()?.success(), "it failed")
            }
            Self::Write(path, text) => {
                fs::OpenOptions::new()
                    .write(true)
                    .truncate(true)
                    .open(path)?
                    .write_all(format!("{text}\n").as_bytes())?;
            }
            Self::Chown(path, owner) => std::os::unix::fs::chown(path, Some(owner.as_raw()), None)?,
        }
        Ok(())
    }

    /// A write to sysfs lasts as long as the driver's work, so it runs on a thread that can be given up on.
    fn run(&self, dry_run: bool) -> Result<()> {
        // The move must go on even if nobody reads of it.
        drop(print(self));
        if dry_run {
            return Ok(());
        }
        let ((sender, outcome), step) = (mpsc::channel(), self.clone());
        thread::spawn(move || sender.send(step.take()));
        let outcome = outcome
            .recv_timeout(STEP_TIMEOUT)
            .unwrap_or_else(|_| Err(anyhow!("it has not ended in {STEP_TIMEOUT:?}")));
        outcome.with_context(|| {
            format!("`{self}` failed{}", if Uid::effective().is_root() { "" } else { ", and needs root" })
        })
    }
}

/// A card, and which driver it had, and was told to have, when we found it.
pub(super) struct Move<'a> {
    target: &'a Target,
    pub(super) card: PciFunction,
    driver: Option<String>,
    forced: String,
}

impl<'a> Move<'a> {
    pub(super) fn new(target: &'a Target) -> Result<Self> {
        let card = target.host.card(target.address.as_deref())?;
        card.check_identity()?;
        let forced = attribute(card.path().join("driver_override"))
            .filter(|name| name != "(null)")
            .unwrap_or_default();
        Ok(Self { target, driver: card.driver(), card, forced })
    }

    /// Refuses a card that could not be opened after the move.
    pub(super) fn check(&self) -> Result<()> {
        self.check_virtual_functions()?;
        Ok(self.card.check_siblings().and_then(|()| self.card.check_group())?)
    }

    /// No flag overrides this: mlx4_core would stop the card under them, and vfio-pci would then refuse it.
    fn check_virtual_functions(&self) -> Result<()> {
        self.card.check_virtual_functions().map_err(|error| {
            anyhow!("{error}\n  {}", users::of_virtual_functions(&self.target.host, &self.card).join("\n  "))
        })
    }

    fn write(&self, path: PathBuf, text: &str) -> Result<()> {
        Step::Write(path, text.into()).run(self.target.dry_run)
    }

    /// Only the running host can load a module.
    fn load(&self, modules: &[&'static str]) -> Result<()> {
        let host = &self.target.host;
        let is_missing = |module: &&&str| {
            host.root == Path::new("/") && !host.path("sys/module").join(module.replace('-', "_")).exists()
        };
        modules.iter().filter(is_missing).try_for_each(|module| Step::Load(module).run(self.target.dry_run))
    }

    /// Leaves `forced` as the card's override, and `driver` as its driver.
    fn go(&self, forced: &str, driver: Option<&str>) -> Result<()> {
        let (card, address) = (&self.card, self.card.to_string());
        self.write(card.path().join("driver_override"), forced)?;
        if card.driver().as_deref() == driver && !self.target.dry_run {
            return Ok(());
        }
        if card.driver().is_some() {
            self.write(card.path().join("driver/unbind"), &address)?;
        }
        let Some(driver) = driver else { return Ok(()) };
        self.write(self.target.host.path("sys/bus/pci/drivers_probe"), &address)?;
        let arrived = self.target.dry_run || card.driver().as_deref() == Some(driver);
        ensure!(arrived, "{driver} did not take {card}; the kernel's log may say why");
        Ok(())
    }

    pub(super) fn undo(&self) -> Result<()> {
        self.go(&self.forced, self.driver.as_deref())
    }

    fn or_undo(&self, outcome: Result<()>) -> Result<()> {
        let Err(error) = outcome else { return Ok(()) };
        let is_unmoved = || {
            self.card.driver() == self.driver
                && Self::new(self.target).is_ok_and(|now| now.forced == self.forced)
        };
        Err(match if is_unmoved() { Ok(()) } else { self.undo() } {
            Ok(()) => anyhow!("{error:#}. The card is as it was"),
            Err(second) => anyhow!("{error:#}. Undoing that failed too: {second:#}"),
        })
    }

    pub(super) fn to_vfio(&self, owner: Option<Uid>) -> Result<()> {
        let group = self.target.host.path("dev/vfio").join(self.card.iommu_group()?);
        let mut outcome = Ok(());
        if self.driver.as_deref() != Some(VFIO) {
            outcome = self.load(&[VFIO, "vfio_iommu_type1"]).and_then(|()| self.go(VFIO, Some(VFIO)));
        }
        let give = |owner| Step::Chown(group, owner).run(self.target.dry_run);
        self.or_undo(outcome.and_then(|()| owner.map_or(Ok(()), give)))
    }

    fn report(&self, driver: &str) -> Result<()> {
        let verb = if self.target.dry_run { "would then be" } else { "is" };
        print(format_args!("{} {verb} on {driver}", self.card))
    }
}

fn find_user(name: &str) -> Result<Uid> {
    let known = User::from_name(name).ok().flatten().map(|user| user.uid);
    Ok(known
        .or(name.parse().ok().map(Uid::from_raw))
        .ok_or_else(|| Usage(format!("there is no user {name:?}")))?)
}

pub fn bind(args: &Args) -> Result<()> {
    let (owner, plan) = (args.owner.as_deref().map(find_user).transpose()?, Move::new(&args.target)?);
    plan.check()?;
    let uses = users::of_kernel_driver(&args.target.host, &plan.card);
    ensure!(
        args.force || uses.is_empty(),
        "{} is in use: {}. Give --force to take it, or use `mlx4ctl borrow` if it is this host's only network",
        plan.card,
        uses.join("; ")
    );
    // Ctrl-C must not end a move half-way.
    catch_interrupts()?;
    plan.to_vfio(owner)?;
    plan.report(VFIO)?;
    match owner_of(&plan.card) {
        Some(Ok(sharing)) => print(format_args!("{sharing}; only that process's user and root can attach")),
        Some(Err(_)) => print("another user's process shares it; only that user and root can attach"),
        None => Ok(()),
    }
}

pub fn unbind(target: &Target) -> Result<()> {
    let plan = Move::new(target)?;
    if plan.driver.as_deref() != Some(KERNEL_DRIVER) {
        plan.check_virtual_functions()?;
    }
    // The kernel would wait for them for ever.
    if let Some(sharing) = owner_of(&plan.card) {
        let sharing = sharing.unwrap_or("another user's process shares it".into());
        bail!("{} has an owner: {sharing}. End that first, which also ends its clients' work", plan.card);
    }
    let uses = users::of_vfio(&target.host, &plan.card);
    ensure!(uses.is_empty(), "{} is in use: {}. End that first", plan.card, uses.join("; "));
    catch_interrupts()?;
    if plan.driver.as_deref() != Some(KERNEL_DRIVER) || !plan.forced.is_empty() {
        plan.or_undo(plan.load(&[KERNEL_DRIVER]).and_then(|()| plan.go("", Some(KERNEL_DRIVER))))?;
    }
    plan.report(KERNEL_DRIVER)
}
