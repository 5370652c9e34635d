//! The CPU cost of the data path, through the safe API and through verbs, on the workloads of `benches/peer/README.md`.
//!
//! The model's doorbell page is plain memory here, and the model runs only between the timed phases, where
//! it checks WQEs and writes CQEs. So the figures leave out PCIe, as the peer's do.

mod receive;
mod rig;
mod rounds;
mod send;
mod verbs;
mod workload;

use std::process::{Command, ExitCode};

use mlx4_vfio::share::Listener;
use receive::{OwnQueue, Owned, Receiver, Tokens};
use rig::Rig;
use rounds::{Program, Rounds};
use workload::{Api, Kind, Workload};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Operations in one round.
const OPS: usize = 1024;
const WARM_UP_ROUNDS: usize = 200;
const DEFAULT_ROUNDS: usize = 2001;
const MOST_ROUNDS: usize = 10_000_000;

fn main() -> ExitCode {
    // Cargo adds the flag.
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let pattern = glob::Pattern::new(args.first().map_or("*", String::as_str)).ok();
    let rounds = args.get(1).map_or(Some(DEFAULT_ROUNDS), |text| text.parse().ok());
    let (Some(pattern), Some(rounds @ 1..=MOST_ROUNDS), ..=2) = (pattern, rounds, args.len()) else {
        eprintln!("usage: cargo bench --bench datapath -- [ID_GLOB [ROUNDS]]");
        return ExitCode::from(2);
    };
    let chosen: Vec<_> =
        Workload::all().into_iter().filter(|workload| pattern.matches(&workload.id())).collect();
    let outcome = match chosen[..] {
        [] => {
            eprintln!("datapath: no workload matches '{pattern}'");
            return ExitCode::from(2);
        }
        [only] => measure(only, rounds),
        _ => chosen.iter().try_for_each(|workload| measure_in_child(workload, rounds)),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("datapath: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// A fresh heap, so that no result depends on what ran before it.
fn measure_in_child(workload: &Workload, rounds: usize) -> Result {
    let status = Command::new(std::env::current_exe()?).args([workload.id(), rounds.to_string()]).status()?;
    if status.success() { Ok(()) } else { Err(format!("{} failed", workload.id()).into()) }
}

/// Gives the time of each round, shortest first.
fn times_of(rig: &Rig, program: &mut dyn Program, rounds: usize) -> Result<Vec<f64>> {
    let mut all = Rounds::new(rig, program);
    let mut times = (0..WARM_UP_ROUNDS + rounds)
        .map(|_| all.run_one())
        .collect::<Result<Vec<_>>>()?
        .split_off(WARM_UP_ROUNDS);
    times.sort_by(f64::total_cmp);
    rig.card.violations().first().map_or(Ok(times), |violation| Err(violation.to_string().into()))
}

fn through_safe_api(workload: Workload, rounds: usize) -> Result<Vec<f64>> {
    let rig = Rig::new(workload)?;
    let mut program: Box<dyn Program> = match workload.kind {
        Kind::SendPost | Kind::WritePost | Kind::SendPoll => Box::new(send::Sender::new(&rig)?),
        Kind::RcOwnCycle => Box::new(Receiver::<OwnQueue>::new(&rig)?),
        _ if workload.api == Api::Owned => Box::new(Receiver::<Owned>::new(&rig)?),
        _ => Box::new(Receiver::<Tokens>::new(&rig)?),
    };
    times_of(&rig, &mut *program, rounds)
}

/// Of the two ways to poll, the faster counts.
#[allow(unsafe_code)]
fn through_verbs(workload: Workload, rounds: usize) -> Result<Vec<f64>> {
    let directory = tempfile::tempdir()?;
    let socket = directory.path().join("owner");
    // SAFETY: no thread has been started.
    unsafe { verbs::use_owner_at(&socket) };
    verbs::build()?;
    let run = |is_extended| {
        let rig = Rig::new(workload)?;
        let _server = rig.device.share(Listener::bind(&socket)?)?;
        times_of(&rig, &mut verbs::Loops::new(workload, is_extended)?, rounds)
    };
    let has_choice =
        !matches!(workload.kind, Kind::SrqPost | Kind::SendPost | Kind::WritePost | Kind::TwoThreads);
    let (first, second) = (run(false)?, has_choice.then(|| run(true)).transpose()?);
    Ok(second.filter(|second| second[rounds / 2] < first[rounds / 2]).unwrap_or(first))
}

fn measure(workload: Workload, rounds: usize) -> Result {
    let times = if workload.api == Api::Verbs {
        through_verbs(workload, rounds)
    } else {
        through_safe_api(workload, rounds)
    }?;
    let id = workload.id();
    println!(
        r#"{{"impl":"mlx4-vfio","id":"{}","name":"{}","params":{},"rounds":{rounds},"ns_per_op":{:.3},"min":{:.3},"p10":{:.3},"p90":{:.3}}}"#,
        id,
        id.split('/').next().unwrap_or(&id),
        workload.params(),
        times[rounds / 2],
        times[0],
        times[rounds / 10],
        times[rounds * 9 / 10],
    );
    Ok(())
}
