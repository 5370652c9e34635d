//! The CPU cost of the data path, through the public API, on the workloads of `benches/peer/README.md`.
//!
//! The model's doorbell page is plain memory here, and the model runs only between the timed phases, where
//! it checks WQEs and writes CQEs. So the figures leave out PCIe, as the peer's do.

mod receive;
mod rig;
mod send;
mod workload;

use std::process::{Command, ExitCode};

use workload::{Kind, Workload};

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

fn measure(workload: Workload, rounds: usize) -> Result {
    let rig = rig::Rig::new(workload)?;
    let all = WARM_UP_ROUNDS + rounds;
    let mut times = match workload.kind {
        Kind::SendPost => send::run(&rig, all),
        _ if workload.owned => receive::run::<receive::Owned>(&rig, all),
        _ => receive::run::<receive::Tokens>(&rig, all),
    }?
    .split_off(WARM_UP_ROUNDS);
    if let Some(violation) = rig.card.violations().first() {
        return Err(violation.to_string().into());
    }
    times.sort_by(f64::total_cmp);
    println!(
        r#"{{"impl":"mlx4-vfio","id":"{}","name":"{}","params":{},"rounds":{rounds},"ns_per_op":{:.3},"min":{:.3},"p10":{:.3},"p90":{:.3}}}"#,
        workload.id(),
        workload.kind.name(),
        workload.params(),
        times[rounds / 2],
        times[0],
        times[rounds / 10],
        times[rounds * 9 / 10],
    );
    Ok(())
}
