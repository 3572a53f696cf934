//! The sandbox's three processes: the helper enters the namespaces, its init mounts the root, and
//! init's child runs the task.
#![expect(unsafe_code, reason = "fork and unshare have no safe form")]

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions, WaitStatus};
use rustix::thread::{CpuSet, UnshareFlags};
use serde::de::DeserializeOwned;

use super::system_call::SystemCall;
use super::{
    ERROR_FILE, HELPER_NAME, HOST_NAME, NO_NAMESPACE_STATUS, PROCESS_ID_SHIFT, REPORT_FILE,
    REQUEST_FILE, Request, UNSUPERVISED, confine, copied_root, folder_rename, mounts,
    native_options, supervisor,
};

/// Whether this process was started by [`super::Sandbox`].
pub fn is_helper() -> bool {
    std::env::args_os().next().is_some_and(|name| name == HELPER_NAME)
}

/// The helper's `main`, which calls `run` inside the sandbox. It must be called before any thread starts.
pub fn helper_main<T: DeserializeOwned>(run: fn(T) -> Result<()>) -> ExitCode {
    // SAFETY: nothing in this process owns a descriptor yet. The user's shell may have left some open.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    let Ok(mut errors) = File::create(ERROR_FILE) else { return ExitCode::FAILURE };
    match enter() {
        Ok(Role::Exited(status)) => status.into(),
        Ok(Role::Task(task)) => {
            drop(errors);
            let Err(error) = run(task) else { return ExitCode::SUCCESS };
            writeln!(io::stderr(), "{error:#}").ok();
            error.downcast_ref::<TaskError>().map_or(ExitCode::FAILURE, |error| error.status.into())
        }
        Err(error) => {
            writeln!(errors, "{error:#}").ok();
            if error.is::<NoUserNamespace>() {
                NO_NAMESPACE_STATUS.into()
            } else {
                ExitCode::FAILURE
            }
        }
    }
}

/// An error that ends a task with a status of its own, by which the caller can tell it from others.
#[derive(Debug)]
pub struct TaskError {
    pub status: u8,
    pub message: String,
}

impl fmt::Display for TaskError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

#[derive(Debug)]
struct NoUserNamespace;

impl fmt::Display for NoUserNamespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("cannot make a user namespace")
    }
}

/// [`enter`] returns in three processes: in the task's, and in the two that wait for it.
enum Role<T> {
    Task(T),
    /// This process has waited for its child, and exits with the same status.
    Exited(u8),
}

fn enter<T: DeserializeOwned>() -> Result<Role<T>> {
    let request: Request<T> = serde_json::from_slice(&fs_err::read(REQUEST_FILE)?)?;
    let mut report = fs_err::OpenOptions::new().create(true).append(true).open(REPORT_FILE)?;
    enter_namespaces().context(NoUserNamespace)?;
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(Pid::as_raw(process::getppid()) == request.parent, "imgbuild has ended");

    let owns_terminal = request.on_terminal && io::stdin().is_terminal();
    let (mut init_end, helper_end) = io::pipe()?;
    if let Some(init) = fork()? {
        let status = wait_for(init)?;
        if owns_terminal {
            take_terminal();
        }
        if status == 0 && !request.on_terminal && !request.is_read_only {
            copied_root::write_changes().context("cannot collect the changes")?;
        }
        return Ok(Role::Exited(status));
    }

    // When init dies, the kernel kills all that is left in its namespace.
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    drop(helper_end);
    // The helper may have died before that signal was set. The pipe is then at its end.
    rustix::io::ioctl_fionbio(&init_end, true)?;
    ensure!(init_end.read(&mut [0]).is_err(), "the helper has ended");
    if owns_terminal {
        // A shell hands the terminal back to its first group, which must be one that it can see.
        process::setpgid(None, None)?;
        take_terminal();
    } else if !request.on_terminal {
        process::setsid()?;
    }
    // SAFETY: as in `enter_namespaces`. The helper keeps its root, to look at what the task left.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    mounts::assemble(request.lowers, &request.inputs, request.is_read_only)?;
    rustix::system::sethostname(HOST_NAME.as_bytes())?;
    rustix::system::setdomainname(b"(none)")?;
    confine::bring_up_loopback().context("cannot bring up the loopback interface")?;
    confine::restrict()?;
    if let Some(cores) = request.unusual_cores {
        limit_cores(cores)?;
        for _ in 0..PROCESS_ID_SHIFT {
            let Some(child) = fork()? else { return Ok(Role::Exited(0)) };
            wait_for(child)?;
        }
    }
    let (mut task_end, mut init_end) = io::pipe()?;
    if let Some(task) = fork()? {
        let is_attached = request.is_supervised && supervisor::attach(task);
        if request.is_supervised && !is_attached {
            writeln!(report, "{UNSUPERVISED}")?;
        }
        hide_own_binary()?;
        init_end.write_all(&[is_attached.into()])?;
        let status = supervisor::wait_for(task, |call| inspect(call, &mut report))?;
        return Ok(Role::Exited(shell_status(status)?));
    }
    drop(init_end);
    let mut is_attached = [0];
    task_end.read_exact(&mut is_attached)?;
    hide_own_binary()?;
    if is_attached == [1] {
        supervisor::report_calls()?;
    }
    for (name, value) in &request.env {
        // SAFETY: this process has one thread.
        unsafe { std::env::set_var(name, value) };
    }
    Ok(Role::Task(request.task))
}

