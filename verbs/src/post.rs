//! Posting: from a program's work requests to the driver's.
//!
//! Every function here trusts what verbs asks of a program: live objects, lists as long as their counts say, and buffers
//! that are its own. Those are its regions, and this library has no reference into any.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;

use mlx4_vfio::raw::{Access, Bind, Recipient, SendQueue};
use mlx4_vfio::{Destination, PostError, Qpn, RemoteAddress, SendRequest, Source, Srqn};

use crate::abi::{self, RecvWr, SendWr, Sge, qp_type, wr};
use crate::ah::Ah;
use crate::errno::{EINVAL, Errno, Reply, Result, Status, answer, require};
use crate::handle::{Kind, Object, borrow};
use crate::mr::{Mr, Mw};
use crate::qp::Qp;
use crate::srq::Srq;

const ENOMEM: Errno = Errno(libc::ENOMEM);
const MASK_24: u32 = 0xff_ffff;
/// More than a WQE holds.
const MAX_SGES: usize = 64;
const MAX_INLINE: usize = 1024;

#[inline(always)]
unsafe fn list_of<'a>(first: *const Sge, count: i32) -> Result<&'a [Sge]> {
    match count as usize {
        0 => Ok(&[]),
        // SAFETY: see the module's head.
        count @ ..=MAX_SGES => Ok(unsafe { std::slice::from_raw_parts(first, count) }),
        _ => Err(ENOMEM),
    }
}

/// To the card, a length of 2 GiB or more would be inline data that is not there.
#[inline(always)]
fn source(&Sge { addr, length, lkey }: &Sge) -> Result<Source> {
    require(length.cast_signed() >= 0, EINVAL)?;
    // SAFETY: see the module's head.
    Ok(unsafe { Source::from_raw(addr, length, lkey) })
}

#[inline(always)]
fn destination(&Sge { addr, length, lkey }: &Sge) -> Destination {
    // SAFETY: see the module's head.
    unsafe { Destination::from_raw(addr, length.min(i32::MAX as u32), lkey) }
}

#[inline(always)]
unsafe fn bytes_of(sge: &Sge) -> &[u8] {
    let start = std::ptr::with_exposed_provenance(sge.addr as usize);
    // SAFETY: inline data is the program's to read, during the call.
    if sge.length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, sge.length as usize) } }
}

/// Puts `items` on the stack.
fn collect<T: Copy, const ROOM: usize>(
    room: &mut [MaybeUninit<T>; ROOM],
    items: impl Iterator<Item = Result<T>>,
) -> Result<&[T]> {
    let mut len = 0;
    for item in items {
        room.get_mut(len).ok_or(ENOMEM)?.write(item?);
        len += 1;
    }
    // SAFETY: so many have been written.
    Ok(unsafe { room[..len].assume_init_ref() })
}

/// Leaves out empty entries, which the card would take as 2 GiB.
fn scatter_list<'a>(
    room: &'a mut [MaybeUninit<Destination>; MAX_SGES],
    list: &[Sge],
) -> Result<&'a [Destination]> {
    collect(room, list.iter().filter(|sge| sge.length != 0).map(|sge| Ok(destination(sge))))
}

/// An object that a request names.
#[inline(always)]
unsafe fn sibling<'a, T: Kind>(qp: &Object<Qp>, address: usize) -> Result<&'a Object<T>> {
    // SAFETY: see the module's head.
    unsafe { borrow::<T>(address) }
        .and_then(|object| require(object.context == qp.context, EINVAL).map(|()| object))
}

/// One request on its way to a send queue.
struct Post<'a> {
    queue: &'a mut SendQueue,
    to: Recipient<'a>,
    flags: u32,
    /// Only then does it go by BlueFlame.
    is_alone: bool,
}

impl Post<'_> {
    #[inline(always)]
    fn run(self, request: SendRequest<'_>) -> Result<()> {
        let has = |flag| self.flags & flag != 0;
        let request =
            request.signaled(has(wr::SIGNALED)).solicited(has(wr::SOLICITED)).fenced(has(wr::FENCE));
        // SAFETY: `to` was chosen by the QP's type.
        unsafe { self.queue.append(self.to, &request) }?;
        if self.is_alone {
            self.queue.announce(&request);
        }
        Ok(())
    }

    /// The usual requests each get code of their own, with no test left in it. `other` gets the rest.
    #[inline(always)]
    unsafe fn usual(self, wr: &SendWr, other: impl FnOnce(Self) -> Result<()>) -> Result<()> {
        // SAFETY: see the module's head. The opcode says which member of the union is there.
        unsafe {
            match (wr.num_sge, wr.opcode, self.flags & (wr::INLINE | wr::IP_CSUM)) {
                (1, wr::SEND, 0) => self.run(SendRequest::gather(wr.wr_id, &[source(&*wr.sg_list)?])),
                (1, wr::RDMA_WRITE, 0) => {
                    self.run(SendRequest::gather(wr.wr_id, &[source(&*wr.sg_list)?]).write_to(remote(wr)))
                }
                (1, wr::SEND, wr::INLINE) => self.run(SendRequest::inline(wr.wr_id, bytes_of(&*wr.sg_list))),
                (1, wr::RDMA_WRITE, wr::INLINE) => {
                    self.run(SendRequest::inline(wr.wr_id, bytes_of(&*wr.sg_list)).write_to(remote(wr)))
                }
                _ => other(self),
            }
        }
    }
}

