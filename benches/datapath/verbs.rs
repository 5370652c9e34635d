//! The peer's own loops in C, on `libmlx4_verbs.so` as a client of this process.
#![allow(unsafe_code, reason = "it calls C")]

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::process::Command;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use mlx4_vfio::share::SOCKET_VARIABLE;

use crate::rig::BUFFER_BYTES;
use crate::rounds::{Phase, Program};
use crate::workload::{Kind, Workload};
use crate::{OPS, Result};

/// `struct program` of `loops.c`.
#[repr(C)]
pub struct Loops {
    bench: *mut c_void,
    consumed: *mut [u64; OPS],
    numbers: [u32; 3],
    phases: [unsafe extern "C" fn(*mut c_void) -> u64; 6],
}

/// Cargo puts the verbs library beside this program, and the loops go there too.
fn beside_us(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

/// Builds the loops, unless they are newer than their sources.
pub fn build() -> Result {
    let (sources, library) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/peer"), beside_us("loops.so")?);
    let time = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    if ["loops.c", "more.c", "libmlx4_peer.c"].iter().all(|name| time(&sources.join(name)) < time(&library)) {
        return Ok(());
    }
    let flags = ["-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,lazy,-Bsymbolic", "-o"];
    match Command::new("gcc").args(flags).args([library, sources.join("loops.c")]).status() {
        Ok(status) if status.success() => Ok(()),
        _ => Err("the ids that end in /verbs need gcc and libibverbs-dev".into()),
    }
}

/// Names the owner for the library.
///
/// # Safety
/// The process must have only one thread.
pub unsafe fn use_owner_at(socket: &Path) {
    // SAFETY: as the caller says.
    unsafe { std::env::set_var(SOCKET_VARIABLE, socket) };
}

impl Loops {
    /// `is_extended` chooses `ibv_start_poll` over `ibv_poll_cq`.
    pub fn new(workload: Workload, is_extended: bool) -> Result<Self> {
        type Create = unsafe extern "C" fn(*mut Loops, u32, u32, u32, u32, bool, bool);
        let variants =
            [Kind::SendPoll, Kind::WritePost, Kind::RcSrqCycle, Kind::RcOwnCycle, Kind::TwoThreads];
        let variant = variants.iter().position(|&kind| kind == workload.kind).map_or(0, |place| place + 1);
        let [variant, srqs, batch, chain] =
            [variant, workload.srqs, workload.batch, workload.chain].map(|n| n as u32);
        let mut loops = MaybeUninit::uninit();
        // SAFETY: both libraries are ours, and stay loaded. The function has this type, and fills `loops` or exits.
        unsafe {
            std::mem::forget(Library::open(Some(beside_us("libmlx4_verbs.so")?), RTLD_LAZY | RTLD_GLOBAL)?);
            let library =
                std::mem::ManuallyDrop::new(Library::open(Some(beside_us("loops.so")?), RTLD_LAZY)?);
            library.get::<Create>("create_program")?(
                loops.as_mut_ptr(),
                variant,
                srqs,
                batch,
                chain,
                is_extended,
                workload.inline,
            );
            Ok(loops.assume_init())
        }
    }
}

impl Program for Loops {
    fn numbers(&self) -> [u32; 3] {
        self.numbers
    }

    fn run(&mut self, phase: Phase) -> u64 {
        // SAFETY: each takes the structure that came with it.
        unsafe { self.phases[phase as usize](self.bench) }
    }

    /// The peer's `buf_addr` and `LKEY`.
    fn buffer(&self, wr_id: u64) -> Option<(u64, u32)> {
        Some((0x1000_0000_0000 + wr_id * BUFFER_BYTES as u64, 0x1234))
    }

    fn expect(&mut self, wr_ids: &[u64]) {
        // SAFETY: the array is in `bench`, and no loop is running.
        unsafe { &mut *self.consumed }.iter_mut().zip(wr_ids).for_each(|(place, &wr_id)| *place = wr_id);
    }
}
