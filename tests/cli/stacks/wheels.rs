//! uv and wheels, on indexes that the test makes, and on PyPI itself.

use crate::harness::{Project, Run, sha256};
use crate::stacks::indexes::{Indexes, PYTHON_SPEC};

#[test]
fn an_index_with_a_package_list_serves_those_and_no_others() {
    let indexes = Indexes::new();
    indexes.add("main", "torch", "9.0", &[]);
    indexes.add("main", "kernels", "9.0", &[]);
    indexes.add("main", "helper", "1.0", &[]);
    indexes.add("main", "trainer", "1.0", &["torch>=2", "pip"]);
    indexes.add("rocm", "torch", "2.7.1+rocm6.3", &["kernels", "helper"]);
    indexes.add("rocm", "kernels", "3.3", &[]);
    indexes.add("rocm", "helper", "5.0", &[]);
    let project = indexes.spec("pypi = ['trainer']\nrepos.rocm = { pypi = 'SERVER/rocm', packages = ['Torch', 'kernels'] }");
    assert_eq!(
        indexes.run("torch; kernels; helper; pip check"),
        "2.7.1+rocm6.3 rocm\n3.3 rocm\n1.0 main\nNo broken requirements found.\n"
    );
    assert_eq!(project.read("specs/app.lock").matches(&indexes.server.url).count(), 1);

    // A bundle holds uv too.
    let made = project.imgbuild("make app --format oci").succeeds();
    let other_user = Project::empty().with_unprivileged_user();
    project
        .imgbuild(&format!("bundle app -o {}", other_user.path("app.bundle").display()))
        .succeeds();
    assert_eq!(
        other_user.sh("unshare -Urn imgbuild make app.bundle --offline --format oci").succeeds(),
        made
    );
}

#[test]
fn what_a_layer_supplies_stays_or_the_error_names_both_layers() {
    let indexes = Indexes::new();
    indexes.add("main", "torch", "9.0", &[]);
    indexes.add("main", "modest", "1.0", &["torch>=2"]);
    indexes.add("main", "eager", "1.0", &["torch>=9"]);
    indexes
        .project
        .layer("rocm-torch", "needs = ['python']\nsupplies = ['pypi:torch==2.7.1+rocm6.3']");
    let with = |package: &str| {
        indexes.project.layer("user", &format!("needs = ['rocm-torch']\npypi = ['{package}']"));
        indexes.spec("needs = ['user']").imgbuild("lock app")
    };
    assert!(with("modest").succeeds().contains("1 wheel"));
    let output = with("eager").fails(2, "`rocm-torch` supplies torch 2.7.1+rocm6.3");
    assert!(output.contains("`user` asks for `eager`"), "{output}");

    indexes.project.layer("low", "needs = ['python']\npypi = ['torch']");
    let swap = "needs = ['low']\nbuild.run = 'cd /opt/env/lib/python3.11/site-packages; mv torch-9.0.dist-info torch-10.dist-info'";
    indexes
        .spec(swap)
        .imgbuild("make app")
        .fails(1, "the script replaced or removed the Python package torch 9.0");
}

#[test]
fn the_lock_keeps_versions_until_an_update_which_shows_its_changes() {
    let indexes = Indexes::new();
    indexes.add("main", "first", "1.0", &["old"]);
    for name in ["old", "second", "tool"] {
        indexes.add("main", name, "1.0", &[]);
    }
    indexes.spec("pypi = ['first']").imgbuild("lock app").succeeds();
    indexes.add("main", "first", "2.0", &[]);
    let project = indexes
        .spec("pypi = ['first', 'second']\nbuild = { pypi = ['tool'], run = 'tool > /built' }");
    assert_eq!(indexes.run("first; cat /built; ! command -v tool"), "1.0 main\n1.0 main\n");
    let changes = project.imgbuild("lock app --update first").succeeds();
    assert!(
        changes.starts_with("changed  pypi  first  1.0 -> 2.0\nremoved  pypi  old    1.0\n"),
        "{changes}"
    );
}

