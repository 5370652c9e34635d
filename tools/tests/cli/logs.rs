//! `decode`, with whole logs as people paste them.

use serde_json::Value;

use crate::lab::{Lab, Run, assert_has};

const CRASH: [u32; 16] =
    [0x0018_05a5, 0, 0x2007_15b6, 0, 0x0018_050c, 1, 0x2fd8, 0x84, 0xdb9f, 0x4000, 0, 0, 0, 0, 0, 0];
const PREFIX: &str = "Jan 09 03:04:05 rack2 kernel: ";
const DMAR: &str = "DMAR:[DMA Read] Request device [82:00.0] fault addr ffe41000\n";
const CONTENTS: &str = "<mlx4_ib> dump_cqe: CQE contents 00000311 00000000 00000000 00000000 00000000 00000000 00076f02 0000005e\n";
const SUMMARY: &str = "mlx4_en: ens1: CQE error - cqn 0x91, ci 0x2, vendor syndrome: 0x57 syndrome: 0x4\n";
const DUMPS: &str = "00000000: 00 00 03 11 00 00 00 00 00 00 00 00 00 00 00 00\n\
    00000010: 00 00 00 00 00 00 00 00 00 02 57 04 00 00 00 5e\n\
    mlx4_en: ens1: Related WQE - qpn 0x311, wqe index 0x2, wqe size 0x40\n\
    00000000: 80 00 00 0a 00 00 00 02 00 00 00 0e 00 00 00 00\n\
    00000010: 00 00 00 42 00 00 01 00 00 00 00 00 ff ff d0 02\n\
    00000020: 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00\n\
    00000030: 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00\n";
const MLX5_HEX: &str = "00000000 00000000 00000000 00000000\n00000000 00000000 00000000 00000000\n\
    00000000 00000000 00000000 00000000\n00000000 00008813 10000123 0001c1d3\n";

fn decode(arguments: &str, input: impl AsRef<[u8]>) -> Run {
    Lab::new().start(&format!("decode {arguments}")).with_input(input)
}

fn buffer(device: &str, words: [u32; 16]) -> Vec<String> {
    let lines = words
        .iter()
        .enumerate()
        .map(|(nth, word)| format!("mlx4_core {device}:   buf[{nth:02x}]: {word:08x}\n"));
    [format!("mlx4_core {device}: Internal error detected:\n")].into_iter().chain(lines).collect()
}

fn logged(text: &str) -> String {
    text.lines().map(|line| format!("{PREFIX}{line}\n")).collect()
}

/// Without the places, which change with the form.
fn entries(input: impl AsRef<[u8]>) -> Vec<[Value; 3]> {
    let entries = decode("--json", input).json()["entries"].take();
    entries
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| ["kind", "fields", "notes"].map(|key| entry[key].clone()))
        .collect()
}

#[test]
fn a_words_place_in_the_error_buffer_comes_from_its_index() {
    let lines = buffer("0000:82:00.0", CRASH);
    let plain = decode("", logged(&lines.concat())).output();
    assert_has(
        &plain,
        &["error-buffer of 0000:82:00.0: code = 0x1805a5 firmware = 0x200715b6 (probably 2.7.5558)"],
    );
    for (form, text) in [
        ("after a fault", DMAR.to_owned() + &lines.concat()),
        ("among others", lines.join(DMAR)),
        ("newest first", lines.iter().rev().cloned().collect()),
        ("twice", lines.iter().map(|line| line.repeat(2)).skip(1).collect()),
    ] {
        assert_eq!(decode("", logged(&text)).output(), plain, "{form}");
        assert_eq!(decode("catas", logged(&text)).output(), plain.split_once('\n').unwrap().1, "{form}");
    }
    let cut = decode("", logged(&lines[3..].concat())).output();
    assert!(!cut.contains("code ="), "{cut}");
    assert_has(&cut, &["probably 2.7.5558", "the log lacks these words of it: 00 01"]);

    let other = buffer("0000:03:00.0", [0x11; 16]);
    let both: String = lines.iter().zip(&other).map(|(first, second)| format!("{first}{second}")).collect();
    assert_has(
        &decode("", both).output(),
        &["82:00.0, at line 3 code = 0x1805a5", "03:00.0, at line 4 code = 0x11 "],
    );
}

#[test]
fn all_ones_mean_that_the_card_has_left_the_bus() {
    for (kind, text) in [
        ("", buffer("0000:82:00.0", [u32::MAX; 16]).concat()),
        ("error-buffer", "ffffffff ".repeat(16)),
        ("hcr", "ffffffff ".repeat(7)),
    ] {
        let out = decode(kind, text).output();
        assert!(out.contains("the card has left the bus") && !out.contains(" = "), "{out}");
    }
}

