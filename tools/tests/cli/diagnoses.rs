//! For each fault that the model can inject: the first line names its cause, and the advice works.

use std::collections::BTreeSet;

use crate::lab::{Lab, Run, assert_has, run};

/// How a run gets past a fault.
enum Remedy {
    /// It does so by itself.
    Unneeded,
    /// With the fault still there, by the flags that the message gives.
    Flags(&'static str),
    /// By doing what the message says, which leaves a card with these options.
    Mended(&'static str, &'static str),
}

use Remedy::*;

/// The model's options, the command's flags, what the first line says, and the remedy.
const FAULTS: [(&str, &str, &str, Remedy); 29] = [
    ("fail=INIT_HCA", "", "INIT_HCA (0x0) failed", Mended("Try --like-linux", "")),
    ("fail=SW2HW_SRQ", "", "SW2HW_SRQ (0x40) failed", Mended("Run it again", "")),
    ("hang=SW2HW_CQ", "", "gave up on the firmware command SW2HW_CQ", Mended("again to reset it", "")),
    ("fatal=now", "", "the firmware reports a fatal error", Mended("open it again", "")),
    ("loss=100", "", "packets are being lost", Mended("check the cable", "loss=0")),
    ("flap=1", "", "", Unneeded),
    ("restart=manager,manager=on", "", "", Unneeded),
    ("interrupts=lost", "", "its interrupts do not", Flags("--no-interrupts")),
    ("msix=off", "", "MSI-X could not be enabled", Flags("--no-interrupts")),
    ("semaphore=held", "", "flash semaphore", Mended("--clear_semaphore", "semaphore=free")),
    ("semaphore=held", "--reset function", "RUN_FW", Mended("holds the flash semaphore", "semaphore=free")),
    ("bus=dead", "", "it has left the bus", Mended("PCIe errors", "bus=alive")),
    ("reset=fails", "--reset function", "resetting the function failed", Flags("--reset soft")),
    ("mappings=3", "", "no more DMA mappings", Mended("raise", "mappings=999")),
    ("map=2", "", "mapping memory for DMA failed", Mended("mlx4ctl doctor", "")),
    ("alloc=3", "", "bytes for DMA failed", Mended("mlx4ctl doctor", "")),
    ("corrupt=cqe@50", "", "the card wrote a damaged completion", Mended("run it again", "")),
    ("corrupt=eqe", "", "was lost or damaged", Mended("run it again", "")),
    ("corrupt=reply", "", "", Unneeded),
    ("unmap=ignored", "", "were unmapped; that range stays out of use", Unneeded),
    ("wake=500", "", "", Unneeded),
    ("wake=100000", "", "the card does not respond", Mended("open it again", "")),
    ("sense=fails,link=eth", "", "SENSE_PORT", Flags("--port-type eth")),
    ("sense=100000,link=eth", "", "port 1 has no link", Flags("--port-type eth")),
    ("overheat=now", "", "the card is overheating", Unneeded),
    ("bad-cable=1", "", "port 1 has a bad cable", Unneeded),
    ("unsupported-cable=now", "", "does not support a cable", Unneeded),
    ("request=unknown", "", "refused a request of the firmware", Unneeded),
    ("request=join", "", "", Unneeded),
];

fn xrc(options: &str, flags: &str) -> Run {
    run(&format!("xrc -d model:clock=virtual,{options} --messages 200 {flags}"))
}

#[test]
fn the_first_line_names_the_cause_and_the_advice_works() {
    for (fault, flags, cause, remedy) in FAULTS {
        let Run { status, err, .. } = xrc(fault, flags);
        let first = err.lines().next().unwrap_or("");
        assert!(first.contains(cause) && first.is_empty() == cause.is_empty(), "{fault}: {err}");
        assert!(!err.contains("check LID"), "{fault}: {err}");
        let (advice, mended) = match remedy {
            Unneeded => {
                assert_eq!(status, Some(0), "{fault}: {err}");
                continue;
            }
            Flags(flags) => (flags, xrc(fault, flags)),
            Mended(advice, options) => (advice, xrc(options, flags)),
        };
        let error = err.lines().find(|line| line.starts_with("error:")).unwrap();
        assert!(status == Some(1) && error.contains(advice), "{fault}: {err}");
        assert!(
            advice.contains("like-linux") || fault == "fatal=now" || !error.contains("like-linux"),
            "{fault}: {err}"
        );
        assert_eq!(mended.status, Some(0), "{fault}: {}", mended.err);
    }
}

/// Most of a reply's bytes are of no use to the driver, so only some damage shows.
#[test]
fn a_reply_that_makes_no_sense_is_suspected() {
    let mut runs = (1..=40).map(|seed| xrc(&format!("corrupt=reply@{},seed={seed}", 2 + seed % 5), ""));
    let failed = runs.find(|run| run.err.contains("which no known mlx4 card does")).unwrap();
    assert_has(failed.err.lines().next().unwrap(), &["Its reply may have been damaged", "run it again"]);
}

#[test]
fn no_fault_is_left_out() {
    let refusal = run("model inject --socket none nonsense=1").err;
    let list = refusal.split_once("the faults are ").unwrap().1.lines().next().unwrap();
    let key = |fault: &str| fault.split('=').next().unwrap().to_owned();
    assert_eq!(
        BTreeSet::from_iter(list.split(", ").map(key)),
        BTreeSet::from_iter(FAULTS.map(|(fault, ..)| key(fault)))
    );
}

#[test]
fn running_again_mends_what_strikes_once_on_the_same_card() {
    let lab = Lab::new();
    lab.with_cards("", || {
        for (fault, flags) in [("fail=INIT_HCA", "--like-linux"), ("fail=SW2HW_SRQ", "")] {
            lab.run(&format!("model inject --socket a {fault}")).output();
            let command = "xrc -d unix:a --reset function --lid 1 --messages 20";
            lab.run(command).assert_fails(1, &fault[5..]);
            lab.run(&format!("{command} {flags}")).output();
        }
    });
}

#[test]
fn a_flap_in_mid_run_is_blamed_on_the_link() {
    let lab = Lab::new();
    lab.with_cards("", || {
        for (endless, short, ready) in [
            ("bench write_bw -s 8 -D 1000", "bench write_bw -n 9", "#bytes"),
            ("pingpong -n 100000000", "pingpong", "remote:"),
        ] {
            let both = |test: &str| [1, 2].map(|lid| format!("{test} --reset function --lid {lid}"));
            let [server, client] = both(endless);
            let mut ends = lab.start_both(&server, &client);
            ends.iter_mut().for_each(|end| end.await_output(ready));
            lab.run("model inject --socket a flap=1").output();
            for Run { status, err, .. } in ends.map(|end| end.finish()) {
                assert_has(
                    err.lines().next().unwrap(),
                    &["port 1 lost its link", "check the cable, and run it again"],
                );
                assert!(status == Some(1) && !err.contains("LID"), "{err}");
            }
            let [server, client] = both(short);
            lab.run_both(&server, &client).into_iter().for_each(|end| drop(end.output()));
        }
    });
}

#[test]
fn unequal_mtus_are_named_at_both_ends() {
    let lab = Lab::new();
    lab.with_cards("", || {
        let play = |mtus: [u32; 2]| {
            let [server, client] =
                [0, 1].map(|nth| format!("pingpong --reset function --lid {} -m {}", nth + 1, mtus[nth]));
            lab.run_both(&server, &client)
        };
        for mtus in [[1024, 2048], [2048, 1024]] {
            for (end, own) in play(mtus).iter().zip(mtus) {
                assert_has(
                    end.err.lines().next().unwrap(),
                    &[&format!("error: the two ends differ in --mtu, which is {own} here")],
                );
            }
        }
        play([2048; 2]).into_iter().for_each(|end| drop(end.output()));
    });
}