/// Otherwise `/proc` would lead to the host's copy of imgbuild. No supervisor can attach afterwards.
fn hide_own_binary() -> io::Result<()> {
    Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

fn inspect(call: &SystemCall, report: &mut impl Write) -> Result<()> {
    if call.number != libc::SYS_execve {
        return folder_rename::prepare(call);
    }
    for option in native_options::replace(call)? {
        writeln!(report, "{option}")?;
    }
    Ok(())
}

fn enter_namespaces() -> Result<()> {
    let uid = process::geteuid().as_raw();
    let gid = process::getegid().as_raw();
    let namespaces = UnshareFlags::NEWUSER
        | UnshareFlags::NEWNS
        | UnshareFlags::NEWPID
        | UnshareFlags::NEWNET
        | UnshareFlags::NEWIPC
        | UnshareFlags::NEWUTS;
    // SAFETY: the table of descriptors is not unshared, and there is no other thread.
    unsafe { rustix::thread::unshare_unsafe(namespaces) }?;
    fs_err::write("/proc/self/setgroups", "deny")?;
    fs_err::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
    fs_err::write("/proc/self/gid_map", format!("0 {gid} 1"))?;
    process::umask(0o022.into());
    Ok(())
}

fn limit_cores(count: usize) -> io::Result<()> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    let mut kept = CpuSet::new();
    for core in (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).take(count) {
        kept.set(core);
    }
    Ok(rustix::thread::sched_setaffinity(None, &kept)?)
}

/// Returns the child's id in the parent, and `None` in the child.
fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: this process has one thread, so the child may do anything.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        id => Ok(Pid::from_raw(id)),
    }
}

/// Reaps every child until this one ends. Returns its status as a shell would.
fn wait_for(child: Pid) -> Result<u8> {
    loop {
        let ended = rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty()))?;
        if let Some((_, status)) = ended.filter(|(pid, _)| *pid == child) {
            return shell_status(status);
        }
    }
}

fn shell_status(status: WaitStatus) -> Result<u8> {
    let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
    Ok(code.unwrap_or(1).try_into()?)
}

/// Makes this process's group the terminal's foreground, if it is the controlling terminal.
fn take_terminal() {
    // SAFETY: no handler is installed. The signal would stop a background group that asks for this.
    unsafe { libc::signal(libc::SIGTTOU, libc::SIG_IGN) };
    rustix::termios::tcsetpgrp(io::stdin(), process::getpgrp()).ok();
    // SAFETY: as above.
    unsafe { libc::signal(libc::SIGTTOU, libc::SIG_DFL) };
}
