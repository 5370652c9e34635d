//! The buffers that packets are sent from, which all of an interface's QPs share.

use mlx4_vfio::{PostError, ProtectionDomain, Qpn, Region, SendRequest};

use crate::error::Result;

pub(super) const SLOTS: u32 = 64;

pub(super) struct SendBuffers {
    memory: Region,
    /// Which QP is sending from each. A request's token is its slot.
    owners: [Option<Qpn>; SLOTS as usize],
}

impl SendBuffers {
    pub(super) fn new(pd: &ProtectionDomain, bytes_each: usize) -> Result<Self> {
        Ok(Self { memory: Region::new(pd, SLOTS as usize * bytes_each)?, owners: [None; _] })
    }

    pub(super) fn has_room(&self) -> bool {
        self.owners.contains(&None)
    }

    /// Copies `frame`, which must fit, and has `post` post it on `qpn`. Says whether there was room.
    pub(super) fn send(
        &mut self,
        qpn: Qpn,
        frame: &[u8],
        post: impl FnOnce(SendRequest<'_>) -> Result<(), PostError>,
    ) -> Result<bool> {
        let Some(slot) = self.owners.iter().position(Option::is_none) else { return Ok(false) };
        let offset = slot * (self.memory.size() / SLOTS as usize);
        self.memory.write(offset, frame)?;
        match post(SendRequest::gather(slot as u64, &[self.memory.source(offset, frame.len())?])) {
            Err(PostError::QueueFull) => return Ok(false),
            outcome => outcome?,
        }
        self.owners[slot] = Some(qpn);
        Ok(true)
    }

    pub(super) fn release(&mut self, token: u64) {
        self.owners.get_mut(token as usize).map(Option::take);
    }

    /// For a QP that has been dropped or reset, and so completes nothing more.
    pub(super) fn release_all(&mut self, qpn: Qpn) {
        self.owners.iter_mut().filter(|owner| **owner == Some(qpn)).for_each(|owner| *owner = None);
    }
}
