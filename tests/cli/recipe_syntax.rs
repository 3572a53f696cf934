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
