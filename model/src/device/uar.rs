//! BAR2: a page of doorbells for each UAR, then a page of BlueFlame registers for each.

use std::collections::BTreeMap;

use super::Device;
use crate::figures::{BAR2_SIZE, PAGE};
use crate::hca::Class;
use crate::layout::wqe::control;
use crate::rules::{self, Checked, Failure, require};

// Offsets in a UAR's page.
const SEND: u64 = 0x14;
const CQ: u64 = 0x20;
const CQ_LOW: u64 = CQ + 4;
const EQS: u64 = 0x800;
const EQS_END: u64 = EQS + 4 * 8;

const BLUEFLAME: u64 = BAR2_SIZE / 2;
/// Each BlueFlame register is two buffers of this size, used in turn.
const BLUEFLAME_BUFFER: u64 = 256;

/// Writes that are only part of a doorbell.
#[derive(Default)]
pub(super) struct Latches {
    /// The first half of a CQ doorbell, by UAR.
    cq: BTreeMap<u32, u64>,
    /// The start of a WQE, by the offset of its BlueFlame buffer.
    blueflame: BTreeMap<u64, Vec<u8>>,
}

fn no_qp(qpn: u32) -> Failure {
    rules::DOORBELL.broken(format_args!("QP {qpn:#x} is in RESET"))
}

impl Device {
    pub(super) fn write_uar(&mut self, offset: u64, from: &[u8]) -> Checked<()> {
        require!(offset < BAR2_SIZE, REGISTER_ACCESS, "it is past the end of the BAR");
        require!(self.hca.bus.master, BUS_MASTER_OFF, "a doorbell while bus mastering is off");
        if offset >= BLUEFLAME {
            return self.write_blueflame(offset, from);
        }
        let uar = (offset / PAGE) as u32;
        let value = from.iter().fold(0, |value, &byte| value << 8 | u64::from(byte));
        match (offset % PAGE, from.len()) {
            (SEND, 4) => {
                let qpn = (value >> 8) as u32;
                self.qps.find(&self.hca, qpn).ok_or_else(|| no_qp(qpn))?.ring(&mut self.hca, uar)
            }
            (CQ, 8) => self.hca.arm_cq(uar, value),
            (CQ, 4) => {
                self.uars.cq.insert(uar, value);
                Ok(())
            }
            (CQ_LOW, 4) if let Some(high) = self.uars.cq.remove(&uar) => {
                self.hca.arm_cq(uar, high << 32 | value)
            }
            (at @ EQS..EQS_END, 4) if at.is_multiple_of(8) => {
                self.hca.ring_eq(4 * uar + (at - EQS) as u32 / 8, value as u32)
            }
            (_, len) => Err(rules::DOORBELL.broken(format_args!("no doorbell takes {len} bytes here"))),
        }
    }

    /// A WQE comes in ascending pieces, and whole 64-byte blocks.
    fn write_blueflame(&mut self, offset: u64, from: &[u8]) -> Checked<()> {
        let (buffer, at) = (offset - offset % BLUEFLAME_BUFFER, (offset % BLUEFLAME_BUFFER) as usize);
        let mut wqe = self.uars.blueflame.remove(&buffer).unwrap_or_default();
        require!(at == wqe.len(), DOORBELL, "a BlueFlame write at byte {at}, after {} bytes", wqe.len());
        wqe.extend(from);
        let size = control::SIZE_16.get(&wqe) as usize * 16;
        require!(
            size as u64 <= BLUEFLAME_BUFFER,
            DOORBELL in control::SIZE_16,
            "{size} bytes do not fit a BlueFlame buffer"
        );
        if wqe.len() < size.max(1).next_multiple_of(64) {
            self.uars.blueflame.insert(buffer, wqe);
            return Ok(());
        }
        let (qpn, uar) = (control::BLUEFLAME_QPN.get32(&wqe), ((offset - BLUEFLAME) / PAGE) as u32);
        self.qps.find(&self.hca, qpn).ok_or_else(|| no_qp(qpn))?.blueflame(&mut self.hca, uar, &wqe[..size])
    }

    /// Takes the doorbell at `offset` from UAR pages that are plain memory, if `wanted` says so.
    fn take_written(&self, offset: u64, wanted: impl Fn(u32) -> bool) -> Option<u32> {
        let memory = self.doorbell_memory.as_ref().filter(|memory| offset + 4 <= memory.size() as u64)?;
        let mut dword = [0; 4];
        memory.read(offset as usize, &mut dword);
        let doorbell = Some(u32::from_be_bytes(dword)).filter(|&doorbell| wanted(doorbell))?;
        memory.write(offset as usize, &[0; 4]);
        Some(doorbell)
    }

    pub fn take_send_doorbell(&self, uar: u32, qpn: u32) -> bool {
        self.take_written(u64::from(uar) * PAGE + SEND, |doorbell| doorbell == qpn << 8).is_some()
    }

    /// EQs must keep working when their doorbells are plain memory.
    pub(super) fn poll_eq_doorbells(&mut self) {
        if self.doorbell_memory.is_none() {
            return;
        }
        let mut numbers = self.hca.objects.profile.numbers(Class::Eq);
        while let Some(eqn) = self.hca.objects.eqs.first_in(numbers.clone()) {
            numbers.start = eqn + 1;
            let offset = u64::from(eqn / 4) * PAGE + EQS + u64::from(eqn % 4) * 8;
            if let Some(doorbell) = self.take_written(offset, |doorbell| doorbell != 0) {
                let outcome = self.hca.ring_eq(eqn, doorbell);
                self.hca.note(outcome, format_args!("EQ {eqn:#x}"));
            }
        }
    }
}
