//! Libraries, versions and symbols. Where a program can be run, the findings are compared with the real loader.

use crate::harness::{Project, Run};

#[test]
fn the_verdict_on_each_program_agrees_with_the_real_loader() {
    let script = r#"
        main='int f(); int main() { return f(); }'
        lib opt/leaf/libleaf.so 'int g() { return 0; }'
        lib opt/mid/libmid.so 'int g(); int f() { return g(); }' opt/leaf/libleaf.so
        lib opt/env/libenv.so 'int f() { return 0; }'
        program usr/bin/lost "$main" opt/mid/libmid.so
        program usr/bin/by-variable "$main" opt/env/libenv.so
        both='$ORIGIN/../../opt/mid:/opt/leaf'
        program usr/bin/rpath "$main" opt/mid/libmid.so "-Wl,--disable-new-dtags,-rpath,$both"
        program usr/bin/runpath "$main" opt/mid/libmid.so "-Wl,--enable-new-dtags,-rpath,$both"
        program usr/bin/musl 'int main() {}' -Wl,--dynamic-linker,/lib/ld-other.so.1

        echo 'V1 { global: *; };' > ../v1; echo 'V2 { global: *; };' > ../v2
        lib ../new/libv.so 'int f() { return 0; }' -Wl,--version-script,../v2
        program usr/bin/version "$main" ../new/libv.so
        lib ../new/libv.so 'int f() { return 0; }' -Wl,--version-script,../v1
        program usr/bin/versioned-symbol "$main" ../new/libv.so
        lib usr/lib/libv.so 'int other() {}' -Wl,--version-script,../v1
        lib usr/lib/libs.so 'int f() { return 0; }'
        program usr/bin/symbol "$main" usr/lib/libs.so
        program usr/bin/weak '__attribute__((weak)) int f(); int main() { return f ? f() : 0; }' usr/lib/libs.so
        lib usr/lib/libs.so 'int other() {}'"#;
    let project = Project::new().with_root("env.LD_LIBRARY_PATH = ['/opt/env']", script);
    assert_eq!(
        project.findings("app"),
        [
            "error missing-library /opt/mid/libmid.so",
            "error missing-library /usr/bin/lost",
            "error missing-library /usr/bin/musl",
            "error symbol-version /usr/bin/version",
            "error missing-symbol /usr/bin/symbol",
            "error missing-symbol /usr/bin/versioned-symbol",
        ]
    );
    let try_each =
        "for program in /usr/bin/*; do $program 2>/dev/null && basename $program; done; true";
    assert_eq!(
        project.imgbuild(&format!("shell app -- sh -c '{try_each}'")).succeeds(),
        "by-variable\nrpath\nweak\n"
    );
    insta::assert_snapshot!(project.imgbuild("check app").outcome().stdout);
}

const TORCH: &str = r#"
    at=opt/py/lib/python3.11/site-packages
    lib $at/nvidia/lib/libcudnn.so.9 ''
    lib ../libcuda.so.1 'int cuInit() {}'
    lib $at/torch/lib/libc10.so 'int _ZN3c105ErrorC2ESs() {}' $at/nvidia/lib/libcudnn.so.9 ../libcuda.so.1
    lib $at/torch/_C.cpython-311.so 'int PyInit__C() { PyModule_Create2(); cuInit(); }' $at/torch/lib/libc10.so '-Wl,-rpath,$ORIGIN/lib'
    extension() { lib "$at/$1" "int PyInit_x() { $2(); }" "${@:3}"; }
"#;

#[test]
fn an_extension_must_fit_the_torch_that_is_loaded_before_it() {
    let script = "extension good.so _ZN3c105ErrorC2ESs $at/torch/lib/libc10.so
        extension ops/deep/new_abi.so _ZN3c105ErrorC2ENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE $at/torch/lib/libc10.so
        extension other_torch.so _ZNK2at6Tensor4goneEv $at/torch/lib/libc10.so
        extension plain.so nowhere";
    let project = Project::new().with_root("", &format!("{TORCH}{script}"));
    insta::assert_snapshot!(project.imgbuild("check app").outcome().stdout);
}

