"""Builds one Python package through its backend, as PEP 517 and PEP 660 say.

It runs in the sandbox under the image's Python, which may be as old as 3.7.
"""

from __future__ import annotations

import importlib
import json
import os
import shutil
import subprocess
import sys
import traceback
import zipfile
import zlib
from pathlib import Path
from typing import Any, Callable

SOURCE = Path(os.environ["IMGBUILD_SOURCE"])
OUTPUT = Path(os.environ["IMGBUILD_OUTPUT"])
PLACE = os.environ.get("IMGBUILD_PLACE")
ROOT = Path(PLACE or SOURCE / os.environ["IMGBUILD_SUBDIRECTORY"])
STUB_MARK = b"imgbuild-left-this-module-out"


def backend() -> object:
    folders = os.environ["IMGBUILD_BACKEND_PATH"].split(":")
    sys.path[:] = [str(ROOT / folder) for folder in folders if folder] + sys.path[1:]
    module, _, attributes = os.environ["IMGBUILD_BACKEND"].partition(":")
    found: object = importlib.import_module(module)
    for name in filter(None, attributes.split(".")):
        found = getattr(found, name)
    return found


def apart(work: Callable[[Any], Any]) -> tuple[Any, list[str]]:
    """Calls a hook in a process of its own, as backends expect. Also returns the files read."""
    answer = Path("/tmp/imgbuild-answer")
    if os.fork() == 0:
        opened: set[str] = set()

        def note(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" and not isinstance(arguments[0], int):
                opened.add(os.path.abspath(os.fsdecode(arguments[0])))

        try:
            getattr(sys, "addaudithook", lambda _: None)(note)
            answer.write_text(json.dumps([work(backend()), sorted(opened)]))
        except Exception:  # noqa: BLE001
            traceback.print_exc()
            sys.exit(1)
        sys.exit(0)
    if os.wait()[1] != 0 or not answer.exists():
        sys.exit(1)
    result, paths = json.loads(answer.read_text())
    answer.unlink()
    return result, paths


def restore_history() -> None:
    """Makes a git source a clone again, for the tools that take a version from its tags."""
    history = SOURCE / ".git/imgbuild-history"
    if not history.exists():
        return
    if not shutil.which("git"):
        shutil.rmtree(history.parent)
        return

    def git(*arguments: str) -> None:
        subprocess.run(["git", "-C", str(SOURCE), *arguments], check=True)

    git("init", "--quiet", "--initial-branch=main")
    parents = {}
    with history.open("rb") as objects:
        for heading in objects:
            name, kind, size = heading.decode().split()
            body = objects.read(int(size) + 1)[:-1]
            if kind == "commit":
                fields = body.partition(b"\n\n")[0].splitlines()
                parents[name] = {line[7:].decode() for line in fields if line[:7] == b"parent "}
            content = f"{kind} {size}\0".encode() + body
            path = SOURCE / ".git/objects" / name[:2] / name[2:]
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(zlib.compress(content))
    # The history ends at the tag. A shallow clone would make some tools refuse to give a version.
    ends = [name for name in parents if not parents[name] <= parents.keys()]
    (SOURCE / ".git/info").mkdir(exist_ok=True)
    grafts = (" ".join([name, *sorted(parents[name] & parents.keys())]) + "\n" for name in ends)
    (SOURCE / ".git/info/grafts").write_text("".join(grafts))
    git("config", "advice.graftFileDeprecated", "false")
    git("read-tree", "HEAD")
    # The files are the commit's own bytes, whatever its attributes would make of them.
    (SOURCE / ".git/info/attributes").write_text("* -text -filter -ident\n")
    git("update-index", "-q", "--refresh")


def metadata_of(wheel: Path) -> str:
    with zipfile.ZipFile(wheel) as archive:
        names = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        return archive.read(min(names, key=len)).decode()


def describe(known: list[str]) -> dict[str, Any]:
    """Stops at the build's requirements if some are new, since the next hook needs them."""
    editable = bool(PLACE) and apart(lambda hooks: hasattr(hooks, "build_editable"))[0]
    kind = "editable" if editable else "wheel"
    requires, first = apart(lambda hooks: getattr(hooks, f"get_requires_for_build_{kind}", list)())
    report = {"requires": requires, "editable": editable}
    if not set(requires) <= set(known):
        return report

    def read(hooks: object) -> str:
        prepare = getattr(hooks, f"prepare_metadata_for_build_{kind}", None)
        if prepare:
            return (folder / str(prepare(str(folder))) / "METADATA").read_text(encoding="utf-8")
        return metadata_of(folder / getattr(hooks, f"build_{kind}")(str(folder)))

    folder = Path("/tmp/imgbuild-metadata")
    folder.mkdir()
    metadata, second = apart(read)
    reads = [os.path.relpath(path, ROOT) for path in first + second if path.startswith(f"{ROOT}/")]
    return {**report, "metadata": metadata, "reads": reads}


def files() -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in ROOT.rglob("*") if path.is_file()}


def build_in_place() -> None:
    """Keeps the wheel, and what the build wrote beside the sources."""
    before = files()
    (OUTPUT / "root" / ROOT.relative_to("/")).mkdir(parents=True)
    wheel, _ = apart(lambda hooks: hooks.build_editable(str(OUTPUT)))
    with zipfile.ZipFile(OUTPUT / wheel) as archive:
        contents = [(name, archive.read(name)) for name in archive.namelist()]
    for path, time in files().items():
        if before.get(path) != time and not any(p.endswith(".egg-info") for p in path.parts):
            contents.append((str(path), path.read_bytes()))
            kept = OUTPUT / "root" / path.relative_to("/")
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, kept)
    for name, content in contents:
        if STUB_MARK in content:
            sys.exit(f"{STUB_MARK.decode()}: {name} is made from a module that was not there")


def main() -> None:
    OUTPUT.mkdir(parents=True, exist_ok=True)
    SOURCE.mkdir(exist_ok=True)
    known = os.environ.pop("IMGBUILD_DESCRIBE", None)
    report = None
    if not os.environ["IMGBUILD_BACKEND"]:
        (wheel,) = SOURCE.glob("*.whl")
        report = {"requires": [], "editable": False, "metadata": metadata_of(wheel)}
        if known is None:
            shutil.copy(wheel, OUTPUT)
    else:
        restore_history()
        if PLACE:
            shutil.copytree(SOURCE, PLACE, symlinks=True)
        os.chdir(ROOT)
        if known is not None:
            report = describe(json.loads(known))
        elif PLACE:
            build_in_place()
        else:
            apart(lambda hooks: hooks.build_wheel(str(OUTPUT)))
        if PLACE:
            shutil.rmtree(PLACE)
    if known is not None:
        (OUTPUT / "report.json").write_text(json.dumps(report))


main()
