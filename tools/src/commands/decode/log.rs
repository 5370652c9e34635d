//! The records that Linux's mlx4 drivers, rdma-core and this driver leave in a log.

use std::collections::HashMap;

use mlx4_model::layout::command::Command;
use mlx4_model::layout::queue::{cq_error_event, cqe, cqe_opcode, eqe, event, syndrome};
use mlx4_model::layout::wqe::control;
use mlx4_model::layout::{self, Field};

use super::record::Record;
use super::words::Words;
use crate::fields::{Value, kind::Kind, meaning};

const BUFFER_WORDS: usize = 16;
const ROW_BYTES: usize = 16;
const LARGEST_WQE: usize = 1024;
const CUT_SHORT: &str = "the rest of this message is missing or damaged; paste the whole of its line";

/// Whose message the words are part of.
#[derive(Clone, Copy, Default, PartialEq)]
enum Speaker {
    /// The line has no prefix.
    #[default]
    Nobody,
    Mlx4,
    /// The driver of another Mellanox card, whose messages look like mlx4's.
    Cousin(&'static str),
    Other,
}

#[derive(Default)]
struct Scanner<'a> {
    records: Vec<Record>,
    speaker: Speaker,
    device: Option<&'a str>,
    /// Where the message that is being tried starts.
    line: usize,
    /// For each device, its error buffer so far and the index of its last word.
    buffers: HashMap<Option<&'a str>, (usize, usize)>,
    /// The record whose rows of hex come next, and the bytes that have come.
    dump: Option<(usize, Vec<u8>)>,
}

/// In the order of the log.
pub fn records(text: &str) -> Vec<Record> {
    let (mut scanner, mut words) = (Scanner::default(), Words { rest: text, line: 1 });
    let mut line_of_prefix = 0;
    loop {
        let mut ahead = words;
        let Some(word) = ahead.next() else { break };
        scanner.line = ahead.line;
        // What is wrapped onto a line of its own keeps mlx4's prefix from the line before.
        if ahead.line != line_of_prefix && scanner.speaker != Speaker::Mlx4 {
            scanner.speaker = Speaker::Nobody;
        }
        if scanner.message(word, &mut words) {
            continue;
        }
        if word.contains(|letter: char| letter.is_alphabetic() && !letter.is_ascii_hexdigit()) {
            if std::mem::replace(&mut line_of_prefix, ahead.line) != ahead.line {
                (scanner.speaker, scanner.device) = (Speaker::Other, None);
            }
            scanner.prefix(word, ahead.rest);
        }
        words = ahead;
    }
    scanner.end_dump();
    scanner.records.iter_mut().for_each(note_missing_words);
    scanner.records
}

fn note_missing_words(record: &mut Record) {
    if record.kind == Some(Kind::ErrorBuffer) && !record.is_whole() {
        let missing = (0..BUFFER_WORDS).filter(|index| record.known[4 * index] == 0);
        let missing: Vec<_> = missing.map(|index| format!("{index:02x}")).collect();
        record.notes.push(format!("the log lacks these words of it: {}", missing.join(" ")));
    }
}

fn number(name: &str, value: u32, meaning: Option<&str>) -> Value {
    Value { meaning: meaning.map(String::from), ..Value::new(name, layout::Kind::Number, value.into()) }
}

impl<'a> Scanner<'a> {
    fn prefix(&mut self, word: &str, rest: &'a str) {
        let word = word.to_ascii_lowercase();
        if let Some(cousin) = ["mlx5", "mthca"].into_iter().find(|name| word.contains(name)) {
            self.speaker = Speaker::Cousin(cousin);
        } else if word.contains("mlx4") {
            self.speaker = Speaker::Mlx4;
            if matches!(&*word, "mlx4_core" | "mlx4_en") {
                let name =
                    rest.trim_start_matches(|letter: char| letter.is_whitespace() || ":>".contains(letter));
                let end = name.char_indices().take(32).find(|(_, letter)| letter.is_whitespace());
                self.device = end.and_then(|(end, _)| name[..end].strip_suffix(':'));
            }
        }
    }

    fn start(&mut self, kind: Option<Kind>) -> &mut Record {
        let device = self.device.map(String::from);
        self.records.push_mut(Record { line: Some(self.line), device, ..Record::new(kind) })
    }

    fn start_with(&mut self, kind: Kind, fields: &[(Field, u32)]) -> &mut Record {
        let record = self.start(Some(kind));
        fields.iter().for_each(|&(field, value)| record.set(field, value));
        record
    }

    fn remark(&mut self, note: String) {
        if self.records.last().is_none_or(|last| last.kind.is_some() || last.notes != [&*note]) {
            self.start(None).notes.push(note);
        }
    }

