//! Lets the sandbox's init look at some system calls of a task before the kernel runs them.
//!
//! It uses ptrace. With seccomp's notifications, a signal would make the waiting call fail with `EINTR`.
#![expect(unsafe_code, reason = "ptrace has no safe form")]

use std::io;

use anyhow::Result;
use rustix::process::{self, Pid, WaitOptions, WaitStatus};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};

use super::system_call::SystemCall;

const WATCHED_CALLS: [i64; 4] =
    [libc::SYS_execve, libc::SYS_rename, libc::SYS_renameat, libc::SYS_renameat2];
const STOP_SIGNALS: [i32; 4] = [libc::SIGSTOP, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

/// Traces `task` and all that it starts. Returns `false` if this machine does not allow that.
pub fn attach(task: Pid) -> bool {
    let options = libc::PTRACE_O_TRACESECCOMP
        | libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEVFORK
        | libc::PTRACE_O_TRACECLONE
        | libc::PTRACE_O_EXITKILL;
    ptrace(libc::PTRACE_SEIZE, task, options.into()).is_ok()
}

/// Makes the watched calls of this process stop for its supervisor, which must be attached.
pub fn report_calls() -> Result<()> {
    let rules = WATCHED_CALLS.into_iter().map(|call| (call, Vec::new())).collect();
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        SeccompAction::Trace(0),
        TargetArch::x86_64,
    )?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

/// Reaps every child until `task` ends, and meanwhile calls `inspect` for each watched call.
pub fn wait_for(
    task: Pid,
    mut inspect: impl FnMut(&SystemCall) -> Result<()>,
) -> Result<WaitStatus> {
    loop {
        let changed = rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty()))?;
        let Some((process, status)) = changed else { continue };
        let Some(signal) = status.stopping_signal() else {
            if process == task {
                return Ok(status);
            }
            continue;
        };
        let (request, signal) = match status.as_raw() >> 16 {
            0 => (libc::PTRACE_CONT, signal),
            libc::PTRACE_EVENT_STOP if STOP_SIGNALS.contains(&signal) => (libc::PTRACE_LISTEN, 0),
            libc::PTRACE_EVENT_SECCOMP => {
                if let Some(call) = read_call(process) {
                    inspect(&call)?;
                }
                (libc::PTRACE_CONT, 0)
            }
            _ => (libc::PTRACE_CONT, 0),
        };
        match ptrace(request, process, signal.into()) {
            // The process was killed while it was stopped.
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            resumed => resumed?,
        }
    }
}

/// Returns `None` if the process has been killed.
fn read_call(process: Pid) -> Option<SystemCall> {
    // SAFETY: all zeros is a valid set of registers.
    let mut registers: libc::user_regs_struct = unsafe { std::mem::zeroed() };
    // SAFETY: this request fills in such a struct, which outlives the call.
    let result = unsafe {
        libc::ptrace(libc::PTRACE_GETREGS, process.as_raw_pid(), 0usize, &raw mut registers)
    };
    let libc::user_regs_struct { orig_rax, rdi, rsi, rdx, r10, r8, r9, .. } = registers;
    (result == 0).then_some(SystemCall {
        process: process.as_raw_pid(),
        number: orig_rax.cast_signed(),
        arguments: [rdi, rsi, rdx, r10, r8, r9],
    })
}

/// Makes a request whose `data` is a number.
fn ptrace(request: impl Into<i64>, process: Pid, data: i64) -> io::Result<()> {
    // SAFETY: no argument is a pointer.
    match unsafe {
        libc::syscall(
            libc::SYS_ptrace,
            request.into(),
            i64::from(process.as_raw_pid()),
            0usize,
            data,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
