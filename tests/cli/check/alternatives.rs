//! Builds of one thing that lie side by side, of which one is picked as it starts.

use crate::harness::{Project, Run};

#[test]
fn a_package_needs_only_one_of_the_modules_that_it_picks_from() {
    let script = "at=opt/env/lib/python3.11/site-packages
        lib opt/env/lib/libhere.so ''; lib ../libgone.so ''
        module() { lib $at/$1 'int PyInit_x() {}' $2; }
        module one/x.a.abi3.so opt/env/lib/libhere.so; module one/x.b.abi3.so ../libgone.so
        module one/y.b.abi3.so ../libgone.so
        module none/x.a.abi3.so ../libgone.so; module none/x.b.abi3.so ../libgone.so
        module plain/x.cpython-311.so ../libgone.so; module plain/x.cpython-312.so";
    let finding = |level, path| {
        format!("{level} missing-library /opt/env/lib/python3.11/site-packages/{path}")
    };
    assert_eq!(
        Project::new().with_root("", script).findings("app"),
        [
            finding("error", "none/x.a.abi3.so"),
            finding("error", "none/x.b.abi3.so"),
            finding("error", "one/y.b.abi3.so"),
            finding("error", "plain/x.cpython-311.so"),
            finding("note", "one/x.b.abi3.so"),
        ]
    );
}

#[test]
fn a_program_with_a_build_for_each_python_needs_none_of_them() {
    let script = "for version in 3.9 3.10; do
            lib ../libpython$version.so.1.0 ''
            for name in cuda-gdb-python$version-tui server${version/./} python$version; do
                program usr/bin/$name 'int main() {}' ../libpython$version.so.1.0
            done
        done
        program usr/bin/only-3.9 'int main() {}' ../libpython3.9.so.1.0";
    let project = Project::new().with_root("", script);
    assert_eq!(
        project.findings("app"),
        [
            "error missing-library /usr/bin/only-3.9",
            "error missing-library /usr/bin/python3.10",
            "error missing-library /usr/bin/python3.9",
            "note missing-library /usr/bin/cuda-gdb-python3.10-tui",
            "note missing-library /usr/bin/cuda-gdb-python3.9-tui",
            "note missing-library /usr/bin/server310",
            "note missing-library /usr/bin/server39",
        ]
    );
}

#[test]
fn pypi_s_mpi4py_passes_just_where_it_can_be_imported() {
    let project = Project::sharing();
    let make = |keys: &str| {
        let spec = "base = 'debian-13'\nlayers = ['python']\npypi = ['mpi4py==4.1.2']";
        project.write("specs/app.toml", format!("{spec}\n{keys}"));
        project.imgbuild("make app --format oci --no-test")
    };
    let code = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI";
    let import = || project.imgbuild(&format!("shell app -- python -c '{code}'"));
    make("without = ['mpi4py']").fails(1, "needs `libmpi.so.12`");
    import().fails(1, "cannot load MPI library");

    make("conda = ['mpich']").succeeds();
    import().succeeds();
    let mut findings = project.findings("app");
    findings.retain(|finding| finding.contains("/mpi4py/"));
    let [finding] = &findings[..] else { panic!("{findings:?}") };
    assert!(finding.starts_with("note ") && finding.contains("MPI.openmpi"), "{finding}");
}
