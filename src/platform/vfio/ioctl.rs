//! The VFIO calls that vfio-ioctls lacks, hides the result of, or cannot make on a container that another process lent.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd};

use nix::request_code_none;
use vfio_bindings::bindings::vfio::{
    VFIO_BASE, VFIO_DEVICE_FLAGS_RESET, VFIO_DMA_MAP_FLAG_READ, VFIO_DMA_MAP_FLAG_WRITE,
    VFIO_IOMMU_INFO_CAPS, VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE, VFIO_TYPE, vfio_device_info,
    vfio_iommu_type1_dma_map, vfio_iommu_type1_dma_unmap, vfio_iommu_type1_info,
};
use vfio_ioctls::VfioContainer;
use zerocopy::{FromBytes, IntoBytes};

use crate::error::{Error, Result};
use crate::platform::HostMemory;
use crate::platform::linux::EventFd;

mod raw {
    use super::{
        VFIO_BASE, VFIO_TYPE, request_code_none, vfio_device_info, vfio_iommu_type1_dma_map,
        vfio_iommu_type1_dma_unmap,
    };

    nix::ioctl_readwrite_bad!(device_info, request_code_none!(VFIO_TYPE, VFIO_BASE + 7), vfio_device_info);
    nix::ioctl_none!(device_reset, VFIO_TYPE, VFIO_BASE + 11);
    nix::ioctl_readwrite_bad!(iommu_info, request_code_none!(VFIO_TYPE, VFIO_BASE + 12), u64);
    nix::ioctl_write_ptr_bad!(
        map_dma,
        request_code_none!(VFIO_TYPE, VFIO_BASE + 13),
        vfio_iommu_type1_dma_map
    );
    nix::ioctl_readwrite_bad!(
        unmap_dma,
        request_code_none!(VFIO_TYPE, VFIO_BASE + 14),
        vfio_iommu_type1_dma_unmap
    );
}

pub(super) fn duplicate(device: &impl AsRawFd) -> io::Result<File> {
    // SAFETY: the descriptor stays open for as long as `device` is borrowed.
    Ok(unsafe { BorrowedFd::borrow_raw(device.as_raw_fd()) }.try_clone_to_owned()?.into())
}

/// A copy in the type that vfio-ioctls takes.
pub(super) fn foreign_eventfd(eventfd: &EventFd) -> io::Result<vmm_sys_util::eventfd::EventFd> {
    // SAFETY: the descriptor is new, and nothing else owns it.
    eventfd.0.try_clone().map(|copy| unsafe { FromRawFd::from_raw_fd(copy.into_raw_fd()) })
}

pub(super) fn can_reset(device: &File) -> nix::Result<bool> {
    let mut info = vfio_device_info { argsz: size_of::<vfio_device_info>() as u32, ..Default::default() };
    // SAFETY: the kernel writes at most `argsz` bytes.
    unsafe { raw::device_info(device.as_raw_fd(), &raw mut info) }?;
    Ok(info.flags & VFIO_DEVICE_FLAGS_RESET != 0)
}

pub(super) fn reset(device: &File) -> nix::Result<()> {
    // SAFETY: the call takes no argument.
    unsafe { raw::device_reset(device.as_raw_fd()) }.map(drop)
}

pub(super) fn map_dma(container: BorrowedFd<'_>, iova: u64, memory: &HostMemory) -> nix::Result<()> {
    let request = vfio_iommu_type1_dma_map {
        argsz: size_of::<vfio_iommu_type1_dma_map>() as u32,
        flags: VFIO_DMA_MAP_FLAG_READ | if memory.is_read_only() { 0 } else { VFIO_DMA_MAP_FLAG_WRITE },
        vaddr: memory.start().as_ptr().expose_provenance() as u64,
        iova,
        size: memory.len() as u64,
    };
    // SAFETY: `HostMemory` is only ever accessed in ways that allow for a device's writes. The kernel pins
    // the pages, so they are not given to anything else before they are unmapped.
    unsafe { raw::map_dma(container.as_raw_fd(), &raw const request) }.map(drop)
}

/// Removes every mapping in the range, whichever process made it, and says how many bytes those had.
pub(super) fn unmap_dma(container: BorrowedFd<'_>, iova: u64, len: usize) -> Result<u64> {
    let argsz = size_of::<vfio_iommu_type1_dma_unmap>() as u32;
    let mut request = vfio_iommu_type1_dma_unmap { argsz, iova, size: len as u64, ..Default::default() };
    // SAFETY: the kernel writes at most `argsz` bytes.
    let outcome = unsafe { raw::unmap_dma(container.as_raw_fd(), &raw mut request) };
    outcome.map(|_| request.size).map_err(Error::io(format!("unmapping {len} bytes at {iova:#x}")))
}

/// Empty if the kernel does not say.
pub(super) fn iova_ranges(container: &VfioContainer) -> nix::Result<Vec<RangeInclusive<u64>>> {
    let mut size = size_of::<vfio_iommu_type1_info>() as u32;
    loop {
        let mut reply = vec![0u64; size.div_ceil(8) as usize];
        reply.as_mut_bytes()[..4].copy_from_slice(size.as_bytes());
        // SAFETY: the first word is `argsz`, and the kernel writes no more than that.
        unsafe { raw::iommu_info(container.as_raw_fd(), reply.as_mut_ptr()) }?;
        // The kernel raises `argsz` when its capabilities do not fit.
        match field::<u32>(reply.as_bytes(), 0) {
            Some(needed) if needed > size => size = needed,
            _ => return Ok(find_ranges(reply.as_bytes()).unwrap_or_default()),
        }
    }
}

fn field<T: FromBytes>(bytes: &[u8], offset: usize) -> Option<T> {
    Some(T::read_from_prefix(bytes.get(offset..)?).ok()?.0)
}

/// Walks the capability chain. Each starts with a 16-bit id, a version, and the offset of the next.
fn find_ranges(info: &[u8]) -> Option<Vec<RangeInclusive<u64>>> {
    const NEXT: usize = 4;
    const COUNT: usize = 8;
    const RANGES: usize = 16;
    if field::<u32>(info, offset_of!(vfio_iommu_type1_info, flags))? & VFIO_IOMMU_INFO_CAPS == 0 {
        return None;
    }
    let mut at =
        field::<u32>(info, offset_of!(vfio_iommu_type1_info, cap_offset)).filter(|&at| at != 0)? as usize;
    while u32::from(field::<u16>(info, at)?) != VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE {
        at = Some(field::<u32>(info, at + NEXT)? as usize).filter(|&next| next > at)?;
    }
    let range = |index| field::<[u64; 2]>(info, at + RANGES + index * 16).map(|[first, last]| first..=last);
    (0..field::<u32>(info, at + COUNT)? as usize).map(range).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_found_behind_another_capability() {
        let header = [80, VFIO_IOMMU_INFO_CAPS, 0x1000, 0, 24, 0];
        let other_capability = [3, 36, 65535];
        let ranges = [1, 0, 2, 0, 0, 0, 0xfedf_ffff, 0, 0xfef0_0000, 0, u32::MAX, 0x7f];
        let info = [&header[..], &other_capability, &ranges].concat();
        assert_eq!(find_ranges(info.as_bytes()), Some(vec![0..=0xfedf_ffff, 0xfef0_0000..=0x7f_ffff_ffff]));
        assert_eq!(find_ranges(&info.as_bytes()[..70]), None);
    }
}
