use std::fmt::Write;

use super::*;

/// Layers by name. One called `base` is always there.
struct Layers<'a>(&'a [(&'a str, &'a str)]);

fn file(name: &str, text: &str) -> File {
    File::new(Location::Disk(name.into()), text.as_bytes()).unwrap()
}

impl Library for Layers<'_> {
    fn layer(&self, name: &str) -> Result<Option<File>> {
        let mut layers = self.0.iter().chain(&[("base", "")]);
        Ok(layers.find(|(known, _)| *known == name).map(|(name, text)| file(name, text)))
    }

    fn layer_names(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

pub fn variants(spec: &str, layers: &[(&str, &str)]) -> Vec<Variant> {
    let spec = Spec::parse("test", &file("spec", &format!("base = 'base'\n{spec}"))).unwrap();
    spec.variants(&[], &BTreeMap::new(), &Layers(layers)).unwrap()
}

fn image_env(spec: &str, layers: &[(&str, &str)]) -> Result<BTreeMap<String, String>, Diagnostic> {
    environment(&BTreeMap::new(), &variants(spec, layers)[0].shipped())
}

#[test]
fn a_target_s_keys_lie_over_its_vendor_s() {
    let layer = "env.X = 'all'\nwhen.'gfx90a:xnack-'.env.X = 'feature'\nwhen.rocm.env.X = 'vendor'\nwhen.MI250X.env.X = 'target'";
    let variants = variants(
        "layers = ['a']\ngpus = ['sm_80', 'gfx1100', 'gfx90a', 'gfx90a:xnack-']",
        &[("a", layer)],
    );
    let values = variants
        .iter()
        .map(|it| environment(&BTreeMap::new(), &it.shipped()).unwrap()["X"].clone());
    assert_eq!(Vec::from_iter(values), ["all", "vendor", "target", "feature"]);
}

#[test]
fn variables_come_from_the_spec_then_the_layer_then_its_needs() {
    let layers = [
        ("low", "vars = { a = 'low', b = 'low', c = 'low' }"),
        (
            "high",
            "needs = ['low']\nvars = { a = 'high', b = 'high' }\nenv.X = '{{a}} {{ b }} {{c}}'",
        ),
    ];
    let env = image_env("layers = ['high']\nvars.a = '{{b}}'", &layers).unwrap();
    assert_eq!(env["X"], "{{b}} high low");
}

#[test]
fn search_paths_gather_and_a_higher_layer_can_replace_them() {
    let layers = [("a", "env.P = ['/a']"), ("b", "env.P = ['/b1', '/b2']")];
    assert_eq!(image_env("layers = ['b', 'a']", &layers).unwrap()["P"], "/b1:/b2:/a");
    assert_eq!(image_env("layers = ['b', 'a']\nenv.P = '/only'", &layers).unwrap()["P"], "/only");
}

#[test]
fn siblings_must_agree_unless_a_layer_above_decides() {
    let layers = [("a", "env.X = '1'"), ("b", "env.X = '2'")];
    assert!(image_env("layers = ['a', 'b']", &layers).is_err());
    assert_eq!(image_env("layers = ['a', 'b']\nenv.X = '3'", &layers).unwrap()["X"], "3");
}

#[test]
fn a_new_entrypoint_drops_the_cmd_beneath_it() {
    let startup =
        variants("entrypoint = ['tool']", &[("base", "cmd = ['bash']")])[0].startup().unwrap();
    assert_eq!(
        (startup.entrypoint.unwrap(), startup.cmd.unwrap()),
        (vec!["tool".to_owned()], vec![])
    );
}

#[test]
fn layers_are_ordered_by_depth_and_name_and_tools_stay_out() {
    let layers =
        [("z", ""), ("tool", ""), ("a", "needs = ['z']\nbuild_needs = ['tool']\nbuild.run = ':'")];
    let variant = &variants("layers = ['a']", &layers)[0];
    let names = |layers: Vec<&Layer>| {
        layers.iter().fold(String::new(), |mut all, it| {
            write!(all, "{} ", it.name).unwrap();
            all
        })
    };
    assert_eq!(names(variant.layers.iter().collect()), "base tool z a spec ");
    assert_eq!(names(variant.shipped()), "base z a spec ");
}
