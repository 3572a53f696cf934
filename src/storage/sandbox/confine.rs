//! Confines a step: it sets up loopback, drops capabilities and installs the seccomp filter.
#![expect(unsafe_code, reason = "bringing an interface up is an ioctl")]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketType};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

/// These calls succeed without effect. With only one id mapped they would fail, and installers
/// expect them to work.
const FAKED_CALLS: [i64; 11] = [
    libc::SYS_chown,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_lchown,
    libc::SYS_setgid,
    libc::SYS_setgroups,
    libc::SYS_setregid,
    libc::SYS_setresgid,
    libc::SYS_setresuid,
    libc::SYS_setreuid,
    libc::SYS_setuid,
];
/// No namespace separates the user's keyring, which may hold Kerberos tickets.
const KEYRING_CALLS: [i64; 3] = [libc::SYS_add_key, libc::SYS_keyctl, libc::SYS_request_key];

pub fn bring_up_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: all zeros is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
    request.ifr_ifru.ifru_flags = libc::IFF_UP.try_into().map_err(io::Error::other)?;
    // SAFETY: the request is a whole `ifreq`, and outlives the call.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn restrict() -> Result<()> {
    drop_capabilities().context("cannot drop capabilities")?;
    filter_system_calls().context("cannot install the seccomp filter")
}

/// Keeps root's power over files. Without `SYS_ADMIN`, what is mounted read-only stays so.
fn drop_capabilities() -> io::Result<()> {
    let kept = CapabilitySet::CHOWN
        | CapabilitySet::DAC_OVERRIDE
        | CapabilitySet::FOWNER
        | CapabilitySet::FSETID
        | CapabilitySet::KILL
        | CapabilitySet::NET_BIND_SERVICE
        | CapabilitySet::SETFCAP
        | CapabilitySet::SETGID
        | CapabilitySet::SETUID
        | CapabilitySet::SYS_CHROOT;
    let permitted = thread::capabilities(None)?.permitted;
    for bit in (0..u64::BITS).map(|number| CapabilitySet::from_bits_retain(1 << number)) {
        if permitted.contains(bit) && !kept.contains(bit) {
            thread::remove_capability_from_bounding_set(bit)?;
        }
    }
    // The supervisor reads the task's memory. No program that the task starts inherits this.
    let own = kept | CapabilitySet::SYS_PTRACE;
    let sets =
        CapabilitySets { effective: own, permitted: own, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}

fn filter_system_calls() -> Result<()> {
    let always =
        |calls: &[i64]| calls.iter().map(|&call| (call, Vec::new())).collect::<BTreeMap<_, _>>();
    let when_argument_is = |argument, value| {
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::Eq,
            value,
        )?])
    };
    let mut refused = always(&KEYRING_CALLS);
    // These would type into the terminal of a user who opened a shell in the sandbox.
    refused.insert(
        libc::SYS_ioctl,
        vec![when_argument_is(1, libc::TIOCSTI)?, when_argument_is(1, libc::TIOCLINUX)?],
    );
    // A virtual machine's sockets to its hypervisor belong to no network namespace.
    refused.insert(libc::SYS_socket, vec![when_argument_is(0, libc::AF_VSOCK.try_into()?)?]);

    for (calls, errno) in [(always(&FAKED_CALLS), 0), (refused, libc::EPERM.try_into()?)] {
        let action = SeccompAction::Errno(errno);
        let filter = SeccompFilter::new(calls, SeccompAction::Allow, action, TargetArch::x86_64)?;
        seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?;
    }
    Ok(())
}
