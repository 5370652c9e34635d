//! `docs/golden.json`, and the page that describes the same bytes.

use mlx4_model::layout::Field;
use mlx4_model::layout::context::{QP_CONTEXT, modify_qp, qpc, srqc};
use mlx4_model::layout::queue::cqe;
use mlx4_model::layout::wqe::control;
use serde_json::{Value, json};

use crate::lab::{Lab, assert_has, assert_is_current, project_file};
use crate::porting::{first_message, packets};

fn bytes_of(record: &Value) -> Vec<u8> {
    hex::decode(["mailbox", "wqe", "cqe", "bytes"].iter().find_map(|key| record[key].as_str()).unwrap_or(""))
        .unwrap()
}

/// Each with its kind and its label.
fn of_the_first_message(records: &[Value]) -> Vec<(&Value, &'static str, String)> {
    let nth = |step: &str, nth| {
        records.iter().filter(|record| record["name"] == step || record["event"] == step).nth(nth).unwrap()
    };
    let numbered = |step: &str, number: &Value| {
        records.iter().find(|record| record["name"] == step && record["in_modifier"] == *number).unwrap()
    };
    let (send, receive, completion) = (nth("send", 0), nth("receive", 0), nth("completion", 0));
    let mut all = vec![
        (nth("INIT_HCA", 0), "init-hca", "INIT_HCA with the default profile".into()),
        (nth("SW2HW_EQ", 0), "eq", "SW2HW_EQ of the asynchronous queue".into()),
        (numbered("SW2HW_CQ", &completion["cqn"]), "cq", "SW2HW_CQ of the receives' CQ".into()),
        (nth("SW2HW_MPT", 0), "mpt", "SW2HW_MPT of the sender's buffers".into()),
        (
            numbered("SW2HW_SRQ", &receive["srqn"]),
            "srq",
            "SW2HW_SRQ of the XRC SRQ that the message is for".into(),
        ),
    ];
    for (role, qpn) in [("target", &receive["qpn"]), ("initiator", &send["qpn"])] {
        all.extend(
            ["RST2INIT_QP", "INIT2RTR_QP", "RTR2RTS_QP"]
                .map(|step| (numbered(step, qpn), "qp", format!("{step} of the XRC {role}"))),
        );
    }
    all.extend([
        (send, "send-wqe", "The XRC send".into()),
        (receive, "srq-wqe", "The SRQ's WQE that takes it".into()),
        (completion, "cqe", "Its CQE, in which the model has put junk wherever a card may".into()),
    ]);
    all
}

/// What a label says of a WQE's opcode, and of an error's syndrome.
const REQUESTS: [(u64, &str); 4] =
    [(0x08, "RDMA write"), (0x10, "RDMA read"), (0x12, "fetch and add"), (0x11, "compare and swap")];
const ERRORS: [(u64, &str); 4] = [
    (0x13, "remote access error"),
    (0x05, "flushed"),
    (0x01, "local length error"),
    (0x12, "remote invalid request"),
];

fn of_a_selftest(records: &[Value]) -> Vec<(&Value, &'static str, String)> {
    let mut all = Vec::new();
    for (opcode, name) in REQUESTS {
        let at = records
            .iter()
            .position(|record| record["service"] == 6 && control::OPCODE.get(&bytes_of(record)) == opcode)
            .unwrap();
        let completion = records[at..].iter().find(|record| record["event"] == "completion").unwrap();
        all.extend([
            (&records[at], "send-wqe", format!("An XRC {name}")),
            (completion, "cqe", format!("The CQE of that {name}")),
        ]);
    }
    for (syndrome, name) in ERRORS {
        let is_it = |entry: &[u8]| cqe::OPCODE.get(entry) == 0x1e && cqe::SYNDROME.get(entry) == syndrome;
        let record = records
            .iter()
            .find(|record| record["event"] == "completion" && is_it(&bytes_of(record)))
            .unwrap();
        let side = if cqe::IS_SEND.is_set(&bytes_of(record)) { "a request" } else { "an XRC receive" };
        all.push((record, "cqe", format!("The error CQE of {side}: {name}")));
    }
    all
}

