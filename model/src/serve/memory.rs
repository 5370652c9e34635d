//! A client's memory, which arrives as files.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

use crate::HostMemory;

/// The files that are mapped, by device and inode. QEMU sends the same one for every page.
#[derive(Default)]
pub(super) struct Files(HashMap<(u64, u64), Weak<MmapRegion>>);

impl Files {
    /// Maps `size` bytes at `offset` in a file.
    pub fn window(&mut self, file: File, offset: u64, size: u64) -> io::Result<Window> {
        let metadata = file.metadata()?;
        let end = offset.checked_add(size).filter(|&end| end <= metadata.len());
        let end = end.ok_or_else(|| io::Error::other("the mapping runs past the end of its file"))?;
        let key = (metadata.dev(), metadata.ino());
        let region =
            match self.0.get(&key).and_then(Weak::upgrade).filter(|region| end <= region.len() as u64) {
                Some(region) => region,
                None => {
                    let whole = MmapRegion::from_file(FileOffset::new(file, 0), metadata.len() as usize);
                    let region = Arc::new(whole.map_err(io::Error::other)?);
                    self.0.retain(|_, region| region.strong_count() > 0);
                    self.0.insert(key, Arc::downgrade(&region));
                    region
                }
            };
        Ok(Window { region, start: offset as usize, size: size as usize })
    }
}

/// Part of a mapped file.
pub(super) struct Window {
    region: Arc<MmapRegion>,
    start: usize,
    size: usize,
}

// An atomic access fails if it is not aligned, and is then made as a copy.
impl HostMemory for Window {
    fn size(&self) -> usize {
        self.size
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        let Ok(slice) = self.region.get_slice(self.start + offset, into.len()) else { return };
        match into.len() {
            4 if let Ok(word) = slice.load::<u32>(0, Relaxed) => into.copy_from_slice(&word.to_ne_bytes()),
            8 if let Ok(word) = slice.load::<u64>(0, Relaxed) => into.copy_from_slice(&word.to_ne_bytes()),
            _ => _ = slice.copy_to(into),
        }
    }

    fn write(&self, offset: usize, from: &[u8]) {
        let Ok(slice) = self.region.get_slice(self.start + offset, from.len()) else { return };
        let stored = match (from.try_into(), from.try_into()) {
            (Ok(dword), _) => slice.store(u32::from_ne_bytes(dword), 0, Relaxed).is_ok(),
            (_, Ok(qword)) => slice.store(u64::from_ne_bytes(qword), 0, Relaxed).is_ok(),
            _ => false,
        };
        if !stored {
            slice.copy_from(from);
        }
    }
}
