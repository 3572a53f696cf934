//! Wheels beside, and in place of, the packages of conda and of a base image.

use super::steps_run;
use crate::harness::Run;
use crate::stacks::indexes::Indexes;

const PACKAGES: &str = "/opt/env/lib/python3.11/site-packages";

#[test]
fn a_wheel_replaces_a_conda_package_completely() {
    let indexes = Indexes::new();
    indexes.add("main", "setuptools", "69.0", &[]);
    indexes.add("main", "modern", "1.0", &[]);
    indexes.add("main", "modern", "2.0", &["setuptools<70", "pip"]);
    // The newest `modern` is taken, although an older one would have left conda's package alone.
    indexes.spec("pypi = ['modern']");
    let left = format!(
        "modern; ls {PACKAGES} /opt/env/conda-meta | grep -i -e setuptools -e distutils -e pkg_res"
    );
    assert_eq!(indexes.run(&left), "2.0 main\nsetuptools-69.0.dist-info\nsetuptools.py\n");
    assert_eq!(indexes.project.locked_versions("pip").len(), 1, "conda's pip stays");
}

#[test]
fn a_package_of_the_base_is_upgraded_with_its_dependents_and_torch_stays() {
    let indexes = Indexes::new();
    indexes.add("main", "torch", "2.0", &[]);
    indexes.add("main", "models", "1.0", &["torch"]);
    indexes.add("main", "tuner", "1.0", &["models<2"]);
    let project = indexes.spec("pypi = ['tuner']");
    steps_run(project, "");
    project.sh("mv out/app.oci base").succeeds();
    indexes.add("main", "torch", "3.0", &[]);
    indexes.add("main", "models", "2.0", &["torch"]);
    indexes.add("main", "tuner", "2.0", &["models>=2"]);
    indexes.add("main", "eager", "1.0", &["torch>=3"]);

    project.spec("requirements = '../r.txt'").write("r.txt", "models>=2");
    let versions = format!("models; tuner; torch; ls {PACKAGES} | grep -c ^models-");
    assert_eq!(indexes.run(&versions), "2.0 main\n2.0 main\n2.0 main\n1\n");
    let output = project
        .write("r.txt", "eager")
        .imgbuild("lock app")
        .fails(2, "torch 2.0 comes with the base image");
    assert!(output.contains("asks for `eager`"), "{output}");
    project.spec("requirements = '../r.txt'\npypi = ['torch']");
    assert_eq!(indexes.run("torch"), "3.0 main\n");
}

#[test]
fn a_script_gets_a_package_that_only_a_layer_it_does_not_see_has() {
    let indexes = Indexes::new();
    indexes.add("main", "six", "9.0", &[]);
    let project = indexes.spec("needs = ['from-conda', 'builder', 'user']");
    project.layer("from-conda", "needs = ['python']\nconda = ['six']");
    project
        .layer("builder", "needs = ['python']\nbuild = { pypi = ['six'], run = 'six > /built' }");
    project.layer("user", "needs = ['python']\npypi = ['six']\nbuild.run = 'six > /used'");
    assert_eq!(indexes.run("cat /built /used; ! command -v six"), "9.0 main\n9.0 main\n");
}

#[test]
fn of_two_wheels_with_one_path_the_last_by_name_wins_and_both_are_named() {
    let indexes = Indexes::new();
    let big = format!("print('full') #{}", "x".repeat(1 << 22));
    indexes.add_with("main", "vision", "1.0", "py3-none-any", &[], &[("cv.py", &big)]);
    indexes.add_with(
        "main",
        "vision-headless",
        "1.0",
        "py3-none-any",
        &[],
        &[("cv.py", "print('headless')")],
    );
    let outcome = indexes
        .spec("pypi = ['vision-headless', 'vision']")
        .imgbuild("make app --format oci")
        .outcome();
    assert!(
        outcome.status == 0
            && outcome.stderr.contains("`vision` and `vision-headless` both ship `cv.py`"),
        "{}",
        outcome.stderr
    );
    assert_eq!(indexes.run("python -m cv"), "headless\n");
}

#[test]
fn a_free_threaded_python_gets_its_own_wheels() {
    let indexes = Indexes::new();
    for abi in ["cp313", "cp313t"] {
        indexes.add_with(
            "main",
            "native",
            "1.0",
            &format!("cp313-{abi}-manylinux_2_17_x86_64"),
            &[],
            &[],
        );
    }
    let project =
        indexes.project.write(".python-version", "3.13t").write("requirements.txt", "native");
    project.sh("imgbuild init app; imgbuild lock app").succeeds();
    assert!(project.read("specs/app.lock").contains("native-1.0-cp313-cp313t-"));
}
