//! Hiding the kernel's devices. Paths of its RDMA files lead into the tree that `mlx4ctl run` keeps instead.
//!
//! These wrappers run in every process, in signal handlers and in allocators too. For any other file they only compare
//! a prefix or test a bit: they take no lock, allocate nothing and leave `errno` alone.
#![allow(unsafe_code, clippy::missing_safety_doc, reason = "each asks what the C library's function does")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use crate::channel::{self, Kind, kind_of};
use crate::errno::{Errno, Flag, Length, Number, Result, answer};
use crate::wait::{answer_patiently, without_cancellation};
use crate::{rdma_cm, umad};

/// Where the tree is.
const ROOT_VARIABLE: &CStr = c"MLX4_FILES";
/// The first also covers `infiniband_verbs`, `infiniband_mad` and the like.
const PREFIXES: [&CStr; 3] = [c"/sys/class/infiniband", c"/dev/infiniband", c"/sys/class/misc/rdma_cm"];

/// Calls `function` with the path that stands for `path`.
#[inline(always)]
unsafe fn redirected<R>(path: *const c_char, function: impl FnOnce(*const c_char) -> R) -> R {
    // SAFETY: both are strings. The comparison ends at the first difference.
    let starts_with =
        |prefix: &&CStr| unsafe { libc::strncmp(path, prefix.as_ptr(), prefix.count_bytes()) == 0 };
    if !path.is_null() && PREFIXES.iter().any(starts_with) {
        // SAFETY: as above.
        unsafe { in_tree(path, function) }
    } else {
        function(path)
    }
}

/// Apart, so that no other call needs its stack.
#[cold]
#[inline(never)]
unsafe fn in_tree<R>(path: *const c_char, function: impl FnOnce(*const c_char) -> R) -> R {
    // SAFETY: both are strings, and the environment outlives the call.
    let parts = unsafe {
        [libc::getenv(ROOT_VARIABLE.as_ptr()).cast_const(), path]
            .map(|part| (!part.is_null()).then(|| CStr::from_ptr(part)))
    };
    // One that is cut short is too long for the kernel too.
    let mut joined = [0_u8; libc::PATH_MAX as usize + 1];
    let bytes = parts.into_iter().flatten().flat_map(CStr::to_bytes);
    joined[..libc::PATH_MAX as usize].iter_mut().zip(bytes).for_each(|(into, &byte)| *into = byte);
    function(joined.as_ptr().cast())
}

/// The function of that name in the next library. `name` ends with a zero.
fn next(cache: &AtomicPtr<c_void>, name: &str) -> *mut c_void {
    if cache.load(Relaxed).is_null() {
        // SAFETY: it is a string.
        cache.store(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) }, Relaxed);
    }
    cache.load(Relaxed)
}

/// Calls the function that ours hides. Only a program that was linked against it calls ours, so it exists.
macro_rules! call_next {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty) => {{
        static NEXT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
        let function = next(&NEXT, concat!(stringify!($name), "\0"));
        std::mem::transmute::<*mut c_void, unsafe extern "C-unwind" fn($($type),*) -> $result>(function)($($argument),*)
    }};
}

/// The other arguments are passed on as whole registers. That also serves `open`'s mode, which is variadic. A thread
/// that is cancelled unwinds through these.
macro_rules! wrappers {
    ($($($name:ident)+: $arguments:tt;)+) => {$($(wrappers!(@one $name $arguments);)+)+};
    (@one $name:ident ($($before:ident)? [$path:ident] $($after:ident)*)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($before: usize,)? $path: *const c_char $(, $after: usize)*) -> usize {
            // SAFETY: the next function takes the same, and the caller's path is a string.
            unsafe { redirected($path, |$path| call_next!($name($($before: usize,)? $path: *const c_char $(, $after: usize)*) -> usize)) }
        }
    };
}

wrappers! {
    opendir chdir: ([path]);
    fopen fopen64 stat stat64 lstat lstat64 access eaccess euidaccess: ([path] a);
    readlink listxattr llistxattr __realpath_chk: ([path] a b);
    scandir scandir64 getxattr lgetxattr: ([path] a b c);
    __openat_2 __openat64_2 __xstat __xstat64 __lxstat __lxstat64: (first [path] a);
    openat openat64 fstatat fstatat64 faccessat readlinkat: (first [path] a b);
    statx: (first [path] a b c);
}

