//! The structures and values of `<infiniband/verbs.h>`. Their layout has only grown since rdma-core 44.
//!
//! A pointer that is only passed on is a `usize`. What a program may write while it is shared is atomic.
#![allow(dead_code, reason = "programs read the fields")]

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use mlx4_vfio::raw::Granted;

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

pub mod qp_type {
    pub const RC: u32 = 2;
    pub const UC: u32 = 3;
    pub const UD: u32 = 4;
    pub const XRC_SEND: u32 = 9;
    pub const XRC_RECV: u32 = 10;
}

#[derive(Default)]
#[repr(C)]
pub struct DeviceAttr {
    pub fw_ver: [[u8; 32]; 2],
    pub node_guid: u64,
    pub sys_image_guid: u64,
    pub max_mr_size: u64,
    pub page_size_cap: u64,
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub hw_ver: u32,
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub device_cap_flags: u32,
    pub max_sge: u32,
    pub max_sge_rd: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
    pub max_mr: u32,
    pub max_pd: u32,
    pub max_qp_rd_atom: u32,
    pub max_ee_rd_atom: u32,
    pub max_res_rd_atom: u32,
    pub max_qp_init_rd_atom: u32,
    pub max_ee_init_rd_atom: u32,
    pub atomic_cap: u32,
    pub max_ee_and_rdd: [u32; 2],
    pub max_mw: u32,
    pub max_raw_qps: [u32; 2],
    pub max_mcast_grp: u32,
    pub max_mcast_qp_attach: u32,
    pub max_total_mcast_qp_attach: u32,
    pub max_ah: u32,
    pub max_fmr: [u32; 2],
    pub max_srq: u32,
    pub max_srq_wr: u32,
    pub max_srq_sge: u32,
    pub max_pkeys: u16,
    pub local_ca_ack_delay: u8,
    pub phys_port_cnt: u8,
    pub padding: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct DeviceAttrEx {
    pub orig_attr: DeviceAttr,
    pub comp_mask_and_odp_caps: [u64; 4],
    pub completion_timestamp_mask: u64,
    pub hca_core_clock: u64,
    pub device_cap_flags_ex: u64,
    pub offloads: [u32; 20],
    pub max_cq_count: u16,
    pub max_cq_period: u16,
    pub dm_and_pci_atomics: [u32; 6],
    pub phys_port_cnt_ex: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct PortAttr {
    pub state: u32,
    pub max_mtu: u32,
    pub active_mtu: u32,
    pub gid_tbl_len: u32,
    pub port_cap_flags: u32,
    pub max_msg_sz: u32,
    pub bad_pkey_cntr: u32,
    pub qkey_viol_cntr: u32,
    pub pkey_tbl_len: u16,
    pub lid: u16,
    pub sm_lid: u16,
    pub lmc: u8,
    pub max_vl_num: u8,
    pub sm_sl: u8,
    pub subnet_timeout: u8,
    pub init_type_reply: u8,
    pub active_width: u8,
    pub active_speed: u8,
    pub phys_state: u8,
    pub link_layer: u8,
    /// The oldest form ends with this.
    pub flags: u8,
}

#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct Gid(pub [u8; 16]);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct GidEntry {
    pub gid: Gid,
    pub gid_index: u32,
    pub port_num: u32,
    pub gid_type: u32,
    pub ndev_ifindex: u32,
}

#[repr(C)]
pub struct Values {
    pub comp_mask: u32,
    pub raw_clock: libc::timespec,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct GlobalRoute {
    pub dgid: Gid,
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct AhAttr {
    pub grh: GlobalRoute,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

#[repr(C)]
pub struct CqInitAttrEx {
    pub cqe: u32,
    pub cq_context: usize,
    pub channel: usize,
    pub comp_vector: u32,
    pub wc_flags: u64,
    pub comp_mask: u32,
    pub flags: u32,
}

#[repr(C)]
pub struct ModifyCqAttr {
    pub attr_mask: u32,
    pub cq_count: u16,
    pub cq_period: u16,
}

#[repr(C)]
pub struct SrqAttr {
    pub max_wr: u32,
    pub max_sge: u32,
    pub srq_limit: u32,
}

#[repr(C)]
pub struct SrqInitAttr {
    pub srq_context: usize,
    pub attr: SrqAttr,
}

#[repr(C)]
pub struct SrqInitAttrEx {
    pub srq_context: usize,
    pub attr: SrqAttr,
    pub comp_mask: u32,
    pub srq_type: u32,
    pub pd: usize,
    pub xrcd: usize,
    pub cq: usize,
}

#[repr(C)]
pub struct XrcdInitAttr {
    pub comp_mask: u32,
    pub fd: c_int,
    pub oflags: c_int,
}

/// The extended form goes on in its padding, so it is not an `InitAttr` with more after it.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub struct QpInitAttr {
    pub qp_context: usize,
    pub send_cq: usize,
    pub recv_cq: usize,
    pub srq: usize,
    pub cap: Granted,
    pub qp_type: u32,
    pub sq_sig_all: c_int,
}

#[repr(C)]
pub struct QpInitAttrEx {
    pub base: QpInitAttr,
    pub comp_mask: u32,
    pub pd: usize,
    pub xrcd: usize,
    pub create_flags: u32,
    pub max_tso_header: u16,
}

#[repr(C)]
pub struct QpOpenAttr {
    pub comp_mask: u32,
    pub qp_num: u32,
    pub xrcd: usize,
    pub qp_context: usize,
    pub qp_type: u32,
}

/// Without `rate_limit`, which older programs lack.
#[derive(Default)]
#[repr(C)]
pub struct QpAttr {
    pub qp_state: u32,
    pub cur_qp_state: u32,
    pub path_mtu: u32,
    pub path_mig_state: u32,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: u32,
    pub cap: Granted,
    pub ah_attr: AhAttr,
    pub alt_ah_attr: AhAttr,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
}

#[repr(C)]
pub struct AsyncEvent {
    /// An object, or in its low half a port's number.
    pub element: usize,
    pub event_type: u32,
}

pub mod event {
    pub const CQ_ERR: u32 = 0;
    pub const QP_FATAL: u32 = 1;
    pub const QP_REQ_ERR: u32 = 2;
    pub const QP_ACCESS_ERR: u32 = 3;
    pub const COMM_EST: u32 = 4;
    pub const SQ_DRAINED: u32 = 5;
    pub const DEVICE_FATAL: u32 = 8;
    pub const PORT_ACTIVE: u32 = 9;
    pub const PORT_ERR: u32 = 10;
    pub const LID_CHANGE: u32 = 11;
    pub const PKEY_CHANGE: u32 = 12;
    pub const SRQ_ERR: u32 = 14;
    pub const SRQ_LIMIT_REACHED: u32 = 15;
    pub const QP_LAST_WQE_REACHED: u32 = 16;
    pub const CLIENT_REREGISTER: u32 = 17;
    pub const GID_CHANGE: u32 = 18;
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Wc {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_err: u32,
    pub byte_len: u32,
    /// In network order, or else the invalidated key in the host's.
    pub imm_data: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: u32,
    pub pkey_index: u16,
    pub slid: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
}

pub mod wc {
    pub const SEND: u32 = 0;
    pub const RDMA_WRITE: u32 = 1;
    pub const RDMA_READ: u32 = 2;
    pub const COMP_SWAP: u32 = 3;
    pub const FETCH_ADD: u32 = 4;
    pub const BIND_MW: u32 = 5;
    pub const LOCAL_INV: u32 = 6;
    pub const RECV: u32 = 128;
    pub const RECV_RDMA_WITH_IMM: u32 = 129;

    // Flags.
    pub const GRH: u32 = 1 << 0;
    pub const WITH_IMM: u32 = 1 << 1;
    pub const WITH_INV: u32 = 1 << 3;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[repr(C)]
pub struct RecvWr {
    pub wr_id: u64,
    pub next: *const Self,
    pub sg_list: *const Sge,
    pub num_sge: c_int,
}

#[repr(C)]
pub struct SendWr {
    pub wr_id: u64,
    pub next: *const Self,
    pub sg_list: *const Sge,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    /// As in [`Wc`].
    pub imm_data: u32,
    pub wr: Remote,
    pub remote_srqn: u32,
    pub mw: usize,
    pub mw_rkey: u32,
    pub bind_info: BindInfo,
}

#[repr(C)]
pub union Remote {
    pub rdma: Rdma,
    pub atomic: Atomic,
    pub ud: Datagram,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Rdma {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Atomic {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Datagram {
    pub ah: usize,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct BindInfo {
    pub mr: usize,
    pub addr: u64,
    pub length: u64,
    pub mw_access_flags: u32,
}

#[repr(C)]
pub struct MwBind {
    pub wr_id: u64,
    pub send_flags: u32,
    pub bind_info: BindInfo,
}

pub mod wr {
    pub const RDMA_WRITE: u32 = 0;
    pub const RDMA_WRITE_WITH_IMM: u32 = 1;
    pub const SEND: u32 = 2;
    pub const SEND_WITH_IMM: u32 = 3;
    pub const RDMA_READ: u32 = 4;
    pub const ATOMIC_CMP_AND_SWP: u32 = 5;
    pub const ATOMIC_FETCH_AND_ADD: u32 = 6;
    pub const LOCAL_INV: u32 = 7;
    pub const BIND_MW: u32 = 8;
    pub const SEND_WITH_INV: u32 = 9;

    // Flags.
    pub const FENCE: u32 = 1 << 0;
    pub const SIGNALED: u32 = 1 << 1;
    pub const SOLICITED: u32 = 1 << 2;
    pub const INLINE: u32 = 1 << 3;
    pub const IP_CSUM: u32 = 1 << 4;
}

/// What gcc says of the header.
const _: () = assert!(
    size_of::<DeviceAttr>() == 232
        && size_of::<DeviceAttrEx>() == 400
        && size_of::<PortAttr>() == 48
        && size_of::<QpAttr>() == 136
        && size_of::<SendWr>() == 128
        && size_of::<Wc>() == 48
);