    /// Takes the message that starts with `word`, if that is one of the known ones.
    fn message(&mut self, word: &str, words: &mut Words<'a>) -> bool {
        let is = |name: &str| word.eq_ignore_ascii_case(name);
        if let Speaker::Cousin(driver) = self.speaker {
            let is_record = ["completion", "cqe", "dump_cqe", "wqe", "buf", "assert_var"].into_iter().any(is);
            if is_record {
                self.end_dump();
                self.remark(format!(
                    "this is another card's format: it comes from {driver}, and not from mlx4"
                ));
                words.next();
            }
            return is_record;
        }
        let is_ours = self.speaker != Speaker::Other;
        match () {
            () if word.len() == 8 && self.dump.is_some() && self.row(words) => true,
            () if is("buf") => self.buffer_word(words, is_ours),
            () if is("internal") && words.eat("Internal error detected") => {
                self.buffers.remove(&self.device);
                true
            }
            () if is("fatal") && words.eat("fatal error") => self.fatal_line(words),
            () if is("cqe") => self.completion(words, is_ours),
            () if is("local") && words.eat("local QP operation err QPN") => self.operation_error(words),
            () if is("related") && words.eat("Related WQE") => self.related_wqe(words),
            () if is("command") && is_ours => self.command(words),
            () if (is("cq") || is("unhandled")) && is_ours => self.event(words),
            () => false,
        }
    }

    fn cut_short(&mut self) -> bool {
        self.start(None).notes.push(CUT_SHORT.into());
        true
    }

    /// A word's place comes from its index, so lines may be missing, and others may lie between them.
    fn buffer_word(&mut self, words: &mut Words<'_>, is_ours: bool) -> bool {
        let Some([index, word]) = words.scan("buf %2 : %8") else {
            return is_ours && words.scan::<1>("buf %2 :").is_some() && self.cut_short();
        };
        let (index, word) = (index as usize, word.to_be_bytes());
        if !is_ours {
            self.remark("these buf[] words are not marked as mlx4's, so they are left out".into());
            return true;
        } else if index >= BUFFER_WORDS {
            return true;
        }
        let open = self.buffers.get(&self.device).copied().filter(|&(nth, last)| {
            let Record { bytes, known, .. } = &self.records[nth];
            let is_new = |index: usize| known[4 * index] == 0;
            // `journalctl -r` counts down, and a syslog may have each line twice.
            let keeps_direction =
                if index > last { (last + 1..BUFFER_WORDS).all(is_new) } else { (0..last).all(is_new) };
            if index == last { bytes[4 * index..][..4] == word } else { keeps_direction }
        });
        let nth = open.map_or(self.records.len(), |(nth, _)| nth);
        if open.is_none() {
            self.start(Some(Kind::ErrorBuffer));
        }
        self.records[nth].put(4 * index, &word);
        self.buffers.insert(self.device, (nth, index));
        true
    }

    /// This driver's own. It may say it twice, once as the reason why shutdown failed.
    fn fatal_line(&mut self, words: &mut Words<'_>) -> bool {
        let is_a_list = words.rest.trim_start_matches([',', ' ']).trim_start().starts_with('[');
        let bytes: Vec<_> = words.run("%8", BUFFER_WORDS).into_iter().flat_map(u32::to_be_bytes).collect();
        let is_repeat = |last: &Record| last.kind == Some(Kind::ErrorBuffer) && last.bytes == bytes;
        if is_a_list && !bytes.is_empty() && !self.records.last().is_some_and(is_repeat) {
            self.start(Some(Kind::ErrorBuffer)).put(0, &bytes);
        }
        true
    }

    fn error(&mut self, is_send: bool, [vendor, syndrome]: [u32; 2]) -> &mut Record {
        let opcode = (cqe::OPCODE, cqe_opcode::ERROR.into());
        let fields = [
            (cqe::VENDOR_SYNDROME, vendor),
            (cqe::SYNDROME, syndrome),
            (cqe::IS_SEND, is_send.into()),
            opcode,
        ];
        self.start_with(Kind::Cqe, &fields)
    }

    fn completion(&mut self, words: &mut Words<'_>, is_ours: bool) -> bool {
        const SYNDROMES: &str = "vendor syndrome : %x syndrome : %x";
        if words.eat("CQE contents") {
            words.eat(":");
            let Ok(dwords) = <[u32; 8]>::try_from(words.run("%8", 8)) else { return self.cut_short() };
            let bytes = dwords.map(u32::to_be_bytes).concat();
            // mlx4_ib sums the entry up, and then prints it.
            let sums_it_up = |last: &mut Record| {
                let agrees = last
                    .bytes
                    .iter()
                    .zip(&last.known)
                    .zip(&bytes)
                    .all(|((&ours, known), theirs)| theirs & known == ours);
                last.kind == Some(Kind::Cqe) && !last.is_whole() && cqe::QPN.is_set(&last.known) && agrees
            };
            self.records.pop_if(sums_it_up);
            self.start(Some(Kind::Cqe)).put(0, &bytes);
        } else if let Some(codes) = words.scan("CQE completed in error * vendor syndrom : %d syndrom : %d") {
            self.error(false, codes);
        } else if (is_ours || { *words }.eat("CQE error * cqn")) && words.eat("CQE error *") {
            let place = words.scan("cqn %x ci %x");
            let Some(codes) = words.scan(SYNDROMES) else { return self.cut_short() };
            self.end_dump();
            let extra = place
                .iter()
                .flat_map(|&[cqn, index]| [number("cqn", cqn, None), number("cq_index", index, None)]);
            self.error(true, codes).extra = extra.collect();
            self.dump = Some((self.records.len() - 1, Vec::new()));
        } else {
            return false;
        }
        true
    }

