//! What a dump shows.

use std::collections::BTreeMap;

use clap::ValueEnum;
use mlx4_model::layout::Kind as FieldKind;
use mlx4_model::layout::boot::query_port;
use mlx4_model::layout::context::{PRIMARY_PATH, QP_CONTEXT, path, qpc};
use mlx4_model::layout::mad::{ATTRIBUTE_DATA, port_info};
use mlx4_model::layout::queue::{cqe, cqe_opcode, syndrome};
use mlx4_vfio::Syndrome;
use serde::Deserialize;
use serde_json::Value;

use super::account::{Account, abridged, list, plain};
use super::story::Story;
use crate::commands::decode::paste;
use crate::commands::decode::record::Record;
use crate::fields::{self, kind::Kind};
use crate::files::trace;

const QP_IN_ERROR: u64 = 6;
const PORT_ACTIVE: u64 = 4;

pub(super) fn account(dump: &Value) -> Account {
    let (mut account, versions) = (Account::new("a dump"), &dump["versions"]);
    let device = plain(&dump["device"]);
    let caveat = if device.starts_with("model") || device.starts_with("unix:") {
        " (a software model, not a card)"
    } else {
        ""
    };
    let arguments: Vec<_> = list(&dump["arguments"]).iter().map(plain).collect();
    account.find(format!(
        "`{}` ran on {device}{caveat}, firmware {}.",
        arguments.join(" "),
        plain(&versions["firmware"])
    ));
    account.find(format!("The reason for it: {}", plain(&dump["reason"])));
    ["device", "reason", "versions"].iter().for_each(|key| account.keep(key, &dump[key]));
    account.keep("pci", &dump["card"]["pci"]);

    error_buffer(&mut account, &dump["card"]["error_buffer"]);
    let reason = plain(&dump["reason"]);
    if reason.contains("interrupt") || reason.contains("MSI-X") {
        account.advise("Check the host's interrupt remapping, or run it again with --no-interrupts.");
    } else if !matches!(&*reason, "mlx4ctl dump" | "SIGUSR1") {
        account.advise("Follow any advice in the reason above. `mlx4ctl selftest` tests the card alone.");
    }
    let mut story = Story::default();
    let events = list(&dump["last_events"]).iter().filter_map(|event| trace::Record::deserialize(event).ok());
    events.for_each(|record| story.take(&record.event.tidied()));
    bus(&mut account, &dump["card"]["pci"]);
    records(&mut account, list(&dump["card"]["records"]));
    story.tell(&mut account);
    account
}

fn error_buffer(account: &mut Account, words: &Value) {
    let mut bytes = hex::decode(list(words).iter().map(plain).collect::<String>()).unwrap_or_default();
    account.facts.insert("error buffer".into(), hex::encode(bytes.get(..4).unwrap_or_default()));
    if bytes.iter().all(|&byte| byte == 0xff) && !bytes.is_empty() {
        account.find("The error buffer reads all ones: the card has left the bus.");
        account.advise(
            "Look for PCIe errors in the kernel's log, and check the card's slot, power and cooling.",
        );
    } else if bytes.iter().any(|&byte| byte != 0) {
        bytes.resize(64, 0);
        account.find(format!(
            "The firmware has crashed. Its error buffer has:\n{}",
            Record::whole(Kind::ErrorBuffer, 0, bytes).text(false)
        ));
        account.advise("Run it again with --like-linux. If the firmware still crashes, update it, and send this file with a report.");
    }
}

fn bus(account: &mut Account, pci: &Value) {
    for kind in ["uncorrectable", "correctable"] {
        if let Some(bits) = pci[format!("{kind}_errors")].as_str().filter(|&bits| bits != "0x0") {
            account.find(format!("PCI Express has logged {kind} errors: {bits}."));
            account.advise(
                "`lspci -vv` names the PCI Express errors. Seat the card again, or try another slot.",
            );
        }
    }
}

