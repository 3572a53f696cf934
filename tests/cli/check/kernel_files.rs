//! Folders of kernel files: how they are checked, and how they are split among variants.

use crate::harness::peers::{assert_same_tree, unsquashfs};
use crate::harness::{Project, Run};

const FILES: &str = "mkdir -p /opt/rocblas/library /opt/aotriton.images/amd-gfx11xx /opt/miopen/db; cd /opt/rocblas/library
    for gpu in gfx90a gfx942 gfx1100; do echo $gpu > TensileLibrary_lazy_$gpu.dat; done
    for gpu in gfx90a-xnack+ gfx90a-xnack- gfx942 gfx1100; do echo $gpu > Kernels-$gpu.hsaco; done
    touch TensileLibrary_fallback.dat /opt/aotriton.images/amd-gfx11xx/a.aks2 /opt/miopen/db/gfx90a68.db /opt/gfx942.txt";

fn project(keys: &str) -> Project {
    let project = Project::new();
    let rules = "kernel_files = ['/opt/rocblas', '/opt/*.images', '/**/db/*']";
    project
        .layer("kernels", &format!("{rules}\nbuild.run = '''{FILES}'''"))
        .spec(&format!("layers = ['kernels']\n{keys}"));
    project
}

#[test]
fn a_variant_has_the_neutral_files_and_its_own_and_steps_see_all() {
    let project = project(
        "gpus = ['gfx90a', 'gfx90a:xnack-', 'gfx1100']
        build.run = 'test -f /opt/rocblas/library/Kernels-gfx942.hsaco; touch /seen'
        [[test]]\nrun = 'test ! -e /opt/rocblas/library/Kernels-gfx942.hsaco'",
    );
    let made = project.imgbuild("make app --json").json();
    assert!(made["images"][0]["left_out"].as_u64().unwrap() > 0);
    let files = |name: &str| {
        let sif = project.path(&format!("out/app-{name}.sif"));
        assert_same_tree(&sif.with_extension("oci"), &sif);
        let listing = unsquashfs(&sif, &["-l"]).arg("opt").succeeds();
        let names = listing.lines().filter_map(|path| path.rsplit('/').next());
        let names: Vec<_> =
            names.filter(|name| name.contains("gfx") || name.contains("fallback")).collect();
        names.join(" ")
    };
    insta::assert_snapshot!(["gfx90a", "gfx90a-xnack_off", "gfx1100"].map(files).join("\n"));

    let layers =
        |gpu| project.imgbuild(&format!("inspect app --gpu {gpu} --json")).json()["layers"].take();
    assert_eq!(layers("gfx90a")[1], layers("gfx1100")[1]);
    // One more variant runs no script, from a store alone, and gives what it would give by itself.
    project.sh("rm -rf scratch").succeeds();
    let more = project.imgbuild("make app --gpu gfx942 --no-test --json").json();
    assert_eq!(more["ran"], serde_json::json!(["finish"]));
    project.sh("rm -rf scratch store").succeeds();
    assert_eq!(
        project.imgbuild("make app --gpu gfx942 --no-test --json").json()["images"],
        more["images"]
    );
}

#[test]
fn missing_kernel_files_are_rated_by_their_effect_on_the_library() {
    let project = project("");
    project.make();
    assert_eq!(project.findings("app --gpu gfx1100"), ["note kernel-files /opt/miopen/db"]);
    assert_eq!(
        project.findings("app --site frontier"),
        ["warning kernel-files /opt/aotriton.images"]
    );
    assert_eq!(project.findings("app --gpu gfx908")[0], "error kernel-files /opt/rocblas/library");
    assert!(project.imgbuild("check app").succeeds().contains("serves gfx90a, gfx942, gfx1100\n"));
    // The split leaves nothing but the neutral files, and that is no reason to pass.
    project.imgbuild("make app --gpu gfx908").fails(1, "the first matrix product aborts");

    project
        .spec("layers = ['kernels']\nbuild.run = 'rm /opt/rocblas/library/*lazy_gfx942.dat'")
        .make();
    assert_eq!(project.findings("app --gpu gfx942")[0], "error kernel-files /opt/rocblas/library");
}