    fn operation_error(&mut self, words: &mut Words<'_>) -> bool {
        let Some([qpn, index, vendor, last]) = words.scan("%x WQE index %x vendor syndrome %2 opcode %2")
        else {
            return self.cut_short();
        };
        // rdma-core swaps the 16-bit index as if it had 32.
        let index = if index > 0xffff { index >> 16 } else { index };
        let record = self.error(last & 0x40 != 0, [vendor, syndrome::LOCAL_OPERATION.into()]);
        [(cqe::QPN, qpn), (cqe::WQE_INDEX, index), (cqe::OPCODE, last)]
            .into_iter()
            .for_each(|(field, value)| record.set(field, value));
        true
    }

    fn related_wqe(&mut self, words: &mut Words<'_>) -> bool {
        self.end_dump();
        let Some([qpn, index, size]) = words.scan("* qpn %x wqe index %x wqe size %x") else {
            return self.cut_short();
        };
        let (record, size) =
            (self.start(Some(Kind::SendWqe)), (size as usize).clamp(control::SIZE, LARGEST_WQE));
        (record.bytes, record.known) = (vec![0; size], vec![0; size]);
        record.extra = vec![number("qpn", qpn, None), number("wqe_index", index, None)];
        self.dump = Some((self.records.len() - 1, Vec::new()));
        true
    }

    /// A row of the kernel's hex dump. One that is out of turn belongs to something else.
    fn row(&mut self, words: &mut Words<'_>) -> bool {
        let Some([offset]) = words.scan("%8 :") else { return false };
        let row = words.run("%2", ROW_BYTES);
        match &mut self.dump {
            Some((nth, bytes))
                if offset as usize == bytes.len()
                    && bytes.len() < self.records[*nth].bytes.len()
                    && row.len() == ROW_BYTES =>
            {
                bytes.extend(row.into_iter().map(|byte| byte as u8));
            }
            _ => self.end_dump(),
        }
        true
    }

    fn end_dump(&mut self) {
        let Some((nth, bytes)) = self.dump.take() else { return };
        let record = &mut self.records[nth];
        if record.kind == Some(Kind::SendWqe) {
            // The dump runs to the end of the WQE's last block.
            let stated = (control::SIZE_16.get(&bytes) as usize * 16).max(control::SIZE);
            let size = if bytes.is_empty() { record.bytes.len() } else { stated };
            record.bytes.resize(size, 0);
            record.known.resize(size, 0);
        } else if bytes.len() >= cqe::SIZE && cqe::SYNDROME.get(&bytes) != cqe::SYNDROME.get(&record.bytes) {
            return record
                .notes
                .push("the hex after this message has another syndrome, so it is left out".into());
        }
        record.put(0, &bytes);
        if !record.is_whole() && (record.kind == Some(Kind::SendWqe) || !bytes.is_empty()) {
            record.notes.push(format!("the log has {} of its {} bytes", bytes.len(), record.bytes.len()));
        }
    }

    fn command(&mut self, words: &mut Words<'_>) -> bool {
        // Mellanox's own builds name the command, and give its parameters.
        const VERBOSE: &str = "command * %x failed : in_param * in_mod * op_mod * fw status %x";
        let failed = words.scan("command %x failed : fw status %x").or_else(|| words.scan(VERBOSE));
        let timed_out = || words.scan("command %x timed out").map(|[opcode]| (opcode, None));
        let Some((opcode, status)) = failed.map(|[opcode, status]| (opcode, Some(status))).or_else(timed_out)
        else {
            return false;
        };
        let name = u16::try_from(opcode).ok().and_then(Command::by_opcode).map(|command| command.name);
        let record = self.start(None);
        record.extra.push(number("opcode", opcode, name));
        record
            .extra
            .extend(status.map(|status| number("status", status, Some(meaning::status(status.into())))));
        record.notes.extend(status.is_none().then(|| "the firmware never finished this command".into()));
        true
    }

    fn event(&mut self, words: &mut Words<'_>) -> bool {
        let mut cq_error = |pattern, code| words.scan(pattern).map(|[cqn]| (cqn, code));
        if let Some((cqn, code)) =
            cq_error("CQ overrun on CQN %x", 1).or_else(|| cq_error("CQ access violation on CQN %x", 2))
        {
            let kind = (eqe::TYPE, event::CQ_ERROR.into());
            self.start_with(Kind::Eqe, &[kind, (eqe::NUMBER, cqn), (cq_error_event::SYNDROME, code)]);
        } else if let Some([kind, subtype]) = words.scan("Unhandled event %2 %2 on EQ") {
            self.start_with(Kind::Eqe, &[(eqe::TYPE, kind), (eqe::SUBTYPE, subtype)]);
        } else {
            return false;
        }
        true
    }
}