fn records(account: &mut Account, records: &[Value]) {
    let (mut lines, mut counts, mut qps) = (Vec::new(), BTreeMap::<_, u32>::new(), BTreeMap::new());
    let mut active_ports = 0;
    for record in records {
        let (kind, number) = (plain(&record["kind"]), record["number"].as_u64().unwrap_or(0));
        *counts.entry(kind.clone()).or_default() += 1;
        let Some(bytes) = record["bytes"].as_str().and_then(|bytes| hex::decode(bytes).ok()) else {
            lines.push(format!("The card did not give {kind} {number:#x}: {}", plain(&record["error"])));
            continue;
        };
        let Ok(known) = Kind::from_str(&kind, false) else { continue };
        let values = known.fields(0, &bytes);
        let comparable = values.iter().filter(|value| value.is_named() && value.kind != FieldKind::Address);
        account.facts.extend(
            comparable.map(|value| (format!("{kind} {number:#x} {}", value.name), value.text.clone())),
        );
        match known {
            Kind::Qp => drop(qps.insert(number, bytes.get(QP_CONTEXT..).unwrap_or_default().to_vec())),
            Kind::Cq => lines.extend(failed_completions(account, number, &record["ring"])),
            Kind::QueryPort if !query_port::LINK_UP.is_set(&bytes) => {
                lines.push(format!("Port {number} has no link."))
            }
            Kind::PortInfo => {
                let info = bytes.get(ATTRIBUTE_DATA..).unwrap_or_default();
                let state = values
                    .iter()
                    .find(|value| value.name == "state")
                    .and_then(|value| value.meaning.as_deref());
                active_ports += u32::from(port_info::STATE.get(info) == PORT_ACTIVE);
                lines.push(format!(
                    "Port {number} is {}, with LID {}.",
                    state.unwrap_or("in no known state"),
                    port_info::LID.get(info)
                ));
            }
            Kind::PortCounters | Kind::TransportCounters => {
                let is_trouble = |name: &str| {
                    known == Kind::TransportCounters || matches!(name, "link_downed" | "send_discards")
                };
                let raised: Vec<_> = values
                    .into_iter()
                    .filter(|value| value.is_named() && !value.is_zero() && is_trouble(&value.name))
                    .collect();
                if raised.iter().any(|value| value.name == "link_downed") {
                    account.advise(format!("Port {number} has lost its link at some time: check its cable."));
                }
                let whose = if known == Kind::PortCounters {
                    format!("Port {number}")
                } else {
                    "The transport".into()
                };
                let counters = fields::table(&raised, false, 0).trim_end().replace('\n', ", ");
                lines.extend((!raised.is_empty()).then(|| format!("{whose} has counted: {counters}.")));
            }
            _ => {}
        }
    }
    if !qps.is_empty() && active_ports == 0 && counts.contains_key("port-info") {
        account.advise("No port is ACTIVE: check the cable, and that a subnet manager runs.");
    }
    lines.extend(qps.iter().filter_map(|(&qpn, context)| connection(qpn, context, &qps)));
    account.findings.extend(abridged(lines));
    let counts: Vec<_> = counts.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
    account.find(if counts.is_empty() {
        "It has no context of the card's.".into()
    } else {
        format!("It has these records: {}.", counts.join(", "))
    });
}

/// A QP that has failed, with what its peer must agree with.
fn connection(qpn: u64, context: &[u8], all: &BTreeMap<u64, Vec<u8>>) -> Option<String> {
    let mtu = |context: &[u8]| 128_u32 << qpc::MTU.get(context);
    let (peer, lid) = (qpc::REMOTE_QPN.get(context), path::REMOTE_LID.at(PRIMARY_PATH).get(context));
    let partner =
        all.get(&peer).filter(|other| qpc::REMOTE_QPN.get(other) == qpn && mtu(other) != mtu(context));
    (qpc::STATE.get(context) == QP_IN_ERROR).then(|| {
        format!(
            "The {} QP {qpn:#x} is in the error state. Its peer is QP {peer:#x} at LID {lid}, its MTU is {}{}, and it sends PSN {:#x} and expects {:#x}.",
            fields::service_name(qpc::SERVICE.get(context) as u8),
            mtu(context),
            partner.map(|other| format!(" against that QP's {}", mtu(other))).unwrap_or_default(),
            qpc::SEND_PSN.get(context),
            qpc::RECEIVE_PSN.get(context),
        )
    })
}

/// The errors in a ring, apart from the flushes that follow from them. The first half of a 64-byte entry is filler.
fn failed_completions(account: &mut Account, cqn: u64, ring: &Value) -> Vec<String> {
    let rows = list(ring).iter().filter_map(Value::as_str).filter_map(|row| paste::parse(row, None).ok());
    let mut lines = Vec::new();
    for row in rows {
        let errors = row
            .as_chunks::<{ cqe::SIZE }>()
            .0
            .iter()
            .filter(|entry| cqe::OPCODE.get(*entry) == u64::from(cqe_opcode::ERROR));
        for entry in errors.filter(|entry| cqe::SYNDROME.get(*entry) != u64::from(syndrome::FLUSHED)) {
            let (cause, side) = (
                Syndrome::from_code(cqe::SYNDROME.get(entry) as u8),
                if cqe::IS_SEND.is_set(entry) { "send" } else { "receive" },
            );
            lines.push(format!(
                "In CQ {cqn:#x}, a {side} of QP {:#x} failed with {cause}.",
                cqe::QPN.get(entry)
            ));
            account.advise("Get the peer's dump too, with SIGUSR1, and give `mlx4ctl explain` both to see where their QPs differ.");
        }
    }
    lines
}
