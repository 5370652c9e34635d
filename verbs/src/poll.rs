//! Polling, in both of verbs' ways.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};

use mlx4_vfio::{Completion, Operation, Syndrome, WorkError, raw};
use rustc_hash::FxHashSet;

use crate::abi::{Wc, wc};
use crate::cq::{self, Cq, Current, Poller};
use crate::errno::{EINVAL, EIO, Errno, Number, Reply, Result, Status, answer, require};
use crate::handle::{Object, borrow};

#[cold]
fn status_of(error: WorkError) -> u32 {
    const GENERAL_ERR: u32 = 21;
    match error.syndrome {
        Syndrome::LocalLength => 1,
        Syndrome::LocalQpOperation => 2,
        Syndrome::LocalProtection => 4,
        Syndrome::Flushed => 5,
        Syndrome::Bind => 6,
        Syndrome::BadResponse => 7,
        Syndrome::LocalAccess => 8,
        Syndrome::RemoteInvalidRequest => 9,
        Syndrome::RemoteAccess => 10,
        Syndrome::RemoteOperation => 11,
        Syndrome::RetriesExceeded => 12,
        Syndrome::RnrRetriesExceeded => 13,
        Syndrome::RemoteAborted => 16,
        _ => GENERAL_ERR,
    }
}

#[inline(always)]
fn wc_of(completion: &Completion, ethernet_qps: &FxHashSet<u32>) -> Wc {
    let common = Wc {
        wr_id: completion.token(),
        qp_num: completion.qpn().get(),
        byte_len: completion.byte_count(),
        ..Wc::default()
    };
    let opcode = match completion.operation() {
        Operation::Receive => wc::RECV,
        Operation::ReceiveWrite => wc::RECV_RDMA_WITH_IMM,
        Operation::Write => wc::RDMA_WRITE,
        Operation::Read => wc::RDMA_READ,
        Operation::CompareSwap => wc::COMP_SWAP,
        Operation::FetchAdd => wc::FETCH_ADD,
        Operation::Bind => wc::BIND_MW,
        Operation::Invalidate => wc::LOCAL_INV,
        _ => wc::SEND,
    };
    if let Err(error) = completion.status() {
        return Wc { status: status_of(error), vendor_err: error.vendor_syndrome.into(), opcode, ..common };
    } else if opcode & wc::RECV == 0 {
        return Wc {
            opcode,
            wc_flags: if raw::sent_immediate(completion) { wc::WITH_IMM } else { 0 },
            ..common
        };
    }
    let (imm_data, flags) = match (completion.immediate(), completion.invalidated_key()) {
        (Some(immediate), _) => (immediate.to_be(), wc::WITH_IMM),
        (_, Some(rkey)) => (rkey, wc::WITH_INV),
        _ => (0, 0),
    };
    let source = raw::source(completion);
    let is_ethernet =
        completion.source().is_some() && !ethernet_qps.is_empty() && ethernet_qps.contains(&common.qp_num);
    Wc {
        opcode,
        imm_data,
        src_qp: source.qpn.get(),
        wc_flags: flags | if source.has_grh { wc::GRH } else { 0 },
        pkey_index: source.pkey_index.into(),
        slid: source.lid,
        sl: source.service_level >> u8::from(is_ethernet),
        dlid_path_bits: source.path_bits,
        ..common
    }
}

/// # Safety
/// As verbs asks: `cq` is a live object, and `into` has room for `limit`.
pub unsafe extern "C" fn poll_cq(cq: usize, limit: c_int, into: *mut Wc) -> Number {
    // SAFETY: as the caller says.
    unsafe { if is_empty(cq) { Number::success(0) } else { take_completions(cq, limit, into) } }
}

/// Most polls find nothing, so the thread that has the lock's bias first asks this.
#[inline(always)]
unsafe fn is_empty(cq: usize) -> bool {
    // SAFETY: the caller's is a live object.
    let poller = unsafe { borrow::<Cq>(cq) }.ok().and_then(|cq| cq.poller.lock_if_biased());
    let Some(poller) = poller else { return false };
    if poller.owes_error || !raw::is_empty(&poller.queue) {
        std::hint::cold_path();
        return false;
    }
    true
}

#[inline(never)]
unsafe extern "C" fn take_completions(cq: usize, limit: c_int, into: *mut Wc) -> Number {
    answer(|| {
        // SAFETY: as the caller says.
        let Poller { queue, owes_error, ethernet_qps } = &mut *unsafe { borrow::<Cq>(cq) }?.poller.lock();
        if *owes_error {
            std::hint::cold_path();
            *owes_error = false;
            return Err(EIO);
        }
        let mut count = 0;
        let outcome = raw::poll_runs(
            queue,
            limit.max(0) as usize,
            #[inline(always)]
            |completion| {
                // SAFETY: the batch ends at `limit`.
                unsafe { into.add(count).write(wc_of(&completion, ethernet_qps)) };
                count += 1;
            },
        );
        if outcome.is_err() {
            std::hint::cold_path();
            *owes_error = count > 0;
            require(count > 0, EIO)?;
        }
        Ok(count as c_int)
    })
}

