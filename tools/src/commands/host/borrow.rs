//! `mlx4ctl borrow`: for a host whose only network is the card. A process that outlives the login binds the
//! card, runs a job, and gives the card back however the job ends.

use std::ffi::OsString;
use std::fs::OpenOptions;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{Pid, setsid};

use super::bind::{Move, Target};
use super::users;
use crate::terminal::{catch_interrupts, check_interrupt, print, say};
use crate::text::quoted;

/// Time for the last words to reach whoever is logged in over the card.
const FAREWELL: Duration = Duration::from_secs(1);
/// For a job to shut the card down in order.
const GRACE: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(50);
/// Tells the second process that it is the one.
const DETACHED: &str = "MLX4CTL_BORROW_DETACHED";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Where the output goes, after what the file has
    #[arg(long, value_name = "FILE", default_value = "mlx4-borrow.log")]
    log: PathBuf,
    /// End the job after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// A shell command that restores the network afterwards, if the host does not by itself
    #[arg(long, value_name = "COMMAND")]
    then: Option<String>,
    /// The job
    #[arg(last = true, required = true)]
    job: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<()> {
    let plan = Move::new(&args.target)?;
    plan.check()?;
    if args.target.dry_run {
        plan.to_vfio(None)?;
        let job: Vec<_> = args.job.iter().map(quoted).collect();
        return print(format_args!("{}\nthen the card would go back", job.join(" ")));
    } else if std::env::var_os(DETACHED).is_some() {
        return supervise(args, &plan);
    }
    // This finds a lack of rights while someone still reads.
    let control = plan.card.path().join("driver_override");
    OpenOptions::new()
        .write(true)
        .open(&control)
        .with_context(|| format!("cannot write {}; it needs root", control.display()))?;
    let log = OpenOptions::new().create(true).append(true).open(&args.log);
    let log = log.with_context(|| format!("cannot write {}", args.log.display()))?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).env(DETACHED, "1");
    let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?;
    let (process, card, limit) = (child.id(), &plan.card, args.timeout);
    print(format_args!(
        "process {process} takes {card} for up to {limit} s, and writes to {}",
        args.log.display()
    ))
}

fn supervise(args: &Args, plan: &Move<'_>) -> Result<()> {
    // The login will probably end with the network.
    SigSet::from(Signal::SIGHUP).thread_block()?;
    setsid().context("cannot leave the terminal")?;
    catch_interrupts()?;
    thread::sleep(FAREWELL);
    let outcome = plan.to_vfio(None).and_then(|()| {
        let status = run_job(args, Command::new(&args.job[0]).args(&args.job[1..]));
        // The kernel gives the card back only once nobody has it open.
        let start = Instant::now();
        while !users::of_vfio(&args.target.host, &plan.card).is_empty() && start.elapsed() < GRACE {
            thread::sleep(TICK);
        }
        plan.undo()?;
        say(format_args!("{} is back", plan.card));
        ensure!(status?.success(), "the job failed");
        Ok(())
    });
    if let Some(command) = &args.then {
        let status = Command::new("sh").args(["-c", command]).status();
        say(format_args!(
            "`{command}` ended: {}",
            status.map_or_else(|error| error.to_string(), |status| status.to_string())
        ));
    }
    outcome.inspect(|()| say("done"))
}

/// Nothing that the job started outlives this.
fn run_job(args: &Args, command: &mut Command) -> Result<ExitStatus> {
    let mut job = command.env_remove(DETACHED).process_group(0).spawn().context("cannot start the job")?;
    let group = Pid::from_raw(job.id() as i32);
    let timeout = Duration::from_secs(args.timeout.into());
    if !has_ended(&mut job, timeout, || check_interrupt().is_err()) {
        say("ending the job");
        let _ = killpg(group, Signal::SIGTERM);
        has_ended(&mut job, GRACE, || false);
    }
    let _ = killpg(group, Signal::SIGKILL);
    has_ended(&mut job, GRACE, || false);
    job.try_wait()?
        .context("the job cannot be ended")
        .inspect(|status| say(format_args!("the job ended: {status}")))
}

fn has_ended(job: &mut Child, timeout: Duration, give_up: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while matches!(job.try_wait(), Ok(None)) {
        if start.elapsed() >= timeout || give_up() {
            return false;
        }
        thread::sleep(TICK);
    }
    true
}
