//! A trace for each way of getting XRC wrong, and what `trace check` says of it.

use std::collections::BTreeSet;

use mlx4_model::layout::Field;
use mlx4_model::layout::boot::dev_cap;
use mlx4_model::layout::context::{PRIMARY_PATH, QP_CONTEXT, mpt, path, qpc, srqc};
use mlx4_model::layout::wqe::{control, opcode, remote};
use serde_json::Value;

use crate::lab::{Lab, assert_has, project_file};
use crate::porting::ONE_MESSAGE;

const BIT_23: u64 = 1 << 23;
/// In the order in which they are made.
const TARGET: usize = 0;
const INITIATOR: usize = 1;

#[derive(Clone)]
struct Trace(Vec<Value>);

impl Trace {
    fn recorded() -> Self {
        let lab = Lab::new();
        lab.run(&format!("{ONE_MESSAGE} --trace t")).output();
        Self(lab.read("t").lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }

    fn text(&self) -> String {
        self.0.iter().map(|record| format!("{record}\n")).collect()
    }

    fn place(&self, step: &str, nth: usize) -> usize {
        let mut places =
            (0..self.0.len()).filter(|&at| self.0[at]["name"] == step || self.0[at]["event"] == step);
        places.nth(nth).unwrap()
    }

    fn number(&self, step: &str, nth: usize) -> u64 {
        self.0[self.place(step, nth)]["in_modifier"].as_u64().unwrap()
    }

    fn bytes(&self, at: usize) -> (&'static str, Vec<u8>) {
        let key = if self.0[at]["wqe"].is_string() { "wqe" } else { "mailbox" };
        let mut bytes = hex::decode(self.0[at][key].as_str().unwrap()).unwrap();
        bytes.resize(if key == "wqe" { 48 } else { 256 }, 0);
        (key, bytes)
    }

    fn get(&self, step: &str, nth: usize, field: Field) -> u64 {
        field.at(if step.ends_with("_QP") { QP_CONTEXT } else { 0 }).get(&self.bytes(self.place(step, nth)).1)
    }

    fn set_at(&mut self, at: usize, field: Field, value: u64) {
        let (key, mut bytes) = self.bytes(at);
        field.set(&mut bytes, value);
        self.0[at][key] = hex::encode(bytes).into();
    }

    fn set(&mut self, step: &str, nth: usize, field: Field, value: u64) {
        self.set_at(
            self.place(step, nth),
            field.at(if step.ends_with("_QP") { QP_CONTEXT } else { 0 }),
            value,
        );
    }

    /// Everywhere, as a driver would.
    fn renumber(&mut self, qp: usize, change: fn(u64) -> u64) {
        let old = self.number("RST2INIT_QP", qp);
        self.set("RST2INIT_QP", qp, qpc::QPN, change(old));
        self.set("INIT2RTR_QP", 1 - qp, qpc::REMOTE_QPN, change(old));
        for record in &mut self.0 {
            let key = if record["name"].as_str().is_some_and(|name| name.ends_with("_QP")) {
                "in_modifier"
            } else {
                "qpn"
            };
            if record[key] == old {
                record[key] = change(old).into();
            }
        }
    }

    /// A command, with its reply.
    fn take(&mut self, step: &str, nth: usize) -> Vec<Value> {
        let at = self.place(step, nth);
        let reply = (at..).find(|&later| self.0[later]["event"] == "reply").unwrap();
        let reply = self.0.remove(reply);
        vec![self.0.remove(at), reply]
    }

    fn insert(&mut self, before: &str, records: Vec<Value>) {
        let at = self.place(before, 0);
        self.0.splice(at..at, records);
    }
}

type Mistake = (&'static str, &'static str, fn(&mut Trace));

/// What `trace check` calls it, some words of its line, and the mistake.
const MISTAKES: &[Mistake] = &[
    ("broken rule xrc-capability", "bit 3", |trace| {
        let reply = trace.place("QUERY_DEV_CAP", 0) + 1;
        trace.set_at(reply, dev_cap::FLAGS, dev_cap::FLAGS.get(&trace.bytes(reply).1) & !8);
    }),
    ("warning: xrc-reserved-domain", "among the 4", |trace| {
        trace.set("RST2INIT_QP", TARGET, qpc::XRCD, 1);
        (0..2).for_each(|nth| trace.set("SW2HW_SRQ", nth, srqc::XRCD, 1));
    }),
    ("broken rule xrc-domain-pd", "shares PD", |trace| {
        trace.set("RST2INIT_QP", TARGET, qpc::PD, trace.get("SW2HW_SRQ", 0, srqc::PD))
    }),
    ("broken rule xrc-domain-cq", "shares CQ", |trace| {
        trace.set("SW2HW_SRQ", 0, srqc::CQN, trace.get("RST2INIT_QP", TARGET, qpc::SEND_CQN))
    }),
    ("broken rule xrc-plain-srq", "without a cqn", |trace| trace.set("SW2HW_SRQ", 1, srqc::CQN, 0)),
    ("broken rule xrc-srq-domain", "has no domain", |trace| trace.set("SW2HW_SRQ", 1, srqc::XRCD, 0)),
    ("broken rule xrc-srq-domain", "is in domain 0x63", |trace| trace.set("SW2HW_SRQ", 0, srqc::XRCD, 0x63)),
    ("broken rule xrc-service", "service 6", |trace| trace.set("RST2INIT_QP", TARGET, qpc::SERVICE, 0)),
    ("broken rule xrc-bit-23", "bit 23 is missing from the number", |trace| {
        trace.renumber(TARGET, |qpn| qpn & !BIT_23)
    }),
    ("broken rule xrc-bit-23", "bit 23 is missing from the context", |trace| {
        trace.set("RST2INIT_QP", TARGET, qpc::QPN, trace.number("RST2INIT_QP", TARGET) & !BIT_23);
    }),
    ("broken rule xrc-bit-23", "bit 23 is missing: the target was made as", |trace| {
        let (at, qpn) = (trace.place("INIT2RTR_QP", TARGET), trace.number("RST2INIT_QP", TARGET));
        trace.0[at]["in_modifier"] = (qpn & !BIT_23).into();
    }),
    ("broken rule xrc-bit-23", "field remote_qpn: bit 23 is missing", |trace| {
        trace.set("INIT2RTR_QP", INITIATOR, qpc::REMOTE_QPN, trace.number("RST2INIT_QP", TARGET) & !BIT_23);
    }),
    ("warning: xrc-bit-23", "only if the peer is no mlx4", |trace| {
        trace.set("INIT2RTR_QP", INITIATOR, qpc::REMOTE_QPN, 0x999);
        trace.set("INIT2RTR_QP", INITIATOR, path::REMOTE_LID.at(PRIMARY_PATH), 77);
    }),
    ("broken rule xrc-bit-23", "has bit 23 but no domain", |trace| {
        trace.set("RST2INIT_QP", TARGET, qpc::XRCD, 0)
    }),
    ("broken rule xrc-bit-23", "has bit 23 but no domain", |trace| {
        trace.renumber(INITIATOR, |qpn| qpn | BIT_23)
    }),
    ("broken rule xrc-bit-23", "a QP that is no target has bit 23", |trace| {
        trace.renumber(INITIATOR, |qpn| qpn | BIT_23);
        trace.set("RST2INIT_QP", INITIATOR, qpc::SERVICE, 0);
    }),
    ("broken rule xrc-queues", "field uses_srq", |trace| trace.set("RST2INIT_QP", TARGET, qpc::USES_SRQ, 1)),
    ("broken rule xrc-queues", "needs a send ring", |trace| {
        trace.set("RST2INIT_QP", TARGET, qpc::MTT_ADDRESS, 0)
    }),
    ("broken rule xrc-queues", "field log_rq_size", |trace| {
        trace.set("RST2INIT_QP", INITIATOR, qpc::LOG_RQ_SIZE, 4)
    }),
    ("broken rule xrc-peer", "of the wrong kind", |trace| {
        trace.set("RST2INIT_QP", INITIATOR, qpc::SERVICE, 0)
    }),
    ("broken rule xrc-peer", "those send nothing", |trace| trace.set("RST2INIT_QP", INITIATOR, qpc::XRCD, 5)),
    ("broken rule xrc-peer", "has not reached RTR", |trace| {
        ["INIT2RTR_QP", "RTR2RTS_QP"].iter().for_each(|step| drop(trace.take(step, TARGET)))
    }),
    ("broken rule xrc-srqn", "names no SRQ", |trace| trace.set("send", 0, control::SRQN, 0)),
    ("broken rule xrc-srqn", "names no SRQ", |trace| {
        trace.set("send", 0, control::OPCODE, opcode::READ.into());
        trace.set("send", 0, control::SRQN, 0);
    }),
    ("broken rule xrc-srqn", "SRQ 0x10040 does not exist", |trace| {
        trace.set("send", 0, control::SRQN, 0x1_0040)
    }),
    ("broken rule xrc-srqn", "has gone", |trace| {
        let stop = trace.take("HW2SW_SRQ", 0);
        trace.insert("send", stop);
    }),
    ("warning: xrc-key", "not in the PD of SRQ", |trace| {
        trace.set("SW2HW_MPT", 0, mpt::PD, 99);
        trace.set("send", 0, control::OPCODE, opcode::WRITE.into());
        trace.set(
            "send",
            0,
            remote::RKEY.at(control::SIZE),
            (trace.get("SW2HW_MPT", 0, mpt::KEY) as u32).rotate_left(8).into(),
        );
    }),
    ("warning: xrc-teardown", "2ERR_QP has not come first", |trace| drop(trace.take("2ERR_QP", 0))),
    ("warning: xrc-srqn-reuse", "only just been freed", |trace| {
        let (make, stop) = (trace.clone().take("SW2HW_SRQ", 1), trace.clone().take("HW2SW_SRQ", 0));
        trace.insert("send", [stop, make].concat());
    }),
    ("broken rule object-in-use", "HW2SW_CQ", |trace| (0..2).for_each(|_| drop(trace.take("HW2SW_SRQ", 0)))),
    ("broken rule object-in-use", "HW2SW_CQ", |trace| (0..2).for_each(|_| drop(trace.take("2RST_QP", 0)))),
    ("broken rule object-state", "SW2HW_SRQ", |trace| {
        let again = trace.clone().take("SW2HW_SRQ", 1);
        trace.insert("send", again);
    }),
];

#[test]
fn check_names_each_mistake_that_a_trace_can_show() {
    let (lab, right) = (Lab::new(), Trace::recorded());
    assert_eq!(lab.start("trace check -").with_input(right.text()).output().lines().count(), 1);
    for (rule, words, mistake) in MISTAKES {
        let mut trace = right.clone();
        mistake(&mut trace);
        let run = lab.start("trace check /dev/stdin").with_input(trace.text());
        assert!(
            run.out.lines().any(|line| line.contains(rule) && line.contains(words)),
            "{rule}, {words}: {run:#?}"
        );
        assert_eq!(run.status, Some(rule.starts_with("broken").into()), "{rule}, {words}: {run:#?}");
    }
}

#[test]
fn the_page_lists_those_rules() {
    let page = project_file("docs/porting-xrc.md");
    let listed: BTreeSet<_> = page
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split('`').next())
        .filter(|rule| rule.starts_with("xrc-"))
        .collect();
    let tested = MISTAKES
        .iter()
        .filter_map(|(rule, ..)| rule.rsplit(' ').next())
        .filter(|rule| rule.starts_with("xrc-"));
    assert_eq!(listed, tested.collect());
}

#[test]
fn a_diff_sees_bit_23_too() {
    let (lab, mut trace) = (Lab::new(), Trace::recorded());
    lab.write(
        "right",
        format!("\u{feff}\n{}", trace.text()).encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    );
    trace.renumber(TARGET, |qpn| qpn & !BIT_23);
    let run = lab.start("trace diff right -").with_input(trace.text());
    run.assert_fails(1, "the traces differ");
    assert_has(
        &run.out,
        &["RST2INIT_QP/xrc-target qpn.bit_23 0x1 | 0", "INIT2RTR_QP/xrc-initiator remote_qpn.bit_23 0x1 | 0"],
    );
    lab.start("trace check -").with_input(format!("{}\n", trace.0[0])).assert_fails(1, "no command to check");
}