/// # Safety
/// `cq` is a live object.
pub unsafe extern "C" fn req_notify_cq(cq: usize, solicited_only: c_int) -> Status {
    // SAFETY: as the caller says.
    answer(|| cq::req_notify_cq(unsafe { borrow(cq) }?, solicited_only))
}

/// Says whether there was a completion.
#[inline(always)]
fn advance(cq: &Object<Cq>, current: &mut Current) -> Result<bool> {
    let Poller { queue, ethernet_qps, .. } = &mut *cq.poller.lock();
    let has_timestamps = current.has_timestamps;
    let found = raw::poll_runs(
        queue,
        1,
        #[inline(always)]
        |completion| {
            current.wc = wc_of(&completion, ethernet_qps);
            if has_timestamps {
                current.timestamp = raw::timestamp(&completion);
            }
        },
    );
    if found.or(Err(EIO))? == 0 {
        return Ok(false);
    }
    cq.public.status.store(current.wc.status, Relaxed);
    cq.public.wr_id.store(current.wc.wr_id, Relaxed);
    Ok(true)
}

/// An empty CQ is no failure, so it leaves `errno` alone.
#[inline(always)]
fn step(work: impl FnOnce() -> Result<bool>) -> c_int {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or(Err(EIO));
    outcome.map_or_else(|Errno(errno)| errno, |has_found| if has_found { 0 } else { libc::ENOENT })
}

unsafe extern "C" fn start_poll(cq: usize, comp_mask: Option<&u32>) -> c_int {
    // SAFETY: verbs asks for a live object.
    unsafe {
        if comp_mask.is_none_or(|&mask| mask == 0) && is_empty(cq) {
            libc::ENOENT
        } else {
            take_first(cq, comp_mask)
        }
    }
}

#[inline(never)]
unsafe extern "C" fn take_first(cq: usize, comp_mask: Option<&u32>) -> c_int {
    step(|| {
        require(comp_mask.is_none_or(|&mask| mask == 0), EINVAL)?;
        // SAFETY: verbs asks for a live object.
        let cq = unsafe { borrow::<Cq>(cq) }?;
        let mut current = cq.current.lock();
        let has_found = advance(cq, &mut current)?;
        if has_found {
            let flag = current.keep();
            // SAFETY: this thread has kept the lock.
            unsafe { (*cq.current.as_ptr()).lock_flag = flag.expose_provenance() };
        }
        Ok(has_found)
    })
}

unsafe extern "C" fn next_poll(cq: usize) -> c_int {
    // SAFETY: verbs asks for a live object, on which this thread has started a poll and so holds `current`.
    step(|| unsafe { borrow::<Cq>(cq).and_then(|cq| advance(cq, &mut *cq.current.as_ptr())) })
}

unsafe extern "C" fn end_poll(cq: usize) {
    // SAFETY: as for `next_poll`. The flag is in the CQ's lock.
    unsafe {
        let Ok(cq) = borrow::<Cq>(cq) else { return };
        let flag = std::ptr::with_exposed_provenance::<AtomicBool>(std::mem::take(
            &mut (*cq.current.as_ptr()).lock_flag,
        ));
        flag.as_ref().into_iter().for_each(|flag| flag.store(false, Release));
    }
}

/// The functions of `struct ibv_cq_ex`, in its order. Those for fields that the card lacks stay null.
pub fn extended_ops() -> [usize; 18] {
    macro_rules! reader {
        ($type:ty, $($field:ident).+) => {{
            unsafe extern "C" fn read(cq: usize) -> $type {
                // SAFETY: as for `next_poll`.
                unsafe { borrow::<Cq>(cq).map_or(0, |cq| (*cq.current.as_ptr()).$($field).+.into()) }
            }
            read as *const () as usize
        }};
    }
    [
        start_poll as *const () as usize,
        next_poll as *const () as usize,
        end_poll as *const () as usize,
        reader!(u32, wc.opcode),
        reader!(u32, wc.vendor_err),
        reader!(u32, wc.byte_len),
        reader!(u32, wc.imm_data),
        reader!(u32, wc.qp_num),
        reader!(u32, wc.src_qp),
        reader!(u32, wc.wc_flags),
        reader!(u32, wc.slid),
        reader!(u8, wc.sl),
        reader!(u8, wc.dlid_path_bits),
        reader!(u64, timestamp),
        0,
        0,
        0,
        0,
    ]
}
