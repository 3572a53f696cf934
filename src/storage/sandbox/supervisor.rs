//! Lets the sandbox's init look at some system calls of a task before the kernel runs them.
#![expect(unsafe_code, reason = "seccomp's notifications have no safe interface")]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, Pid, WaitOptions, WaitStatus};

use super::system_call::SystemCall;

const WATCHED_CALLS: [i64; 4] =
    [libc::SYS_execve, libc::SYS_rename, libc::SYS_renameat, libc::SYS_renameat2];

pub struct Supervisor {
    listener: OwnedFd,
}

impl Supervisor {
    /// Watches this process and those that it starts from now on. A call whose first argument is
    /// [`rustix::fs::ABS`] is exempt, so that the supervisor can rename too.
    ///
    /// Returns `None` before Linux 5.7, and under a container runtime that has a supervisor of its own.
    pub fn install() -> Option<Self> {
        let mut filter = filter();
        let program =
            libc::sock_fprog { len: filter.len().try_into().ok()?, filter: filter.as_mut_ptr() };
        // The second flag does nothing here. Kernels that cannot continue a call refuse it.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
        // SAFETY: the program points to a whole filter, and both outlive the call.
        let listener = unsafe {
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                flags,
                &raw const program,
            )
        };
        let listener = i32::try_from(listener).ok().filter(|listener| *listener >= 0)?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Some(Self { listener: unsafe { OwnedFd::from_raw_fd(listener) } })
    }

    /// Reaps every child until `task` ends, and meanwhile calls `inspect` for each watched call.
    /// `inspect` returns whether the call may go on.
    pub fn wait_for(
        &self,
        task: Pid,
        mut inspect: impl FnMut(&SystemCall) -> Result<bool>,
    ) -> Result<WaitStatus> {
        // A thread would take a process id, and change those of the task's processes.
        let (child_ended, signal_end) = UnixStream::pair()?;
        signal_hook::low_level::pipe::register(libc::SIGCHLD, signal_end)?;
        loop {
            while let Some((child, status)) = process::wait(WaitOptions::NOHANG)? {
                if child == task {
                    return Ok(status);
                }
            }
            let mut events = [
                PollFd::new(&self.listener, PollFlags::IN),
                PollFd::new(&child_ended, PollFlags::IN),
            ];
            rustix::io::retry_on_intr(|| poll(&mut events, None))?;
            let [has_call, has_signal] =
                events.map(|event| event.revents().contains(PollFlags::IN));
            if has_signal {
                rustix::io::read(&child_ended, &mut [0; 64])?;
            }
            if has_call {
                self.answer(&mut inspect)?;
            }
        }
    }

    fn answer(&self, inspect: &mut impl FnMut(&SystemCall) -> Result<bool>) -> Result<()> {
        // SAFETY: all zeros is a valid notification.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: this request takes a notification.
        if !unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) }? {
            return Ok(());
        }
        let may_continue = inspect(&SystemCall {
            process: call.pid.try_into()?,
            number: call.data.nr.into(),
            arguments: call.data.args,
        })?;
        let mut response = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags: 0 };
        if may_continue {
            response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE.try_into()?;
        } else {
            response.error = -libc::EINVAL;
        }
        // SAFETY: this request takes a response.
        unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) }?;
        Ok(())
    }

    /// Returns `false` if the process that made the call is no longer waiting for an answer.
    ///
    /// # Safety
    ///
    /// `T` must be the type that `request` takes.
    unsafe fn ioctl<T>(&self, request: libc::Ioctl, argument: &mut T) -> io::Result<bool> {
        loop {
            // SAFETY: the caller vouches for the type, and the argument outlives the call.
            if unsafe { libc::ioctl(self.listener.as_raw_fd(), request, &raw mut *argument) } == 0 {
                return Ok(true);
            }
            let error = io::Error::last_os_error();
            match error.kind() {
                io::ErrorKind::Interrupted => {}
                io::ErrorKind::NotFound => return Ok(false),
                _ => return Err(error),
            }
        }
    }
}

/// seccompiler has no action for notifications. Its own filter refuses other architectures.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "all are small constants"
)]
fn filter() -> Vec<libc::sock_filter> {
    use std::mem::offset_of;

    let instruction = |code: u32, k, jt| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let load =
        |offset: usize| instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0);
    let skip_if =
        |value, count: usize| instruction(libc::BPF_JMP | libc::BPF_JEQ, value, count as u8);
    let finish = |action| instruction(libc::BPF_RET, action, 0);

    let mut filter = vec![load(offset_of!(libc::seccomp_data, nr))];
    for (index, call) in WATCHED_CALLS.into_iter().enumerate() {
        filter.push(skip_if(call as u32, WATCHED_CALLS.len() - index));
    }
    filter.extend([
        finish(libc::SECCOMP_RET_ALLOW),
        load(offset_of!(libc::seccomp_data, args)),
        skip_if(rustix::fs::ABS.as_raw_fd().cast_unsigned(), 1),
        finish(libc::SECCOMP_RET_USER_NOTIF),
        finish(libc::SECCOMP_RET_ALLOW),
    ]);
    filter
}
