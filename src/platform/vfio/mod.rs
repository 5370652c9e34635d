//! A real card, through Linux's `vfio-pci` and its type 1 IOMMU container.
#![allow(unsafe_code)]

mod combining;
mod ioctl;
mod lent;
mod windows;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use memmap2::{Advice, MmapOptions};
use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use vfio_bindings::bindings::vfio::VFIO_PCI_CONFIG_REGION_INDEX;
use vfio_ioctls::{VfioContainer, VfioDevice, VfioError};

pub(crate) use lent::{Extent, Lent};

use super::linux::{Listed, Uninherited, Vectors};
use super::sysfs::PciFunction;
use super::{
    Bar, HostMemory, InterruptHandler, Platform, cautious_iova_ranges, no_msix, partly_unmapped,
    too_many_mappings,
};
use crate::error::{Error, Result};
use crate::sync::lock;

/// What bring-up pins at most with the default profile, in KiB.
const BRING_UP_KIB: usize = 24 << 10;

pub(crate) struct Vfio {
    path: PathBuf,
    group: String,
    /// `None` only after a failed [`Platform::reopen`].
    open: Option<Arc<Open>>,
    mapped: Mutex<BTreeMap<u64, Arc<HostMemory>>>,
    /// The files of BAR2's two parts, if it has write combining. An owner may give up the right to open them.
    combining: Mutex<Vec<(Uninherited, Extent)>>,
}

struct Open {
    /// All the descriptors below, and the group's.
    _listed: Vec<Listed>,
    /// The device's descriptor again, as a file. It must close before `device` leaves its group.
    file: File,
    /// The same for the container.
    container_file: File,
    device: VfioDevice,
    container: Arc<VfioContainer>,
}

impl Vfio {
    pub(crate) fn open(function: &PciFunction) -> Result<Self> {
        let group = function.check()?;
        let mut vfio = Self {
            path: function.path(),
            group,
            open: None,
            mapped: Mutex::default(),
            combining: Mutex::default(),
        };
        vfio.reopen()?;
        Ok(vfio)
    }

    fn opened(&self) -> Result<&Arc<Open>> {
        self.open.as_ref().ok_or(Error::NotResponding)
    }

    /// What a [`Lent`] is made from: the container, and then a file for each part of BAR2.
    pub(crate) fn lend(&self) -> Result<(Vec<Extent>, Vec<OwnedFd>)> {
        const BAR2: u32 = 2;
        let (Open { file, container_file, device, .. }, combining) =
            (&**self.opened()?, lock(&self.combining));
        let mut parts: Vec<_> = combining.iter().map(|(file, extent)| (file.as_fd(), *extent)).collect();
        if parts.is_empty() {
            parts.push((file.as_fd(), (device.get_region_offset(BAR2), device.get_region_size(BAR2))));
        }
        let files = [container_file.as_fd()].into_iter().chain(parts.iter().map(|&(file, _)| file));
        let copies = files.map(|file| file.try_clone_to_owned()).collect::<Result<_, _>>();
        Ok((
            parts.iter().map(|&(_, extent)| extent).collect(),
            copies.map_err(Error::io("lending the card"))?,
        ))
    }

    /// Removes whatever a client has mapped there.
    pub(crate) fn unmap_window(&self, iova: u64, len: usize) -> Result<()> {
        ioctl::unmap_dma(self.opened()?.container_file.as_fd(), iova, len).map(drop)
    }

    /// vfio-ioctls keeps it to itself. A group can be open only once.
    fn group_descriptor(&self) -> Option<RawFd> {
        let node = Path::new("/dev/vfio").join(&self.group);
        let mut open = std::fs::read_dir("/proc/self/fd").ok()?.flatten();
        open.find(|entry| entry.path().read_link().is_ok_and(|file| file == node))?
            .file_name()
            .to_str()?
            .parse()
            .ok()
    }

    fn explain_open(&self, error: VfioError) -> Error {
        let node = format!("/dev/vfio/{}", self.group);
        let (problem, fix) = match &error {
            VfioError::OpenContainer(cause) => {
                (format!("cannot open /dev/vfio/vfio: {cause}"), "run `modprobe vfio-pci` as root".into())
            }
            VfioError::VfioExtension => {
                ("VFIO has no IOMMU driver".into(), "run `modprobe vfio_iommu_type1` as root".into())
            }
            VfioError::OpenGroup(cause, _) if cause.kind() == ErrorKind::PermissionDenied => {
                (format!("you may not open {node}"), format!("run `chown $USER {node}` as root"))
            }
            VfioError::OpenGroup(cause, _) if cause.kind() == ErrorKind::ResourceBusy => (
                format!("the card's IOMMU group is busy: {node} is already open"),
                format!("end the program that holds it, which `fuser {node}` shows"),
            ),
            VfioError::GroupViable => (
                format!("another device in IOMMU group {} is bound to a kernel driver", self.group),
                format!("unbind the others in /sys/kernel/iommu_groups/{}/devices", self.group),
            ),
            VfioError::ContainerSetIOMMU(cause) if cause.errno() == Errno::EPERM as i32 => (
                "the kernel will not give this IOMMU to VFIO, which needs interrupt remapping".into(),
                "enable it in the machine's firmware, or load vfio_iommu_type1 with allow_unsafe_interrupts=1".into(),
            ),
            _ => (format!("VFIO refused the card: {error}"), "the kernel's log may say why".into()),
        };
        Error::Host { problem, fix }
    }
}

