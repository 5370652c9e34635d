//! One thing that was pasted or logged. A log may give only some of a structure's bits, and the rest are not zeroes.

use mlx4_model::layout::Field;
use mlx4_model::layout::wqe::service;
use serde_json::json;

use crate::fields::{self, Value, kind::Kind, meaning};

pub struct Record {
    /// None for a message that holds no structure.
    pub(super) kind: Option<Kind>,
    pub(super) service: u8,
    /// Where it starts in a log.
    pub(super) line: Option<usize>,
    pub(super) device: Option<String>,
    pub(super) bytes: Vec<u8>,
    /// A bit for each of `bytes` that was given.
    pub(super) known: Vec<u8>,
    /// What the message says beside the structure.
    pub(super) extra: Vec<Value>,
    pub(super) notes: Vec<String>,
}

impl Record {
    /// With nothing known yet.
    pub(super) fn new(kind: Option<Kind>) -> Self {
        let size = kind.and_then(Kind::layout).map_or(0, |layout| layout.size);
        let (bytes, known, (line, device, extra, notes)) = (vec![0; size], vec![0; size], Default::default());
        Self { kind, service: service::RC, line, device, bytes, known, extra, notes }
    }

    pub fn whole(kind: Kind, service: u8, bytes: Vec<u8>) -> Self {
        Self { service, known: vec![0xff; bytes.len()], bytes, ..Self::new(Some(kind)) }
    }

    pub(super) fn set(&mut self, field: Field, value: u32) {
        field.set(&mut self.bytes, value);
        field.set(&mut self.known, u64::MAX);
    }

    /// What lies beyond the structure is left out.
    pub(super) fn put(&mut self, offset: usize, run: &[u8]) {
        for ((byte, known), given) in self.bytes.iter_mut().zip(&mut self.known).skip(offset).zip(run) {
            (*byte, *known) = (*given, 0xff);
        }
    }

    pub(super) fn is_whole(&self) -> bool {
        self.known.iter().all(|&bits| bits == 0xff)
    }

    /// Whether it says nothing of a card.
    pub(super) fn is_blank(&self) -> bool {
        self.extra.is_empty() && self.known.iter().all(|&bits| bits == 0)
    }

    fn knows(&self, value: &Value) -> bool {
        let (Some(offset), Some([high, low])) = (value.offset, value.bits) else { return true };
        let last = offset + (high as usize / 32 + 1) * 4 - 1;
        (low..=high)
            .all(|bit| self.known.get(last - bit as usize / 8).is_some_and(|bits| bits >> (bit % 8) & 1 == 1))
    }

    /// A read of a register gives all ones when nothing answers it.
    fn is_from_a_lost_card(&self) -> bool {
        matches!(self.kind, Some(Kind::ErrorBuffer | Kind::Hcr))
            && !self.is_blank()
            && self.bytes == self.known
    }

    fn values(&self) -> Vec<Value> {
        let kind = self.kind.filter(|_| !self.is_from_a_lost_card());
        let mut values = kind.map(|kind| kind.fields(self.service, &self.bytes)).unwrap_or_default();
        if !self.is_whole() {
            values.retain(|value| self.knows(value));
        }
        values.into_iter().chain(self.extra.iter().cloned()).collect()
    }

    fn all_notes(&self) -> Vec<&str> {
        let lost = self.is_from_a_lost_card().then_some(meaning::LEFT_THE_BUS);
        lost.into_iter().chain(self.notes.iter().map(String::as_str)).collect()
    }

    fn kind_name(&self) -> String {
        self.kind.map_or("message".into(), Kind::name)
    }

    pub(super) fn title(&self) -> String {
        self.kind_name() + &self.device.as_ref().map(|device| format!(" of {device}")).unwrap_or_default()
    }

    /// Of a part of a structure, zeroes are shown too, since what is left out is then unknown.
    pub fn text(&self, all: bool) -> String {
        let table = fields::table(&self.values(), all || !self.is_whole() || self.kind.is_none(), 0);
        let notes: String = self.all_notes().iter().map(|note| format!("{note}\n")).collect();
        match (table + &notes).trim_end() {
            "" => "every field is 0".into(),
            text => text.into(),
        }
    }

    pub(super) fn json(&self) -> serde_json::Value {
        json!({
            "kind": self.kind_name(),
            "line": self.line,
            "device": self.device,
            "bytes": (self.kind.is_some() && self.is_whole()).then(|| hex::encode(&self.bytes)),
            "fields": self.values(),
            "notes": self.all_notes(),
        })
    }
}
