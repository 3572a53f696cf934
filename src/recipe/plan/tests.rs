use super::*;
use crate::recipe::lock::{Package, Resolution};
use crate::recipe::spec::tests::variants;

/// Each step as `label < what it sees`. Every layer with debs installs one package of its own.
fn outline(spec: &str, layers: &[(&str, &str)]) -> String {
    let package = |name: &str| Package {
        name: name.into(),
        version: "1".into(),
        repo: "debian".into(),
        path: name.into(),
        size: 1,
        digest: Digest::of(name),
    };
    let mut plan = Plan::default();
    for variant in variants(spec, layers) {
        let mut debs = Resolution::default();
        for layer in &variant.layers {
            let packages =
                |asks: &[crate::recipe::spec::Text]| asks.iter().map(|ask| package(ask)).collect();
            debs.installs.insert(layer.name.clone(), packages(&layer.deb.image));
            debs.build_installs.insert(layer.name.clone(), packages(&layer.deb.build));
        }
        let lock = &Lock { deb: [debs].into(), ..Lock::default() };
        plan.add_variant(
            &VariantInputs { variant: &variant, lock, base: None, record: Digest::of("") },
            true,
        )
        .unwrap();
    }
    let line = |(id, step): (StepId, &Step)| format!("{id} {} < {:?}", plan.label(id), step.sees);
    plan.steps.iter().enumerate().map(line).collect::<Vec<_>>().join("\n")
}

#[test]
fn a_script_sees_a_deb_chain_of_just_its_needs() {
    let layers = [
        ("base", "deb = ['dpkg']"),
        ("a", "deb = ['a']"),
        ("b", "deb = ['b']\nbuild = { deb = ['gcc'], run = 'make' }"),
    ];
    insta::assert_snapshot!(outline("layers = ['a', 'b']", &layers));
}

#[test]
fn only_steps_that_are_told_the_target_are_repeated() {
    let layers = [
        ("shared", "build.run = 'a'"),
        ("kernels", "needs = ['shared']\nbuild = { per_gpu = true, run = 'b' }"),
    ];
    insta::assert_snapshot!(outline("layers = ['kernels']\ngpus = ['gfx90a', 'sm_80']", &layers));
}

#[test]
fn a_base_s_script_lies_beneath_the_other_debs() {
    let layers = [("base", "deb = ['dpkg']\nbuild.run = 'tidy'"), ("a", "deb = ['a']")];
    insta::assert_snapshot!(outline("layers = ['a']", &layers));
}
