//! Two habits of glibc's that imgbuild has to correct.
#![expect(unsafe_code, reason = "these calls have no safe form")]

/// A static binary would load the machine's plugins for host and user names, which are made for
/// another glibc. So it keeps to those that are built in. Call it before any thread starts.
pub fn avoid_name_plugins() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the declaration is that of `nss.h`, and the strings are constants.
    unsafe {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        let has_loader = libc::getauxval(libc::AT_BASE) != 0;
        if !has_loader {
            __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr());
            __nss_configure_lookup(c"passwd".as_ptr(), c"files".as_ptr());
        }
    }
}

/// glibc keeps what a thread has freed for that thread's heap, and each step has a thread of its own.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks each heap that it trims.
    unsafe {
        libc::malloc_trim(0);
    }
}
