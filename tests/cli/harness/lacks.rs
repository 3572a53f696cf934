//! Makes the kernel answer as it does on machines and file systems that lack something.

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};

#[derive(Clone, Copy, Debug)]
pub enum Lack {
    Nothing,
    Locks,
    HardLinks,
    /// And so overlays.
    Attributes,
    Namespaces,
}

impl Lack {
    /// It holds for every process that `work` starts.
    pub fn during<T: Send>(self, work: impl FnOnce() -> T + Send) -> T {
        let (calls, error): (&[i64], _) = match self {
            Self::Nothing => return work(),
            Self::Locks => (&[libc::SYS_flock], libc::ENOSYS),
            Self::HardLinks => (&[libc::SYS_link, libc::SYS_linkat], libc::EPERM),
            Self::Attributes => {
                (&[libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr], libc::EOPNOTSUPP)
            }
            Self::Namespaces => (&[libc::SYS_unshare], libc::EPERM),
        };
        let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
        let refusal = SeccompAction::Errno(error.try_into().unwrap());
        let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, TargetArch::x86_64);
        let filter = BpfProgram::try_from(filter.unwrap()).unwrap();
        // A filter stays with its thread.
        let filtered = || {
            seccompiler::apply_filter(&filter).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(filtered).join().unwrap())
    }
}
