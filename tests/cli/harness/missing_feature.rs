//! Makes the kernel answer as it does on machines and file systems that lack a feature.

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};

#[derive(Clone, Copy, Debug)]
pub enum MissingFeature {
    None,
    Locks,
    HardLinks,
    /// Overlay mounts need extended attributes, so they fail too.
    ExtendedAttributes,
    Namespaces,
    Ptrace,
}

impl MissingFeature {
    /// Runs `work`. The feature is missing for every process that it starts.
    pub fn simulate<T: Send>(self, work: impl FnOnce() -> T + Send) -> T {
        let (calls, error): (&[i64], _) = match self {
            Self::None => return work(),
            Self::Locks => (&[libc::SYS_flock], libc::ENOSYS),
            Self::HardLinks => (&[libc::SYS_link, libc::SYS_linkat], libc::EPERM),
            Self::ExtendedAttributes => {
                (&[libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr], libc::EOPNOTSUPP)
            }
            Self::Ptrace => (&[libc::SYS_ptrace], libc::EPERM),
            Self::Namespaces => (&[libc::SYS_unshare], libc::EPERM),
        };
        let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
        let action = SeccompAction::Errno(error.try_into().unwrap());
        let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, TargetArch::x86_64);
        let filter = BpfProgram::try_from(filter.unwrap()).unwrap();
        // A seccomp filter cannot be removed, so it gets a thread of its own.
        let filtered = || {
            seccompiler::apply_filter(&filter).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(filtered).join().unwrap())
    }
}
