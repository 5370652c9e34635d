//! An SRQ as the card knows it, from SW2HW_SRQ to HW2SW_SRQ.

use std::sync::Arc;

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32, U64};

use super::wqe::{self, WqeList};
use crate::cmd::opcode::{ARM_SRQ, QUERY_SRQ, SW2HW_SRQ};
use crate::cmd::{Command, Commands};
use crate::context::{Object, Parent, pages_of};
use crate::dma::{DoorbellRecord, PAGE, WorkRing};
use crate::error::{Result, check_range};
use crate::icm::Translation;
use crate::ids::Srqn;
use crate::mr::{ProtectionDomain, Region};
use crate::owner::{Kind, Spec};
use crate::wq::{Attachment, CqHandle, Queue, Route, SharedCompleter, SrqSlots};

layout! {
    struct SrqContext[0x30] {
        0x00 => U32 { log_size[27:24], srqn[23:0] },
        /// In units of 16 bytes.
        0x04 => log_stride: u8,
        0x06 => xrcd: U16,
        0x08 => cqn: U32,
        0x10 => translation: Translation,
        0x18 => pd: U32,
        0x1c => limit: U16,
        0x28 => record: U64,
    }
}

/// Who can send to an SRQ, and how its CQEs name it. `xrc::srq` has the other kind.
pub(crate) struct Scope {
    pub(crate) domain: Option<Arc<Object>>,
    // These two go into its context.
    pub(crate) xrcd: u32,
    pub(crate) cqn: u32,
    pub(crate) queue: fn(Srqn) -> Queue,
}

impl Scope {
    /// The peers of the QPs that name it. Its receives complete on the CQ of the QP that took them.
    pub(crate) fn plain(pd: &ProtectionDomain) -> Self {
        Self { domain: None, xrcd: pd.context().caps().plain_srq_xrcd(), cqn: 0, queue: Queue::PlainSrq }
    }
}

/// Where an SRQ's receives complete.
pub(crate) enum Reports {
    OnItsCq(Attachment),
    /// On the receive CQ of each of its QPs.
    ByQp(SharedCompleter),
}

/// Lives for as long as the SRQ's handle, or any QP that receives from it.
pub(crate) struct SrqShared {
    object: Object,
    pub(crate) reports: Reports,
    pub(crate) depth: u32,
}

impl Parent for SrqShared {
    fn object(&self) -> &Object {
        &self.object
    }
}

impl Drop for SrqShared {
    /// First stop the card. Cleaning any earlier would miss a message that lands in between.
    fn drop(&mut self) {
        if let Reports::OnItsCq(attachment) = &self.reports {
            attachment.detach(self.object.destroy().map(Arc::new));
        }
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
#[derive(Clone)]
pub struct SrqHandle(pub(crate) Arc<SrqShared>);

debug_by!(SrqHandle: number);

impl AsRef<SrqHandle> for SrqHandle {
    fn as_ref(&self) -> &SrqHandle {
        self
    }
}

/// The shape of a new SRQ.
pub(super) struct SrqInit<'a> {
    pub(super) pd: &'a ProtectionDomain,
    pub(super) cq: Option<&'a CqHandle>,
    pub(super) scope: Scope,
    pub(super) depth: u32,
    pub(super) buffers: u32,
}

impl<'a> SrqInit<'a> {
    pub(super) fn new(
        pd: &'a ProtectionDomain,
        cq: Option<&'a CqHandle>,
        scope: Scope,
        depth: u32,
        buffers: u32,
    ) -> Result<Self> {
        let caps = pd.context().caps();
        let depth = check_range("an SRQ's depth", depth, 1..=caps.max_srq_depth)?;
        let buffers =
            check_range("the buffers in one receive", buffers, 1..=caps.max_buffers.saturating_sub(1))?;
        Ok(Self { pd, cq, scope, depth, buffers })
    }

    /// Gives the card an SRQ. `owned` stays registered for as long as that exists.
    ///
    /// `place` puts the list where it will stay, and gives the addresses of its state too, for the poller to prefetch.
    pub(super) fn create<T>(
        &self,
        slots: SrqSlots,
        owned: Option<&Region>,
        place: impl FnOnce(WqeList) -> Result<(T, [usize; 2])>,
    ) -> Result<(T, SrqHandle)> {
        let (device, scope) = (self.pd.context(), &self.scope);
        let (size, stride) = ((self.depth + 1).next_power_of_two(), wqe::stride(self.buffers));
        let memory = device.dma.allocate_pages(size as usize * stride)?;
        let mut parents: Vec<Arc<dyn Parent>> = self.cq.iter().map(|cq| cq.0.clone() as _).collect();
        parents.push(self.pd.0.clone());
        parents.extend(
            scope.domain.iter().chain(owned.map(|region| &region.object)).map(|parent| parent.clone() as _),
        );
        let mut object = Object::new(device, Spec::new(Kind::Srq, pages_of(&memory, PAGE)), parents)?;
        let number = object.number();
        let record = self
            .cq
            .map_or_else(|| DoorbellRecord::alone(&device.dma), |cq| cq.0.srq_records.next(&device.dma))?;
        let context = SrqContext {
            log_stride: (stride / 16).ilog2() as u8,
            xrcd: (scope.xrcd as u16).into(),
            cqn: scope.cqn.into(),
            translation: object.grant.mtt.translation(),
            pd: self.pd.number().into(),
            record: record.iova().into(),
            ..SrqContext::new_zeroed().with_log_size(size.ilog2()).with_srqn(number)
        };
        object.hold((memory.clone(), record.clone()));
        let wqes = memory.at(0, 0).addr().get();
        let ring = WorkRing::new(memory, 0, size, stride);
        let (list, address) = place(WqeList::new(ring, record, slots.poster()))?;

        let (queue, completer) =
            ((scope.queue)(Srqn::from_word(number)), slots.completer(address, wqes, stride as u32));
        let reports = match self.cq {
            Some(cq) => Reports::OnItsCq(cq.attach(queue, Route::Srq(completer), self.depth.into())?),
            None => Reports::ByQp(Arc::new(completer.into())),
        };
        let shared = SrqShared { object, reports, depth: self.depth };
        shared.object.send(Command::new(SW2HW_SRQ, number), &context)?;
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
        self.0.object.run(Command::new(ARM_SRQ, self.number().get()).in_param(limit.into())).map(drop)
    }

    /// Asks the card about the SRQ.
    ///
    /// # Errors
    /// If the command fails.
    pub fn query(&self) -> Result<SrqStatus> {
        let reply: SrqContext = self.0.object.query(Command::new(QUERY_SRQ, self.number().get()))?;
        Ok(SrqStatus { depth: self.0.depth, limit: reply.limit.get().into() })
    }
}
