//! The card's QPs by number, and the commands that make, query and reset them.

use std::ops::Range;

use super::Qp;
use crate::hca::{Class, Hca};
use crate::layout::command::Op;
use crate::layout::context::{QP_CONTEXT, modify_qp, qpc};
use crate::layout::ethernet::rss;
use crate::layout::wqe::service;
use crate::packet::MASK_24;
use crate::rules::{self, Checked, only_named_bits, ranged, require};
use crate::table::Table;

/// The special QPs take a block of this many numbers, and use the first four.
const SPECIAL_BLOCK: u32 = 8;

#[derive(Default)]
pub(crate) struct Qps {
    table: Table<Box<Qp>>,
}

/// The low bits of a QP's number choose its context.
fn slot(hca: &Hca, qpn: u32) -> u32 {
    qpn & hca.objects.profile.numbers(Class::Qp).end.wrapping_sub(1)
}

impl Qps {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn first_in(&self, slots: Range<u32>) -> Option<u32> {
        self.table.first_in(slots)
    }

    /// The QP that has all 24 bits of this number.
    #[inline]
    pub fn find(&mut self, hca: &Hca, qpn: u32) -> Option<&mut Qp> {
        self.table.get_mut(slot(hca, qpn)).map(|qp| &mut **qp).filter(|qp| qp.number == qpn)
    }

    /// The QP that a command names; none if it is in RESET.
    fn named(&mut self, hca: &Hca, qpn: u32) -> Checked<Option<&mut Qp>> {
        require!(qpn <= MASK_24, OBJECT_NUMBER, "a QP's number has 24 bits");
        let qp = self.table.get_mut(slot(hca, qpn));
        if let Some(qp) = &qp {
            require!(qp.number == qpn, OBJECT_NUMBER, "its context belongs to QP {:#x}", qp.number);
        }
        Ok(qp.map(|qp| &mut **qp))
    }

    /// Every command that takes a QP's context.
    pub fn modify(&mut self, hca: &mut Hca, op: Op, in_modifier: u32, mailbox: &[u8]) -> Checked<()> {
        const ANNOUNCE_DRAINED: u32 = 1 << 31;
        let qpn = if op == Op::Rts2Sqd { in_modifier & !ANNOUNCE_DRAINED } else { in_modifier };
        let mut plain = mailbox.to_vec();
        if qpc::RSS.is_set(&mailbox[QP_CONTEXT..]) {
            rss::LAYOUT
                .fields()
                .iter()
                .for_each(|(_, field)| field.copy(&[0; rss::SIZE], &mut plain[QP_CONTEXT..]));
        }
        hca.log.warn(only_named_bits(&modify_qp::LAYOUT, &plain));
        let (optional, context) = (modify_qp::OPTIONAL.get32(mailbox), &mailbox[QP_CONTEXT..]);
        match self.named(hca, qpn)? {
            Some(qp) => qp.modify(hca, op, optional, context, qpn != in_modifier),
            None => {
                require!(op == Op::Rst2Init, QP_TRANSITION, "the QP is in RESET");
                hca.claim(Class::Qp, slot(hca, qpn))?;
                // iPXE leaves it 0.
                hca.log.warn(ranged(context, qpc::QPN, qpn..=qpn));
                let special =
                    hca.objects.special_qps.is_some_and(|base| (base..base + SPECIAL_BLOCK).contains(&qpn));
                let mlx = qpc::SERVICE.get(context) == u64::from(service::MLX);
                require!(!special || mlx, FIELD_RANGE in qpc::SERVICE, "a special QP must be of type MLX");
                let qp = Qp::new(hca, qpn, optional, context, special)?;
                qp.hold_queues(hca, 1);
                self.table.insert(slot(hca, qpn), Box::new(qp));
                Ok(())
            }
        }
    }

    /// 2RST_QP. Work that is under way vanishes without completions.
    pub fn reset(&mut self, hca: &mut Hca, qpn: u32) -> Checked<()> {
        let qp =
            self.named(hca, qpn)?.ok_or_else(|| rules::QP_TRANSITION.broken("the QP is already in RESET"))?;
        if !qp.is_raw {
            hca.check_ring(qp.sq.ring)?;
        }
        qp.hold_queues(hca, -1);
        self.table.remove(slot(hca, qpn));
        Ok(())
    }

    /// QUERY_QP.
    pub fn query(&mut self, hca: &mut Hca, qpn: u32) -> Checked<Vec<u8>> {
        let mut reply = [0; modify_qp::SIZE];
        match self.named(hca, qpn)? {
            Some(qp) => reply[QP_CONTEXT..].copy_from_slice(&qp.query()),
            None => hca.claim(Class::Qp, slot(hca, qpn))?,
        }
        Ok(hca.with_junk(&modify_qp::LAYOUT, &reply))
    }

    /// CONF_SPECIAL_QP. Base 0 gives QP0 and QP1 back to firmware.
    pub fn configure_special(&mut self, hca: &mut Hca, base: u32) -> Checked<()> {
        let usable = hca.objects.profile.numbers(Class::Qp);
        let valid = base == 0 || base.is_multiple_of(SPECIAL_BLOCK) && usable.contains(&base);
        require!(valid, OBJECT_NUMBER, "the base must be a multiple of {SPECIAL_BLOCK} in {usable:#x?}");
        let new = (base != 0).then_some(base);
        for block in [hca.objects.special_qps, new].into_iter().flatten() {
            if let Some(qpn) = self.first_in(block..block + SPECIAL_BLOCK) {
                return Err(rules::OBJECT_IN_USE.broken(format_args!("QP {qpn:#x} is not in RESET")));
            }
        }
        hca.objects.special_qps = new;
        Ok(())
    }
}
