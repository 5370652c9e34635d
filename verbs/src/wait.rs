//! Waiting for an event as a `read` of the kernel's files does: for ever, unless the program has made the descriptor
//! non-blocking, a signal's handler ends the wait, or the thread is cancelled.
#![allow(unsafe_code)]

use std::ffi::c_int;

use crate::errno::{EAGAIN, Errno, Reply, Result, answer, require};

unsafe extern "C-unwind" {
    /// A thread that is cancelled in it unwinds.
    fn poll(descriptors: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
    safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
}

/// Closing a file is a point of cancellation, and one that came inside [`answer`] would abort the process.
pub fn without_cancellation<T>(work: impl FnOnce() -> T) -> T {
    const DISABLE: c_int = 1;
    let mut before = 0;
    pthread_setcancelstate(DISABLE, &mut before);
    let value = work();
    pthread_setcancelstate(before, &mut 0);
    value
}

/// Like [`answer`], and tries again whenever `descriptor` is readable while `attempt` gives `EAGAIN`. Only the wait can be cancelled.
pub fn answer_patiently<R: Reply>(
    descriptor: impl Fn() -> Result<c_int>,
    mut attempt: impl FnMut() -> Result<R::Value>,
) -> R {
    loop {
        let mut awaited = None;
        let reply = without_cancellation(|| {
            answer(|| {
                let outcome = attempt();
                if matches!(outcome, Err(EAGAIN)) {
                    let fd = descriptor()?;
                    // SAFETY: it only reads the descriptor's flags.
                    require(unsafe { libc::fcntl(fd, libc::F_GETFL) } & libc::O_NONBLOCK == 0, EAGAIN)?;
                    awaited = Some(libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
                }
                outcome
            })
        });
        let Some(mut awaited) = awaited else { return reply };
        // SAFETY: that is one `pollfd`.
        let has_failed = unsafe { poll(&raw mut awaited, 1, -1) } < 0;
        // A `read` would be restarted, and `poll` never is. So a signal ends the wait only if its handler says so.
        let errno = Errno::last();
        if has_failed && (errno != Errno(libc::EINTR) || some_handler_interrupts()) {
            return answer(|| Err(errno));
        }
    }
}

/// Whether the program has a signal handler without `SA_RESTART`. Which signal has just come, nothing tells.
fn some_handler_interrupts() -> bool {
    (1..=libc::SIGRTMAX()).any(|signal| {
        // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only reads.
        let action = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action);
            action
        };
        let is_fault =
            [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT].contains(&signal);
        ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
            && action.sa_flags & libc::SA_RESTART == 0
            && !is_fault
    })
}
