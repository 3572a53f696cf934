"""Fills a folder with all that needs the network: W's packages, the peers' base, and BuildKit."""

import os
import shutil
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

COPIES = 9
DAEMONS = ["dockerd", "containerd", "containerd-shim-runc-v2", "docker-proxy", "docker-init"]


def enter(folder: Path) -> None:
    os.chdir(folder)
    os.environ.update(IMGBUILD_STORE=f"{folder}/store", IMGBUILD_SCRATCH=f"{folder}/scratch")


def shell(script: str) -> None:
    subprocess.run(["bash", "-ec", script], check=True, stdout=sys.stderr)


def link(file: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    if not place.exists():
        place.hardlink_to(file)


def share_packages() -> None:
    """Writes `downloads`, a store with nothing built, and `packages` for the peers."""
    lock = tomllib.loads(Path("specs/w.lock").read_text())
    for kind in ("deb", "conda"):
        for package in chain(*lock[kind][0]["installs"].values()):
            blob = Path("v1/blobs", package["digest"].removeprefix("sha256:"))
            link("store" / blob, "downloads" / blob)
            name = package["path"] if kind == "conda" else f"{package['name']}.deb"
            link("store" / blob, Path("packages", kind, name))
    conda = (
        f"file:///mnt/{it.relative_to('packages')}" for it in Path("packages").glob("conda/*/*")
    )
    Path("packages/conda.txt").write_text("\n".join(["@EXPLICIT", *sorted(conda)]))
    shutil.copy("install.sh", "packages")


def unpack_tools() -> None:
    shell("""imgbuild make tools --no-test --no-check --format oci
        umoci raw unpack --image out/tools.oci:latest tools""")
    for name in [*DAEMONS, "docker"]:
        for file in Path("tools").glob(f"*/**/*bin/{name}"):
            link(file.resolve(), Path("bin", name))
    link(Path("tools/opt/env/bin/docker-buildx"), Path("cli-plugins/docker-buildx"))
    link(Path("tools/opt/env/bin/micromamba"), Path("packages/micromamba"))


def write_tenfold() -> None:
    """Each copy is hashed and compressed anew, and compiles what W compiles."""
    # The bytecode that W's packages did not bring names its place in the image.
    compiled = "grep -rlZF --include=*.pyc /opt/env/lib/"
    names = [f"copy-{number}" for number in range(COPIES)]
    for name in names:
        script = (
            f"mkdir /{name}; cp -a /etc /opt /usr /var /{name}; {compiled} /{name} | xargs -0 rm"
        )
        layer = f"needs = ['gcc', 'pytorch-cpu']\nbuild.run = '{script}'"
        Path(f"layers/{name}.toml").write_text(layer)
    waiver = "check = 'missing-library', path = '/copy-*/**/libtk*', reason = 'As in W'"
    spec = f"extends = 'w'\nlayers = {names}\nwaive = [{{ {waiver} }}]"
    Path("specs/tenfold.toml").write_text(spec)
    shell("imgbuild lock tenfold")


if __name__ == "__main__":
    shutil.copytree(Path(__file__).with_name("project"), sys.argv[1], dirs_exist_ok=True)
    enter(Path(sys.argv[1]))
    shell("imgbuild make debian-13; mv out/debian-13.oci base.oci; imgbuild make w --no-test")
    share_packages()
    unpack_tools()
    write_tenfold()
