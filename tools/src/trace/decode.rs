//! Mailboxes and WQEs as named fields, by the model's tables. Every bit that is set appears.

use mlx4_model::layout::command::Command;
use mlx4_model::layout::wqe::{self, control, data, link};
use mlx4_model::layout::{Kind, Layout};

pub struct Value {
    pub name: String,
    pub kind: Kind,
    /// In hexadecimal, or `0`.
    pub text: String,
}

impl Value {
    pub fn new(name: impl Into<String>, kind: Kind, value: u64) -> Value {
        Value { name: name.into(), kind, text: if value == 0 { "0".into() } else { format!("{value:#x}") } }
    }

    pub fn is_zero(&self) -> bool {
        self.text == "0"
    }
}

/// The fields of one structure, then the bits that no field names. Missing bytes count as zero.
fn structure(prefix: &str, layout: &Layout, bytes: &[u8]) -> Vec<Value> {
    let mut bytes = bytes.to_vec();
    bytes.resize(layout.size.max(bytes.len().next_multiple_of(4)), 0);
    let named = layout.fields().into_iter().map(|(name, field)| {
        let name = format!("{prefix}{name}");
        if !field.is_run() {
            return Value::new(name, field.kind(), field.get(&bytes));
        }
        let run = field.bytes(&bytes);
        let used = run.iter().rposition(|&byte| byte != 0);
        Value { name, kind: field.kind(), text: used.map_or("0".into(), |last| hex::encode(&run[..=last])) }
    });
    let unnamed = layout.unnamed(&bytes).into_iter();
    named
        .chain(
            unnamed
                .map(|(at, bits)| Value::new(format!("{prefix}unnamed@{at:#x}"), Kind::Value, bits.into())),
        )
        .collect()
}

/// A mailbox of which the model knows no layout.
fn raw(bytes: &[u8]) -> Vec<Value> {
    Vec::from_iter((!bytes.is_empty()).then(|| Value {
        name: "unnamed".into(),
        kind: Kind::Value,
        text: hex::encode(bytes),
    }))
}

pub fn input(opcode: u16, op_modifier: u8, mailbox: &[u8]) -> Vec<Value> {
    let command = Command::by_opcode(opcode);
    match command.and_then(|command| command.input(op_modifier)) {
        Some(layout) if command.is_some_and(Command::takes_pages) => {
            mailbox.chunks(layout.size).flat_map(|page| structure("page.", layout, page)).collect()
        }
        Some(layout) => structure("", layout, mailbox),
        None => raw(mailbox),
    }
}

pub fn output(opcode: u16, op_modifier: u8, mailbox: &[u8]) -> Vec<Value> {
    match Command::by_opcode(opcode).and_then(|command| command.output(op_modifier)) {
        Some(layout) => structure("", layout, mailbox),
        None => raw(mailbox),
    }
}

/// A send WQE. Inline data is payload, so only its length appears.
pub fn send(service: u8, bytes: &[u8]) -> Vec<Value> {
    let (mut values, mut offset) = (Vec::new(), 0);
    for header in wqe::headers(service, control::OPCODE.get(bytes) as u8) {
        let rest = bytes.get(offset..).unwrap_or_default();
        values.extend(structure(&format!("{}.", header.name), header, &rest[..rest.len().min(header.size)]));
        offset += header.size;
    }
    for (nth, (_, entry)) in wqe::entries(bytes, offset).enumerate() {
        if data::INLINE.is_set(entry) {
            values.push(Value::new(
                format!("inline{nth}.byte_count"),
                Kind::Value,
                data::BYTE_COUNT.get(entry),
            ));
        } else {
            values.extend(structure(&format!("data{nth}."), &data::LAYOUT, entry));
        }
    }
    values
}

/// A receive WQE, up to and including the entry that ends its list.
pub fn receive(in_srq: bool, bytes: &[u8]) -> Vec<Value> {
    let (header, list) = bytes.split_at(if in_srq { link::SIZE.min(bytes.len()) } else { 0 });
    let mut values = if in_srq { structure("link.", &link::LAYOUT, header) } else { Vec::new() };
    for (nth, entry) in list.chunks(data::SIZE).enumerate() {
        if data::LKEY.get32(entry) == wqe::END_OF_LIST {
            values.extend(structure("end.", &data::LAYOUT, entry));
            break;
        }
        values.extend(structure(&format!("data{nth}."), &data::LAYOUT, entry));
    }
    values
}

pub fn service_name(service: u8) -> String {
    let name = match service {
        wqe::service::RC => "rc",
        wqe::service::UC => "uc",
        wqe::service::UD => "ud",
        wqe::service::XRC => "xrc",
        wqe::service::MLX => "mlx",
        _ => return format!("service{service}"),
    };
    name.into()
}
