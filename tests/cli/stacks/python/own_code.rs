//! The project's own code, its lock and its environment file.

use super::{run_in_image, steps_run, write_greeter, write_trainer};
use crate::harness::peers::APPTAINERS;
use crate::harness::{Project, Run, sha256};
use crate::stacks::indexes::{Indexes, PYTHON_LOCK};

const TOTAL: &str = "python -c 'from trainer import fast, model; print(fast.total(4), model.SIZE)'";

#[test]
fn an_edit_makes_only_the_top_layer_and_a_second_user_gets_the_same_image() {
    let project = Project::with_shared_store();
    write_trainer(&project);
    project
        .write("specs/app.lock", &*PYTHON_LOCK)
        .write("requirements.txt", "docopt\n-e .\n")
        .write(".env", "TOKEN=1");
    project.imgbuild("init app").succeeds();
    steps_run(&project, "");
    // The first `make` solved and built packages, and `run` only reads the lock. They must agree.
    let said = project.imgbuild("run app --runtime podman --dry-run").outcome().stderr;
    assert!(said.lines().all(|line| line.contains("files for credentials: `.env`;")), "{said}");
    assert_eq!(
        run_in_image(&project, &format!("test ! -e /opt/project/.env; ! command -v gcc; {TOTAL}")),
        "10 1\n"
    );

    // Offline, no solver could run.
    project
        .write("trainer/model.py", "SIZE = 2")
        .write("trainer/data.py", "")
        .write("configs/run.yaml", "lr: 1");
    assert_eq!(steps_run(&project, "--offline"), ["project: script", "finish"]);
    assert_eq!(run_in_image(&project, TOTAL), "10 2\n");
    project.write("checkpoints/step-1.pt", "weights");
    assert!(steps_run(&project, "--locked").is_empty());
    project.write("trainer/fast.pyx", "def total(int n):\n    return n\n");
    assert!(steps_run(&project, "--offline").contains(&"project-wheel: script".into()));
    assert_eq!(run_in_image(&project, TOTAL), "4 2\n");

    let image = project.imgbuild("make app --format oci").succeeds();
    let other_user = Project::empty().with_unprivileged_user();
    project
        .imgbuild(&format!("bundle app -o {}", other_user.path("app.bundle").display()))
        .succeeds();
    assert_eq!(
        other_user.sh("unshare -Urn imgbuild make app.bundle --offline --format oci").succeeds(),
        image
    );
}

#[test]
fn what_a_setup_script_reads_is_followed_and_a_stub_is_never_installed() {
    let indexes = Indexes::new();
    indexes.add("main", "first", "1.0", &[]);
    indexes.add("main", "second", "1.0", &[]);
    let setup = "import glob, setuptools\nexec(open('lab/' + 'about.py').read())
setuptools.setup(name='lab', version=VERSION, packages=['lab'], install_requires=NEEDS, extras_require={'more': ['second']}, scripts=glob.glob('tools/*'))";
    let project = indexes
        .project
        .write("setup.py", setup)
        .write("lab/__init__.py", "")
        .write(".gitignore", "/www/\n");
    project
        .write("lab/about.py", "VERSION = '1.0'; NEEDS = []")
        .imgbuild("init app --extra more")
        .succeeds();
    assert_eq!(indexes.run("second; ! command -v first"), "1.0 main\n");
    project.write("lab/about.py", "VERSION = '1.1'; NEEDS = ['first']");
    assert_eq!(indexes.run("first; pip show lab | grep ^Version"), "1.0 main\nVersion: 1.1\n");

    project.write("tools/report.py", "#!/usr/bin/env python\nprint('report')");
    project.imgbuild("make app").fails(1, "sources.project.include = [");
    project.sh("echo '[override.project-wheel]\nsources.project.include = [\"tools\"]' >> specs/app.toml").succeeds();
    assert_eq!(indexes.run("report.py"), "report\n");
}