#[test]
fn the_golden_structures_are_current() {
    let (lab, first) = first_message();
    lab.run("selftest -d model:clock=virtual,loopback=forced --no-blueflame --trace all").output();
    let text = lab.read("all");
    let is_of_a_queue =
        |line: &&str| line.contains(r#""event":"send""#) || line.contains(r#""event":"completion""#);
    let later: Vec<Value> =
        text.lines().filter(is_of_a_queue).map(|line| serde_json::from_str(line).unwrap()).collect();
    let structures = [of_the_first_message(&first), of_a_selftest(&later)].concat().into_iter().map(
        |(record, kind, about)| {
            let decoded = lab
                .run(&format!("decode {kind} --pad --json {}", hex::encode(bytes_of(record))))
                .json()["entries"][0]
                .take();
            let fields =
                decoded["fields"].as_array().unwrap().iter().filter(|field| field["bits"].is_array());
            let fields = fields
                .filter(|field| field["value"] != "0" || kind == "cqe")
                .map(|field| format!("\n    {field}"));
            let head = json!({ "about": about, "kind": kind, "bytes": decoded["bytes"] }).to_string();
            format!(
                "\n  {},\"fields\":[{}\n  ]}}",
                head.trim_end_matches('}'),
                fields.collect::<Vec<_>>().join(",")
            )
        },
    );
    let text = format!(
        "{{\"format\":\"mlx4-golden\",\"version\":1,\"structures\":[{}\n]}}\n",
        structures.collect::<Vec<_>>().join(",")
    );
    assert_is_current("docs/golden.json", &text);
    labels_agree_with_the_bytes();
    the_page_agrees_with_the_bytes(&lab);
}

fn golden(label: &str) -> Vec<u8> {
    let file: Value = serde_json::from_str(&project_file("docs/golden.json")).unwrap();
    let mut found = file["structures"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|structure| structure["about"].as_str().unwrap().contains(label));
    let bytes = bytes_of(found.next().unwrap());
    assert!(found.next().is_none(), "{label}");
    bytes
}

fn of_qp(step: &str, role: &str, field: Field) -> u64 {
    field.at(QP_CONTEXT).get(&golden(&format!("{step}_QP of the XRC {role}")))
}

fn labels_agree_with_the_bytes() {
    let (srq, wqe, entry) = (golden("that the message is for"), golden("The XRC send"), golden("Its CQE"));
    assert_eq!([control::SRQN.get(&wqe), cqe::REMOTE_QPN_OR_SRQN.get(&entry)], [srqc::SRQN.get(&srq); 2]);
    let [target, initiator] = ["target", "initiator"].map(|role| of_qp("RST2INIT", role, qpc::QPN));
    assert_eq!([target >> 23, initiator >> 23, cqe::QPN.get(&entry)], [1, 0, target]);
    assert_eq!(
        ["target", "initiator"].map(|role| of_qp("RST2INIT", role, qpc::XRCD)),
        [srqc::XRCD.get(&srq), 0]
    );
    assert_eq!(
        ["target", "initiator"].map(|role| of_qp("INIT2RTR", role, qpc::REMOTE_QPN)),
        [initiator, target]
    );
    for (opcode, name) in REQUESTS {
        let (wqe, entry) = (golden(&format!("An XRC {name}")), golden(&format!("of that {name}")));
        assert_eq!(
            [control::OPCODE.get(&wqe), cqe::OPCODE.get(&entry), cqe::IS_SEND.get(&entry)],
            [opcode, opcode, 1]
        );
        assert!(control::SRQN.is_set(&wqe));
    }
    assert_eq!(cqe::QPN.get(&golden("an XRC receive: local length error")) >> 23, 1);
}

fn the_page_agrees_with_the_bytes(lab: &Lab) {
    let (page, srq, entry) =
        (project_file("docs/porting-xrc.md"), golden("that the message is for"), golden("Its CQE"));
    let (srqn, xrcd, target) = (srqc::SRQN.get(&srq), srqc::XRCD.get(&srq), cqe::QPN.get(&entry));
    let (initiator, slot) = (of_qp("RST2INIT", "initiator", qpc::QPN), cqe::WQE_INDEX.get(&entry));
    let picture = page.split("```").nth(1).unwrap();
    let numbers =
        picture.split(|letter: char| !letter.is_alphanumeric()).filter_map(|word| word.strip_prefix("0x"));
    assert!(
        numbers
            .map(|digits| u64::from_str_radix(digits, 16).unwrap())
            .all(|number| [srqn, target, initiator].contains(&number)),
        "{picture}"
    );
    for part in [
        format!("target QP {target:#x}: no queues, domain {xrcd}"),
        format!("is SRQ {srqn:#x} in domain {xrcd}?"),
        format!("initiator QP {initiator:#x}"),
        format!("dword 2: {srqn:#x}"),
        format!("wqe_index: {slot} "),
        format!("its slot {slot} "),
    ] {
        assert_has(picture, &[&part]);
    }

    let packet_file = std::fs::read(lab.path("p")).unwrap();
    let request = packets(&packet_file).into_iter().find(|packet| packet[8] >> 5 == 5).unwrap();
    for (header, bytes) in [("BTH", &request[8..20]), ("XRCETH", &request[20..24])] {
        assert_has(
            &page,
            &[&format!("{header} {} ", bytes.chunks(4).map(hex::encode).collect::<Vec<_>>().join(" "))],
        );
    }

    // A row of the table of transitions has the mask, and the fields, of the golden mailbox.
    let fields = modify_qp::LAYOUT.fields();
    for role in ["target", "initiator"] {
        for step in ["RST2INIT", "INIT2RTR", "RTR2RTS"] {
            let mask = modify_qp::OPTIONAL.get(&golden(&format!("{step}_QP of the XRC {role}")));
            let row = page.lines().find(|line| line.starts_with(&format!("| {step}_QP | {role} |"))).unwrap();
            assert_has(row, &[&format!("| {mask:#x} |")]);
            assert!(
                row.split('`').skip(1).step_by(2).all(|name| fields.iter().any(|(known, _)| known == name)),
                "{row}"
            );
        }
    }
}
