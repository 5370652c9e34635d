//! Mailboxes and WQEs as named fields, by the model's tables. Every bit that is set appears.

pub mod kind;
pub mod meaning;

use mlx4_model::layout::command::Command;
use mlx4_model::layout::mad::{self, ATTRIBUTE_DATA, smp};
use mlx4_model::layout::queue::{self, eqe};
use mlx4_model::layout::wqe::{self, control, data, large_send, link, service};
use mlx4_model::layout::{Field, Kind, Layout};

pub const SERVICES: [(u8, &str); 5] = [
    (service::RC, "rc"),
    (service::UC, "uc"),
    (service::UD, "ud"),
    (service::XRC, "xrc"),
    (service::MLX, "mlx"),
];

#[serde_with::skip_serializing_none]
#[derive(Clone, serde::Serialize)]
pub struct Value {
    pub name: String,
    /// The big-endian word that holds it, or the first byte of a run.
    pub offset: Option<usize>,
    /// Its highest and its lowest bit there.
    pub bits: Option<[u32; 2]>,
    #[serde(skip)]
    pub kind: Kind,
    /// In hexadecimal, or `0`.
    #[serde(rename = "value")]
    pub text: String,
    pub meaning: Option<String>,
}

impl Value {
    pub fn new(name: impl Into<String>, kind: Kind, value: u64) -> Value {
        let text = if value == 0 { "0".into() } else { format!("{value:#x}") };
        Value { name: name.into(), offset: None, bits: None, kind, text, meaning: None }
    }

    pub fn is_zero(&self) -> bool {
        self.text == "0"
    }

    pub fn is_named(&self) -> bool {
        !self.name.contains("unnamed")
    }
}

/// An address whose low bits hold something else is shown, and given, in its place in the word.
pub fn shift(field: Field) -> u32 {
    match field.position() {
        (_, 63, low) if field.kind() == Kind::Address => low,
        _ => 0,
    }
}

/// One line for each. Without `all`, a zero appears only if it means something.
pub fn table(values: &[Value], all: bool, indent: usize) -> String {
    let is_telling = |value: &Value| {
        value.meaning.is_some() && ["opcode", "type", "service"].iter().any(|end| value.name.ends_with(end))
    };
    let line = |value: &Value| {
        let number = value.text.strip_prefix("0x").and_then(|digits| u32::from_str_radix(digits, 16).ok());
        let is_quantity =
            !["flags", "mask", "offset", "key", "optional"].iter().any(|part| value.name.contains(part));
        let decimal = number.filter(|&number| number > 9 && value.kind == Kind::Value && is_quantity);
        let note =
            value.meaning.clone().or(decimal.filter(|_| value.is_named()).map(|number| number.to_string()));
        format!(
            "{:indent$}{} = {}{}\n",
            "",
            value.name,
            value.text,
            note.map(|note| format!(" ({note})")).unwrap_or_default()
        )
    };
    values.iter().filter(|value| all || !value.is_zero() || is_telling(value)).map(line).collect()
}

pub fn structure(prefix: &str, layout: &Layout, bytes: &[u8]) -> Vec<Value> {
    segment(prefix, layout, bytes, 0)
}

/// The fields of a structure that starts `base` bytes into another, then the bits that no field names. Missing
/// bytes count as zero.
fn segment(prefix: &str, layout: &Layout, bytes: &[u8], base: usize) -> Vec<Value> {
    let mut bytes = bytes.to_vec();
    bytes.resize(layout.size.max(bytes.len().next_multiple_of(4)), 0);
    let fields = layout.fields();
    let other = |wanted: &str| {
        fields.iter().find(|(name, _)| name == wanted).map_or(0, |(_, field)| field.get(&bytes))
    };
    let named = fields.iter().map(|(name, field)| {
        let (offset, high, low) = field.at(base).position();
        let mut value = Value::new(format!("{prefix}{name}"), field.kind(), 0);
        if field.is_run() {
            let run = field.bytes(&bytes);
            value.text =
                run.iter().rposition(|&byte| byte != 0).map_or(value.text, |last| hex::encode(&run[..=last]));
        } else {
            value = Value::new(value.name, value.kind, field.get(&bytes) << shift(*field));
            value.meaning = meaning::of(layout.name, name, field.get(&bytes), &other);
        }
        Value { offset: Some(base + offset), bits: Some([high, low]), ..value }
    });
    let unnamed = layout.unnamed(&bytes).into_iter();
    named
        .chain(
            unnamed
                .map(|(at, bits)| Value::new(format!("{prefix}unnamed@{at:#x}"), Kind::Value, bits.into())),
        )
        .collect()
}