#[test]
fn a_uv_lock_is_followed_exactly() {
    let project = Project::with_shared_store();
    let greeter = write_greeter(&project).replace("git+", "");
    let pyproject = format!(
        "[project]\nname = 'lab'\nversion = '1'\nrequires-python = '>=3.11'\ndependencies = ['hydra-core', 'greeter', 'setuptools']
        [build-system]\nrequires = ['hatchling']\nbuild-backend = 'hatchling.build'
        [dependency-groups]\ndev = ['iniconfig']\n[tool.uv.sources]\ngreeter = {{ git = '{greeter}', branch = 'work' }}"
    );
    project
        .write("pyproject.toml", pyproject)
        .write("src/lab/__init__.py", "")
        .write(".gitignore", "/greeter/\n/uv/\n");
    // The versions are old ones, and the branch has moved on since.
    project.sh("git -C greeter branch work v0.3.0").succeeds();
    let uv = "uv --system-certs --cache-dir uv --no-python-downloads -q";
    project.sh(&format!("{uv} lock -P hydra-core==1.3.2 -P packaging==24.1 -P pyyaml==6.0.1 -P setuptools==75.1.0 -P six==1.16.0")).succeeds();
    project.sh("git -C greeter branch -f work HEAD").succeeds();
    project.write("specs/app.lock", &*PYTHON_LOCK).imgbuild("init app").succeeds();
    let installed =
        run_in_image(&project, "python -c 'import lab'; pip list --format=freeze").to_lowercase();
    let exported = project.sh(&format!("{uv} export --frozen --no-dev --no-hashes --no-annotate --no-header -o uv/list; grep == uv/list")).succeeds();
    assert!(exported.contains("packaging==24.1"));
    for line in exported.lines().chain(["greeter==0.3.0"]) {
        assert!(installed.lines().any(|package| package == line), "{line} is not in {installed}");
    }
    assert!(!installed.contains("iniconfig"));
}

#[test]
fn an_environment_file_builds_its_pip_list_and_is_activated_when_the_image_runs() {
    let project = Project::with_shared_store().with_apptainer(APPTAINERS[0]);
    write_trainer(&project);
    let environment = "dependencies:\n- python=3.12\n- udunits2\n- pywin32  # [win]\n- pip:\n  - docopt\n  - -e .\n";
    project
        .write("environment.yml", environment)
        .sh("imgbuild init app; imgbuild make app")
        .succeeds();
    let script = format!(
        "test -f $UDUNITS2_XML_PATH; python -c 'import docopt, sys; print(sys.version_info[1])'; cd /; {TOTAL}"
    );
    assert_eq!(
        project
            .sh("apptainer exec out/app.sif sh -ec \"$SCRIPT\"")
            .env("SCRIPT", script)
            .succeeds(),
        "12\n10 1\n"
    );
    // This is what podman starts a container with.
    assert!(
        project
            .sh("skopeo inspect --config oci:out/app.oci")
            .succeeds()
            .contains("UDUNITS2_XML_PATH=/opt/env/")
    );
}

#[test]
fn a_folder_full_of_data_is_refused_before_it_is_read() {
    let project = Project::new();
    project.write("train.py", "").sh("mkdir data; truncate -s 900G data/corpus").succeeds();
    project.spec("project = '..'").imgbuild("make app").fails(2, "list `data` in `.gitignore`");
    project.write(".gitignore", "/data\n/base\n").make();
    assert!(project.has("/opt/project/train.py") && !project.has("/opt/project/data"));
}

#[test]
fn a_file_must_have_the_hash_in_the_project_s_own_lock() {
    let indexes = Indexes::new();
    let served = indexes.add("main", "tool", "1.0", &[]);
    let wheel = "tool-1.0-py3-none-any.whl";
    let locks = [
        (
            "uv.lock",
            format!(
                "version = 1\n[[package]]\nname = 'tool'\nversion = '1.0'\nsource.registry = 'x'\nwheels = [{{ url = 'https://files.example/{wheel}', hash = 'sha256:HASH' }}]"
            ),
        ),
        (
            "poetry.lock",
            format!(
                "[[package]]\nname = 'tool'\nversion = '1.0'\nfiles = [{{ file = '{wheel}', hash = 'sha256:HASH' }}]"
            ),
        ),
    ];
    let project = indexes.spec("project = '../code'");
    project.write("code/pyproject.toml", "[project]\nname = 'lab'\nversion = '1'\ndependencies = ['tool']\n[tool.uv]\npackage = false");
    for (name, text) in locks {
        let path = format!("code/{name}");
        let lock =
            |hash: &str| project.write(&path, text.replace("HASH", hash)).imgbuild("lock app");
        assert!(
            lock(&sha256("other"))
                .fails(2, "is not the file that the project locked")
                .contains(name)
        );
        lock(&served).succeeds();
        std::fs::remove_file(project.path(&path)).unwrap();
    }
}
