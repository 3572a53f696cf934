//! What `check` cannot read or interpret is reported as not checked.

use crate::harness::{Project, Run};

#[test]
fn what_cannot_be_checked_is_never_passed() {
    let script = "lib opt/libsycl-kernels.so '__attribute__((section(\"__CLANG_OFFLOAD_BUNDLE__sycl-spir64\"))) char code[9] = {1};'";
    let project = Project::new().with_root("", script);
    assert_eq!(project.check("app")["verdict"], "not-checked");
    assert_eq!(
        project.findings("app --gpu pvc"),
        ["not-checked gpu-code /", "not-checked gpu-code /opt/libsycl-kernels.so"]
    );
    assert_eq!(project.check("oci:base --gpu pvc")["verdict"], "not-checked");
    assert_eq!(project.check("oci:base --gpu sm_80")["verdict"], "passed");

    let user = Project::empty().with_unprivileged_user();
    user.sh("mkdir -p env/closed; chmod 0 env/closed; cp /bin/true env/bare; dd if=/dev/zero of=env/bare bs=1 seek=60 count=4 conv=notrunc").succeeds();
    assert_eq!(
        user.findings("env"),
        ["not-checked missing-library env/bare", "not-checked permissions env/closed"]
    );
}
