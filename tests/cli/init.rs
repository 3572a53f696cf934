//! A new project's first files.

use crate::harness::{Project, Run};

#[test]
fn a_new_spec_builds_and_replaces_nothing() {
    let project = Project::new();
    assert_eq!(
        project.imgbuild("init app --base oci:base --gpu A100").ok(),
        ".gitignore\nspecs/app.toml\n"
    );
    project.make();
    assert!(project.path("out/app-sm_80.sif").exists());
    project.imgbuild("init app").fails(2, "`specs/app.toml` is there already");
    project.sh("imgbuild init more --extends app; imgbuild make more --locked; test -f out/more-sm_80.sif").ok();
    project.imgbuild("init other --extends gpu-helo").fails(2, "did you mean `gpu-hello`?");

    project.write("requirements.txt", "six").imgbuild("init wheels").ok();
    let start =
        "base = \"debian-13\"\nlayers = [\"python\"]\nrequirements = \"../requirements.txt\"\n";
    assert!(project.read("specs/wheels.toml").starts_with(start));
}

#[test]
fn a_copied_layer_has_its_files_and_fits_the_catalogue_s_lock() {
    let project = Project::empty();
    assert_eq!(
        project.imgbuild("init --layer gpu-hello").ok(),
        "layers/gpu-hello/hello.cu\nlayers/gpu-hello.toml\n"
    );
    project.sh("imgbuild init --layer debian-13; imgbuild init --layer debian-unstable; imgbuild plan gpu-hello --locked --offline").ok();
    project
        .write("layers/gpu-hello/hello.cu", "mine")
        .imgbuild("init --layer gpu-hello")
        .fails(2, "is there already");
    assert_eq!(project.read("layers/gpu-hello/hello.cu"), "mine");
    // A spec of the same name can extend the catalogue's, and starts from its lock.
    project
        .write("specs/pytorch-cpu.toml", "extends = 'pytorch-cpu'\nenv.A = 'b'")
        .imgbuild("lock pytorch-cpu --offline")
        .ok();
}
