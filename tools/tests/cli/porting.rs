//! What a porter is given: the reference files, `trace check`, and captures.
//!
//! `MLX4_UPDATE_REFERENCE=1` rewrites the files in `docs/` that these tests compare with.

use std::fmt::Write;
use std::process::Command;

use mlx4_model::layout::{Layout, context, queue, wqe};
use serde_json::Value;

use crate::lab::{Lab, assert_has, assert_is_current, assert_refused, project_file};

/// A port starts with the doorbell, so the reference files do without BlueFlame.
pub const ONE_MESSAGE: &str = "xrc -d model:clock=virtual --no-blueflame --lid 1 --senders 1 --srqs 1 --messages 1 --rx-depth 1 --tx-depth 2";

/// A lab with the trace `t`, which ends with the first XRC receive, and the capture `p`.
pub fn first_message() -> (Lab, Vec<Value>) {
    let lab = Lab::new();
    lab.run(&format!("{ONE_MESSAGE} --trace t --pcap p")).output();
    let text = lab.read("t");
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    let lines = &lines[..=lines.iter().position(|line| line.contains(r#""completion""#)).unwrap()];
    lab.write("t", lines.concat());
    (lab, lines.iter().map(|line| serde_json::from_str(line).unwrap()).collect())
}

#[test]
fn the_annotated_trace_is_current() {
    assert_is_current(
        "docs/first-message.txt",
        first_message().0.run("trace show --explain t").output().trim_start(),
    );
}

/// Each table follows a comment that names its layout, and perhaps the only fields to show.
#[test]
fn the_layout_tables_are_current() {
    let layouts: [&Layout; 7] = [
        &context::srqc::LAYOUT,
        &context::qpc::LAYOUT,
        &queue::cqe::LAYOUT,
        &wqe::control::LAYOUT,
        &wqe::data::LAYOUT,
        &wqe::link::LAYOUT,
        &mlx4_model::layout::command::hcr::LAYOUT,
    ];
    for name in ["docs/hw-notes.md", "docs/porting-xrc.md"] {
        let (mut text, mut is_in_table) = (String::new(), false);
        for line in project_file(name).lines() {
            is_in_table &= line.starts_with('|');
            if !is_in_table {
                writeln!(text, "{line}").unwrap();
            }
            let Some(words) = line.strip_prefix("<!-- layout ").and_then(|rest| rest.strip_suffix(" -->"))
            else {
                continue;
            };
            let words: Vec<_> = words.split(' ').collect();
            let fields = layouts.iter().find(|layout| layout.name == words[0]).unwrap().fields();
            assert!(words[1..].iter().all(|word| fields.iter().any(|(name, _)| name == word)), "{line}");
            text += "| Offset | Bits | Field |\n|---|---|---|\n";
            for (name, field) in
                fields.iter().filter(|(name, _)| words.len() == 1 || words.contains(&&**name))
            {
                let (offset, high, low) = field.position();
                let bits = if high == low { high.to_string() } else { format!("{high}:{low}") };
                writeln!(text, "| {offset:#04x} | {bits} | `{name}` |").unwrap();
            }
            is_in_table = true;
        }
        assert!(text.contains("| Offset |"));
        assert_is_current(name, &text);
    }
}

#[test]
fn every_rule_has_its_section_and_every_fact_its_evidence() {
    let notes = project_file("docs/hw-notes.md");
    let anchors: Vec<_> = notes
        .lines()
        .filter_map(|line| Some(line.strip_prefix("## ")?.to_lowercase().replace(' ', "-")))
        .collect();
    mlx4_model::RULES
        .iter()
        .for_each(|rule| assert!(anchors.contains(&rule.section.into()), "{}", rule.name));
    for table in notes.split("| Fact | Source | Evidence |\n|---|---|---|\n").skip(1) {
        for row in table.lines().take_while(|line| line.starts_with('|')) {
            let mut marks = row.rsplit('|').nth(1).unwrap().trim().split(", ");
            assert!(marks.all(|mark| ["read", "exercised", "reported", "unknown"].contains(&mark)), "{row}");
        }
    }
    assert!(!notes.contains("| Fact | Source |\n"));
}

#[test]
fn check_passes_our_own_traces_on_every_card() {
    let lab = Lab::new();
    for (card, flags) in [("cx2", ""), ("cx3", ",manager=on"), ("cx3pro", " --like-linux")] {
        lab.run(&format!("xrc --messages 20 --trace t -d model:clock=virtual,card={card}{flags}")).output();
        let output = lab.run("trace check t").output();
        assert!(
            output.ends_with(&format!("on the model of a {card}; replies differ in 0 fields\n")),
            "{output}"
        );
    }
}

#[test]
fn check_names_the_rule_the_field_and_the_page() {
    let (lab, _) = first_message();
    let original = lab.read("t");
    let without =
        |name: &str| original.split_inclusive('\n').filter(|line| !line.contains(name)).collect::<String>();
    lab.write("t", without("SW2HW_CQ"));
    let run = lab.run("trace check t");
    run.assert_fails(1, "the trace breaks the model's rules");
    assert_has(
        &run.out,
        &[
            "broken rule object-missing: SW2HW_SRQ 0x40, field cqn: the card does not own CQ 0x82 (see docs/hw-notes.md#objects)",
        ],
    );

    lab.write("t", original.replace("0e0e0618", "0f0e0618"));
    assert_has(
        &lab.run("trace check t").output(),
        &["QUERY_DEV_CAP log_max_srq_size: the card gave 0xf, the model 0xe", "differ in 1 fields"],
    );
    lab.write(
        "t",
        original
            .split_inclusive('\n')
            .take_while(|line| !line.contains(r#""reply","opcode":4086"#))
            .collect::<String>(),
    );
    assert_has(&lab.run("trace check t").output(), &["RUN_FW status: the card gave no reply"]);
    lab.write("t", "hello");
    lab.run("trace check t").assert_fails(1, "is not a trace");
}

/// The packets of a capture, from the local route header on.
pub fn packets(file: &[u8]) -> Vec<&[u8]> {
    let (mut rest, mut packets) = (&file[24..], Vec::new());
    while !rest.is_empty() {
        let length = usize::from(u16::from_be_bytes([rest[16 + 10], rest[16 + 11]])) - 16;
        packets.push(&rest[32..][..length]);
        rest = &rest[32 + length..];
    }
    packets
}

#[test]
fn a_capture_has_each_messages_srq() {
    let lab = Lab::new();
    lab.run("xrc -d model:clock=virtual --senders 1 --srqs 1 --messages 3 --rx-depth 1 --size 4097 --pcap p")
        .output();
    let file = std::fs::read(lab.path("p")).unwrap();
    let last = packets(&file).into_iter().rev().find(|packet| packet[8] == 0xa3).unwrap();
    // An XRC send's last packet: immediate data, one byte, three of padding, and SRQ 0x40.
    assert_eq!(
        (last.len(), last[9] >> 4 & 3, &last[20..24]),
        (8 + 12 + 4 + 4 + 4 + 4 + 2, 3, &[0, 0, 0, 0x40][..])
    );
    assert_refused("xrc -d unix:none --pcap p", 2, "--pcap needs `-d model`");
    assert_refused("xrc -d model --pcap no/such/place", 1, "cannot write the capture");
}

#[test]
#[ignore = "it needs tshark, and .ci/run has that"]
fn tshark_reads_a_capture_of_every_kind_of_packet() {
    let lab = Lab::new();
    lab.run("selftest -d model:clock=virtual --pcap p").output();
    lab.with_cards("--pcap q", || {
        let flags = "bench send_lat -c UD -x 0 -n 5 --reset function";
        lab.run_both(flags, flags).into_iter().for_each(|run| drop(run.output()));
    });
    let read = |file: &str| {
        let fields = "-T fields -e infiniband.bth.opcode -e infiniband.grh.dgid -e _ws.malformed -e _ws.expert.message";
        // RoCE version 2 has its own checksum, and sends UDP's as zero.
        let settings = "--disable-protocol rpcordma -o udp.ignore_ipv6_zero_checksum:TRUE";
        let run = lab.spawn(&mut Command::new("tshark"), &format!("-r {file} {settings} {fields}")).finish();
        assert_eq!(run.status, Some(0), "{}", run.err);
        assert_eq!(run.out.lines().count(), packets(&std::fs::read(lab.path(file)).unwrap()).len());
        run.out.lines().map(|line| line.trim().to_owned()).collect::<std::collections::BTreeSet<_>>()
    };
    // Sends, writes, reads, atomics and acknowledgements of RC, then UC, UD and XRC.
    let opcodes = [
        4, 5, 6, 7, 8, 10, 12, 13, 14, 15, 17, 18, 19, 20, 23, 36, 100, 160, 163, 164, 165, 170, 172, 176,
        177, 178, 179, 180,
    ];
    assert_eq!(read("p"), opcodes.map(|opcode| opcode.to_string()).into());
    assert_eq!(
        read("q"),
        ["100\tfe80::2:c903:c0:de01", "100\tfe80::2:c903:c0:de11"].map(String::from).into()
    );
    for (gids, destination) in
        [("-x 0", "\tfe80::202:c9ff:fec0:de01"), ("-x 1", ""), ("--address 10.0.0.1 --vlan 7 -x 3", "")]
    {
        lab.run(&format!("bench send_bw -n 5 -s 8 --loopback -d model:link=eth {gids} --pcap r")).output();
        assert_eq!(read("r"), [4, 17].map(|opcode| format!("{opcode}{destination}")).into(), "{gids}");
    }
}
