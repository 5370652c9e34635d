//! What a program holds pointers to.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

/// Reserved words, which start as zero.
#[repr(C)]
pub struct Zeroes<const WORDS: usize>([AtomicU64; WORDS]);

impl<const WORDS: usize> Default for Zeroes<WORDS> {
    fn default() -> Self {
        Self([const { AtomicU64::new(0) }; WORDS])
    }
}

const MUTEX: usize = size_of::<libc::pthread_mutex_t>() / 8;
/// With these libibverbs waits for events to be acknowledged. We have our own.
type MutexAndCondition = Zeroes<{ MUTEX + size_of::<libc::pthread_cond_t>() / 8 }>;

/// Text in a field of fixed size.
pub const fn text<const SIZE: usize>(text: &str) -> [u8; SIZE] {
    let mut field = [0; SIZE];
    field.split_at_mut(text.len()).0.copy_from_slice(text.as_bytes());
    field
}

#[repr(C)]
pub struct Device {
    pub ops: [usize; 2],
    pub node_type: c_int,
    pub transport_type: c_int,
    pub name: [u8; 64],
    pub dev_name: [u8; 64],
    pub dev_path: [u8; 256],
    pub ibdev_path: [u8; 256],
    /// Other providers' libraries compare what follows with their own.
    pub private: [usize; 16],
}

/// `struct verbs_context` grows at its front, so its entries count back from the end.
pub const EXTENDED_OPS: usize = 38;

#[repr(C)]
pub struct VerbsContext {
    pub extended_ops: [usize; EXTENDED_OPS],
    pub placeholder: u64,
    pub sz: usize,
    // `struct ibv_context` starts here.
    pub device: usize,
    pub ops: [usize; 32],
    pub cmd_fd: c_int,
    pub async_fd: c_int,
    pub num_comp_vectors: c_int,
    pub mutex: Zeroes<MUTEX>,
    pub abi_compat: usize,
}

#[derive(Default)]
#[repr(C)]
pub struct Pd {
    pub context: usize,
    pub handle: u32,
}

#[repr(C)]
pub struct Xrcd {
    pub context: usize,
}

#[derive(Default)]
#[repr(C)]
pub struct Mr {
    pub context: usize,
    pub pd: AtomicUsize,
    pub addr: AtomicUsize,
    pub length: AtomicUsize,
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct Mw {
    pub context: usize,
    pub pd: usize,
    pub rkey: AtomicU32,
    pub handle: u32,
    pub kind: u32,
}

#[repr(C)]
pub struct Ah {
    pub context: usize,
    pub pd: usize,
    pub handle: u32,
}

#[repr(C)]
pub struct CompChannel {
    pub context: usize,
    pub fd: c_int,
    pub refcnt: c_int,
}

/// `struct ibv_cq_ex`, which starts as `struct ibv_cq` does.
#[derive(Default)]
#[repr(C)]
pub struct Cq {
    pub context: usize,
    pub channel: usize,
    pub cq_context: AtomicUsize,
    pub handle: u32,
    pub cqe: AtomicU32,
    pub waiting: MutexAndCondition,
    pub events_completed: [u32; 2],
    pub comp_mask: u32,
    pub status: AtomicU32,
    pub wr_id: AtomicU64,
    pub ops: [usize; 18],
}

#[derive(Default)]
#[repr(C)]
pub struct Srq {
    pub context: usize,
    pub srq_context: AtomicUsize,
    pub pd: usize,
    pub handle: u32,
    pub waiting: MutexAndCondition,
    pub events_completed: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct Qp {
    pub context: usize,
    pub qp_context: AtomicUsize,
    pub pd: usize,
    pub send_cq: usize,
    pub recv_cq: usize,
    pub srq: usize,
    pub handle: u32,
    pub qp_num: u32,
    pub state: AtomicU32,
    pub qp_type: u32,
    pub waiting: MutexAndCondition,
    pub events_completed: u32,
}
