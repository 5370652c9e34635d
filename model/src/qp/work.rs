//! A send WQE that the card has fetched: its checks, its data and its completion.

use super::send_queue::BLOCK;
use super::{Qp, State};
use crate::hca::{Domain, Hca, Segment};
use crate::layout::Field;
use crate::layout::context::{mpt, qpc};
use crate::layout::queue::{cqe, syndrome};
use crate::layout::wqe::{self, atomic, control, data, invalidate, large_send, opcode, remote, service};
use crate::observer::{Event, Subject};
use crate::packet::{Atomic, Operation, Remote, Trailer};
use crate::rules::{self, Checked, Failure, advise, only_named_bits, require};

#[derive(Default)]
pub(super) struct Work {
    pub index: u32,
    pub wqe: Vec<u8>,
    /// Where its gather list or inline data starts.
    data: usize,
    /// Where the headers of a large send are, and the most payload after each.
    large: Option<(std::ops::Range<usize>, u32)>,
    pub len: u32,
    /// Its packets' PSNs, which here never wrap. A local operation has none.
    pub psns: std::ops::Range<u64>,
    /// It fails with this syndrome once all before it have completed.
    pub error: Option<u8>,
}

/// Part of a message.
pub(super) enum Piece<'a> {
    Inline(&'a [u8]),
    Memory(Segment),
}

impl Work {
    pub fn opcode(&self) -> u8 {
        control::OPCODE.get(&self.wqe) as u8
    }

    pub fn is_local(&self) -> bool {
        matches!(
            self.opcode(),
            opcode::NOP | opcode::BIND_WINDOW | opcode::FAST_REGISTER | opcode::LOCAL_INVALIDATE
        )
    }

    /// Whether it brings data back: a read or an atomic operation.
    pub fn fetches(&self) -> bool {
        (opcode::READ..=opcode::MASKED_FETCH_ADD).contains(&self.opcode())
    }

    pub fn is_signalled(&self) -> bool {
        control::COMPLETION.is_set(&self.wqe)
    }

    /// The `nth` 16 bytes of the WQE, and all after them.
    pub fn segment(&self, nth: usize) -> &[u8] {
        self.wqe.get(nth * 16..).unwrap_or_default()
    }

    /// The headers that each packet of a large send starts with, and the most payload after them.
    pub fn segmentation(&self) -> Option<(&[u8], u32)> {
        self.large.clone().map(|(headers, most)| (&self.wqe[headers], most))
    }

    /// Finds the headers of a large send, which come before its data.
    fn find_headers(&mut self) -> Checked<()> {
        let (start, segment) = (self.data + large_send::SIZE, &self.wqe[self.data..]);
        let headers = start..start + large_send::HEADER_BYTES.get(segment) as usize;
        let most = rules::ranged(segment, large_send::PACKET_PAYLOAD, 1..=u32::MAX)?;
        require!(headers.end <= self.wqe.len(), WQE_FORMAT in large_send::HEADER_BYTES, "they leave the WQE");
        (self.data, self.large) = (headers.end.next_multiple_of(16), Some((headers, most)));
        Ok(())
    }