#[test]
fn a_summary_gives_what_it_says_and_nothing_else() {
    let line =
        "mlx4: local QP operation err (QPN 260092, WQE index 9a9e0000, vendor syndrome 6f, opcode = 5e)";
    for kind in ["", "cqe"] {
        let out = decode(kind, line).output();
        let parts = [
            "qpn = 0x260092",
            "wqe_index = 0x9a9e",
            "vendor_syndrome = 0x6f",
            "(local QP operation error",
            "(a send)",
        ];
        assert_has(&out, &parts);
        assert!(!out.contains("byte_count"), "{out}");
        let out = decode(kind, logged(SUMMARY)).output();
        assert_has(&out, &["syndrome = 0x4 (local protection error", "vendor_syndrome = 0x57", "cqn = 0x91"]);
        assert!(!out.contains("qpn"), "{out}");
    }
    for (line, parts) in [
        ("mlx4_en: ens1: CQE completed in error - vendor syndrom:249 syndrom:5", ["0xf9", "(flushed"]),
        (
            "mlx4_core 0000:82:00.0: command 0x19 failed: fw status = 0x9",
            ["(RST2INIT_QP)", "(bad object state)"],
        ),
        (
            "mlx4_core 0000:82:00.0: command 0xff6 timed out (go bit not cleared)",
            ["(RUN_FW)", "never finished"],
        ),
        ("mlx4_core 0000:82:00.0: CQ overrun on CQN 000091", ["number = 0x91", "(overrun)"]),
        (
            "mlx4_core 0000:82:00.0: Unhandled event 13(00) on EQ 4 at index 7.",
            ["eqe of", "(last WQE reached)"],
        ),
    ] {
        assert_has(&decode("", logged(line)).output(), &parts);
    }
}

#[test]
fn every_record_of_a_log_is_found_however_it_was_pasted() {
    let kernels = "<mlx4_ib> mlx4_ib_handle_error_cqe: local QP operation err (QPN 000311, WQE index 7, vendor syndrome 6f, opcode = 5e)\n";
    let noise = "usb 1-1: new device\n00000000: 01 02 03 04 05 06 07 08 09 0a 0b 0c 0d 0e 0f 10\n";
    let log = logged(
        &[
            noise,
            kernels,
            CONTENTS,
            CONTENTS,
            SUMMARY,
            DUMPS,
            noise,
            DMAR,
            &buffer("0000:82:00.0", CRASH).concat(),
        ]
        .concat(),
    );
    let expected = entries(&log);
    assert_eq!(
        Vec::from_iter(expected.iter().map(|[kind, ..]| kind)),
        ["cqe", "cqe", "cqe", "send-wqe", "error-buffer"]
    );
    let parts = [
        "entry 1: cqe, at line 5 qpn = 0x311",
        "entry 2: cqe of ens1",
        "(local protection error",
        "data0.address = 0xffffd002",
    ];
    assert_has(&decode("", &log).output(), &parts);
    assert_eq!(decode("cqe --json", &log).json()["entries"].as_array().unwrap().len(), 3);

    let wrapped: String = log
        .split(' ')
        .enumerate()
        .map(|(nth, word)| format!("{word}{}", if nth % 7 == 6 { "\n" } else { " " }))
        .collect();
    for (form, text) in [
        ("CRLF", log.replace('\n', "\r\n").into_bytes()),
        ("one line", log.replace('\n', " ").into_bytes()),
        ("wrapped", wrapped.into_bytes()),
        ("quoted", log.replace(PREFIX, "> > [  12.500000] ").into_bytes()),
        (
            "coloured",
            log.replace(PREFIX, "\x1b[32m[ 1.5] \x1b[0m\x1b[31m").replace('\n', "\x1b[0m\n").into_bytes(),
        ),
        ("from a web page", log.replace(' ', "\u{a0}").into_bytes()),
        ("JSON", log.replace(PREFIX, "{\"MESSAGE\":\"").replace('\n', "\"}\n").into_bytes()),
        ("UTF-16", format!("\u{feff}{log}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
    ] {
        assert_eq!(entries(text), expected, "{form}");
    }
}

#[test]
fn what_is_not_there_is_not_made_up() {
    let cut =
        decode("", SUMMARY.to_owned() + &DUMPS[..DUMPS.find("00000010: 00 00 00 42").unwrap()]).output();
    assert!(cut.contains("the log has 16 of its 32 bytes") && !cut.contains("data0"), "{cut}");
    let mlx5 = format!("mlx5: rack2: got completion with error:\n{MLX5_HEX}");
    for (arguments, text, status, cause) in [
        ("", &*mlx5, 1, "another card's format"),
        ("cqe", &mlx5, 1, "another card's format"),
        ("cqe", MLX5_HEX, 1, "another card's format"),
        ("", "ib_mthca 0000:08:00.0:   buf[00]: 0012f6f8", 1, "it comes from mthca"),
        ("", &CONTENTS[..70], 1, "line 1: the rest of this message is missing"),
        ("", DMAR, 1, "no record of an mlx4 driver"),
        ("", MLX5_HEX, 2, "does not say what its hex is"),
        ("eqe", CONTENTS, 1, "the log has no eqe, but it has a cqe"),
    ] {
        decode(arguments, text).assert_fails(status, cause);
    }
}

#[test]
fn a_number_in_a_nearby_sentence_does_not_shift_bare_hex() {
    let context = "06000040 01000005 00000080 00000000\n".repeat(3);
    assert_eq!(decode("srq", logged(DMAR) + &context).output(), decode("srq", &context).output());
    let indexed: Vec<_> = (0..13).map(|nth| format!("ctx[{nth:02x}]: 00000001\n")).collect();
    assert_has(&decode("srq", indexed[..12].concat()).output(), &["srqn = 0x1"]);
    decode("srq", indexed[..3].concat() + &indexed[4..].concat())
        .assert_fails(1, "line 4 has the wrong index");
}

#[test]
fn our_own_fatal_line_is_a_record() {
    let failed = Lab::new().run("xrc -d model:clock=virtual,fatal=now");
    assert_has(&decode("", failed.err).output(), &["error-buffer: code = 0x", "probably 2.42.5000"]);
}
