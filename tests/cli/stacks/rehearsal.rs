//! A rehearsal of imgbuild's part in the stacks for AMD's GPUs. It is not a build of those stacks.
//!
//! The catalogue's own recipes run, through `[mirrors]`, on stand-ins that `tests/stand_ins` serves from
//! loopback. Only the base's packages, make, Python and MPICH are real. It shows that the sources are
//! chosen, fetched and stacked as meant, and not that upstream's code compiles.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::harness::peers::{APPTAINERS, apptainer};
use crate::harness::server::{Request, Server, ranged, response};
use crate::harness::{Project, Run};

/// Every address in the two specs starts with one of these.
const SOURCES: [(&str, &str); 5] = [
    ("https://archive.ubuntu.com", "ubuntu"),
    ("https://download.pytorch.org", "pytorch"),
    ("https://github.com", "git"),
    ("https://repo.radeon.com", "amd"),
    ("pypi", "pypi"),
];

fn mirror_at(project: &Project, address: impl Fn(&str) -> String) {
    let mirrors = SOURCES.map(|(real, folder)| format!("'{real}' = '{}'\n", address(folder)));
    project.configure(&format!("[mirrors]\n{}", mirrors.concat()));
}

/// Serves `root` as a web server with folder indexes would, and its `git` through git's own protocol.
fn serve(root: PathBuf) -> Server {
    Server::start(move |request, _| {
        if request.path.starts_with("/git/") {
            return serve_git(&root, request);
        }
        let path = percent_encoding::percent_decode_str(&request.path[1..]).decode_utf8().unwrap();
        match (
            std::fs::read(root.join(&*path)),
            std::fs::read(root.join(&*path).join("index.html")),
        ) {
            (Ok(file), _) => ranged(request, &file),
            (_, Ok(page)) => response(200, &[("Content-Type", "text/html")], &page),
            _ => response(404, &[], b""),
        }
    })
}

fn serve_git(root: &std::path::Path, request: &Request) -> Vec<u8> {
    let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
    let header = |name| request.header(name).unwrap_or_default();
    let mut git = Command::new("git")
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", root)
        .envs([("GIT_HTTP_EXPORT_ALL", "1"), ("PATH_INFO", path), ("QUERY_STRING", query)])
        .envs([("REQUEST_METHOD", &*request.method), ("CONTENT_TYPE", header("content-type"))])
        .env("GIT_PROTOCOL", header("git-protocol"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    git.stdin.take().unwrap().write_all(&request.body).unwrap();
    [b"HTTP/1.1 200 -\r\nConnection: close\r\n", &git.wait_with_output().unwrap().stdout[..]]
        .concat()
}

#[test]
fn frontier_and_radeon_on_stand_ins() {
    let project = Project::with_shared_store();
    project.write("specs/real.toml", "base = 'debian-13'\ndeb = ['libstdc++6', 'make']");
    project.imgbuild("bundle real").succeeds();
    let stand_ins = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand_ins");
    let pins = project.sh(&format!("python3 -B '{stand_ins}' real.bundle www")).succeeds();
    let server = serve(project.path("www"));
    mirror_at(&project, |folder| format!("{}/{folder}", server.url));

    // No stand-in has upstream's commit ids or signing keys, and so the recipes refuse them all.
    project.imgbuild("make frontier-rocm631").fails(2, "has no revision");
    let make = |name: &str, pins: Vec<&str>| {
        let spec = format!("extends = '{name}'\n[vars]\n{}", pins.join("\n"));
        project.write(&format!("specs/{name}.toml"), spec);
        project.imgbuild(&format!("make {name}"))
    };
    let (keys, commits): (Vec<_>, Vec<_>) = pins.lines().partition(|pin| pin.contains("_key"));
    make("frontier-rocm631", commits).fails(1, "apt cannot read the repositories");
    make("frontier-rocm631", pins.lines().collect()).succeeds();
    make("radeon-rocm631", keys).succeeds();

    let in_image = |image: &str, script: &str| {
        let sif = project.path(&format!("out/{image}.sif"));
        apptainer(APPTAINERS[0], &["exec"], &sif).args(["bash", "-ec", script]).succeeds()
    };
    let report = "cd /opt/env/lib/python3.??/site-packages
        rocminfo; pip list --format freeze | grep -E '^(apex|deepspeed|flash|torch)'
        ls -1 torch/lib/rocblas /opt/rocm/lib/rocblas; cat deepspeed/built flash_attn/built
        update-alternatives --query rocm | grep Priority; echo $(command -v autoreconf git make)";
    let frontier = format!("{report}; cat apex/built; readlink /usr/local/lib/libnccl-net.so");
    insta::assert_snapshot!("frontier", in_image("frontier-rocm631-gfx90a", &frontier));
    insta::assert_snapshot!("radeon", in_image("radeon-rocm631-gfx1100", report));
    let sif = project.path("out/frontier-rocm631-gfx90a.sif");
    assert!(apptainer(APPTAINERS[0], &["test"], &sif).succeeds().contains("ok: megatron-x-moe"));
    assert!(!project.read("specs/frontier-rocm631.lock").contains(server.address()));
}

#[test]
fn with_its_sources_out_of_reach_frontier_names_them_all_and_builds_nothing() {
    let project = Project::empty();
    let unreachable = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    mirror_at(&project, |folder| format!("http://{unreachable}/{folder}"));
    for options in ["", "--without flash-attention"] {
        let output =
            project.imgbuild(&format!("make frontier-rocm631 {options}")).fails(1, "NO ANSWER");
        let needed = "apex, deepspeed, megatron, plugin, pypi, pytorch, rocm, rocm's key, ubuntu";
        let expected = [needed, "conda-forge", "https_proxy", "[mirrors]", "imgbuild bundle"];
        assert!(
            expected.iter().all(|phrase| output.contains(phrase)) && !output.contains("start "),
            "{output}"
        );
    }
}