    pub fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        wqe::entries(&self.wqe, self.data).map(|(_, entry)| {
            if data::INLINE.is_set(entry) {
                Piece::Inline(&entry[4..])
            } else {
                Piece::Memory(Segment::parse(entry))
            }
        })
    }

    pub fn segments(&self) -> impl Iterator<Item = Segment> {
        self.pieces()
            .filter_map(|piece| if let Piece::Memory(segment) = piece { Some(segment) } else { None })
    }

    /// Reads `len` bytes of the message from `offset` on.
    pub fn gather(&self, hca: &Hca, domain: Domain, offset: u32, len: u32) -> Checked<Vec<u8>> {
        let mut payload = vec![0; len as usize];
        let (mut rest, mut skip) = (&mut payload[..], offset as usize);
        for piece in self.pieces() {
            let whole = match piece {
                Piece::Inline(bytes) => bytes.len(),
                Piece::Memory(segment) => segment.len as usize,
            };
            let (into, later) = rest.split_at_mut(rest.len().min(whole.saturating_sub(skip)));
            match piece {
                _ if into.is_empty() => {}
                Piece::Inline(bytes) => into.copy_from_slice(&bytes[skip..][..into.len()]),
                Piece::Memory(Segment { address, lkey, .. }) => {
                    hca.read_region(
                        (domain, mpt::LOCAL_READ),
                        lkey,
                        address.wrapping_add(skip as u64),
                        into,
                    )?;
                }
            }
            (rest, skip) = (later, skip.saturating_sub(whole));
        }
        Ok(payload)
    }

    pub fn trailer(&self) -> Trailer {
        let value = control::IMMEDIATE.get32(&self.wqe);
        match self.opcode() {
            opcode::SEND_WITH_IMMEDIATE | opcode::WRITE_WITH_IMMEDIATE => Trailer::Immediate(value),
            opcode::SEND_WITH_INVALIDATE => Trailer::Invalidate(value),
            _ => Trailer::None,
        }
    }

    /// What it asks of the responder.
    pub fn operation(&self) -> Operation {
        let far = self.segment(1);
        let far = Remote { address: remote::ADDRESS.get(far), rkey: remote::RKEY.get32(far), len: self.len };
        let operands =
            |nth| (atomic::SWAP_OR_ADD.get(self.segment(nth)), atomic::COMPARE.get(self.segment(nth)));
        let compare_swap = |(swap_mask, compare_mask)| {
            let (swap, compare) = operands(2);
            Operation::Atomic(far, Atomic::CompareSwap { compare, compare_mask, swap, swap_mask })
        };
        let fetch_add =
            |boundaries| Operation::Atomic(far, Atomic::FetchAdd { add: operands(2).0, boundaries });
        match self.opcode() {
            opcode::WRITE | opcode::WRITE_WITH_IMMEDIATE => Operation::Write(far),
            opcode::READ => Operation::Read(far),
            opcode::COMPARE_SWAP => compare_swap((u64::MAX, u64::MAX)),
            opcode::MASKED_COMPARE_SWAP => compare_swap(operands(3)),
            opcode::FETCH_ADD => fetch_add(0),
            opcode::MASKED_FETCH_ADD => fetch_add(operands(2).1),
            _ => Operation::Send,
        }
    }
}

/// Whether a service type has an operation; none if the opcode is not one.
fn offers(service: u8, opcode: u8) -> Option<bool> {
    let reliable = matches!(service, service::RC | service::XRC);
    let connected = reliable || service == service::UC;
    Some(match opcode {
        opcode::NOP | opcode::SEND | opcode::SEND_WITH_IMMEDIATE => true,
        opcode::WRITE | opcode::WRITE_WITH_IMMEDIATE => connected,
        opcode::BIND_WINDOW | opcode::FAST_REGISTER | opcode::LOCAL_INVALIDATE => connected,
        opcode::LSO => !connected,
        opcode::SEND_WITH_INVALIDATE | opcode::READ | opcode::COMPARE_SWAP | opcode::FETCH_ADD => reliable,
        opcode::MASKED_COMPARE_SWAP | opcode::MASKED_FETCH_ADD => reliable,
        _ => return None,
    })
}

impl Qp {
    /// Fetches and checks the next WQE. One that is bad comes back with its failure.
    pub(super) fn fetch(&mut self, hca: &mut Hca) -> Option<(Work, Checked<()>)> {
        hca.log.subject = Subject::Qp(self.number);
        let mut work = Work { index: self.sq.next, ..Work::default() };
        let outcome = self.sq.fetch(hca).transpose()?.and_then(|wqe| {
            hca.log.tell(Event::Send { qpn: self.number, service: self.service, wqe: &wqe });
            work.wqe = wqe;
            self.check(hca, &mut work)
        });
        Some((work, outcome))
    }