#[test]
fn requirements_files_bring_indexes_constraints_urls_and_hashes() {
    let indexes = Indexes::new();
    let hash = indexes.add("main", "hashed", "1.0", &["capped"]);
    for (index, name, version) in [
        ("main", "capped", "1.0"),
        ("main", "capped", "2.0"),
        ("extra", "gpu", "1.0+cu126"),
        ("forge", "direct", "3.0+cu12"),
    ] {
        indexes.add(index, name, version, &[]);
    }
    let url = &indexes.server.url;
    let requirements = format!("--extra-index-url {url}/extra\n-c pins.txt\ngpu==1.0+cu126\nwindows-only; sys_platform == 'win32'
        {url}/files/forge/direct-3.0%2Bcu12-py3-none-any.whl\nhashed==1.0 \\\n  --hash=sha256:{hash}\n");
    let project = &indexes.project;
    project.write("requirements.txt", &requirements).write("pins.txt", "capped<2");
    project
        .write("environment.yml", "dependencies:\n- python=3.11\n- pip:\n  - -r requirements.txt\n")
        .imgbuild("init app")
        .succeeds();
    assert_eq!(indexes.run("gpu; capped; direct"), "1.0+cu126 extra\n1.0 main\n3.0+cu12 forge\n");

    // An extra index competes with PyPI, and a main one comes before it.
    indexes.add("extra", "capped", "0.5", &[]);
    for (option, version) in [("--extra-index-url", "2.0"), ("--index-url", "0.5")] {
        project
            .write("requirements.txt", format!("{option} {url}/extra\ncapped"))
            .imgbuild("lock app --update capped")
            .succeeds();
        assert!(project.read("specs/app.lock").contains(&format!("capped-{version}-py3")));
    }

    for (line, message) in [
        (format!("hashed --hash=sha256:{}", sha256("other")), "has none of the hashes"),
        ("git+https://example.com/a/b.git@v2 --global-option=x".into(), "b.git@v2 --global"),
        ("numpy=1.26.4=py311h64a7726_0".into(), "a list of conda's packages"),
        ("# -i https://me:secret@example.com".into(), "holds a password or a token"),
        ("capped --hash=sha512:ab".into(), "only `--hash=sha256"),
        ("-e .".into(), "there is no Python package at `.`"),
        ("numpy @ file:///croot/numpy/work".into(), "pip list --format=freeze"),
        ("capped\nhashed=1.0".into(), "requirements.txt:2:1"),
        ("capped\nnowhere".into(), "requirements.txt:2:1"),
    ] {
        project.write("requirements.txt", line).imgbuild("lock app").fails(2, message);
    }
}

#[test]
fn a_build_script_can_build_an_sdist() {
    let project = Project::with_shared_store();
    let layer = "needs = ['python']\nsupplies = ['pypi:docopt==0.6.2']\nsources.docopt.pypi = 'docopt==0.6.2'
        build.run = 'pip install --no-build-isolation --no-deps ./docopt'";
    project.layer("docopt", layer);
    // num2words needs docopt, and has a wheel.
    let test = "[[test]]\nrun = 'pip check; num2words 42 | grep forty-two'";
    project
        .write(
            "specs/app.toml",
            format!("{PYTHON_SPEC}needs = ['docopt']\npypi = ['num2words']\n{test}"),
        )
        .make();
    assert!(project.cat("usr/share/imgbuild/sbom.spdx.json").contains("pkg:pypi/num2words@"));

    // With an empty store, addresses come from the index.
    let other_user = Project::empty();
    project.sh(&format!("cp -r specs layers {}", other_user.root.display())).succeeds();
    other_user.imgbuild("make app --locked").succeeds();
    assert_eq!(other_user.digest_of("out/app.sif"), project.digest_of("out/app.sif"));

    project.layer("docopt", &project.read("layers/docopt.toml").replace("0.6.2", "0.6.9"));
    project.imgbuild("lock app").fails(2, "the newest that it has are `0.6.2`");
}

#[test]
fn a_layer_without_a_python_is_told_what_to_add() {
    let project = Project::with_shared_store();
    project
        .write("specs/app.toml", "base = 'debian-13'\npypi = ['six']")
        .imgbuild("make app")
        .fails(2, "add `needs = [\"python\"]`");
    project.write("specs/app.toml", "base = 'debian-13'\ndeb = ['python3']\npypi = ['six']\n[[test]]\nrun = 'python3 -c \"import six\"'").make();

    // pip has added to that Python, so conda's may help a build, and may not hide it.
    let on_top = |keys: &str| {
        project
            .write("specs/top.toml", format!("base = 'oci:../out/app.oci'\n{keys}"))
            .imgbuild("lock top")
    };
    assert!(
        on_top("pypi = ['six']\nbuild = { conda = ['python=3.11'], run = 'true' }")
            .succeeds()
            .contains("0 wheels")
    );
    on_top("layers = ['python']").fails(2, "would bring a second");
}

#[test]
#[ignore = "it writes 20 GB; `tests/run -- --ignored` runs it"]
fn a_wheel_of_more_than_4_gib_is_installed() {
    let project = Project::with_shared_store();
    project.write("huge.py", "
import zipfile
with zipfile.ZipFile('wheels/huge-1.0-py3-none-any.whl', 'w') as wheel:
    with wheel.open('huge.bin', 'w', force_zip64=True) as member:
        for _ in range(4100): member.write(bytes(1 << 20))
    wheel.writestr('huge-1.0.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: huge\\nVersion: 1.0\\n')
    wheel.writestr('huge-1.0.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n')
    wheel.writestr('huge-1.0.dist-info/RECORD', '')");
    project.sh("mkdir wheels; python3 huge.py").succeeds();
    let repo = format!(
        "repos.local = {{ pypi = 'file://{}', flat = true, packages = ['huge'] }}",
        project.path("wheels").display()
    );
    let test = "[[test]]\nrun = 'test $(stat -c %s /opt/env/lib/python3.11/site-packages/huge.bin) = $((4100 << 20))'";
    project.write("specs/app.toml", format!("{PYTHON_SPEC}pypi = ['huge']\n{repo}\n{test}"));
    assert!(project.make().contains(&"spec: test 1".into()));
}

#[test]
fn more_wheels_than_connections_reach_a_store_that_has_never_had_uv() {
    let first = Project::with_shared_store();
    let second = Project::empty();
    let wheels: Vec<_> =
        "six idna zipp toml iniconfig pluggy colorama mdurl wrapt decorator".split(' ').collect();
    let spec = format!("{PYTHON_SPEC}pypi = {wheels:?}");
    first.write("specs/app.toml", &spec).imgbuild("lock app").succeeds();
    second.write("specs/app.toml", spec).write("specs/app.lock", first.read("specs/app.lock"));
    second.sh("timeout 600 imgbuild bundle app --locked").succeeds();
}
