//! Alternative builds of a module or a program, of which only one is used at run time.

use crate::harness::Project;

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
