//! An SRQ as the card knows it, from SW2HW_SRQ to HW2SW_SRQ.

use std::sync::Arc;

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32, U64};

use super::wqe::{self, WqeList};
use crate::cmd::opcode::{ARM_SRQ, HW2SW_SRQ, QUERY_SRQ, SW2HW_SRQ};
use crate::cmd::{Command, Subject};
use crate::dma::WorkRing;
use crate::error::{Result, check_range};
use crate::hca::{Object, Parent};
use crate::icm::{Kind, Translation};
use crate::ids::Srqn;
use crate::ledger::{Attachment, CqHandle, Queue, Route, SrqLedger};
use crate::mr::{ProtectionDomain, Region};

layout! {
    struct SrqContext[0x30] {
        /// Log2 of the slots in bits 27:24, above the srqn.
        0x00 => size_and_number: U32,
        /// In units of 16 bytes.
        0x04 => log_stride: u8,
        0x06 => xrc_domain: U16,
        /// Where XRC receives complete. A plain SRQ's complete on the CQ of the QP that took them.
        0x08 => cqn: U32,
        0x10 => translation: Translation,
        0x18 => pd: U32,
        0x1c => limit: U16,
        0x28 => record: U64,
    }
}

/// Who can send to an SRQ.
#[derive(Clone, Copy)]
pub(crate) enum Scope<'a> {
    /// The peers of the QPs that name it.
    Plain,
    /// Every peer with a target in this XRC domain.
    Xrc(&'a Arc<Object>),
}

/// Lives for as long as the SRQ's handle, or any QP that receives from it.
pub(crate) struct SrqShared {
    object: Object,
    pub(crate) attachment: Attachment,
    pub(crate) is_xrc: bool,
    depth: u32,
}

impl Parent for SrqShared {
    fn object(&self) -> &Object {
        &self.object
    }
}

impl Drop for SrqShared {
    /// First stop the card. Cleaning any earlier would miss a message that lands in between.
    fn drop(&mut self) {
        self.attachment.detach(self.object.close().map(Arc::new));
    }
}

/// What the card says about an SRQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrqStatus {
    /// How many receives it can hold.
    pub depth: u32,
    /// The limit that is armed, or zero once its event has come.
    pub limit: u32,
}

/// What an [`Srq`](crate::Srq) and an [`OwnedSrq`](crate::OwnedSrq) have in common, and what a QP needs to
/// receive from either.
pub struct SrqHandle(pub(crate) Arc<SrqShared>);

debug_by!(SrqHandle: number);

/// The shape of a new SRQ.
pub(super) struct Plan<'a> {
    pub(super) pd: &'a ProtectionDomain,
    pub(super) cq: &'a CqHandle,
    pub(super) scope: Scope<'a>,
    pub(super) depth: u32,
    pub(super) buffers: u32,
}

impl<'a> Plan<'a> {
    pub(super) fn new(
        pd: &'a ProtectionDomain,
        cq: &'a CqHandle,
        scope: Scope<'a>,
        depth: u32,
        buffers: u32,
    ) -> Result<Self> {
        let caps = &pd.hca().caps;
        let depth = check_range("an SRQ's depth", depth, 1..=caps.max_srq_depth)?;
        let buffers =
            check_range("the buffers in one receive", buffers, 1..=caps.max_buffers.saturating_sub(1))?;
        Ok(Self { pd, cq, scope, depth, buffers })
    }

    /// Gives the card an SRQ. `owned` stays registered for as long as that exists.
    ///
    /// `place` puts the list where it will stay, and gives that address too, for the poller to prefetch.
    pub(super) fn create<T>(
        &self,
        ledger: SrqLedger,
        owned: Option<&Region>,
        place: impl FnOnce(WqeList) -> Result<(T, usize)>,
    ) -> Result<(T, SrqHandle)> {
        let hca = self.pd.hca();
        let mut object = Object::new(hca, hca.backed_number(&hca.pools.srqs, Kind::Srq)?);
        let (number, srqn) = (object.number(), Srqn::from_word(object.number()));
        let (slots, stride) = ((self.depth + 1).next_power_of_two(), wqe::stride(self.buffers));
        let (memory, mtt) = hca.ring_memory(slots as usize * stride)?;
        let record = self.cq.0.srq_records.next(&hca.firmware.dma)?;

        let cqn = object.depend_on(&self.cq.0)?;
        let (queue, xrc_domain, cqn) = match self.scope {
            Scope::Plain => (Queue::PlainSrq(srqn), hca.caps.reserved.xrc_domains, 0),
            Scope::Xrc(domain) => (Queue::XrcSrq(srqn), object.depend_on(domain)?, cqn),
        };
        let context = SrqContext {
            size_and_number: (slots.ilog2() << 24 | number).into(),
            log_stride: (stride / 16).ilog2() as u8,
            xrc_domain: (xrc_domain as u16).into(),
            cqn: cqn.into(),
            translation: mtt.translation(),
            pd: object.depend_on(&self.pd.0)?.into(),
            record: record.iova().into(),
            ..SrqContext::new_zeroed()
        };
        if let Some(region) = owned {
            object.depend_on(&region.object)?;
        }
        object.list_as(Subject::Srq, number, mtt.place());
        object.hold((mtt, record.clone()));
        let wqes = memory.at(0, 0).addr().get();
        let ring = WorkRing::new(memory, 0, slots, stride);
        let (list, address) = place(WqeList::new(ring, record, ledger.clone()))?;

        let route = Route::Srq(ledger.returner(address, wqes, stride as u32));
        let attachment = self.cq.attach(queue, route, self.depth.into())?;
        let mut shared =
            SrqShared { object, attachment, is_xrc: matches!(self.scope, Scope::Xrc(_)), depth: self.depth };
        shared.object.hand_over(
            Command::new(SW2HW_SRQ, number),
            &context,
            Command::take_back(HW2SW_SRQ, number),
        )?;
        Ok((list, SrqHandle(Arc::new(shared))))
    }
}

impl SrqHandle {
    /// The SRQ's number.
    pub fn number(&self) -> Srqn {
        Srqn::from_word(self.0.object.number())
    }

    /// Asks for one [`Event::SrqLimit`](crate::Event::SrqLimit) when fewer than `limit` receives are left.
    /// Zero withdraws the request.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange) for a limit beyond the SRQ's depth, or a failed command.
    pub fn arm_limit(&self, limit: u32) -> Result<()> {
        let limit = check_range("an SRQ's limit", limit, 0..=self.0.depth)?;
        self.0
            .object
            .hca
            .firmware
            .run(Command::new(ARM_SRQ, self.number().get()).param(limit.into()))
            .map(drop)
    }

    /// Asks the card about the SRQ.
    ///
    /// # Errors
    /// If the command fails.
    pub fn query(&self) -> Result<SrqStatus> {
        let reply: SrqContext =
            self.0.object.hca.firmware.query(Command::new(QUERY_SRQ, self.number().get()))?;
        Ok(SrqStatus { depth: self.0.depth, limit: reply.limit.get().into() })
    }
}
