//! Workarounds for glibc's name lookup and its allocator.
#![expect(unsafe_code, reason = "these calls have no safe form")]

/// Limits a static binary to glibc's built-in lookup of host and user names. It would otherwise
/// load the machine's NSS plugins, which are made for another glibc. Call this before any thread
/// starts.
pub fn disable_nss_plugins() {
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

/// Returns freed memory to the system. glibc keeps what a thread has freed in that thread's heap,
/// and each build step has a thread of its own.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks each heap that it trims.
    unsafe {
        libc::malloc_trim(0);
    }
}
