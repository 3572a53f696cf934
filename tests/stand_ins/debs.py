"""Ubuntu's archive and AMD's, each signed with a key of its own."""

import hashlib
import tarfile
import tempfile
from email.utils import formatdate
from pathlib import Path

from files import Files, run, script, write

ROCM = "opt/rocm-6.3.1"
UBUNTU_EMPTY = """autoconf-archive automake g++ gcc git libc6-dev libfabric1 libfabric-dev
    libhwloc15 libhwloc-dev libtool"""
UBUNTU: dict[str, Files] = {
    "autoconf": {
        "usr/bin/autoreconf": script("test -s .release_version; cp configure.ac configure")
    },
    "libfabric-bin": {"usr/bin/fi_info": script("echo tcp:")},
    # These have higher versions than AMD's, and must lose.
    "hipcc": {"usr/bin/hipcc": script("exit 1")},
    "rocminfo": {"usr/bin/rocminfo": script("echo rocminfo of Ubuntu")},
}
AMD_EMPTY = """half hip-dev hip-runtime-amd hipblas-dev hipblaslt-dev hipcub-dev hipfft hiprand-dev
    hipsolver-dev hipsparse-dev miopen-hip-dev rccl-dev rocm-device-libs rocm-llvm
    rocm-opencl-runtime rocm-smi-lib rocrand-dev rocthrust-dev roctracer"""
AMD: dict[str, Files] = {
    "hipcc": {f"{ROCM}/bin/hipcc": script('echo "amdhsa--${1#*=}" > kernel.o')},
    "migraphx": {f"{ROCM}/lib/migraphx.py": "parse_onnx = None"},
    "rocblas-dev": {f"{ROCM}/lib/rocblas/Kernels_{gpu}.dat": gpu for gpu in ["gfx90a", "gfx1100"]},
    "rocm-core": {
        f"{ROCM}/.info/version": "6.3.1-48",
        "DEBIAN/postinst": script(
            f"update-alternatives --install /opt/rocm rocm /{ROCM} $(($(date -u +%s) / 60))"
        ),
    },
    "rocminfo": {f"{ROCM}/bin/rocminfo": script("echo rocminfo of AMD")},
}


def fields(**values: object) -> str:
    return "".join(f"{name}: {value}\n" for name, value in values.items())


def add_packages(repo: Path, version: str, packages: dict[str, Files], empty: str) -> None:
    (repo / "pool").mkdir(parents=True)
    rest = fields(Version=version, Architecture="amd64", Maintainer="none", Description="stand-in")
    for name in [*packages, *empty.split()]:
        files = packages.get(name, {})
        with tempfile.TemporaryDirectory() as folder:
            control = fields(Package=name) + rest
            stage = write(Path(folder) / name, {"DEBIAN/control": control, **files})
            (stage / "DEBIAN").chmod(0o755)
            run("dpkg-deb", "--root-owner-group", "-Zgzip", "--build", stage, repo / "pool")


def sign(repo: Path, origin: str, suites: list[str], components: list[str], key: Path) -> str:
    """Writes the indexes and the public key, and returns its fingerprint."""
    index = b""
    for deb in sorted(repo.glob("pool/*")):
        content = deb.read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        place = fields(Filename=f"pool/{deb.name}", Size=len(content), SHA256=digest) + "\n"
        index += run("dpkg-deb", "--field", deb) + place.encode()
    indexes = {f"{component}/binary-amd64/Packages": index for component in components}
    sums = "".join(
        f" {hashlib.sha256(index).hexdigest()} {len(index)} {path}\n" for path in indexes
    )
    with tempfile.TemporaryDirectory() as home:
        gpg = ["gpg", "--homedir", home, "--quiet", "--batch"]
        run(*gpg, "--passphrase", "", "--quick-gen-key", origin, "ed25519", "sign", "never")
        for suite in suites:
            release = fields(Origin=origin, Suite=suite, Date=formatdate(usegmt=True))
            release += fields(Components=" ".join(components), SHA256=f"\n{sums}")
            signed = run(*gpg, "--clearsign", given=release.encode())
            write(repo / "dists" / suite, {"InRelease": signed, **indexes})
        write(
            key.parent,
            {key.name: run(*gpg, "--export", *(["--armor"] if key.suffix == ".key" else []))},
        )
        fingerprint = (
            run(*gpg, "--with-colons", "--list-keys")
            .decode()
            .split("fpr:")[1]
            .split()[0]
            .strip(":")
        )
        run("gpgconf", "--homedir", home, "--kill", "gpg-agent")
    return fingerprint


def publish(bundle: Path, root: Path) -> dict[str, str]:
    ubuntu, amd = root / "ubuntu/ubuntu", root / "amd/rocm/apt/6.3.1"
    add_packages(ubuntu, "9.0", UBUNTU, UBUNTU_EMPTY)
    add_packages(amd, "1.0.0.60301-48~24.04", AMD, AMD_EMPTY)
    with tarfile.open(bundle) as archive:
        for number, file in enumerate(filter(None, map(archive.extractfile, archive))):
            content = file.read()
            if content.startswith(b"!<arch>"):
                (ubuntu / f"pool/real-{number}.deb").write_bytes(content)
    suites = ["noble", "noble-updates", "noble-security"]
    return {
        "ubuntu_key": sign(
            ubuntu,
            "Ubuntu",
            suites,
            ["main", "universe"],
            ubuntu / "project/ubuntu-archive-keyring.gpg",
        ),
        "rocm_key": sign(
            amd, "repo.radeon.com", ["noble"], ["main"], root / "amd/rocm/rocm.gpg.key"
        ),
    }