#[inline(always)]
unsafe fn remote(wr: &SendWr) -> RemoteAddress {
    // SAFETY: the caller has seen the opcode.
    let abi::Rdma { remote_addr, rkey } = unsafe { wr.wr.rdma };
    RemoteAddress { address: remote_addr, key: rkey }
}

#[inline(never)]
unsafe fn any(
    queue: &mut SendQueue,
    to: Recipient<'_>,
    is_alone: bool,
    qp: &Object<Qp>,
    wr: &SendWr,
) -> Result<()> {
    const ZERO_BASED: u32 = 1 << 5;
    let (post, id) = (Post { queue, to, flags: wr.send_flags | qp.send_flags, is_alone }, wr.wr_id);
    require(post.flags & wr::IP_CSUM == 0, EINVAL)?;
    let (mut sources, mut destinations, mut bytes) =
        ([MaybeUninit::uninit(); MAX_SGES], [MaybeUninit::uninit(); _], [MaybeUninit::uninit(); MAX_INLINE]);
    // SAFETY: see the module's head. The opcode says which member of the union is there.
    unsafe {
        let list = || list_of(wr.sg_list, wr.num_sge);
        let message = match wr.opcode {
            wr::RDMA_READ => {
                return post.run(SendRequest::read(
                    id,
                    remote(wr),
                    scatter_list(&mut destinations, list()?)?,
                ));
            }
            wr::ATOMIC_CMP_AND_SWP | wr::ATOMIC_FETCH_AND_ADD => {
                let (abi::Atomic { remote_addr, compare_add, swap, rkey }, [old]) = (wr.wr.atomic, list()?)
                else {
                    return Err(EINVAL);
                };
                let (word, old) = (RemoteAddress { address: remote_addr, key: rkey }, destination(old));
                return post.run(match wr.opcode {
                    wr::ATOMIC_CMP_AND_SWP => SendRequest::compare_swap(id, word, compare_add, swap, old),
                    _ => SendRequest::fetch_add(id, word, compare_add, old),
                });
            }
            wr::LOCAL_INV => return post.run(SendRequest::local_invalidate(id, wr.imm_data)),
            wr::BIND_MW => {
                let (mw, abi::BindInfo { mr, addr, length, mw_access_flags: flags }) =
                    (sibling::<Mw>(qp, wr.mw)?, wr.bind_info);
                let lkey = if mr == 0 { 0 } else { sibling::<Mr>(qp, mr)?.public.lkey };
                let (access, is_zero_based) =
                    (Access::from_bits_truncate(flags).remote(), flags & ZERO_BASED != 0);
                let bind = Bind {
                    kind: mw.kind,
                    rkey: wr.mw_rkey,
                    lkey,
                    address: addr,
                    len: length,
                    access,
                    is_zero_based,
                };
                return post.run(SendRequest::bind(id, &bind)).map(|()| mw.mw.note_rkey(bind.rkey));
            }
            _ if post.flags & wr::INLINE == 0 => {
                SendRequest::gather(id, collect(&mut sources, list()?.iter().map(source))?)
            }
            _ => match list()? {
                [only] => SendRequest::inline(id, bytes_of(only)),
                list => SendRequest::inline(
                    id,
                    collect(&mut bytes, list.iter().flat_map(|sge| bytes_of(sge)).map(|&byte| Ok(byte)))?,
                ),
            },
        };
        post.run(match wr.opcode {
            wr::SEND => message,
            wr::SEND_WITH_IMM => message.immediate(u32::from_be(wr.imm_data)),
            wr::SEND_WITH_INV => message.invalidate(wr.imm_data),
            wr::RDMA_WRITE => message.write_to(remote(wr)),
            wr::RDMA_WRITE_WITH_IMM => message.write_to(remote(wr)).immediate(u32::from_be(wr.imm_data)),
            _ => return Err(EINVAL),
        })
    }
}

