//! What a self-test's report shows.

use serde_json::Value;

use super::account::{Account, abridged, list, plain};

/// Each way of booting, and the flags that choose it.
const WAYS: [(&str, &str); 6] = [
    ("reset-reopen", "--reset reopen"),
    ("reset-soft", "--reset soft"),
    ("reset-function", "--reset function"),
    ("small-profile", "the default profile, and not --like-linux"),
    ("like-linux", "--like-linux"),
    ("no-interrupts", "--no-interrupts"),
];

pub(super) fn account(report: &Value) -> Account {
    let (mut account, card, steps) =
        (Account::new("a self-test's report"), &report["card"], list(&report["steps"]));
    let with = |verdict: &'static str| steps.iter().filter(move |step| step["verdict"] == verdict);
    let caveat = if card["model"] == true { " (a software model, not a card)" } else { "" };
    let [passed, failed, skipped] = ["passed", "failed", "skipped"].map(|verdict| with(verdict).count());
    let place = if card.is_null() {
        "No card booted".into()
    } else {
        format!("On {}{caveat}, firmware {}", plain(&card["device"]), plain(&card["firmware"]))
    };
    account.find(format!("{place}: {passed} steps passed, {failed} failed, and {skipped} were skipped."));
    ["card", "kernel", "mlx4ctl"].iter().for_each(|key| account.keep(key, &report[key]));
    let line = |step: &Value| format!("{} {}", plain(&step["part"]), plain(&step["name"]));
    for step in steps {
        account.facts.insert(
            line(step),
            format!("{}: {}", plain(&step["verdict"]), plain(&step["detail"]))
                .trim_end_matches([':', ' '])
                .into(),
        );
    }

    for step in with("running") {
        account.find(format!("It stops in {}: the host hung there, or the run was ended.", line(step)));
        account
            .advise("Run it again with --trace FILE, whose last record is what hung, and without --risky.");
    }
    account.findings.extend(abridged(
        with("failed").map(|step| format!("{} failed: {}", line(step), plain(&step["detail"]))).collect(),
    ));
    let answers = with("passed").filter(|step| step["part"] == "probe");
    account.findings.extend(abridged(
        answers.map(|step| format!("{} found: {}", line(step), plain(&step["detail"]))).collect(),
    ));

    let ways = |verdict| with(verdict).filter_map(|step| WAYS.iter().find(|(name, _)| step["name"] == *name));
    match (ways("passed").next(), ways("failed").next()) {
        (Some((_, flags)), Some(_)) => {
            account.advise(format!("Not every way of booting works. Use {flags}."))
        }
        (None, Some(_)) => account.advise(
            "No way of booting works. Mend the first failure above; `mlx4ctl doctor` checks the host.",
        ),
        _ => {}
    }
    if with("failed").any(|step| step["part"] != "boot" || step["name"] == "port") {
        account.advise("Check that the port has a cable and a link. If it has, send this report, and the dump that the run left.");
    }
    for step in with("skipped") {
        account.advise(format!("For a skipped step: {}.", plain(&step["detail"])));
    }
    account
}
