//! Mounts the sandbox's root and moves into it.

use std::ffi::CString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err::os::unix::fs::symlink;
use rustix::fs::{StatVfsMountFlags, XattrFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};

use super::{BUILD_FOLDER, INPUTS_FOLDER, copied_root};

const DEVICES: [&str; 6] = ["full", "null", "random", "tty", "urandom", "zero"];
/// Runtimes and compilers count the cores here. It is all that a step sees of `/sys`.
const CPU_TOPOLOGY: &str = "/sys/devices/system/cpu";

/// Mounts the root. It starts in the sandbox's folder, and ends in `/build` with the host's files
/// out of reach.
pub fn assemble(lowers: usize, inputs: &[String], is_read_only: bool) -> Result<()> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let lowers: Vec<_> = (0..lowers).rev().map(|number| format!("l/{number}")).collect();
    if Path::new(copied_root::STAMPS).exists() || mount_overlay(&lowers, is_read_only).is_err() {
        let lowers: Vec<_> = lowers.iter().map(PathBuf::from).collect();
        copied_root::merge(&lowers)?;
        if is_read_only {
            bind_read_only("root", "root")?;
        } else {
            mount::mount_bind("root", "root")?;
        }
    }
    mount::mount_bind("build", "root/build")?;
    mount::mount_bind("tmp", "root/tmp")?;
    // `/proc` is read-only, because the host's root could otherwise write to the kernel's settings.
    let restricted = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount_new("proc", "root/proc", restricted | MountFlags::RDONLY, "")?;
    mount_devices()?;
    mount_new("tmpfs", "root/sys", restricted, "mode=755")?;
    if Path::new(CPU_TOPOLOGY).is_dir() {
        fs_err::create_dir_all(format!("root{CPU_TOPOLOGY}"))?;
        bind_read_only(CPU_TOPOLOGY, &format!("root{CPU_TOPOLOGY}"))?;
    }
    fs_err::create_dir(format!("root{INPUTS_FOLDER}"))?;
    for name in inputs {
        bind_file(&format!("inputs/{name}"), &format!("root{INPUTS_FOLDER}/{name}"))?;
    }

    std::env::set_current_dir("root")?;
    rustix::process::pivot_root(".", ".").context("cannot change the root")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(std::env::set_current_dir(BUILD_FOLDER)?)
}

fn mount_overlay(lowers: &[String], is_read_only: bool) -> Result<()> {
    // Without extended attributes an overlay mounts, and then fails when a folder is replaced.
    rustix::fs::setxattr("work", "user.imgbuild", b"", XattrFlags::empty())?;
    // The overlay is volatile, because the output is synced when it is packed.
    let options =
        format!("lowerdir={},upperdir=upper,workdir=work,userxattr,volatile", lowers.join(":"));
    let flags = if is_read_only { MountFlags::RDONLY } else { MountFlags::empty() };
    mount_new("overlay", "root", flags, &options)
}

fn mount_devices() -> Result<()> {
    // In a sticky `/dev`, an ordinary user's `>/dev/null` would fail.
    mount_new("tmpfs", "root/dev", MountFlags::NOSUID, "mode=755")?;
    for name in DEVICES {
        bind_file(&format!("/dev/{name}"), &format!("root/dev/{name}"))?;
    }
    fs_err::create_dir("root/dev/shm")?;
    mount_new("tmpfs", "root/dev/shm", MountFlags::NOSUID, "mode=1777")?;
    fs_err::create_dir("root/dev/pts")?;
    mount_new("devpts", "root/dev/pts", MountFlags::NOSUID, "newinstance,ptmxmode=666")?;
    for (name, target) in [
        ("fd", "/proc/self/fd"),
        ("stdin", "/proc/self/fd/0"),
        ("stdout", "/proc/self/fd/1"),
        ("stderr", "/proc/self/fd/2"),
        ("ptmx", "pts/ptmx"),
    ] {
        symlink(target, format!("root/dev/{name}"))?;
    }
    Ok(())
}

fn mount_new(kind: &str, target: &str, flags: MountFlags, options: &str) -> Result<()> {
    mount::mount(kind, target, kind, flags, CString::new(options)?.as_c_str())
        .with_context(|| format!("cannot mount {kind}"))
}

fn bind_file(source: &str, target: &str) -> Result<()> {
    fs_err::File::create(target)?;
    bind_read_only(source, target)
}

fn bind_read_only(source: &str, target: &str) -> Result<()> {
    let bind = || {
        mount::mount_bind_recursive(source, target)?;
        // A user namespace may not clear the flags that the host mounted with.
        let locked =
            StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
        let kept = (rustix::fs::statvfs(target)?.f_flag & locked).bits();
        let kept = MountFlags::from_bits_truncate(kept.try_into().unwrap_or_default());
        mount::mount_remount(target, kept | MountFlags::BIND | MountFlags::RDONLY, "")
    };
    bind().with_context(|| format!("cannot bind `{source}`"))
}
