//! A BAR with write combining, which vfio-pci never gives but sysfs can.
//!
//! The kernel keeps one memory type for each physical page. So the two parts must not overlap, and nothing may
//! map this BAR through VFIO: before, that makes these mappings fail, and afterwards it revokes them.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use memmap2::{Advice, MmapOptions};

use super::Extent;
use crate::error::{Error, Result};
use crate::platform::Bar;

/// `function` is the card's directory in sysfs. `device` is kept until both parts have been unmapped. Each
/// comes with its file, for clients to map it by.
pub(super) fn map(
    function: &Path,
    index: u8,
    boundary: u64,
    device: &Arc<impl Send + Sync + 'static>,
) -> Result<[(Bar, File, Extent); 2]> {
    let part = |name: String, offset: u64, end: Option<u64>| {
        let path = function.join(name);
        let map = File::options().read(true).write(true).open(&path).and_then(|file| {
            let len = end.unwrap_or(file.metadata()?.len()).saturating_sub(offset);
            let map = MmapOptions::new().offset(offset).len(len as usize).map_raw(&file)?;
            map.advise(Advice::DontFork).map(|()| (Bar::of_mmap(map, device.clone()), file, (offset, len)))
        });
        map.map_err(|cause| explain(&path, &cause))
    };
    Ok([
        part(format!("resource{index}"), 0, Some(boundary))?,
        part(format!("resource{index}_wc"), boundary, None)?,
    ])
}

fn explain(path: &Path, cause: &io::Error) -> Error {
    let (reason, fix) = match cause.kind() {
        ErrorKind::PermissionDenied => {
            ("it needs root, and a kernel that is not locked down", "run as root, or ")
        }
        ErrorKind::NotFound => ("the kernel offers no write combining for this BAR", ""),
        _ => ("the kernel keeps the BARs of a function on vfio-pci from sysfs, as Linux 6.12 does not", ""),
    };
    Error::host(
        format!("BlueFlame cannot map {} ({cause}): {reason}", path.display()),
        format!("{fix}do without BlueFlame"),
    )
}