fn explain_map(errno: Errno, mapped: &BTreeMap<u64, Arc<HostMemory>>, refused: &HostMemory) -> Error {
    let pinned = mapped.values().map(|other| other.len()).sum::<usize>() + refused.len();
    match (errno, getrlimit(Resource::RLIMIT_MEMLOCK)) {
        (Errno::ENOMEM, Ok((limit, _))) if limit != RLIM_INFINITY && limit < pinned as u64 => Error::host(
            format!(
                "the locked-memory limit is {} KiB, and the card needs {} KiB or more",
                limit >> 10,
                (pinned >> 10).max(BRING_UP_KIB)
            ),
            "raise it with `ulimit -l unlimited`, or with a memlock line in /etc/security/limits.conf",
        ),
        (Errno::ENOSPC, _) => too_many_mappings(),
        _ => Error::io("mapping memory for DMA")(errno),
    }
}

// SAFETY: VFIO opens a group only once, and only behind a coherent IOMMU that blocks all that is not mapped.
unsafe impl Platform for Vfio {
    // vfio-ioctls only logs a failed region access, so these two use the descriptor.
    fn config_read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let Open { file, device, .. } = &**self.opened()?;
        let start = device.get_region_offset(VFIO_PCI_CONFIG_REGION_INDEX);
        file.read_exact_at(into, start + offset as u64).map_err(Error::io("reading PCI configuration space"))
    }

    fn config_write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let Open { file, device, .. } = &**self.opened()?;
        let start = device.get_region_offset(VFIO_PCI_CONFIG_REGION_INDEX);
        file.write_all_at(from, start + offset as u64).map_err(Error::io("writing PCI configuration space"))
    }

    fn map_bar(&self, index: u8) -> Result<Bar> {
        let Open { file, device, .. } = &**self.opened()?;
        let (offset, len) = (device.get_region_offset(index.into()), device.get_region_size(index.into()));
        let map = MmapOptions::new().offset(offset).len(len as usize).map_raw(file);
        // A child's copy of the mapping would keep the card open after we have closed it.
        let map = map.and_then(|map| map.advise(Advice::DontFork).map(|()| map));
        Ok(Bar::of_mmap(map.map_err(Error::io(format!("mapping BAR{index}")))?, self.opened()?.clone()))
    }

    fn map_combining_bar(&self, index: u8, boundary: u64) -> Result<(Bar, Bar)> {
        let [(uars, file, extent), (registers, second, rest)] =
            combining::map(&self.path, index, boundary, self.opened()?)?;
        *lock(&self.combining) =
            vec![(Uninherited::new(file.into())?, extent), (Uninherited::new(second.into())?, rest)];
        Ok((uars, registers))
    }

    fn reset_function(&self) -> Result<()> {
        let file = &self.opened()?.file;
        if !ioctl::can_reset(file).map_err(Error::io("VFIO_DEVICE_GET_INFO"))? {
            return Err(Error::host(
                "the kernel has no way to reset this function",
                "choose the reset \"reopen\"",
            ));
        }
        ioctl::reset(file).map_err(Error::io("VFIO_DEVICE_RESET"))
    }

    fn reopen(&mut self) -> Result<()> {
        self.open = None;
        let container = Arc::new(VfioContainer::new(None).map_err(|error| self.explain_open(error))?);
        let device =
            VfioDevice::new(&self.path, container.clone(), false).map_err(|e| self.explain_open(e))?;
        let file = ioctl::duplicate(&device).map_err(Error::io("duplicating the device's descriptor"))?;
        let container_file =
            ioctl::duplicate(&*container).map_err(Error::io("duplicating the container's descriptor"))?;
        let own = [file.as_raw_fd(), container_file.as_raw_fd(), device.as_raw_fd(), container.as_raw_fd()];
        let listed =
            own.into_iter().chain(self.group_descriptor()).map(Listed::new).collect::<Result<_>>()?;
        self.open = Some(Arc::new(Open { _listed: listed, file, container_file, device, container }));
        Ok(())
    }

    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>> {
        let ranges =
            ioctl::iova_ranges(&self.opened()?.container).map_err(Error::io("VFIO_IOMMU_GET_INFO"))?;
        let windows = windows::find(self.path.parent().unwrap_or(&self.path), Path::new("/proc/iomem"))
            .map_err(Error::io("listing the PCI functions in sysfs"))?;
        Ok(windows::avoid(if ranges.is_empty() { cautious_iova_ranges() } else { ranges }, windows))
    }

    fn map_dma(&self, iova: u64, memory: &Arc<HostMemory>) -> Result<()> {
        let mut mapped = lock(&self.mapped);
        ioctl::map_dma(self.opened()?.container_file.as_fd(), iova, memory)
            .map_err(|errno| explain_map(errno, &mapped, memory))?;
        mapped.insert(iova, memory.clone());
        Ok(())
    }

    fn unmap_dma(&self, iova: u64, len: usize) -> Result<()> {
        match ioctl::unmap_dma(self.opened()?.container_file.as_fd(), iova, len)? {
            unmapped if unmapped == len as u64 => {
                lock(&self.mapped).remove(&iova);
                Ok(())
            }
            unmapped => Err(partly_unmapped(unmapped, iova, len)),
        }
    }

    fn serve_interrupts(&self, count: u8, handler: InterruptHandler) -> Result<Box<dyn Send + Sync>> {
        let vectors = Vectors::new(count, handler)?;
        if count > 0 {
            let copies = vectors.eventfds.iter().map(ioctl::foreign_eventfd).collect::<Result<Vec<_>, _>>();
            let copies = copies.map_err(Error::io("duplicating an eventfd"))?;
            // There is no falling back to INTx: these cards claim to mask it, and do not.
            self.opened()?.device.enable_msix(copies.iter().collect()).map_err(no_msix)?;
        }
        vectors.start()
    }
}