/// Posts a chain up to its first bad request, which `bad` is pointed at.
#[inline(always)]
unsafe fn send_chain<'a>(
    qp: &'a Object<Qp>,
    first: *const SendWr,
    bad: &mut *const SendWr,
    recipient: impl Fn(&SendWr) -> Result<Recipient<'a>>,
) -> Result<()> {
    let mut sends = qp.sends.lock();
    let (queue, mut next) = (sends.as_mut().ok_or(EINVAL)?, first);
    // SAFETY: see the module's head.
    while let Some(wr) = unsafe { next.as_ref() } {
        let (flags, is_alone) = (wr.send_flags | qp.send_flags, next == first && wr.next.is_null());
        // SAFETY: as above.
        let outcome = recipient(wr).and_then(|to| unsafe {
            Post { queue, to, flags, is_alone }.usual(wr, |post| any(post.queue, post.to, is_alone, qp, wr))
        });
        if is_alone || outcome.is_err() && next == first {
            return outcome;
        } else if outcome.is_err() || wr.next.is_null() {
            *bad = next;
            queue.ring_doorbell();
            return outcome;
        }
        next = wr.next;
    }
    Ok(())
}

/// Runs `post`, and after a failure tells the program where that was.
#[inline(always)]
unsafe fn reporting<T>(
    first: *const T,
    bad_wr: *mut *const T,
    post: impl FnOnce(&mut *const T) -> Result<()>,
) -> Status {
    answer(|| {
        let mut bad = first;
        // SAFETY: see the module's head.
        post(&mut bad)
            .inspect_err(|_| unsafe { bad_wr.as_mut() }.into_iter().for_each(|bad_wr| *bad_wr = bad))
    })
}

/// Like [`post_srq_recv`], for a lone request on a reliable QP.
///
/// # Safety
/// See the module's head.
pub unsafe extern "C" fn post_send(qp: usize, first: *const SendWr, bad_wr: *mut *const SendWr) -> Status {
    // SAFETY: as the caller says. The QP's type says which member of the union is there.
    unsafe {
        if let Some(wr) = first.as_ref().filter(|wr| wr.next.is_null())
            && let Ok(qp) = borrow::<Qp>(qp)
            && let Some(to) = match qp.public.qp_type {
                qp_type::XRC_SEND => Srqn::new(wr.remote_srqn & MASK_24).ok().map(Recipient::Xrc),
                qp_type::RC => Some(Recipient::Rc),
                _ => None,
            }
            && let Some(mut sends) = qp.sends.lock_if_biased()
            && let Some(queue) = sends.as_mut()
            && (Post { queue, to, flags: wr.send_flags | qp.send_flags, is_alone: true })
                .usual(wr, |_| Err(EINVAL))
                .is_ok()
        {
            return Status::success(());
        }
        post_any_send(qp, first, bad_wr)
    }
}

#[inline(never)]
unsafe extern "C" fn post_any_send(qp: usize, first: *const SendWr, bad_wr: *mut *const SendWr) -> Status {
    // SAFETY: as the caller says. The QP's type says which member of the union is there.
    unsafe {
        reporting(first, bad_wr, |bad| {
            let qp = borrow::<Qp>(qp)?;
            match qp.public.qp_type {
                qp_type::XRC_SEND => {
                    send_chain(qp, first, bad, |wr| Ok(Recipient::Xrc(Srqn::new(wr.remote_srqn & MASK_24)?)))
                }
                qp_type::RC => send_chain(qp, first, bad, |_| Ok(Recipient::Rc)),
                qp_type::UC => send_chain(qp, first, bad, |_| Ok(Recipient::Uc)),
                _ => send_chain(qp, first, bad, |wr| {
                    let abi::Datagram { ah, remote_qpn, remote_qkey } = wr.wr.ud;
                    Ok(Recipient::Ud(
                        sibling::<Ah>(qp, ah)?.handle.qp(Qpn::new(remote_qpn & MASK_24)?, remote_qkey),
                    ))
                }),
            }
        })
    }
}

