"""Measures the times in docs/performance.md. `tests/run` brings the binary and the peers."""

from __future__ import annotations

import os
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Callable

REPOSITORY = Path(__file__).resolve().parent.parent
IMGBUILD = REPOSITORY / "target/release/imgbuild"
APPTAINER = REPOSITORY / "target/peers/apptainer-1.4.5/bin"
ROUNDS = 7


def own_memory() -> int:
    """The resident bytes of all imgbuild processes, sandbox helpers included."""
    pages = 0
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "exe").resolve() == IMGBUILD:
                pages += int((process / "statm").read_text().split()[1])
        except OSError:
            continue
    return pages * os.sysconf("SC_PAGE_SIZE")


def run(script: str, sample: Callable[[], int] | None = None) -> tuple[float, int]:
    """Returns the wall time, and the highest sample."""
    os.sync()
    start, peak = time.monotonic(), 0
    with subprocess.Popen(["sh", "-ec", script], stdout=subprocess.DEVNULL) as shell:
        while sample and shell.poll() is None:
            peak = max(peak, sample())
            time.sleep(0.02)
    if shell.returncode:
        raise SystemExit(f"failed: {script}")
    return time.monotonic() - start, peak


def report(case: str, seconds: list[float], note: str = "") -> None:
    spread = f" ({min(seconds):.2f} to {max(seconds):.2f})" if len(seconds) > 1 else ""
    print(f"| {case} | {statistics.median(seconds):.2f}{spread} | {note} |", flush=True)


def measure_make() -> None:
    make = "imgbuild make pytorch-cpu --quiet --no-test"
    run(f"imgbuild lock pytorch-cpu --quiet; {make}; rm -r out scratch store/v1/results/*")
    seconds, peak = run(make, own_memory)
    size = Path("out/pytorch-cpu.sif").stat().st_size
    report(
        "every step, packages on disk", [seconds], f"{peak / 1e6:.0f} MB; SIF {size / 1e6:.0f} MB"
    )
    report("nothing changed", [run(make)[0] for _ in range(ROUNDS)])

    shutil.copy("specs/pytorch-cpu.lock", "specs/top.lock")
    edits, copies = [], []
    for number in range(ROUNDS):
        spec = f'base = "debian-13"\nlayers = ["pytorch-cpu"]\nbuild.run = "echo {number} > /file"'
        Path("specs/top.toml").write_text(spec)
        edits.append(run("imgbuild make top --quiet --no-test")[0])
        copies.append(run("cp --reflink=never out/top.sif copy.sif; sync copy.sif")[0])
        Path("copy.sif").unlink()
    ratio = statistics.median(edits) / statistics.median(copies)
    report("a one-file layer on top", edits, f"{ratio:.1f} times the copy")
    report("`cp` and `sync` of that SIF", copies)


def measure_pull() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    storage = f"storage: {{filesystem: {{rootdirectory: {Path.cwd()}/registry}}}}"
    Path("registry.yml").write_text(f"version: 0.1\n{storage}\nhttp: {{addr: '{address}'}}")
    serve = ["docker-registry", "serve", "registry.yml"]
    with subprocess.Popen(serve, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as registry:
        try:
            image = f"docker://{address}/app"
            run(f"imgbuild push pytorch-cpu {image} --quiet")
            pull = f"rm -rf empty app.sif; IMGBUILD_STORE=empty imgbuild pull {image} --quiet"
            report("`pull` on loopback, empty store", [run(pull)[0] for _ in range(3)])
            peer = f"apptainer --silent pull --no-https --disable-cache pulled.sif {image}"
            report("`apptainer pull` of that image", [run(f"APPTAINER_USERNS=1 {peer}")[0]])
        finally:
            registry.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chdir(folder)
        os.environ.update(IMGBUILD_STORE=f"{folder}/store", IMGBUILD_SCRATCH=f"{folder}/scratch")
        os.environ["PATH"] = f"{IMGBUILD.parent}:{APPTAINER}:{os.environ['PATH']}"
        print("| case | seconds | |\n|---|---|---|")
        measure_make()
        measure_pull()
