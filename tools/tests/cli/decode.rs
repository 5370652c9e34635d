//! `decode`, with hex as people paste it.

use crate::lab::{Lab, Run, assert_has};

const CQE: &str = "00800209 00000000 00000041 00000000 00000000 00000040 0003f905 0000001e";

fn decode(arguments: &str, input: &str) -> Run {
    Lab::new().start(&format!("decode {arguments}")).with_input(input)
}

/// The model's reply is the mailbox that an owner of a ConnectX-3 Pro has published, and these are its figures.
#[test]
fn a_real_cards_capabilities_read_as_published() {
    let lab = Lab::new();
    lab.run("boot -d model:clock=virtual --trace t").output();
    let reply =
        lab.read("t").lines().find(|line| line.contains(r#""reply","opcode":3,"#)).unwrap().to_owned();
    let mut digits =
        serde_json::from_str::<serde_json::Value>(&reply).unwrap()["mailbox"].as_str().unwrap().to_owned();
    digits += &"0".repeat(512 - digits.len());
    let dwords: Vec<_> = (0..64).map(|nth| &digits[8 * nth..][..8]).collect();
    let page: String =
        (0..16).map(|row| format!("{row:x}0: {}\n", dwords[4 * row..][..4].join(" "))).collect();
    assert!(page.contains("\n40: eeff1f9d f677fbef 20020009 80090310\n"));
    assert_has(
        &decode("dev-cap", &page).output(),
        &[
            "flags = 0xeeff1f9df677fbef (RC UC UD XRC SRQ",
            "ports = 0x2 ",
            "log_uar_mib = 0x2 (4 MiB)",
            "log_min_page_size = 0x9 (512 bytes)",
            "reserved_xrcds = 0x4 log_max_xrcds = 0x10 (65536)",
            "log_max_requester_reads = 0x7 (128) log_max_responder_reads = 0x7 (128)",
            "log_max_message = 0x1e (1 GiB)",
            "max_counters = 0x100 (256)",
            "rdmarc_entry_size = 0x20 (32) qpc_entry_size = 0x100 (256) auxc_entry_size = 0x1 altc_entry_size = 0x40 (64)",
            "cmpt_entry_size = 0x40 (64) mtt_entry_size = 0x8 dmpt_entry_size = 0x40 (64)",
            "log_reserved_qps = 0x6 (64) log_max_qps = 0x18 (16777216)",
            "log_max_cq_size = 0x16 (4194304) log_reserved_cqs = 0x7 (128)",
            "system_eqs = 0x400 (1024)",
            "max_send_entries = 0x3e (62) max_send_wqe_size = 0x3f0 (1008)",
            "max_icm_size = 0x10000000000000 (4 PiB)",
        ],
    );
}

#[test]
fn every_way_to_paste_a_cqe_gives_the_same_fields() {
    let expected = decode("cqe", CQE).output();
    assert_has(
        &expected,
        &["qpn = 0x800209 (bit 23", "srqn = 0x41 (the SRQ", "(flushed: ", "opcode = 0x1e (error)"],
    );
    for pasted in [
        &format!(
            "mlx4_ib: error on CQ 80\r\n[ 81.25] mlx4_core 0000:03:00.0: CQE contents {}\r\n",
            CQE.to_uppercase()
        ),
        &format!("{}\n{CQE}", ["cccccccc"; 8].join(" ")),
        &CQE.replace(' ', ""),
        "00000000: 0080 0209 0000 0000 0000 0041 0000 0000  ...........A....\n\
         00000010: 0000 0000 0000 0040 0003 f905 0000 001e  .......@........\n",
        "00000000  00 00 00 00 00 00 00 00  00 00 00 00 00 00 00 00  |................|\n*\n\
         00000020  00 80 02 09 00 00 00 00  00 00 00 41 00 00 00 00  |...........A....|\n\
         00000030  00 00 00 00 00 00 00 40  00 03 f9 05 00 00 00 1e  |.......@........|\n00000040\n",
        &CQE.split(' ')
            .zip((0x100..).step_by(4))
            .map(|(word, at)| format!("{at:#010x} 0x{word}\n"))
            .collect::<String>(),
    ] {
        assert_eq!(decode("cqe", pasted).output(), expected, "{pasted}");
    }
    assert_eq!(decode(&format!("CQE {CQE}"), "").output(), expected);
    assert_eq!(
        decode("cqe --word-bytes 4", "{0x800209, 0, 0x41, 0, 0, 0x40, 0x3f905, 0x1e}").output(),
        expected
    );
    assert_eq!(
        decode("cqe --entry-bytes 32", &[CQE; 2].join("\n")).output(),
        format!("entry 0:\n{expected}entry 1:\n{expected}")
    );
}

#[test]
fn short_or_ambiguous_input_is_refused_with_the_cause() {
    for (kind, pasted, cause) in [
        ("cqe", "", "there is no hex"),
        ("cqe", &CQE[..26], "it has 12 bytes of 32"),
        ("cqe", &[CQE; 2].join(" "), "64 bytes are ambiguous"),
        ("cqe", &format!("{CQE} 00000000"), "the last entry is short"),
        ("cqe", "0x00800209 0x0 0x41", "0 has 1 digits where others have 8"),
        ("cqe", &CQE.replace("0041", "004l"), "line 1: \"0000004l\" is not hex"),
        ("cqe", "0000000 8000 0902 0000 0000", "swap each pair of bytes"),
        ("cq", "00: 00000000 00000000\n10: 00000000 00000000", "line 2 has offset 0x10, but 0x8 comes next"),
        ("cq", "00: 00000000 00000000\n*\n", "ends with `*`"),
        ("send-wqe", "0000000a 00000004 0000410c 00000000", "it has 16 bytes of 64"),
        ("qp", &"00".repeat(100_000), "more than 65536 bytes"),
        ("cqe ./no-such-file", "", "cannot read ./no-such-file"),
    ] {
        decode(kind, pasted).assert_fails(1, cause);
    }
    decode("cqx", "").assert_fails(2, "cqe");
}

#[test]
fn wqes_events_and_error_buffers_are_decoded_by_their_kind() {
    let write = "00000008 00000003 0000410c 00000000 00000100 00002000 00010000 00000000 00000040 00010100 00000100 00004000";
    assert_has(
        &decode("send-wqe", write).output(),
        &["(RDMA write)", "control.srqn = 0x41", "remote.rkey = 0x10000", "data0.byte_count = 0x40"],
    );
    assert_has(
        &decode("eqe --pad", "000a0000 00311234 0000001f").output(),
        &["(command done)", "0x31 (NOP) token = 0x1234"],
    );
    let words = (0..16).map(|nth| {
        format!("mlx4_core 0000:03:00.0:   buf[{nth:02x}]: {:08x}\n", if nth == 2 { 0x2007_15b6 } else { 0 })
    });
    assert_has(&decode("error-buffer", &words.collect::<String>()).output(), &["probably 2.7.5558"]);
    let fields =
        &decode("srq-wqe --json", "00000005 00000000 00000000 00000000 00000000 00000100 00000000 00000000")
            .json()["entries"][0]["fields"];
    assert_eq!(
        fields[0],
        serde_json::json!({ "name": "link.next", "offset": 0, "bits": [15, 0], "value": "0x5" })
    );
}
