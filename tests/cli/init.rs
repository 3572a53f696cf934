//! A new project's first files.

use crate::harness::{Project, Run};

#[test]
fn a_new_spec_builds_and_replaces_nothing() {
    let project = Project::new();
    assert_eq!(
        project.imgbuild("init app --base oci:base --gpu A100").succeeds(),
        ".gitignore\nspecs/app.toml\n"
    );
    project.make();
    assert!(project.path("out/app-sm_80.sif").exists());
    project.imgbuild("init app").fails(2, "`specs/app.toml` is there already");
    project.sh("imgbuild init more --extends app; imgbuild make more --locked; test -f out/more-sm_80.sif").succeeds();
    project.imgbuild("init other --extends gpu-helo").fails(2, "did you mean `gpu-hello`?");

    project.write("requirements.txt", "six").imgbuild("init wheels").succeeds();
    let start = "base = \"debian-13\"\nproject = \"..\"\nrequirements = \"../requirements.txt\"\n";
    assert!(project.read("specs/wheels.toml").starts_with(start));
}

#[test]
fn a_copied_layer_has_its_files_and_fits_the_shipped_lock() {
    let project = Project::empty();
    assert_eq!(
        project.imgbuild("init --layer gpu-hello").succeeds(),
        "layers/gpu-hello/hello.cu\nlayers/gpu-hello.toml\n"
    );
    project.sh("imgbuild init --layer debian-13; imgbuild init --layer debian-unstable; imgbuild plan gpu-hello --locked --offline").succeeds();
    project
        .write("layers/gpu-hello/hello.cu", "mine")
        .imgbuild("init --layer gpu-hello")
        .fails(2, "is there already");
    assert_eq!(project.read("layers/gpu-hello/hello.cu"), "mine");
    // A spec of the same name can extend the catalogue's, and starts from its lock.
    project
        .write("specs/pytorch-cpu.toml", "extends = 'pytorch-cpu'\nenv.A = 'b'")
        .imgbuild("lock pytorch-cpu --offline")
        .succeeds();
}

const ENVIRONMENT: &str = "dependencies:\n  - python\n";
const PYPROJECT: &str = "[project]\nname = 'p'\ndependencies = ['six']\noptional-dependencies.train = []\n[dependency-groups]\ndev = []";

/// The keys that `init` writes after `project`, and what it prints.
fn init(files: &[(&str, &str)], flags: &str) -> (String, String) {
    let project = Project::empty();
    for (path, text) in files {
        project.write(path, text);
    }
    let outcome = project.imgbuild(&format!("init app {flags}")).outcome();
    let spec = std::fs::read_to_string(project.path("specs/app.toml")).unwrap_or_default();
    assert_eq!(outcome.status == 0, !spec.is_empty());
    let keys = spec.split("\n\n").next().unwrap().lines().skip(1);
    (keys.collect::<Vec<_>>().join("; "), outcome.stderr)
}

#[test]
fn project_files_are_found_under_their_usual_names() {
    for (path, text, key) in [
        ("pyproject.toml", PYPROJECT, ""),
        ("setup.py", "setup()", ""),
        ("requirements/requirements.txt", "six", "requirements"),
        ("requirements-base.txt", "six", "requirements"),
        ("Requirements.TXT", "six", "requirements"),
        ("docker/environment.yml", ENVIRONMENT, "environment"),
        ("env/lab.yml", ENVIRONMENT, "environment"),
    ] {
        let (keys, output) =
            init(&[(path, text), ("requirements-dev.txt", ""), ("configs/run.yml", "lr: 1")], "");
        let more = if key.is_empty() { String::new() } else { format!("; {key} = \"../{path}\"") };
        assert_eq!(keys, format!("project = \"..\"{more}"));
        assert!(
            output.contains(&format!("Took `{path}`"))
                && output.contains("--requirements requirements-dev.txt"),
            "{output}"
        );
    }
}

#[test]
fn what_is_left_out_or_ambiguous_or_missing_is_named() {
    let (keys, output) =
        init(&[("pyproject.toml", PYPROJECT), ("requirements.txt", "six")], "--extra train");
    assert_eq!(keys, "project = \"..\"; extras = [\"train\"]");
    assert!(
        output.contains("--group dev")
            && output.contains("--requirements requirements.txt")
            && !output.contains("--extra"),
        "{output}"
    );

    let two = [("env/amd.yml", ENVIRONMENT), ("env/nvidia.yml", ENVIRONMENT)];
    let (keys, output) = init(&two, "");
    assert!(
        keys.is_empty()
            && output.contains("`env/amd.yml`, `env/nvidia.yml`")
            && output.contains("`--environment env/amd.yml`"),
        "{output}"
    );
    let (keys, _) = init(&two, "--environment env/amd.yml");
    assert!(keys.ends_with("environment = \"../env/amd.yml\""));

    for file in [("train.py", ""), ("requirements.txt", "# to do\n")] {
        let (_, output) = init(&[file], "");
        assert!(output.contains("so the spec has no packages"));
    }
}