/// For a window of type 1, whose next key the library chooses.
///
/// # Safety
/// See the module's head.
pub unsafe extern "C" fn bind_mw(qp: usize, mw: usize, bind: Option<&abi::MwBind>) -> Status {
    // SAFETY: as the caller says.
    let (Ok(window), Some(&abi::MwBind { wr_id, send_flags, bind_info })) =
        (unsafe { borrow::<Mw>(mw) }, bind)
    else {
        return answer(|| Err(EINVAL));
    };
    let rkey = window.public.rkey.load(Relaxed);
    let mw_rkey = rkey & !0xff | rkey.wrapping_add(1) & 0xff;
    // SAFETY: zeroes are a valid request.
    let wr = SendWr {
        wr_id,
        send_flags,
        opcode: wr::BIND_MW,
        mw,
        mw_rkey,
        bind_info,
        ..unsafe { std::mem::zeroed() }
    };
    // SAFETY: as the caller says.
    let status = unsafe { post_send(qp, &raw const wr, std::ptr::null_mut()) };
    if status.is_success() {
        window.public.rkey.store(mw_rkey, Relaxed);
    }
    status
}

/// The buffer of a receive that has just one.
#[inline(always)]
unsafe fn only_buffer(wr: &RecvWr) -> Option<Destination> {
    // SAFETY: see the module's head.
    let only = (wr.num_sge == 1).then(|| unsafe { &*wr.sg_list })?;
    (only.length.cast_signed() > 0).then(|| destination(only))
}

/// Like [`send_chain`].
#[inline(always)]
unsafe fn receive_chain(
    bad: &mut *const RecvWr,
    mut post: impl FnMut(u64, &[Destination]) -> Result<(), PostError>,
) -> Result<()> {
    // SAFETY: see the module's head.
    while let Some(wr) = unsafe { bad.as_ref() } {
        // SAFETY: as above.
        match unsafe { only_buffer(wr) } {
            Some(buffer) => post(wr.wr_id, &[buffer]),
            None => {
                std::hint::cold_path();
                // SAFETY: as above.
                let list = unsafe { list_of(wr.sg_list, wr.num_sge) }?;
                post(wr.wr_id, scatter_list(&mut [MaybeUninit::uninit(); _], list)?)
            }
        }?;
        *bad = wr.next;
    }
    Ok(())
}

/// # Safety
/// See the module's head.
pub unsafe extern "C" fn post_recv(qp: usize, first: *const RecvWr, bad_wr: *mut *const RecvWr) -> Status {
    // SAFETY: as the caller says.
    unsafe {
        reporting(first, bad_wr, |bad| {
            let mut receives = borrow::<Qp>(qp)?.receives.lock();
            let mut batch = receives.as_mut().ok_or(EINVAL)?.batch();
            receive_chain(
                bad,
                #[inline(always)]
                |wr_id, buffers| batch.post(wr_id, buffers),
            )
        })
    }
}

#[inline(never)]
unsafe extern "C" fn post_any_srq_recv(
    srq: usize,
    first: *const RecvWr,
    bad_wr: *mut *const RecvWr,
) -> Status {
    // SAFETY: as the caller says.
    unsafe {
        reporting(first, bad_wr, |bad| {
            let mut queue = borrow::<Srq>(srq)?.hot.lock();
            let mut batch = queue.batch();
            receive_chain(
                bad,
                #[inline(always)]
                |wr_id, buffers| batch.post(wr_id, buffers),
            )
        })
    }
}

/// Posts receives for as long as each has one buffer and finds room, and leaves the rest of the chain.
#[inline(never)]
unsafe extern "C" fn post_srq_chain(
    srq: usize,
    mut next: *const RecvWr,
    bad_wr: *mut *const RecvWr,
) -> Status {
    // SAFETY: see the module's head.
    unsafe {
        if let Some(mut queue) = borrow::<Srq>(srq).ok().and_then(|srq| srq.hot.lock_if_biased()) {
            let mut batch = queue.batch();
            while let Some(wr) = next.as_ref()
                && only_buffer(wr).is_some_and(|buffer| batch.post(wr.wr_id, &[buffer]).is_ok())
            {
                next = wr.next;
            }
            if next.is_null() {
                return Status::success(());
            }
        }
        post_any_srq_recv(srq, next, bad_wr)
    }
}

/// Does what is usual, for the thread that has the lock's bias, and leaves the rest and every failure to functions that can
/// do more. With no call of its own, it has few registers to save.
///
/// # Safety
/// See the module's head.
pub unsafe extern "C" fn post_srq_recv(
    srq: usize,
    first: *const RecvWr,
    bad_wr: *mut *const RecvWr,
) -> Status {
    // SAFETY: as the caller says.
    unsafe {
        if let Some(wr) = first.as_ref().filter(|wr| wr.next.is_null())
            && let Ok(srq) = borrow::<Srq>(srq)
            && let Some(mut queue) = srq.hot.lock_if_biased()
            && only_buffer(wr).is_some_and(|buffer| queue.try_post(wr.wr_id, buffer))
        {
            return Status::success(());
        }
        post_srq_chain(srq, first, bad_wr)
    }
}