/// `None` for any other file.
#[inline(always)]
fn open_channel(path: &CStr, flags: c_int) -> Option<Result<OwnedFd>> {
    let name = path.to_bytes().strip_prefix(b"/dev/infiniband/")?;
    without_cancellation(|| {
        if name == b"rdma_cm" { Some(channel::open(Kind::RdmaCm, flags)) } else { umad::open(name, flags) }
    })
}

macro_rules! opens {
    ($($name:ident($($mode:ident)?);)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(path: *const c_char, flags: c_int $(, $mode: usize)?) -> Number {
            // SAFETY: the next function takes the same, and the caller's path is a string.
            unsafe {
                if !path.is_null() && let Some(opened) = open_channel(CStr::from_ptr(path), flags) {
                    return answer(|| opened.map(IntoRawFd::into_raw_fd));
                }
                redirected(path, |path| call_next!($name(path: *const c_char, flags: c_int $(, $mode: usize)?) -> Number))
            }
        }
    )+};
}

opens! { open(mode); open64(mode); __open_2(); __open64_2(); }

/// librdmacm takes only a character device.
macro_rules! fstats {
    ($($name:ident($($version:ident)?);)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($version: c_int,)? descriptor: c_int, status: *mut libc::stat) -> c_int {
            // SAFETY: the next function takes the same, and has filled `status` if it succeeds.
            unsafe {
                let outcome = call_next!($name($($version: c_int,)? descriptor: c_int, status: *mut libc::stat) -> c_int);
                if outcome == 0 && kind_of(descriptor).is_some() {
                    (*status).st_mode = (*status).st_mode & !libc::S_IFMT | libc::S_IFCHR;
                }
                outcome
            }
        }
    )+};
}

fstats! { fstat(); fstat64(); __fxstat(version); __fxstat64(version); }

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn write(descriptor: c_int, bytes: *const u8, len: usize) -> Length {
    let Some(kind) = kind_of(descriptor).filter(|_| !bytes.is_null()) else {
        // SAFETY: the next function takes the same.
        return unsafe { call_next!(write(descriptor: c_int, bytes: *const u8, len: usize) -> Length) };
    };
    // SAFETY: the descriptor is open, and the caller has that many bytes.
    let (channel, bytes) =
        unsafe { (BorrowedFd::borrow_raw(descriptor), std::slice::from_raw_parts(bytes, len)) };
    let attempt = || match kind {
        // SAFETY: they are a command.
        Kind::RdmaCm => unsafe { rdma_cm::write(descriptor, bytes) }.map(|()| len),
        Kind::Umad => umad::write(channel, bytes),
    };
    answer_patiently(|| Ok(descriptor), attempt)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn read(descriptor: c_int, into: *mut u8, len: usize) -> Length {
    if into.is_null() || kind_of(descriptor) != Some(Kind::Umad) {
        // SAFETY: the next function takes the same.
        return unsafe { call_next!(read(descriptor: c_int, into: *mut u8, len: usize) -> Length) };
    }
    // SAFETY: the descriptor is open, and the caller has that much room, which only the kernel touches.
    let (channel, into) =
        unsafe { (BorrowedFd::borrow_raw(descriptor), std::slice::from_raw_parts_mut(into, len)) };
    answer_patiently(|| Ok(descriptor), || umad::read(channel, into))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ioctl(descriptor: c_int, request: usize, argument: *mut u8) -> Flag {
    // SAFETY: the next function takes the same, and ours asks no more of them.
    unsafe {
        if umad::is_own_request(request) && kind_of(descriptor) == Some(Kind::Umad) {
            return without_cancellation(|| {
                answer(|| umad::ioctl(BorrowedFd::borrow_raw(descriptor), request, argument))
            });
        }
        call_next!(ioctl(descriptor: c_int, request: usize, argument: *mut u8) -> Flag)
    }
}

/// The kernel also lists its devices over netlink. Without that, libraries look in sysfs.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    if (domain, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA) {
        Errno(libc::EPROTONOSUPPORT).set();
        return -1;
    }
    // SAFETY: the next function takes the same.
    unsafe { call_next!(socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int) }
}