/// An event, with the fields that its type has.
pub fn event(bytes: &[u8]) -> Vec<Value> {
    let mut values = structure("", &eqe::LAYOUT, bytes);
    let (detail, has_number) = match eqe::TYPE.get(bytes) as u8 {
        queue::event::COMMAND => (&queue::command_event::LAYOUT, false),
        queue::event::CQ_ERROR => (&queue::cq_error_event::LAYOUT, true),
        queue::event::PORT_CHANGE => (&queue::port_event::LAYOUT, false),
        queue::event::MANAGEMENT_CHANGE => (&queue::management_event::LAYOUT, false),
        _ => return values,
    };
    values.extend(structure("", detail, bytes));
    values.retain(|value| value.is_named() && (has_number || value.name != "number"));
    values
}

/// A mailbox of which the model knows no layout.
fn raw(bytes: &[u8]) -> Vec<Value> {
    Vec::from_iter(
        (!bytes.is_empty())
            .then(|| Value { text: hex::encode(bytes), ..Value::new("unnamed", Kind::Value, 0) }),
    )
}

pub fn input(opcode: u16, op_modifier: u8, in_modifier: u32, mailbox: &[u8]) -> Vec<Value> {
    let command = Command::by_opcode(opcode);
    match command.and_then(|command| command.input(op_modifier, in_modifier)) {
        Some(layout) if command.is_some_and(Command::takes_pages) => {
            mailbox.chunks(layout.size).flat_map(|page| structure("page.", layout, page)).collect()
        }
        Some(layout) => structure("", layout, mailbox),
        None => raw(mailbox),
    }
}

pub fn output(opcode: u16, op_modifier: u8, mailbox: &[u8]) -> Vec<Value> {
    match Command::by_opcode(opcode).and_then(|command| command.output(op_modifier)) {
        Some(layout) if std::ptr::eq(layout, &smp::LAYOUT) => management_reply(mailbox),
        Some(layout) => structure("", layout, mailbox),
        None => raw(mailbox),
    }
}

/// A management packet, with the fields of its attribute if that is known.
fn management_reply(packet: &[u8]) -> Vec<Value> {
    let mut values = structure("", &smp::LAYOUT, packet);
    let layout = match (smp::CLASS.get(packet) & 0x7f, smp::ATTRIBUTE.get(packet)) {
        (1, 0x11) => &mad::node_info::LAYOUT,
        (1, 0x15) => &mad::port_info::LAYOUT,
        (4, 0x12) => &mad::port_counters::LAYOUT,
        _ => return values,
    };
    let data = packet.get(ATTRIBUTE_DATA..).unwrap_or_default();
    values.retain(|value| value.name != "data");
    values.extend(segment(
        &format!("{}.", layout.name),
        layout,
        &data[..data.len().min(layout.size)],
        ATTRIBUTE_DATA,
    ));
    values
}

/// A send WQE. Inline data is payload, so only its length appears.
pub fn send(service: u8, bytes: &[u8]) -> Vec<Value> {
    let (mut values, mut offset) = (Vec::new(), 0);
    for header in wqe::headers(service, control::OPCODE.get(bytes) as u8) {
        let rest = bytes.get(offset..).unwrap_or_default();
        values.extend(segment(
            &format!("{}.", header.name),
            header,
            &rest[..rest.len().min(header.size)],
            offset,
        ));
        offset += header.size;
    }
    if control::OPCODE.get(bytes) == u64::from(wqe::opcode::LSO)
        && let Some(start) = bytes.get(offset..offset + large_send::SIZE)
    {
        values.extend(segment("large_send.", &large_send::LAYOUT, start, offset));
        offset +=
            (large_send::SIZE + large_send::HEADER_BYTES.get(start) as usize).next_multiple_of(data::SIZE);
    }
    for (nth, (at, entry)) in wqe::entries(bytes, offset).enumerate() {
        if data::INLINE.is_set(entry) {
            values.push(Value::new(
                format!("inline{nth}.byte_count"),
                Kind::Value,
                data::BYTE_COUNT.get(entry),
            ));
        } else {
            values.extend(segment(&format!("data{nth}."), &data::LAYOUT, entry, at));
        }
    }
    values
}

/// A receive WQE, up to and including the entry that ends its list.
pub fn receive(in_srq: bool, bytes: &[u8]) -> Vec<Value> {
    let (header, list) = bytes.split_at(if in_srq { link::SIZE.min(bytes.len()) } else { 0 });
    let mut values = if in_srq { structure("link.", &link::LAYOUT, header) } else { Vec::new() };
    for (nth, entry) in list.chunks(data::SIZE).enumerate() {
        let at = header.len() + nth * data::SIZE;
        if data::LKEY.get32(entry) == wqe::END_OF_LIST {
            values.extend(segment("end.", &data::LAYOUT, entry, at));
            break;
        }
        values.extend(segment(&format!("data{nth}."), &data::LAYOUT, entry, at));
    }
    values
}

pub fn service_name(service: u8) -> String {
    let known = SERVICES.iter().find(|&&(code, _)| code == service);
    known.map_or_else(|| format!("service{service}"), |(_, name)| (*name).into())
}
