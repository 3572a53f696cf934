//! Tests of how specs and layers are evaluated, and an in-memory finder for other tests.

use std::collections::BTreeMap;

use super::*;

/// Finds files in memory, by name. An empty layer called `base` is always there.
struct Layers<'a>(&'a [(&'a str, &'a str)]);

fn file(name: &str, text: &str) -> File {
    File::new(Location::Disk(name.into()), text.as_bytes()).unwrap()
}

impl RecipeFinder for Layers<'_> {
    fn layer(&self, name: &str) -> Result<Option<File>> {
        let mut layers = self.0.iter().chain(&[("base", "")]);
        Ok(layers.find(|(known, _)| *known == name).map(|(name, text)| file(name, text)))
    }

    fn layer_names(&self) -> Result<Vec<String>> {
        Ok(self.0.iter().map(|(name, _)| (*name).into()).collect())
    }

    fn parent(&self, extends: &Text) -> Result<File> {
        Ok(self.layer(extends)?.unwrap())
    }

    fn site(&self, site: &Text) -> Result<Site> {
        Ok(Site::parse(site, &self.parent(site)?)?)
    }

    fn file(&self, location: &Location) -> Result<Option<File>> {
        self.layer(&self.relative(location).unwrap().to_string_lossy())
    }

    fn has_file(&self, location: &Location) -> bool {
        self.file(location).unwrap().is_some()
    }

    fn list(&self, folder: &Location) -> Result<Vec<String>> {
        let folder = self.relative(folder).unwrap();
        let inside = self.0.iter().filter_map(|(path, _)| {
            std::path::Path::new(path).parent()?.strip_prefix(&folder).ok()
        });
        Ok(inside.map(|name| name.display().to_string()).collect())
    }

    fn root(&self) -> Location {
        Location::Disk(".".into())
    }

    fn relative(&self, location: &Location) -> Option<std::path::PathBuf> {
        pathdiff::diff_paths(location.absolute().ok()?, self.root().absolute().ok()?)
    }
}

pub fn variants(spec: &str, layers: &[(&str, &str)]) -> Vec<Variant> {
    try_variants(spec, layers).unwrap()
}

pub fn try_variants(spec: &str, layers: &[(&str, &str)]) -> Result<Vec<Variant>> {
    let finder = &Layers(layers);
    Spec::parse("test", &file("spec", &format!("base = 'base'\n{spec}")), finder)?
        .variants(&Selection::default(), finder)
}

fn image_env(spec: &str, layers: &[(&str, &str)]) -> Result<BTreeMap<String, String>, Diagnostic> {
    environment(&BTreeMap::new(), &variants(spec, layers)[0].shipped())
}

#[test]
fn target_keys_override_vendor_keys() {
    let layer = "env.X = 'all'\nwhen.'gfx90a:xnack-'.env.X = 'feature'\nwhen.rocm.env.X = 'vendor'\nwhen.MI250X.env.X = 'target'";
    let variants = variants(
        "layers = ['a']\ngpus = ['sm_80', 'gfx1100', 'gfx90a', 'gfx90a:xnack-']",
        &[("a", layer)],
    );
    let values: Vec<_> = variants
        .iter()
        .map(|variant| environment(&BTreeMap::new(), &variant.shipped()).unwrap()["X"].clone())
        .collect();
    assert_eq!(values, ["all", "vendor", "target", "feature"]);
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
    assert_eq!(names(&variant.layers), "base tool z a spec");
    assert_eq!(names(variant.shipped()), "base z a spec");
}

fn names<'a>(layers: impl IntoIterator<Item = &'a Layer>) -> String {
    let names: Vec<_> = layers.into_iter().map(|layer| layer.name.as_str()).collect();
    names.join(" ")
}

/// The shipped layers of each variant, or the error's message.
fn shipped(spec: &str, layers: &[(&str, &str)]) -> String {
    match try_variants(spec, layers) {
        Ok(variants) => {
            let lists: Vec<_> = variants.iter().map(|variant| names(variant.shipped())).collect();
            lists.join("; ")
        }
        Err(error) => error.to_string(),
    }
}

#[test]
fn a_name_means_the_chosen_provider_then_the_layer_of_that_name_then_the_only_provider() {
    let layers = [
        ("app", "needs = ['mpi', 'compiler']"),
        ("mpi", ""),
        ("my-mpi", "provides = ['mpi']"),
        ("tuned-mpi", "provides = ['mpi']\nneeds = ['mpi']"),
        ("nvcc", "when.cuda.provides = ['compiler']"),
        ("hipcc", "when.rocm.provides = ['compiler']"),
        ("clang", "when.gfx942.provides = ['compiler']"),
    ];
    for (spec, expected) in [
        (
            "layers = ['app']\ngpus = ['sm_80', 'gfx90a']",
            "base mpi nvcc app spec; base hipcc mpi app spec",
        ),
        ("layers = ['app', 'my-mpi']\ngpus = ['sm_80']", "base my-mpi nvcc app spec"),
        ("layers = ['app', 'tuned-mpi']\ngpus = ['sm_80']", "base mpi nvcc tuned-mpi app spec"),
        ("layers = ['app']\ngpus = ['gfx942']", "`hipcc`, `clang` all provide `compiler`"),
        ("layers = ['app']\ngpus = ['gfx942']\nbuild_needs = ['clang']", "base clang mpi app spec"),
    ] {
        assert_eq!(shipped(spec, &layers), expected);
    }
}

