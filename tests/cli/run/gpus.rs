//! Which variant starts, with which flag. nvidia-smi is a mock.

use crate::harness::peers::APPTAINERS;
use crate::harness::{Project, Run};

#[test]
fn the_variant_and_the_flag_follow_the_gpu() {
    let project = Project::with_app("gpus = ['gfx1100', 'sm_80', 'sm_90']");
    project.imgbuild("run app").fails(2, "`gfx1100`, `sm_80`, `sm_90`");
    project.program("nvidia-smi", "echo 8.6");
    let command = project.imgbuild("run app --dry-run").succeeds();
    assert!(command.contains("--nv") && command.contains("app-sm_80.sif"), "{command}");

    let outcome = project
        .imgbuild("run app --gpu gfx1102 -- sh -c 'echo $HSA_OVERRIDE_GFX_VERSION'")
        .outcome();
    assert_eq!(outcome.stdout, "11.0.0\n");
    assert!(outcome.stderr.contains("Running code for gfx1100 on gfx1102"));
    assert!(
        !project.imgbuild("run app --gpu gfx1100 --dry-run").succeeds().contains("HSA_OVERRIDE")
    );
}

#[test]
fn kernels_for_another_gpu_are_refused_before_the_start() {
    let project = Project::with_app("gpus = ['gfx90a']
        build.run = 'mkdir -p /usr/lib/rocblas/library; cd /usr/lib/rocblas/library; echo | tee TensileLibrary_lazy_gfx90a.dat Kernels-gfx90a.hsaco'");
    let output = project
        .imgbuild("run app --gpu gfx942 -- touch started")
        .fails(1, "is for gfx90a, and cannot run on `gfx942`");
    assert!(output.contains("/usr/lib/rocblas") && !project.path("started").exists(), "{output}");
    project.imgbuild("run app --gpu gfx942 --no-check -- true").succeeds();
}

#[test]
fn rocm_loads_from_the_image_where_plain_apptainer_would_load_it_from_the_host() {
    let project = Project::new().with_apptainer(APPTAINERS[0]).with_root(
        "gpus = ['gfx90a']",
        r#"lib usr/lib/libhsa-runtime64.so.1 ''; lib usr/lib/librocblas.so.4 'whose(){ puts("image"); }'
        program usr/bin/probe 'main(){ whose(); return 0; }' usr/lib/librocblas.so.4
        lib ../host/librocblas.so.4 'whose(){ puts("host"); }'"#,
    );
    // Apptainer asks ldconfig where the host's libraries are.
    let cached = |command: &str| {
        let script = format!(
            "ldconfig -X -C cache $PWD/host; mount --bind cache /etc/ld.so.cache; {command} probe"
        );
        project.write("script", script).sh("unshare -Urm sh -e script").succeeds()
    };
    assert_eq!(cached("apptainer exec --rocm out/app-gfx90a.sif"), "host\n");
    assert_eq!(cached("imgbuild run app --gpu gfx90a --"), "image\n");
}
