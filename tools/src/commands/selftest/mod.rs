//! `mlx4ctl selftest`: which ways of booting work, whether the card then conforms, and what it does where no
//! source tells.

mod bench;
mod probes;
mod report;
mod scenarios;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use mlx4_vfio::inspect::Call;
use mlx4_vfio::{Device, Reset, Stage};

use crate::card::link::LinkArgs;
use crate::card::{CardArgs, Origin, Subject};
use crate::files::dump;
use crate::files::output::Output;
use crate::terminal::print;
use bench::Bench;
use probes::Skipped;
use report::{Report, Verdict};

const RESETS: [(&str, Reset); 3] =
    [("reset-reopen", Reset::Reopen), ("reset-soft", Reset::Soft), ("reset-function", Reset::Function)];
const NOT_ASKED: Skipped = Skipped("it could hang the card, so it needs --risky");

#[derive(clap::Args)]
pub struct Args {
    /// Where the report goes [default: mlx4-selftest.json, and an earlier one moves to mlx4-selftest.N.json]
    #[arg(short, long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Also run the probes that could hang the card, or the host
    #[arg(long)]
    risky: bool,
    #[command(flatten)]
    card: CardArgs,
    #[command(flatten)]
    link: LinkArgs,
}

struct Tester<'a> {
    args: &'a Args,
    subject: Subject,
    report: Report,
}

impl Tester<'_> {
    /// Gives `card` back if it boots and shuts down so.
    fn try_boot(&mut self, name: &'static str, card: CardArgs) -> Result<Option<CardArgs>> {
        let mut found = None;
        let mut boot = || {
            card.run_on(
                &self.subject,
                |profile| profile,
                |_, origin| Ok(found.insert(origin).firmware.clone()),
            )
        };
        let works =
            self.report.step("boot", name, || boot().map(|version| format!("firmware {version} runs")))?;
        self.report.origin = found.or(self.report.origin.take());
        Ok(works.then_some(card))
    }

    /// Tries every way, and gives the first that works. The one that the flags ask for comes first.
    fn find_boot(&mut self) -> Result<Option<CardArgs>> {
        let given = &self.args.card;
        let mut resets = RESETS;
        resets.sort_by_key(|&(_, reset)| reset != given.reset);
        let mut working = Vec::new();
        for (name, reset) in resets {
            working.extend(self.try_boot(name, given.with(reset, given.like_linux))?);
        }
        let base = working.first().unwrap_or(given).clone();
        for (name, like_linux) in [("small-profile", false), ("like-linux", true)] {
            working.extend(self.try_boot(name, base.with(base.reset, like_linux))?);
        }
        working.extend(self.try_boot("no-interrupts", base.without_interrupts())?);
        Ok(working.into_iter().next())
    }

    fn exercise(&mut self, card: &CardArgs) -> Result<()> {
        let Self { args, subject, report } = self;
        let mut job = |device: &Device, origin: Origin| {
            report
                .step("probe", "loopback", || probes::loopback(device, &args.link.without_link(device)?))?;
            let mut link = None;
            report.step("boot", "port", || {
                Ok(link
                    .insert(args.link.bring_up(device, origin.model, 1)?)
                    .to_string()
                    .replace("port:", "")
                    .trim()
                    .into())
            })?;
            let Some(link) = &link else { return Ok(()) };
            for (name, scenario) in scenarios::ALL {
                let run = || dump::witness(link.explain(device, scenario(&mut Bench::new(device, link)?)));
                report.step("scenario", name, || run().map(|()| String::new()))?;
            }
            for probe in probes::ALL {
                report.step("probe", probe.name, || {
                    ensure!(args.risky || !probe.is_risky, NOT_ASKED);
                    (probe.run)(&mut Bench::new(device, link)?)
                })?;
            }
            Ok(())
        };
        let outcome = card.run_on(subject, |profile| profile, &mut job);
        report.step("boot", "shutdown", || outcome.map(|()| String::new())).map(drop)
    }
}

/// A console that has been used leaves its firmware running, for the function reset to find.
fn reset_under_firmware(card: &CardArgs, subject: &Subject) -> Result<String> {
    const NOP: u16 = 0x31;
    card.hold_on(subject, Stage::Ports, |_| (), |console, _| Ok(console.call(&Call::new(NOP))?))?;
    Ok(match card.with(Reset::Function, card.like_linux).run_on(subject, |profile| profile, |_, _| Ok(())) {
        Ok(()) => "it restarts running firmware".into(),
        Err(error) => format!("it does not restart running firmware: {error:#}"),
    })
}

pub fn run(args: &Args) -> Result<()> {
    args.card.require_own_card()?;
    let report = Report::new(Output::new(args.report.as_deref(), "mlx4-selftest.json")?);
    let (mut subject, file) = (args.card.prepare()?, report.file.clone());
    subject.on_action = Some(Arc::new(move || file.note_open_card()));
    let mut tester = Tester { args, subject, report };
    if let Some(card) = tester.find_boot()? {
        tester.exercise(&card)?;
        tester.report.step("probe", "function-reset", || {
            ensure!(args.risky, NOT_ASKED);
            reset_under_firmware(&card, &tester.subject)
        })?;
    }
    let report = &mut tester.report;
    let scenarios = scenarios::ALL.map(|(name, _)| ("scenario", name));
    for (part, name) in scenarios.into_iter().chain(probes::ALL.map(|probe| ("probe", probe.name))) {
        if !report.has(name) {
            report.step(part, name, || Err(Skipped("it needs a card with a usable port").into()))?;
        }
    }
    let [passed, failed, skipped] =
        [Verdict::Passed, Verdict::Failed, Verdict::Skipped].map(|verdict| report.count(verdict));
    report.origin.iter().try_for_each(print)?;
    let output = &report.file.output;
    let fate = match output.has_earlier() {
        true => format!("the card did not open, so {} is as it was", output.path().display()),
        false => format!("the report is {}", output.path().display()),
    };
    print(format_args!("{passed} passed, {failed} failed, {skipped} skipped; {fate}"))?;
    ensure!(failed == 0, "{failed} steps failed");
    Ok(())
}
