//! Completions, man pages and schemas, in the programs that read them.

use crate::harness::{Project, Run};

#[test]
fn bash_completes_commands_and_flags() {
    let complete = |words: &str| {
        let script = format!(
            r#"source <(imgbuild completions bash); COMP_WORDS=(imgbuild {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _imgbuild imgbuild "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        );
        Project::empty().sh(&script).succeeds()
    };
    assert_eq!([complete("ver"), complete("cache gc --max")], ["verify\n", "--max-size\n"]);
}

#[test]
fn man_shows_each_command_and_the_reference_has_it_too() {
    let project = Project::empty();
    project.imgbuild("man pages/man1").succeeds();
    assert!(
        project.sh("MANPATH=$PWD/pages man imgbuild-cache-gc").succeeds().contains("--older-than")
    );
    let help = project.imgbuild("--help").succeeds();
    let commands =
        help.split("\n\n").find(|section| section.starts_with("Commands:")).unwrap().lines();
    let names = commands
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name));
    for name in names {
        assert!(project.path(&format!("pages/man1/imgbuild-{name}.1")).exists());
        assert!(include_str!("../../docs/commands.md").contains(&format!("| `{name}")), "{name}");
    }
}

#[test]
fn the_schemas_take_the_catalogue_and_refuse_mistakes() {
    let project = Project::empty();
    for (kind, folder, mistake) in [
        ("spec", "specs", "layers = 'one'"),
        ("layer", "layers", "gpus = ['sm_80']"),
        ("site", "specs/sites", "mpi.library = []"),
    ] {
        let check = format!(
            "imgbuild schema {kind} > schema.json; check-jsonschema --schemafile schema.json"
        );
        project.sh(&format!("{check} '{}'/{folder}/*.toml", env!("CARGO_MANIFEST_DIR"))).succeeds();
        let refused =
            project.write("wrong.toml", mistake).sh(&format!("{check} wrong.toml")).outcome();
        assert!(refused.stdout.contains("validation errors"), "{kind}: {}", refused.stdout);
    }
}