#[test]
fn a_spec_extends_another_and_leaves_layers_out() {
    let layers = [
        ("parent", "layers = ['a', 'b']"),
        ("loop", "extends = 'loop'"),
        ("a", "needs = ['low']"),
        ("b", ""),
        ("c", ""),
        ("low", ""),
    ];
    for (spec, expected) in [
        ("extends = 'parent'\nlayers = ['c']\nwithout = ['a']", "base b c spec"),
        ("extends = 'parent'\nwithout = ['low']", "`low` cannot be left out, because `a` needs it"),
        ("extends = 'parent'\nwithout = ['c']", "unknown layer of this spec `c`"),
        ("extends = 'parent'\noverride.c.deb = ['x']", "unknown layer of this spec `c`"),
        ("extends = 'parent'\noverride.b.needs = ['c']", "base c low a b spec"),
        ("extends = 'loop'", "these specs extend each other"),
    ] {
        assert_eq!(shipped(spec, &layers), expected);
    }
}

#[test]
fn plain_keys_override_the_conditional_keys_of_a_parent() {
    let spec = "extends = 'parent'\ngpus = ['gfx90a']\nenv.X = 'child'";
    assert_eq!(image_env(spec, &[("parent", "when.rocm.env.X = 'parent'")]).unwrap()["X"], "child");
}

#[test]
fn a_fork_replaces_the_address_of_a_source_and_keeps_its_patches() {
    let layer = "sources.s = { pypi = 'a==1', patches = ['theirs'] }\nbuild.run = 'make'";
    let spec = "layers = ['a']\noverride.a.sources.s = { git = '../fork', rev = 'fix', patches = ['mine'] }";
    let variant = &variants(spec, &[("a", layer)])[0];
    let described = variant.layers[1].sources().map(|(name, source)| match &source.value {
        SourceAddress::Path { path, .. } => format!("{name}: {path}"),
        other => other.request().unwrap(),
    });
    assert_eq!(
        described.collect::<Vec<_>>(),
        ["git:../fork fix", "s patch 001: theirs", "s patch 002: mine"]
    );
}

#[test]
fn a_file_may_be_utf_16_with_a_byte_order_mark_but_not_latin_1() {
    let read = |bytes: &[u8]| File::new(Location::Disk("r.txt".into()), bytes);
    let utf_16: Vec<_> = "\u{feff}six\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(&utf_16).unwrap().text(), "six\n");
    assert!(read(b"# caf\xe9\n").is_err());
}

#[test]
fn requirements_and_environments_are_read_as_people_write_them() {
    let files = [
        ("requirements.txt", "\u{feff}# tools\r\n--extra-index-url https://wheels.example.com/cu126\r\n-f https://x.example.com/a.html\r\n\r\n--pre\r\n  NumPy >= 1.26  # why\r\nsix==1.16 \\\r\n    --hash=sha256:ab\r\n-rmore.txt\r\n--prefer-binary".into()),
        ("more.txt", "-c pins.txt\nuvloop; sys_platform != 'win32'\nfa @ https://example.com/fa-1-py3-none-any.whl#sha256=ab".into()),
        ("pins.txt", "numpy<2\n".into()),
        ("environment.yml", "name: x\nchannels: [conda-forge]\ndependencies:\n  - python=3.11 # pinned\n  - pip:\n    - -r pins.txt\n    - rich\nvariables:\n  THREADS: 4\nprefix: /home/me/x".into()),
    ];
    let files = files.each_ref().map(|(name, text): &(_, String)| (*name, text.as_str()));
    let variant =
        &variants("requirements = 'requirements.txt'\nenvironment = 'environment.yml'", &files)[0];
    let layer = &variant.layers[1];
    let packages =
        layer.pypi.image.iter().chain(&layer.conda.image).map(|entry| entry.value.clone());
    let indexes = layer
        .indexes
        .iter()
        .map(|(name, index)| format!("{name} {} {}", index.value.address, index.value.is_flat));
    let lines: Vec<_> = packages.chain(indexes).collect();
    insta::assert_snapshot!(lines.join("\n"));
    assert_eq!(environment(&BTreeMap::new(), &variant.shipped()).unwrap()["THREADS"], "4");
}
