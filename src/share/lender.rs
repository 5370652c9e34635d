//! What the owner lends a client of the card itself: bus addresses, and the way to map memory and ring doorbells.

use std::any::Any;
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::protocol::Access;
use crate::dma::{Iovas, PAGE};
use crate::error::{Error, Result, check_range};
use crate::owner::Hca;
use crate::platform::linux::memory::of_file;
#[cfg(feature = "model")]
use crate::platform::model::Model;
use crate::platform::vfio::Vfio;
use crate::platform::{Bar, Platform};

fn platform_as<T: Any>(hca: &Hca) -> Option<&T> {
    <dyn Any>::downcast_ref(&*hca.firmware.platform)
}

fn parts_of_bar2(hca: &Hca) -> impl Iterator<Item = &Bar> {
    [&hca.uars.bar.uars].into_iter().chain(&hca.uars.bar.blueflame)
}

/// With the descriptors that it needs.
pub(super) fn access(hca: &Hca) -> Result<(Access, Vec<OwnedFd>)> {
    match platform_as::<Vfio>(hca) {
        Some(vfio) => vfio.lend().map(|(extents, descriptors)| (Access::Vfio(extents), descriptors)),
        None => Ok((Access::Relayed(parts_of_bar2(hca).map(Bar::len).collect()), doorbell_memory(hca)?)),
    }
}

#[cfg_attr(not(feature = "model"), expect(unused_variables))]
fn doorbell_memory(hca: &Hca) -> Result<Vec<OwnedFd>> {
    #[cfg(feature = "model")]
    if let Some(file) = platform_as::<Model>(hca)
        .map(|model| crate::sync::lock(&model.doorbell_memory))
        .as_deref()
        .and_then(Option::as_ref)
    {
        return Ok(vec![file.try_clone().map_err(Error::io("duplicating a memfd"))?.into()]);
    }
    Ok(Vec::new())
}

#[cfg_attr(not(feature = "model"), expect(unused_variables))]
pub(super) fn has_virtual_clock(hca: &Hca) -> bool {
    #[cfg(feature = "model")]
    return platform_as(hca).is_some_and(Model::has_virtual_clock);
    #[cfg(not(feature = "model"))]
    false
}

/// As on a bus, a write that fits no register is lost. So is one to the EQs' doorbells, which are the owner's.
pub(super) fn ring_doorbell(hca: &Hca, part: u8, offset: u64, bytes: &[u8]) {
    let is_clients = offset / PAGE as u64 >= hca.uars.pages.start.into();
    let Some(bar) = parts_of_bar2(hca).nth(part.into()).filter(|_| is_clients) else { return };
    match (bytes.try_into(), bytes.as_chunks()) {
        (Ok(dword), _) => bar.write32(offset, u32::from_be_bytes(dword)),
        (_, (words @ [_, ..], [])) => {
            bar.write_burst(offset, &words.iter().copied().map(u64::from_ne_bytes).collect::<Vec<_>>())
        }
        _ => {}
    }
}

/// Bus addresses that one client may map. Dropping this unmaps them, and then frees them.
pub(super) struct Window {
    pub(super) range: Range<u64>,
    /// By the owner. What a client has mapped in VFIO's container, the owner cannot know.
    is_mapped: AtomicBool,
    hca: Arc<Hca>,
}

impl Window {
    pub(super) fn new(hca: &Arc<Hca>, len: u64, skew: u64) -> Result<Self> {
        if !check_range("the bytes of a DMA mapping", len, 1..=1 << 48)?.is_multiple_of(PAGE as u64) {
            return Err(Error::Invalid(format!("a DMA mapping takes whole pages, not {len} bytes")));
        }
        let iova = hca.firmware.iovas.allocate(len, skew)?;
        hca.bytes_of_clients.fetch_add(len, Relaxed);
        Ok(Self { range: iova..iova + len, is_mapped: false.into(), hca: hca.clone() })
    }

    pub(super) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// `file` is a memfd, or with an `address` the client's whole memory.
    pub(super) fn map(&self, file: File, address: Option<u64>) -> Result<()> {
        let (iova, len) = (self.range.start, self.len() as usize);
        if self.is_mapped.load(Relaxed) || platform_as::<Vfio>(&self.hca).is_some() {
            return Err(Error::Invalid(format!("the owner cannot map {iova:#x} for a client")));
        }
        match address {
            None => {
                let memory = Arc::new(of_file(file, len)?);
                self.hca.firmware.platform.map_dma(iova, &memory).map(|()| drop(memory.take_file()))
            }
            #[cfg(feature = "model")]
            Some(address) if let Some(model) = platform_as::<Model>(&self.hca) => {
                model.map_file(iova, len, file, address)
            }
            Some(_) => Err(crate::platform::unshared_memory()),
        }
        .map(|()| self.is_mapped.store(true, Relaxed))
    }

    pub(super) fn unmap(&self) -> Result<()> {
        unmap(&*self.hca.firmware.platform, &self.range, self.is_mapped.load(Relaxed))
            .map(|()| self.is_mapped.store(false, Relaxed))
    }

    /// For memory that the card would not let go of. It stays mapped until the card has been stopped.
    pub(super) fn abandon(mut self) {
        let (platform, range) = (self.hca.firmware.platform.clone(), std::mem::take(&mut self.range));
        self.hca.firmware.keep(Abandoned { platform, range, is_mapped: self.is_mapped.load(Relaxed) });
    }
}

fn unmap(platform: &dyn Platform, range: &Range<u64>, is_mapped: bool) -> Result<()> {
    let (iova, len) = (range.start, (range.end - range.start) as usize);
    match <dyn Any>::downcast_ref::<Vfio>(platform) {
        Some(vfio) => vfio.unmap_window(iova, len),
        None if is_mapped => platform.unmap_dma(iova, len),
        None => Ok(()),
    }
}

struct Abandoned {
    platform: Arc<dyn Platform>,
    range: Range<u64>,
    is_mapped: bool,
}

impl Drop for Abandoned {
    fn drop(&mut self) {
        unmap(&*self.platform, &self.range, self.is_mapped).unwrap_or_else(|error| log::error!("{error}"));
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if !self.range.is_empty() {
            match self.unmap() {
                Ok(()) => {
                    self.hca.firmware.iovas.free(self.range.start, self.len());
                    self.hca.bytes_of_clients.fetch_sub(self.len(), Relaxed);
                }
                Err(error) => log::error!("{error}; that range stays out of use"),
            }
        }
    }
}
