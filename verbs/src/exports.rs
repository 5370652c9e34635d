//! What programs call: the functions that libibverbs exports, and those in a context's tables.
//!
//! A stock function would read private fields behind one of our objects. So each that takes one is here, if only to refuse.
#![allow(unsafe_code, clippy::missing_safety_doc, reason = "the manual pages of verbs say what each asks")]

use std::ffi::c_int;

use crate::abi::{self, *};
use crate::errno::{
    Count, EINVAL, EOPNOTSUPP, Flag, Number, Pointer, ReregStatus, Result, Status, answer, require,
};
use crate::handle::{destroy, find};
use crate::wait::answer_patiently;
use crate::{ah, context, cq, events, modify, mr, poll, post, qp, query, srq};

type In<'a, T> = Option<&'a T>;
type Out<'a, T> = Option<&'a mut T>;

macro_rules! functions {
    (#[$how:meta] $($name:ident($($argument:ident: $type:ty),*) -> $reply:ty = $work:expr;)+) => {$(
        #[$how]
        unsafe extern "C" fn $name($($argument: $type),*) -> $reply {
            answer(|| $work)
        }
    )+};
}

/// Writes as much of `value` as the program has room for, and zeroes for the fields of later releases.
fn write_sized<T>(value: Result<T>, into: *mut u8, size: usize) -> Result<()> {
    let value = value?;
    require(!into.is_null(), EINVAL)?;
    // SAFETY: the program says how much room it has.
    unsafe {
        into.write_bytes(0, size);
        into.copy_from((&raw const value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

fn gid_table(context: usize, into: *mut u8, room: usize, flags: u32, size: usize) -> Result<usize> {
    let entries = query::gid_table(context)?;
    require(flags == 0 && size >= size_of::<GidEntry>() && entries.len() <= room, EINVAL)?;
    (0..)
        .zip(&entries)
        .try_for_each(|(index, &entry)| write_sized(Ok(entry), into.wrapping_add(index * size), size))?;
    Ok(entries.len())
}

/// Pinned pages stay with the parent since Linux 5.12, and the driver's own memory is not inherited.
const FORK_UNNEEDED: c_int = 2;

functions! {
    #[unsafe(no_mangle)]
    ibv_get_device_list(count: Out<c_int>) -> Pointer = context::get_device_list(count);
    ibv_free_device_list(_list: usize) -> Status = Ok(());
    ibv_get_device_name(device: usize) -> Pointer = context::get_device_name(device);
    ibv_get_device_guid(device: usize) -> Pointer = context::get_device_guid(device);
    ibv_get_device_index(device: usize) -> Number = context::get_device_index(device);
    ibv_open_device(device: usize) -> Pointer = context::open_device(device, ops(), extended_ops());
    ibv_close_device(context: usize) -> Flag = context::close_device(context);
    ibv_fork_init() -> Status = Ok(());
    ibv_is_fork_initialized() -> Number = Ok(FORK_UNNEEDED);

    ibv_query_device(context: usize, into: *mut u8) -> Status = write_sized(query::device(context), into, size_of::<DeviceAttr>());
    ibv_query_port(context: usize, port: u8, into: *mut u8) -> Status = write_sized(query::port(context, port), into, size_of::<PortAttr>());
    ibv_query_gid(context: usize, port: u8, index: c_int, into: Out<Gid>) -> Flag = query::gid(context, port, index, into);
    ibv_query_gid_type(context: usize, port: u8, index: u32, into: Out<u32>) -> Flag = query::gid_type(context, port, index, into);
    _ibv_query_gid_ex(context: usize, port: u32, index: u32, into: Out<GidEntry>, flags: u32, size: usize) -> Status =
        query::gid_ex(context, port, index, into, flags, size);
    _ibv_query_gid_table(context: usize, into: *mut u8, room: usize, flags: u32, size: usize) -> Count =
        gid_table(context, into, room, flags, size);
    ibv_query_pkey(context: usize, port: u8, index: c_int, into: Out<u16>) -> Flag = query::pkey(context, port, index, into);
    ibv_get_pkey_index(context: usize, port: u8, pkey: u16) -> Number = query::pkey_index(context, port, pkey);
    ibv_ack_async_event(event: In<AsyncEvent>) -> Status = events::ack_async_event(event);

    ibv_alloc_pd(context: usize) -> Pointer = mr::alloc_pd(context);
    ibv_dealloc_pd(pd: usize) -> Status = destroy::<mr::Pd>(pd);
    ibv_reg_mr(pd: usize, start: usize, len: usize, access: u32) -> Pointer = mr::reg_mr(pd, start, len, access);
    ibv_reg_mr_iova(pd: usize, start: usize, len: usize, iova: u64, access: u32) -> Pointer = mr::reg_mr_iova(pd, start, len, iova, access);
    ibv_reg_mr_iova2(pd: usize, start: usize, len: usize, iova: u64, access: u32) -> Pointer = mr::reg_mr_iova(pd, start, len, iova, access);
    ibv_rereg_mr(mr: usize, changes: c_int, pd: usize, start: usize, len: usize, access: u32) -> ReregStatus =
        mr::rereg_mr(mr, changes, pd, start, len, access);
    ibv_dereg_mr(mr: usize) -> Status = mr::dereg_mr(mr);

    ibv_create_comp_channel(context: usize) -> Pointer = cq::create_comp_channel(context);
    ibv_destroy_comp_channel(channel: usize) -> Status = destroy::<cq::Channel>(channel);
    ibv_create_cq(context: usize, cqe: c_int, cq_context: usize, channel: usize, vector: c_int) -> Pointer =
        cq::create_cq(context, cqe, cq_context, channel, vector);
    ibv_resize_cq(cq: usize, cqe: c_int) -> Status = cq::resize_cq(cq, cqe);
    ibv_destroy_cq(cq: usize) -> Status = destroy::<cq::Cq>(cq);
    ibv_ack_cq_events(cq: usize, events: u32) -> Status = cq::ack_cq_events(cq, events);

    ibv_create_srq(pd: usize, init: Out<SrqInitAttr>) -> Pointer = srq::create_srq(pd, init);
    ibv_modify_srq(srq: usize, attr: In<SrqAttr>, mask: c_int) -> Status = srq::modify_srq(srq, attr, mask);
    ibv_query_srq(srq: usize, into: Out<SrqAttr>) -> Status = srq::query_srq(srq, into);
    ibv_destroy_srq(srq: usize) -> Status = destroy::<srq::Srq>(srq);

    ibv_create_qp(pd: usize, init: Out<QpInitAttr>) -> Pointer = qp::create_qp(pd, init);
    ibv_modify_qp(qp: usize, attr: In<QpAttr>, mask: u32) -> Status = modify::modify_qp(qp, attr, mask);
    ibv_query_qp(qp: usize, into: Out<QpAttr>, mask: u32, init: Out<QpInitAttr>) -> Status = modify::query_qp(qp, into, mask, init);
    ibv_destroy_qp(qp: usize) -> Status = destroy::<qp::Qp>(qp);
    ibv_attach_mcast(qp: usize, group: In<[u8; 16]>, _lid: u16) -> Status = qp::set_membership(qp, group, true);
    ibv_detach_mcast(qp: usize, group: In<[u8; 16]>, _lid: u16) -> Status = qp::set_membership(qp, group, false);
    // No source says in which order the card writes a message's bytes, and libmlx4 promises none.
    ibv_query_qp_data_in_order(qp: usize) -> Pointer = find::<qp::Qp>(qp).map(|_| 0);

    ibv_create_ah(pd: usize, attr: In<AhAttr>) -> Pointer = ah::create_ah(pd, attr);
    ibv_init_ah_from_wc(context: usize, port: u8, wc: In<Wc>, grh: In<[u8; 40]>, into: Out<AhAttr>) -> Flag =
        ah::init_ah_from_wc(context, port, wc, grh, into);
    ibv_create_ah_from_wc(pd: usize, wc: In<Wc>, grh: In<[u8; 40]>, port: u8) -> Pointer = ah::create_ah_from_wc(pd, wc, grh, port);
    ibv_destroy_ah(ah: usize) -> Status = destroy::<ah::Ah>(ah);
    ibv_resolve_eth_l2_from_gid(context: usize, attr: In<AhAttr>, mac: Out<[u8; 6]>, vlan: Out<u16>) -> Status =
        ah::resolve_eth_l2(context, attr, mac, vlan);
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_async_event(context: usize, mut into: Out<AsyncEvent>) -> Flag {
    let descriptor = || Ok(find::<context::Context>(context)?.selector.number());
    answer_patiently(descriptor, || events::get_async_event(context, into.as_deref_mut()))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_cq_event(
    channel: usize,
    mut cq: Out<usize>,
    mut cq_context: Out<usize>,
) -> Flag {
    let descriptor = || Ok(find::<cq::Channel>(channel)?.selector.number());
    answer_patiently(descriptor, || cq::get_cq_event(channel, cq.as_deref_mut(), cq_context.as_deref_mut()))
}

macro_rules! refused {
    ($($reply:ty: $($name:ident)+;)+) => {
        functions! { #[unsafe(no_mangle)] $($($name() -> $reply = Err(EOPNOTSUPP);)+)+ }
    };
}

refused! {
    Pointer: ibv_qp_to_qp_ex ibv_reg_dmabuf_mr ibv_import_device ibv_import_pd ibv_import_mr ibv_import_dm mlx4dv_create_qp;
    Status: ibv_unimport_pd ibv_unimport_mr ibv_unimport_dm ibv_query_ece ibv_set_ece;
    Status: mlx4dv_init_obj mlx4dv_query_device mlx4dv_set_context_attr;
    // From releases after 56.
    Pointer: ibv_reg_mr_ex ibv_alloc_dmah ibv_alloc_buf ibv_reg_buf_mr ibv_create_comp_cntr;
    Status: ibv_query_port_speed ibv_dealloc_dmah ibv_qp_attach_comp_cntr;
}

functions! {
    #[inline(never)]
    alloc_mw(pd: usize, kind: u32) -> Pointer = mr::alloc_mw(pd, kind);
    dealloc_mw(mw: usize) -> Status = destroy::<mr::Mw>(mw);
    query_port(context: usize, port: u8, into: *mut u8, size: usize) -> Status = write_sized(query::port(context, port), into, size);
    query_device_ex(context: usize, _input: usize, into: *mut u8, size: usize) -> Status = write_sized(query::device_ex(context), into, size);
    query_rt_values(context: usize, values: Out<Values>) -> Status = query::rt_values(context, values);
    create_cq_ex(context: usize, attr: In<CqInitAttrEx>) -> Pointer = cq::create_cq_ex(context, attr, poll::extended_ops());
    modify_cq(cq: usize, attr: In<ModifyCqAttr>) -> Status = cq::modify_cq(cq, attr);
    open_xrcd(context: usize, attr: In<XrcdInitAttr>) -> Pointer = srq::open_xrcd(context, attr);
    close_xrcd(xrcd: usize) -> Status = destroy::<srq::Xrcd>(xrcd);
    create_srq_ex(context: usize, init: Out<SrqInitAttrEx>) -> Pointer = srq::create_srq_ex(context, init);
    get_srq_num(srq: usize, into: Out<u32>) -> Status = srq::get_srq_num(srq, into);
    create_qp_ex(context: usize, init: Out<QpInitAttrEx>) -> Pointer = qp::create_qp_ex(context, init);
    open_qp(context: usize, attr: In<QpOpenAttr>) -> Pointer = qp::open_qp(context, attr);
}

/// The header's inline functions refuse an entry that is null.
macro_rules! table {
    ($($place:literal => $function:path,)+) => {{
        let mut table = [0; _];
        $(table[$place] = $function as *const () as usize;)+
        table
    }};
}

fn ops() -> [usize; 32] {
    table! {
        0 => ibv_query_device,
        1 => ibv_query_port,
        7 => alloc_mw,
        8 => post::bind_mw,
        9 => dealloc_mw,
        11 => poll::poll_cq,
        12 => poll::req_notify_cq,
        20 => post::post_srq_recv,
        25 => post::post_send,
        26 => post::post_recv,
    }
}

fn extended_ops() -> [usize; abi::EXTENDED_OPS] {
    table! {
        0 => query_port,
        17 => modify_cq,
        24 => query_rt_values,
        25 => create_cq_ex,
        27 => query_device_ex,
        32 => open_qp,
        33 => create_qp_ex,
        34 => get_srq_num,
        35 => create_srq_ex,
        36 => open_xrcd,
        37 => close_xrcd,
    }
}