    fn check(&self, hca: &Hca, work: &mut Work) -> Checked<()> {
        let (index, opcode) = (work.index, work.opcode());
        let offered = offers(self.service, opcode);
        require!(offered.is_some(), WQE_FORMAT in control::OPCODE, "WQE {index:#x} has opcode {opcode:#x}");
        if offered == Some(false) {
            return Err(Failure::Code(syndrome::LOCAL_OPERATION));
        }
        let completion = control::COMPLETION.get(&work.wqe);
        advise!(
            hca.log,
            matches!(completion, 0 | 3),
            WQE_FORMAT in control::COMPLETION,
            "a completion takes both bits"
        );

        work.data = wqe::headers(self.service, opcode).iter().map(|header| header.size).sum();
        require!(
            work.data <= work.wqe.len(),
            WQE_FORMAT in control::SIZE_16,
            "WQE {index:#x} ends within its headers"
        );
        if let (opcode::FAST_REGISTER | opcode::BIND_WINDOW, [_, segment]) =
            (opcode, wqe::headers(self.service, opcode))
        {
            hca.log.warn(only_named_bits(segment, &work.wqe[control::SIZE..work.data]));
        }
        if opcode == opcode::LSO {
            work.find_headers()?;
        } else if work.is_local() {
            return Ok(());
        }

        let right: Field = if work.fetches() { mpt::LOCAL_WRITE } else { mpt::LOCAL_READ };
        let mut total = 0;
        for (offset, entry) in wqe::entries(&work.wqe, work.data) {
            let count = data::BYTE_COUNT.get(entry);
            if data::INLINE.is_set(entry) {
                let fits = entry.len() as u64 == 4 + count && offset % BLOCK + entry.len() <= BLOCK;
                require!(
                    fits,
                    WQE_FORMAT in data::BYTE_COUNT,
                    "inline data at byte {offset} of WQE {index:#x} leaves its block"
                );
                require!(
                    count == 0 || !work.fetches(),
                    WQE_FORMAT in data::INLINE,
                    "WQE {index:#x} cannot read into inline data"
                );
                total += count;
            } else {
                total += u64::from(Segment::parse(entry).len);
            }
        }
        // An MLX WQE's length includes the packet's headers.
        let packet =
            work.segmentation().map_or(total, |(headers, most)| headers.len() as u64 + u64::from(most));
        let too_long = total > u32::MAX.into()
            || !self.is_mlx() && total > 1 << self.get(qpc::LOG_MAX_MESSAGE)
            || self.is_datagram() && packet > self.mtu().into()
            || work.fetches() && opcode != opcode::READ && total != 8;
        if too_long {
            return Err(Failure::Code(syndrome::LOCAL_LENGTH));
        }
        work.len = total as u32;
        let skips_keys = hca.skips_keys;
        work.segments()
            .filter(|_| !skips_keys)
            .try_for_each(|segment| hca.locate(self.domain(), right, segment).map(drop))
    }

    /// Runs a WQE that sends nothing.
    pub(super) fn run_locally(&self, hca: &mut Hca, work: &Work) -> Checked<()> {
        let pd = self.get(qpc::PD);
        match work.opcode() {
            opcode::FAST_REGISTER if self.get(qpc::FAST_REGISTER) == 0 => {
                Err(Failure::Code(syndrome::LOCAL_OPERATION))
            }
            opcode::FAST_REGISTER => hca.fast_register(pd, work.segment(1)),
            opcode::BIND_WINDOW => hca.bind_window(self.domain(), work.segment(1)),
            opcode::LOCAL_INVALIDATE => {
                hca.invalidate(pd, invalidate::KEY.get32(work.segment(1)), mpt::INVALIDATE)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn complete_send(&mut self, hca: &mut Hca, work: &Work) {
        if work.is_signalled() {
            let mut entry = self.cqe(hca, true, work.opcode(), work.index);
            if work.fetches() {
                cqe::BYTE_COUNT.set(&mut entry, work.len);
            }
            self.complete(hca, self.get(qpc::SEND_CQN), entry, false);
        }
    }

    fn fail_wqe(&mut self, hca: &mut Hca, index: u32, syndrome: u8) {
        let entry = self.error_cqe(hca, true, index, syndrome);
        self.complete(hca, self.get(qpc::SEND_CQN), entry, true);
    }

    /// Fails the oldest WQE. That ends a reliable QP, and only the send queue of another.
    pub(super) fn fail_send(&mut self, hca: &mut Hca, syndrome: u8) {
        if let Some(work) = self.requester.works.pop_front() {
            self.fail_wqe(hca, work.index, syndrome);
        }
        if self.is_reliable() {
            self.enter_error(hca);
        } else {
            self.state = State::SendError;
            self.flush_sends(hca);
        }
    }

    /// Completes every posted WQE as flushed, signalled or not.
    pub(super) fn flush_sends(&mut self, hca: &mut Hca) {
        for work in self.requester.abandon() {
            self.fail_wqe(hca, work.index, syndrome::FLUSHED);
        }
        self.sq.rung = false;
        for _ in 0..if self.sq.used { self.sq.ring.slots() } else { 0 } {
            let index = self.sq.next;
            if hca.note(self.sq.is_posted(hca, index), format_args!("QP {:#x}", self.number)) != Some(true) {
                break;
            }
            self.sq.next = index.wrapping_add(1);
            self.fail_wqe(hca, index, syndrome::FLUSHED);
        }
    }
}
