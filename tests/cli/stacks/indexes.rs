//! Indexes of wheels and sdists that a test fills.

use std::io::Write;
use std::sync::LazyLock;

use crate::harness::server::{Server, ranged, response};
use crate::harness::{Project, Run, sha256};

pub const PYTHON_SPEC: &str = "base = 'debian-13'\nlayers = ['python']\n";

/// The lock of [`PYTHON_SPEC`]. A test that starts from it need not resolve Debian and Python again.
pub static PYTHON_LOCK: LazyLock<String> = LazyLock::new(|| {
    let project = Project::with_shared_store();
    project.write("specs/app.toml", PYTHON_SPEC).imgbuild("lock app").succeeds();
    project.read("specs/app.lock")
});

/// A project whose `pypi` is the folder `main` of a server, and which can add other indexes there.
pub struct Indexes {
    pub project: Project,
    pub server: Server,
}

impl Indexes {
    pub fn new() -> Self {
        let project = Project::with_shared_store();
        let www = project.path("www");
        let server = Server::start(move |request, _| {
            let path = www.join(
                &*percent_encoding::percent_decode_str(&request.path[1..]).decode_utf8().unwrap(),
            );
            match std::fs::read(path.join("index.html")) {
                Ok(page) => response(200, &[("Content-Type", "text/html")], &page),
                Err(_) => std::fs::read(path)
                    .map_or_else(|_| response(404, &[], b""), |content| ranged(request, &content)),
            }
        });
        project.configure(&format!("mirrors.pypi = '{}/main'", server.url));
        project.write("specs/app.lock", &*PYTHON_LOCK);
        Self { project, server }
    }

    /// Adds a wheel with a command that prints its version and its index. Returns the wheel's hash.
    pub fn add(&self, index: &str, name: &str, version: &str, requires: &[&str]) -> String {
        let module = format!("def main(): print('{version} {index}')");
        self.add_with(
            index,
            name,
            version,
            "py3-none-any",
            requires,
            &[(&format!("{name}.py"), &module)],
        )
    }

    /// Adds a wheel with these tags and files, and returns its hash.
    pub fn add_with(
        &self,
        index: &str,
        name: &str,
        version: &str,
        tags: &str,
        requires: &[&str],
        files: &[(&str, &str)],
    ) -> String {
        let project = name;
        let name = name.replace('-', "_");
        let record: String = files
            .iter()
            .flat_map(|(path, text)| [path.to_string(), format!(",sha256={},1\n", sha256(text))])
            .collect();
        let info = format!("{name}-{version}.dist-info");
        let requires: String = requires
            .iter()
            .flat_map(|requirement| ["Requires-Dist: ", requirement, "\n"])
            .collect();
        let mut wheel = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
        let metadata = [
            (
                format!("{info}/METADATA"),
                format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"),
            ),
            (
                format!("{info}/WHEEL"),
                format!("Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tags}\n"),
            ),
            (
                format!("{info}/entry_points.txt"),
                format!("[console_scripts]\n{name} = {name}:main\n"),
            ),
            (format!("{info}/RECORD"), record),
        ];
        let metadata = metadata.iter().map(|(path, text)| (path.as_str(), text.as_str()));
        for (path, text) in metadata.chain(files.iter().copied()) {
            // The entries are ZIP64, as in a wheel of more than 4 GiB.
            wheel
                .start_file(path, zip::write::SimpleFileOptions::default().large_file(true))
                .unwrap();
            wheel.write_all(text.as_bytes()).unwrap();
        }
        self.list(
            index,
            project,
            &format!("{name}-{version}-{tags}.whl"),
            &wheel.finish().unwrap().into_inner(),
        )
    }

    /// Adds an sdist to `main`, whose requirements only its `setup.py` knows. The code `start` runs before `setup`.
    pub fn add_sdist(&self, name: &str, version: &str, requires: &[&str], start: &str) {
        let top = format!("{name}-{version}");
        let setup = format!(
            "{start}\nfrom setuptools import setup\nsetup(name='{name}', version='{version}', py_modules=['{name}'], \
             install_requires={requires:?}, entry_points={{'console_scripts': ['{name} = {name}:main']}})"
        );
        self.project.write(&format!("stage/{top}/setup.py"), setup);
        self.project.write(
            &format!("stage/{top}/{name}.py"),
            format!("def main(): print('{version} source')"),
        );
        self.project.write(
            &format!("stage/{top}/PKG-INFO"),
            format!("Metadata-Version: 1.0\nName: {name}\nVersion: {version}\n"),
        );
        let archive =
            self.project.sh(&format!("tar -C stage -cz {top}; rm -r stage")).output().unwrap();
        self.list("main", name, &format!("{top}.tar.gz"), &archive.stdout);
    }

    /// Lists a file on the page of the package `name`, and returns its hash.
    pub fn list(&self, index: &str, name: &str, file: &str, bytes: &[u8]) -> String {
        self.project.write(&format!("www/files/{index}/{file}"), bytes);
        let page = format!("www/{index}/{name}/index.html");
        let escaped = file.replace('+', "%2B");
        let links = std::fs::read_to_string(self.project.path(&page)).unwrap_or_default();
        self.project.write(
            &page,
            format!(
                "{links}<a href=\"../../files/{index}/{escaped}#sha256={}\">{file}</a>\n",
                sha256(bytes)
            ),
        );
        sha256(bytes)
    }

    /// Writes the spec `app`, with `SERVER` replaced by the server's URL.
    pub fn spec(&self, keys: &str) -> &Project {
        self.project.write(
            "specs/app.toml",
            format!("{PYTHON_SPEC}{}", keys.replace("SERVER", &self.server.url)),
        )
    }

    /// Runs `script` in the image of `app`, and returns what it prints.
    pub fn run(&self, script: &str) -> String {
        self.project.imgbuild(&format!("shell app -- sh -ec '{script}'")).succeeds()
    }
}
