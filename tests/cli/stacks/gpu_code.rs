//! Binaries from the real nvcc and hipcc, compared with what cuobjdump and clang-offload-bundler find in them.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::harness::peers::unsquashfs;
use crate::harness::{Project, Run};

pub const CUDA_TOOLS: &str =
    "base = 'debian-13'\nbuild_needs = ['cuda-compiler']\nbuild.conda = ['cuda-cuobjdump=12.6']";
/// Prints the targets of `$1`, one on each line. cuobjdump calls some of cuBLAS's cubins `sm_50a` and the
/// like, but there is no such target before `sm_90a`.
pub const CUOBJDUMP: &str = r#"targets() {
    { cuobjdump -lelf "$1"; cuobjdump -lptx "$1"; } | sed -nE 's/(sm_[1-8][0-9])a[.]/\1./; s/.*(sm_[0-9]+a?)\.cubin$/\1/p; s/.*sm_([0-9]+a?)\.ptx$/compute_\1/p'
}"#;
/// The same for AMD's code. The bundler takes one compressed bundle at a time, and a library has one on each of many pages.
pub const BUNDLER: &str = r#"targets() {
    list() { clang-offload-bundler-22 --list --type=o --input="$1" | sed -n 's/.*--gfx/gfx/p'; }
    llvm-objcopy-22 --dump-section .hip_fatbin=/tmp/all "$1" /tmp/rest || cp "$1" /tmp/all
    [ "$(head -c 4 /tmp/all)" = CCOB ] || { list /tmp/all; return; }
    for at in $(grep -abo CCOB /tmp/all | cut -d: -f1); do
        [ $((at % 4096)) = 0 ] || continue
        size=$(($(od -An -tu4 -j $((at + 8)) -N 4 /tmp/all)))
        dd if=/tmp/all of=/tmp/one bs=1M skip=$at count=$size iflag=skip_bytes,count_bytes status=none
        list /tmp/one
    done
}"#;

pub fn reported_targets(report: &Value) -> BTreeSet<&str> {
    let files = report["gpu_code"].as_object().unwrap().values();
    files
        .flat_map(|codes| codes.as_array().unwrap())
        .map(|target| target.as_str().unwrap())
        .collect()
}

/// Runs `script` in a build, and brings what it makes into the project's `samples/`. Each file's targets
/// are compared with what the shell function `targets` gives.
fn compile_samples(keys: &str, targets: &str, script: &str) -> Project {
    let project = Project::with_shared_store();
    let run = format!(
        "{targets}\nmkdir /samples /expected; echo '__global__ void KERNEL() {{}}' > /tmp/k.cu; cd /samples\n{script}\nfor file in *; do targets $file > /expected/$file; done"
    );
    project.write("specs/samples.toml", format!("{keys}\nbuild.run = '''{run}'''"));
    project.imgbuild("make samples --no-check --no-test --format sif").succeeds();
    unsquashfs(&project.path("out/samples.sif"), &["-f", "-d", "."])
        .args(["samples", "expected", "loose"])
        .current_dir(&project.root)
        .succeeds();
    for file in project.sh("ls samples").succeeds().lines() {
        let report = project.check(&format!("samples/{file}"));
        let output = project.read(&format!("expected/{file}"));
        assert!(!output.is_empty());
        assert_eq!(reported_targets(&report), output.lines().collect(), "{file}");
    }
    project
}

/// The level of the finding on a file's GPU code, or `ok`.
fn level(project: &Project, file: &str, gpu: &str) -> String {
    let findings = project.findings(&format!("{file} --gpu {gpu}"));
    findings
        .iter()
        .find_map(|finding| Some(finding.split_once(" gpu-code ")?.0))
        .unwrap_or("ok")
        .into()
}

