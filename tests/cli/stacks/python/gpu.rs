//! The GPU decides which build of a framework is locked.

use crate::harness::{Project, Run};
use crate::stacks::indexes::{Indexes, PYTHON_SPEC};

/// PyPI with CUDA's builds, and PyTorch's own indexes with ROCm's.
fn with_torch() -> Indexes {
    let indexes = Indexes::new();
    let url = &indexes.server.url;
    indexes.project.configure(&format!(
        "mirrors.pypi = '{url}/main'\nmirrors.'https://download.pytorch.org/whl' = '{url}'"
    ));
    for name in ["numpy", "nvidia-cublas-cu12", "triton", "xformers"] {
        indexes.add("main", name, "1.0", &[]);
    }
    indexes.add("main", "kernels", "1.0", &["torch", "triton"]);
    for (version, rocm, triton) in
        [("2.4.0", "rocm6.1", "pytorch-triton-rocm"), ("2.13.0", "rocm7.2", "triton-rocm")]
    {
        indexes.add("main", "torch", version, &["nvidia-cublas-cu12", "triton"]);
        indexes.add(rocm, "torch", &format!("{version}+{rocm}"), &[triton]);
        for name in [triton, "torchaudio", "torchvision"] {
            indexes.add(rocm, name, "1.0", &[]);
        }
    }
    indexes.add("main", "torch", "2.16.0", &["nvidia-cublas-cu12", "triton"]);
    indexes.add("cu124", "torch", "2.4.0+cu124", &["nvidia-cublas-cu12", "triton"]);
    indexes
}

#[test]
fn a_project_for_cuda_becomes_one_for_rocm_at_the_same_version() {
    let indexes = with_torch();
    let lines = "--extra-index-url https://download.pytorch.org/whl/cu124\ntorch==2.4.0+cu124\nnvidia-cublas-cu12==1.0\ntriton==1.0\nkernels\n";
    let project =
        indexes.spec("gpus = ['gfx90a']\nrequirements = '../r.txt'").write("r.txt", lines);
    let output = project.imgbuild("lock app").outcome().stderr;
    assert!(
        output.contains("`torch==2.4.0` takes the place of `torch==2.4.0+cu124`")
            && output.contains("`triton` left out"),
        "{output}"
    );
    assert_eq!(project.locked_versions("torch"), ["2.4.0+rocm6.1"]);
    assert_eq!(project.locked_versions("pytorch-triton-rocm"), ["1.0"]);
    assert!(
        project.locked_versions("nvidia-cublas-cu12").is_empty()
            && project.locked_versions("triton").is_empty()
    );
    project.imgbuild("plan app --locked --offline").succeeds();

    project.write("r.txt", format!("{lines}xformers"));
    let output =
        project.imgbuild("lock app").fails(2, "`xformers` works only with another vendor's GPUs");
    let remedy = output.split("add `").nth(1).unwrap().split('`').next().unwrap();
    indexes
        .spec(&format!("gpus = ['gfx90a', 'sm_80']\nrequirements = '../r.txt'\n{remedy}"))
        .imgbuild("lock app")
        .succeeds();
    assert_eq!(project.locked_versions("torch"), ["2.4.0+cu124", "2.4.0+rocm6.1"]);
    assert_eq!(project.locked_versions("xformers"), ["1.0"], "for sm_80");
}

#[test]
fn a_torch_that_is_not_pinned_is_the_newest_that_the_target_and_the_driver_run() {
    let indexes = with_torch();
    let project = indexes.project.write("specs/sites/old.toml", "gpu = 'gfx90a'\ndriver = '6.3'");
    for (keys, version) in [
        ("gpus = ['sm_80']", "2.16.0"),
        ("gpus = ['sm_70']", "2.4.0"),
        ("gpus = ['gfx90a']", "2.13.0+rocm7.2"),
        ("gpus = ['gfx90a']\nsite = 'old'", "2.4.0+rocm6.1"),
    ] {
        indexes.spec(&format!("pypi = ['kernels']\n{keys}")).imgbuild("lock app").succeeds();
        project.imgbuild("lock app --update torch").succeeds();
        assert_eq!(project.locked_versions("torch"), [version], "{keys}");
    }
}

#[test]
fn a_package_that_imports_torch_is_built_against_the_torch_of_each_target() {
    let indexes = with_torch();
    let start = "import os, torch\nprint('torch', end=' '); torch.main()\nraise SystemExit(os.environ['GPU_TARGET'])";
    indexes.add_sdist("fused", "1.0", &[], start);
    let output = indexes
        .spec("gpus = ['gfx90a']\npypi = ['fused', 'torch<2.5']")
        .imgbuild("lock app")
        .fails(1, "`fused`");
    assert!(
        output.contains("torch 2.4.0+rocm6.1 rocm6.1") && output.contains("| gfx90a"),
        "{output}"
    );
}

#[test]
fn pytorch_from_conda_is_a_cuda_build_for_nvidia_and_a_wheel_for_amd() {
    let project = Project::with_shared_store();
    let torch = |keys: &str| {
        project
            .write("specs/app.toml", format!("{PYTHON_SPEC}{keys}"))
            .imgbuild("lock app")
            .succeeds();
        let lock = project.read("specs/app.lock");
        lock.lines().find(|line| line.contains("name = \"pytorch\"")).unwrap().to_owned()
    };
    assert!(torch("conda = ['pytorch']").contains("-cpu_"));
    assert!(torch("conda = ['pytorch']\ngpus = ['sm_80']").contains("-cuda"));
    assert!(torch("conda = ['pytorch=*=cuda*']\ngpus = ['sm_80']").contains("-cuda"));

    assert!(torch("conda = ['pytorch=*=cpu*']\ngpus = ['sm_80']").contains("-cuda"));

    let indexes = with_torch();
    indexes.project.write("e.yml", "dependencies: [python=3.11, pytorch=2.4, pytorch-cuda=12.4]");
    indexes.spec("gpus = ['gfx90a']\nenvironment = '../e.yml'").imgbuild("lock app").succeeds();
    assert_eq!(indexes.project.locked_versions("torch"), ["2.4.0+rocm6.1"]);
}