#[test]
fn a_broken_optional_module_is_a_warning_and_a_broken_main_module_an_error() {
    let script = "lib ../libtbb.so ''; extension pkg/main.so PyX ../libtbb.so; extension pkg/optional/tbb.so PyX ../libtbb.so
        mkdir $at/pkg-1.0.dist-info; printf 'pkg/main.so,,\\npkg/optional/tbb.so,sha256=x,1\\n' > $at/pkg-1.0.dist-info/RECORD";
    let project = Project::new().with_root("", &format!("{TORCH}{script}"));
    let at = "root/opt/py/lib/python3.11/site-packages/pkg";
    let findings = project.findings("root/opt/py");
    assert_eq!(
        findings,
        [
            format!("error missing-library {at}/main.so"),
            format!("warning missing-library {at}/optional/tbb.so")
        ]
    );
    assert_eq!(project.check("root/opt/py")["findings"][0]["package"], "wheel `pkg`");
}

#[test]
fn two_copies_of_a_runtime_are_named_with_what_loads_each() {
    let script = "lib usr/lib/libamdhip64.so.6 ''; lib opt/rocm/lib/libamdhip64.so.6 'int x;'; lib usr/lib/libnccl.so.2 ''
        lib usr/lib/libnccl-net.so ''; ln -s libnccl.so.2 usr/lib/libnccl.so
        program usr/bin/app 'int main() {}' opt/rocm/lib/libamdhip64.so.6 -Wl,-rpath,/opt/rocm/lib";
    let project = Project::new().with_root("", script);
    assert_eq!(project.findings("app"), ["warning runtime-copies /usr/lib/libamdhip64.so.6"]);
    let output = project.imgbuild("check app").succeeds();
    assert!(output.contains("`/usr/bin/app` loads `/opt/rocm/lib/libamdhip64.so.6`; nothing loads `/usr/lib/libamdhip64.so.6`"), "{output}");
}

#[test]
fn triton_needs_a_c_compiler() {
    let project = Project::new().with_root("", "lib opt/site-packages/triton/_C/libtriton.so ''");
    assert_eq!(
        project.findings("app"),
        ["warning no-compiler /opt/site-packages/triton/_C/libtriton.so"]
    );
    assert!(project.imgbuild("make app").outcome().stderr.contains("has 1 warning"));
    assert!(project.with_root("", "touch usr/bin/gcc").findings("app").is_empty());
}

#[test]
fn software_that_an_ordinary_user_cannot_reach_is_named() {
    let run = "mkdir -p /opt/tool/bin /root/conda/bin /root/.ssh /usr/bin; cp /bin/busybox /opt/tool/bin; cp /bin/busybox /root/conda/bin
        touch /etc/shadow /opt/data /usr/bin/mine; chmod 600 /etc/shadow /opt/data; chmod 700 /opt/tool /root; chmod 744 /usr/bin/mine";
    let project = Project::new();
    project.spec(&format!("env.PATH = ['/root/conda/bin']\nbuild.run = '''{run}'''"));
    project.imgbuild("make app").fails(1, "/opt/tool has mode 0700");
    assert!(!project.path("out/app.sif").exists());
    project.imgbuild("make app --no-check").succeeds();
    assert_eq!(
        project.findings("app"),
        [
            "error permissions /opt/tool",
            "error permissions /root",
            "error permissions /usr/bin/mine",
            "warning permissions /opt/data"
        ]
    );
}

#[test]
fn a_waiver_travels_with_the_image_and_covers_only_what_it_names() {
    let script = "lib ../libgone.so ''; for name in a b; do program usr/bin/$name 'int main() {}' ../libgone.so; done";
    let waiver = |check, path| {
        format!("[[waive]]\ncheck = '{check}'\npath = '{path}'\nreason = 'the site binds it'\n")
    };
    let keys = waiver("missing-library", "/usr/*/a") + &waiver("gpu-code", "/usr");
    let project = Project::new().with_root(&keys, script);
    let expected = ["waived missing-library /usr/bin/a", "error missing-library /usr/bin/b"];
    assert_eq!(project.findings("out/app.sif"), expected);

    let on_top = |keys: String| {
        project
            .write("specs/top.toml", format!("base = 'oci:../out/app.oci'\n{keys}"))
            .imgbuild("make top")
    };
    on_top(waiver("missing-library", "/usr/bin/b")).succeeds();
    assert!(project.imgbuild("check top").succeeds().contains("reason: the site binds it"));
    on_top(waiver("missing-libary", "/usr")).fails(2, "did you mean `missing-library`?");
    on_top(waiver("missing-library", "usr")).fails(2, "start it with `/`");
}