#[test]
fn binaries_from_nvcc() {
    let project = compile_samples(CUDA_TOOLS, CUOBJDUMP, "
        nv() { nvcc -Xcompiler -fPIC \"$@\"; }
        nv -c /tmp/k.cu -DKERNEL=a -gencode arch=compute_75,code=sm_75 -o cubin.o
        nv -c /tmp/k.cu -DKERNEL=b -gencode arch=compute_75,code=compute_75 -o ptx.o
        nv -c /tmp/k.cu -DKERNEL=c -gencode arch=compute_80,code=sm_80 -Xfatbin -compress-all -o packed.o
        for name in cubin ptx packed; do $CXX -shared $name.o -o lib$name.so; done
        $CXX -shared cubin.o packed.o -o libhalf.so
        touch /tmp/host.cu; nv -c /tmp/host.cu -arch=sm_52 -o /tmp/host.o; $CXX -shared /tmp/host.o packed.o -o libidle.so
        nv -fatbin /tmp/k.cu -gencode arch=compute_90a,code=sm_90a -gencode arch=compute_90a,code=compute_90a -o hopper.fatbin
        nv -dc /tmp/k.cu -arch=sm_86 -o relocatable.o
        mkdir /loose; nv -cubin /tmp/k.cu -arch=sm_89 -o /loose/a.bin; nv -cubin /tmp/k.cu -arch=sm_90a -o /loose/b.bin");
    for (file, gpu, expected) in [
        ("samples/libcubin.so", "sm_75", "ok"),
        ("samples/libcubin.so", "sm_80", "error"),
        ("samples/libcubin.so", "gfx90a", "error"),
        ("samples/libptx.so", "sm_80", "note"),
        ("samples/libptx.so", "sm_70", "error"),
        ("samples/libpacked.so", "sm_89", "ok"),
        ("samples/libpacked.so", "sm_90", "error"),
        ("samples/libhalf.so", "sm_80", "warning"),
        ("samples/libidle.so", "sm_80", "ok"),
        ("samples/hopper.fatbin", "sm_90", "ok"),
        ("samples/hopper.fatbin", "sm_100", "error"),
    ] {
        assert_eq!(level(&project, file, gpu), expected, "{file} on {gpu}");
    }
    project.sh("mkdir alike sm_80; cp samples/libcubin.so alike/sm75.so; cp samples/libpacked.so alike/sm80.so; cp samples/lib{cubin,packed}.so sm_80").succeeds();
    assert!(project.findings("alike --gpu sm_80").is_empty());
    assert_eq!(project.findings("sm_80 --gpu sm_80"), ["error gpu-code sm_80/libcubin.so"]);
    assert_eq!(reported_targets(&project.check("loose")), ["sm_89", "sm_90a"].into());
    assert!(project.findings("loose --gpu sm_90").is_empty());
    assert_eq!(project.findings("loose --gpu sm_80"), ["error kernel-files loose"]);
    assert!(
        project
            .imgbuild("check samples/libpacked.so")
            .succeeds()
            .contains("serves sm_80, sm_86, sm_89\n")
    );
    assert_eq!(project.check("samples/libpacked.so --gpu pvc")["verdict"], "failed");

    // A step that ignores its target in one source file stops the build, before what needs it runs.
    let app = Project::new();
    app.sh(&format!("cp {} .", project.path("samples/libhalf.so").display())).succeeds();
    let layer =
        "sources.s.path = '../libhalf.so'\nbuild = { per_gpu = true, run = 'cp s/* /opt' }\n";
    app.layer("kernels", layer)
        .spec("layers = ['kernels']\ngpus = ['sm_80']\nbuild.run = 'touch /above'");
    for _ in 0..2 {
        let output = app
            .imgbuild("make app")
            .fails(1, "/opt/libhalf.so has no code for sm_80 in 1 of its 2 units");
        assert!(!output.contains("spec: script"));
    }
    app.layer(
        "kernels",
        &format!("{layer}waive = [{{ check = 'gpu-code', path = '/opt', reason = 'unused' }}]"),
    );
    assert_eq!(app.make(), ["spec: script", "finish"]);
}

#[test]
fn binaries_from_hipcc() {
    let project = compile_samples("base = 'debian-unstable'\nbuild_needs = ['rocm-hip']", BUNDLER, "
        hip() { hipcc -include hip/hip_runtime.h -fPIC /tmp/k.cu \"$@\"; }
        hip -shared --offload-arch=gfx908 -o libplain.so
        hip -shared --offload-arch=gfx908 --offload-compress -o libpacked.so
        hip -shared --offload-arch=gfx90a -o libany.so
        hip -shared --offload-arch=gfx90a:xnack- -o liboff.so
        hip -shared --offload-arch=gfx90a:xnack+ -o libon.so
        hip -shared --offload-arch=gfx11-generic --offload-arch=gfx942 -o libgeneric.so
        COMPRESSED_BUNDLE_FORMAT_VERSION=2 hip --genco --offload-arch=gfx1030 --offload-compress -o second.co
        mkdir /loose; for gpu in gfx803 gfx90a:sramecc+:xnack- gfx1153 gfx9-4-generic; do
            hip -c --offload-device-only --no-gpu-bundle-output --offload-arch=$gpu -o /loose/$((++number)); done");
    let frontier = "gfx90a:sramecc+:xnack-";
    for (file, gpu, expected) in [
        ("libplain.so", "gfx908", "ok"),
        ("libplain.so", "gfx90a", "error"),
        ("libpacked.so", "gfx908", "ok"),
        ("libpacked.so", "gfx90a", "error"),
        ("libany.so", frontier, "ok"),
        ("liboff.so", frontier, "ok"),
        ("libon.so", frontier, "error"),
        ("libon.so", "gfx90a", "warning"),
        ("libgeneric.so", "gfx1151", "note"),
        ("libgeneric.so", "gfx1200", "error"),
    ] {
        assert_eq!(level(&project, &format!("samples/{file}"), gpu), expected, "{file} on {gpu}");
    }
    assert_eq!(
        reported_targets(&project.check("loose")),
        ["gfx803", frontier, "gfx1153", "gfx9-4-generic"].into()
    );
}

#[test]
fn a_bare_cubin_for_one_chip_does_not_serve_its_family() {
    let project = Project::empty();
    // These two releases record the suffix in different places.
    project.sh(r"for wheel in nvidia-cuda-nvcc-cu12==12.9.* nvidia-cuda-nvcc==13.*; do
            pip install --quiet --no-deps --target ${wheel%==*} $wheel
            for gpu in sm_100 sm_100a sm_100f; do
                printf '.version 8.8\n.target %s\n.address_size 64\n.visible .entry k() { ret; }' $gpu > k.ptx
                $(find ${wheel%==*} -name ptxas) -arch $gpu k.ptx -o ${wheel%==*}-$gpu.bin
            done
        done").succeeds();
    for compiler in ["nvidia-cuda-nvcc-cu12", "nvidia-cuda-nvcc"] {
        let passes = |code: &str, gpu: &str| {
            project.check(&format!("{compiler}-{code}.bin --gpu {gpu}"))["verdict"] != "failed"
        };
        assert!(passes("sm_100", "sm_103") && passes("sm_100f", "sm_103"), "{compiler}");
        assert!(passes("sm_100a", "sm_100") && !passes("sm_100a", "sm_103"), "{compiler}");
    }
}

#[test]
fn a_real_compiler_makes_the_same_code_for_native_as_for_any_cpu() {
    let project = Project::with_shared_store();
    project.write(
        "specs/app.toml",
        "base = 'debian-13'\nbuild_needs = ['c-compiler']\nbuild.run = '''
        echo 'void f(float *a) { for (int i = 0; i < 64; i++) a[i] *= 3; }' > a.c
        for cpu in native x86-64 x86-64-v3; do gcc -O3 -march=$cpu -c a.c -o $cpu.o; done
        cmp native.o x86-64.o; if cmp native.o x86-64-v3.o; then exit 1; fi'''",
    );
    project.imgbuild("make app --format oci").succeeds();
}
