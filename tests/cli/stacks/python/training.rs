//! From a project's folder to a training run, with the real packages.

use super::{write_greeter, write_trainer};
use crate::harness::peers::APPTAINERS;
use crate::harness::{Project, Run};

const GUIDE: &str = include_str!("../../../../docs/python.md");

fn project_with(requirements: &str) -> Project {
    let project = Project::with_shared_store().with_apptainer(APPTAINERS[1]);
    write_trainer(&project);
    let greeter = write_greeter(&project);
    project.write("requirements.txt", format!("{requirements}\n{greeter}\n-e .\n"));
    project.imgbuild("init app --gpu sm_80").succeeds();
    project
}

/// The block of the guide that starts with a comment of this file's name.
fn from_guide(name: &str) -> &'static str {
    let mut blocks =
        GUIDE.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap().1);
    blocks.find(|block| block.starts_with(&format!("# {name}\n"))).unwrap()
}

#[test]
fn deepspeed_and_mpi4py_are_locked_with_their_recipes_and_an_nvcc_that_matches_torch() {
    let project = project_with(from_guide("requirements.txt").trim_end().trim_end_matches("-e ."));
    let steps = project.imgbuild("plan app").succeeds();
    for step in
        ["cuda-compiler: conda", "deepspeed: script", "mpi4py: script", "docopt-wheel: script"]
    {
        assert!(steps.contains(step), "{steps}");
    }
    project.imgbuild("lock app").succeeds();
    let picked = project.sh("echo deepspeed | uv pip compile -q --system-certs --no-cache --no-deps --no-annotate --no-header --python-version 3.11 -").succeeds();
    let version = picked.trim().strip_prefix("deepspeed==").unwrap();
    assert!(project.read("specs/app.lock").contains(&format!("vars.deepspeed = \"{version}\"")));
    let release =
        |name| project.locked_versions(name)[0].split('.').take(2).collect::<Vec<_>>().join(".");
    assert_eq!(release("cuda-nvcc"), release("nvidia-cuda-runtime"));
}

#[test]
#[ignore = "it downloads 3 GB and compiles DeepSpeed; `tests/run -- --ignored` runs it"]
fn the_project_in_the_guide_trains() {
    let project = project_with(from_guide("requirements.txt").trim_end().trim_end_matches("-e ."));
    project.write("train.py", from_guide("train.py"));
    let report =
        project.imgbuild("make app --format sif --json").json()["images"][0]["check"].take();
    let code = report["gpu_code"].as_object().unwrap();
    let (_, targets) = code.iter().find(|(path, _)| path.contains("fused_adam_op")).unwrap();
    assert!(targets.as_array().unwrap().contains(&"sm_80".into()));
    let run = "apptainer exec --bind /etc/ssl/certs --env HF_HOME=$PWD/checkpoints out/app-sm_80.sif python /opt/project/train.py";
    let output = project.sh(run).succeeds();
    let losses: Vec<f32> =
        output.lines().filter_map(|line| line.split_once("loss ")?.1.parse().ok()).collect();
    assert!(losses.len() == 5 && losses[4] < losses[0], "{output}");
}
