//! Recipes as editors save them and as people type them.

use crate::harness::{Project, Run};

const LAYER: &str = "env.A = 'b'\n[build]\nper_gpu = true\nrun = '''\necho $GPU_TARGET > /target\necho $VENDOR >> /target\n'''\n[when.gfx90a]\nbuild.env.VENDOR = 'AMD'\n";
const SPEC: &str = "base = 'oci:../base'\nlayers = ['a']\ngpus = ['gfx90a', 'sm_80']\n";

#[test]
fn boms_and_line_ends_change_no_byte_and_other_spellings_change_only_the_carried_recipes() {
    let project = Project::new();
    let save = |edit: &dyn Fn(&str) -> String| {
        project.write("specs/app.toml", edit(SPEC)).layer("a", &edit(LAYER));
    };
    save(&str::to_owned);
    let clean = project.imgbuild("make app").succeeds();
    save(&|text| format!("\u{feff}{}", text.replace('\n', "\r\n")));
    assert_eq!(project.imgbuild("make app").succeeds(), clean);

    for (amd, nvidia) in [("GFX90A", "sm80"), ("MI250X", "A100"), ("gfx90a", "8.0")] {
        save(&|text| text.replace(" = ", "\t=  ").replace("gfx90a", amd).replace("sm_80", nvidia));
        assert!(project.make().iter().all(|step| step.starts_with("finish")), "{amd}");
        save(&str::to_owned);
        assert_eq!(project.imgbuild(&format!("make app --gpu {amd},{nvidia}")).succeeds(), clean);
    }
    save(&|text| text.replace("'sm_80'", "8.0"));
    project.imgbuild("make app").fails(2, "put the value in quotes");
}

#[test]
fn four_braces_stand_for_two() {
    let project = Project::new();
    project.spec("env.FORMAT = '{{.Name}}'").imgbuild("make app").fails(2, "write `{{{{`");
    project.spec("vars.a = 'b'\nenv.FORMAT = '{{{{.Name}} {{a}}'\nbuild.run = 'echo \"$FORMAT {{c}}\" > /seen'").make();
    assert_eq!(project.cat("seen"), "{{.Name}} b {{c}}\n");
}

#[test]
fn a_huge_spec_and_a_nul_are_refused() {
    let project = Project::new();
    for keys in ["vars.a = \"\\u0000\"\nbuild.run = 'true'", "build.run = \"\\u0000\""] {
        project.spec(keys).imgbuild("make app").fails(2, "cannot hold a NUL");
    }
    project
        .sh("truncate -s 3G specs/app.toml; ulimit -d 1500000; imgbuild make app")
        .fails(2, "is larger than 64 MiB");
}

#[test]
fn a_layer_with_no_script_for_the_target_is_named() {
    let project = Project::new();
    project.spec("layers = ['kernels']\ngpus = ['gfx90a', 'sm_80']");
    let warnings =
        |layer: &str| project.layer("kernels", layer).imgbuild("lock app --quiet").outcome().stderr;
    let layer = "when.rocm.build.run = 'true'";
    let warning = warnings(layer);
    assert!(
        warning.contains("`kernels` has a script only for `rocm`, and so builds nothing for sm_80"),
        "{warning}"
    );
    assert_eq!(warning.lines().count(), 1);
    assert_eq!(warnings(&format!("{layer}\n[when.cuda]")), "");
}

#[test]
fn a_layer_that_cannot_be_read_is_not_passed_over_in_silence() {
    let project = Project::new();
    project
        .layer("mine", "provides = ['cc']\nbiuld.run = 'true'")
        .layer("other", "provides = ['cc']");
    let outcome = project.spec("needs = ['cc']").imgbuild("lock app").outcome();
    assert!(
        outcome.stderr.contains("warning: `layers/mine.toml` cannot be read"),
        "{}",
        outcome.stderr
    );
}
