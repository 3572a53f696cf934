//! Work on a real Python with no rebuild: a clean environment, checkouts, pip and Jupyter.

use crate::harness::{Project, Run};

#[test]
fn python_and_compiler_settings_of_the_host_stay_out() {
    let project = Project::with_python();
    for folder in [".local/lib/python3.11/site-packages", "elsewhere"] {
        project.write(&format!("{folder}/toy.py"), "WORD = 'host'");
    }
    let run = |start: &str| {
        let code = "import os, toy; print(toy.WORD, *map(os.environ.get, ['CC', 'NCCL_DEBUG']))";
        project
            .sh(&format!(
                "export APPTAINER_HOME=$PWD CC=craycc NCCL_DEBUG=INFO; {start} python -c \"{code}\""
            ))
            .succeeds()
    };
    assert_eq!(run("apptainer exec python.sif"), "host craycc INFO\n");
    assert_eq!(run("PYTHONPATH=elsewhere imgbuild run python.sif --"), "built None INFO\n");
    assert_eq!(
        run("APPTAINERENV_CC=cc imgbuild run python.sif --env PYTHONPATH=elsewhere --"),
        "host cc INFO\n"
    );
}

#[test]
fn a_checkout_runs_with_the_compiled_and_generated_files_of_the_image() {
    let project = Project::with_python().with_toy();
    project.sh("sed -i s/built/edited/ toy/src/toy/__init__.py; echo stale > toy/src/toy/native.so; touch toy/src/toy/added.py
        git init -q toy; echo generated.py > toy/.gitignore; echo stale > toy/src/toy/generated.py").succeeds();
    let code = "import toy.added, toy.data; print(toy.WORD, open(toy.data.__path__[0] + '/table').read(), end='')";
    let run = || {
        project
            .sh(&format!(
                "cd toy/src; imgbuild run ../../python.sif --dev toy=.. -- python -c \"{code}\""
            ))
            .outcome()
    };
    let outcome = run();
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("edited 7\n", ""));

    project
        .sh("echo // >> toy/native.c; sed -i s/edited/again/ toy/src/toy/__init__.py")
        .succeeds();
    let outcome = run();
    assert_eq!(outcome.stdout, "again 7\n");
    assert!(
        outcome.stderr.contains("compiled from other sources than the checkout's: `native.c`"),
        "{}",
        outcome.stderr
    );

    project.write("other/zmq/__init__.py", "").write("other/absent/__init__.py", "");
    project
        .imgbuild("run python.sif --dev zmq=other -- true")
        .fails(0, "does not say what `zmq` was compiled from");
    project
        .imgbuild("run python.sif --dev absent=other")
        .fails(2, "the image has no package `absent`");
    project
        .imgbuild("run python.sif --dev toy=other")
        .fails(2, "there is no package `toy` in `other`");
}

#[test]
fn jupyter_serves_a_notebook_in_which_pip_installs() {
    let project = Project::with_python();
    project.write(
        "extra/setup.py",
        "import setuptools; setuptools.setup(name='extra', py_modules=['extra'])",
    );
    project.write("extra/extra.py", "ANSWER = 6 * 7");
    let cells = [
        "%pip install --no-index --no-build-isolation ./extra",
        "import extra; print('answer', extra.ANSWER)",
    ];
    let cells = cells.map(|source| serde_json::json!({"cell_type": "code", "source": source, "metadata": {}, "outputs": [], "execution_count": null}));
    project.write(
        "a.ipynb",
        serde_json::json!({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4})
            .to_string(),
    );
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut served = project.sh(&format!(
        r"export APPTAINER_HOME=$PWD XDG_DATA_HOME=$PWD/data; run='imgbuild run python.sif --writable-env --'
        $run jupyter execute --inplace a.ipynb
        $run jupyter lab --allow-root --no-browser --ip 127.0.0.1 --port {port} --IdentityProvider.token=secret &> log &
        trap 'kill $!; wait' EXIT
        until busybox wget -Y off -qO- 'http://127.0.0.1:{port}/api/contents/a.ipynb?token=secret'; do kill -0 $!; sleep 0.3; done"
    ));
    assert!(served.succeeds().contains("answer 42"));
    let import = |option| {
        project.sh(&format!(
            "XDG_DATA_HOME=$PWD/data imgbuild run python.sif {option} -- python -Pc 'import extra'"
        ))
    };
    import("--writable-env").succeeds();
    import("").fails(1, "No module named 'extra'");
}
