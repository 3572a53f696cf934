//! PyTorch must be built for the target GPU.

use crate::harness::{Project, Run};

/// `torch PREFIX LIBRARY [CODE]` lays out a torch as a wheel does. `unit SM…` gives the words of a fat
/// binary with a kernel for each, and `cubin SM` the C for a section of one.
const TORCH: &str = r#"
    torch() {
        local at=$1/lib/python3.11/site-packages/torch
        lib $at/lib/$2 "${3:-}"
        lib $at/_C.cpython-311.so 'int PyInit__C() {}' $at/lib/$2 '-Wl,-rpath,$ORIGIN/lib'
    }
    section() { echo "__attribute__((section(\"$1\"))) unsigned code[] = {$2};"; }
    unit() {
        echo "0xba55ed50, 0x100001, $((72 * $#)), 0,"
        for sm; do echo "0x1010002, 64, 8, 0, 0, 0, 0, $sm, 0, 0, 0, 0, 0, 0, 0, 0, 0x7865742e, 0x2e74,"; done
    }
    cubin() { section .nv_fatbin "$(unit $1)"; }
"#;
const PACKAGE: &str = "lib/python3.11/site-packages/torch";

fn with_torch(keys: &str, script: &str) -> Project {
    Project::new().with_root(keys, &format!("{TORCH}{script}"))
}

#[test]
fn a_torch_for_the_cpu_fails_for_a_gpu_unless_it_is_waived() {
    let project =
        with_torch("", "torch opt/env libtorch_cpu.so; lib opt/libother.so \"$(cubin 80)\"");
    assert!(project.findings("app").is_empty());
    let error = format!("error gpu-code /opt/env/{PACKAGE}");
    for (gpu, remedy) in [("sm_80", "pytorch=*=cuda*"), ("gfx90a", "+rocm"), ("pvc", "+xpu")] {
        assert!(project.findings(&format!("app --gpu {gpu}")).contains(&error), "{gpu}");
        let output = project.imgbuild(&format!("check app --gpu {gpu}")).outcome().stdout;
        assert!(output.contains(remedy) && output.contains("serves no GPU"), "{output}");
    }

    let keys = "layers = ['files']\ngpus = ['sm_80']\n";
    project.spec(keys).imgbuild("make app").fails(1, "for the CPU only, so it cannot use sm_80");
    let waiver = "waive = [{ check = 'gpu-code', path = '/**/torch', reason = 'it loads data' }]";
    project.spec(&format!("{keys}{waiver}")).imgbuild("make app").succeeds();
    assert_eq!(project.findings("app"), [format!("waived gpu-code /opt/env/{PACKAGE}")]);
}

#[test]
fn a_torch_needs_a_back_end_and_code_for_the_target() {
    let script = r#"
        torch cuda libtorch_cuda.so "$(cubin 80)"
        torch hollow libtorch_cuda.so
        torch kpack libtorch_hip.so "$(section .rocm_kpack_ref 1)"
        torch xpu libtorch_xpu.so
        torch ipex libtorch_cpu.so; lib ipex/lib/libintel-ext-pt-gpu.so ''
        lib conda/lib/libtorch_cuda.so "$(cubin 80)"
        lib conda/lib/python3.11/site-packages/torch/_C.so 'int PyInit__C() {}' conda/lib/libtorch_cuda.so '-Wl,-rpath,$ORIGIN/../../..'"#;
    let project = with_torch("", script);
    for (folder, gpu, verdict, message) in [
        ("cuda", "sm_80", "passed", ""),
        ("conda", "sm_80", "passed", ""),
        ("cuda", "sm_90", "failed", "has no code for sm_90, only for sm_80"),
        ("cuda", "gfx90a", "failed", "is a torch for NVIDIA's GPUs"),
        ("hollow", "sm_80", "failed", "is a torch with no GPU code"),
        ("kpack", "gfx90a", "not-checked", ""),
        ("kpack", "sm_80", "failed", "is a torch for AMD's GPUs"),
        ("xpu", "pvc", "not-checked", ""),
        ("xpu", "sm_80", "failed", "is a torch for Intel's GPUs"),
        ("ipex", "pvc", "not-checked", ""),
    ] {
        let report = project.check(&format!("root/{folder} --gpu {gpu}"));
        let findings = report["findings"].to_string();
        assert_eq!(report["verdict"], verdict, "{folder} on {gpu}: {findings}");
        assert!(findings.contains(message), "{folder} on {gpu}: {findings}");
    }
}

#[test]
fn of_two_torches_the_one_that_python_imports_must_fit() {
    let script = r#"torch opt/cpu libtorch_cpu.so; torch opt/gpu libtorch_cuda.so "$(cubin 80)"
        for name in cpu gpu; do program opt/$name/bin/python3 'int main() {}'; done"#;
    for (first, level) in [("gpu", "warning"), ("cpu", "error")] {
        let project = with_torch(&format!("env.PATH = ['/opt/{first}/bin']"), script);
        assert_eq!(
            project.findings("app --gpu sm_80"),
            [format!("{level} gpu-code /opt/cpu/{PACKAGE}")]
        );
    }
}

#[test]
fn libraries_for_another_vendor_do_not_crowd_out_the_remedy() {
    let script = r#"torch opt/env libtorch_cuda.so "$(cubin 80)"
        for number in $(seq 12); do cp opt/env/lib/*/*/torch/lib/*.so opt/a$number.so; done"#;
    let output = with_torch("", script).imgbuild("check app --gpu gfx90a").outcome().stdout;
    assert!(output.contains("take a build for ROCm") && output.contains("and 4 more"), "{output}");
}

#[test]
fn libraries_bundled_with_the_torch_and_torchvision_wheels_are_no_error() {
    let script = r#"torch opt/env libtorch_cuda.so "$(cubin 80)"; at=opt/env/lib/python3.11/site-packages
        lib ../libnccl_ep.so.0 ''; lib $at/torch/_nccl_ep.so 'int PyInit__nccl_ep() {}' ../libnccl_ep.so.0
        lib $at/nvidia/lib/libcudart.so.13 ''; lib $at/torchvision.libs/libcudart.3eda8113.so.13 ''"#;
    assert_eq!(
        with_torch("", script).findings("app --gpu sm_80"),
        [format!("note missing-library /opt/env/{PACKAGE}/_nccl_ep.so")]
    );
}

#[test]
fn most_units_may_be_for_other_gpus_in_nvidia_libraries_but_not_in_torch() {
    let script = r#"units="$(unit 80 90 120) $(unit 80 90 120) $(unit 80 90 100 120)"
        for name in libcublasLt.so.13 libtorch_cuda.so; do lib opt/$name "$(section .nv_fatbin "$units")"; done"#;
    let project = with_torch("", script);
    assert_eq!(project.findings("app --gpu sm_100"), ["error gpu-code /opt/libtorch_cuda.so"]);
    assert_eq!(
        project.findings("app --gpu sm_75"),
        ["error gpu-code /opt/libcublasLt.so.13", "error gpu-code /opt/libtorch_cuda.so"]
    );
}

#[test]
fn a_library_with_builds_for_several_toolkits_needs_one_that_fits() {
    let script =
        r#"lib opt/libbits_cuda110_old.so "$(cubin 70)"; lib opt/libbits_cuda118.so "$(cubin 80)""#;
    let project = with_torch("", script);
    assert_eq!(project.findings("app --gpu sm_80"), ["note gpu-code /opt/libbits_cuda110_old.so"]);
    assert!(
        project
            .findings("app --gpu sm_90")
            .contains(&"error gpu-code /opt/libbits_cuda118.so".into())
    );
}
