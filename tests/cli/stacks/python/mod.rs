//! People's own Python projects, taken as they are.

mod builds;
mod gpu;
mod own_code;
mod replacing;
mod training;

use crate::harness::{Project, Run};

const GIT: &str = "git -c user.name=test -c user.email=test@example.com";

/// Writes a package with a Cython module, as `trainer/` in the project.
fn write_trainer(project: &Project) {
    let setup = "from Cython.Build import cythonize\nfrom setuptools import setup\n\
        setup(name='trainer', version='0.1', packages=['trainer'], ext_modules=cythonize('trainer/fast.pyx'))";
    project
        .write("setup.py", setup)
        .write("pyproject.toml", "[build-system]\nrequires = ['setuptools', 'cython']");
    project.write("trainer/__init__.py", "").write("trainer/model.py", "SIZE = 1");
    project.write("trainer/fast.pyx", "def total(int n):\n    return n * (n + 1) // 2\n");
    project.write(".gitignore", "/checkpoints/\n/greeter/\n/out/\n/config.toml\n/bin/\n");
}

/// Writes a repository that is one commit past `v0.3.0`, and returns its URL. Its package takes its
/// version and its list of files from git.
fn write_greeter(project: &Project) -> String {
    let pyproject = "[build-system]\nrequires = ['setuptools', 'setuptools-scm']\nbuild-backend = 'setuptools.build_meta'
        [project]\nname = 'greeter'\ndynamic = ['version']\ndependencies = ['six']\n[tool.setuptools_scm]";
    project.write("greeter/pyproject.toml", pyproject);
    project.write("greeter/greeter/__init__.py", "").write("greeter/greeter/words.txt", "hello");
    let commit = format!("{GIT} commit -q --allow-empty -m");
    project.sh(&format!("cd greeter; git init -q; git add .; {commit} one; {commit} two; {GIT} tag -am v v0.3.0; {commit} three")).succeeds();
    format!("git+file://{}", project.path("greeter").display())
}

/// What `script` prints in the image of `app`.
fn run_in_image(project: &Project, script: &str) -> String {
    project.imgbuild("shell app -- sh -ec \"$SCRIPT\"").env("SCRIPT", script).succeeds()
}

/// The labels of the steps that a `make` of `app` runs, without its tests.
fn steps_run(project: &Project, flags: &str) -> Vec<String> {
    let ran =
        project.imgbuild(&format!("make app --format oci --json {flags}")).json()["ran"].take();
    let ran: Vec<String> = serde_json::from_value(ran).unwrap();
    ran.into_iter().filter(|label| !label.contains(": test")).collect()
}
