"""PyPI, PyTorch's index for ROCm, and AMD's flat page of wheels."""

import hashlib
import io
import tarfile
import zipfile
from pathlib import Path
from urllib.parse import quote

import sources
from files import Files, library, write

EMPTY = """cxxfilt cython einops hjson matplotlib msgpack ninja nltk packaging psutil py-cpuinfo
    pybind11 pydantic pytest pyyaml regex sentencepiece six tensorboard tqdm transformers"""
TORCH = """
from types import SimpleNamespace as Names
version, distributed = Names(hip="6.3.42131"), Names(is_nccl_available=lambda: True)
class ones(int):
    def __matmul__(self, other): return Names(item=lambda: self)
"""
PROVIDERS = "def get_available_providers(): return ['MIGraphXExecutionProvider']"
JUPYTER = "#!python\nimport runpy, sys\nrunpy.run_path(sys.argv[-1])"


def wheel(name: str, version: str, files: Files, *requires: str) -> tuple[str, bytes]:
    stem, archive = f"{name.replace('-', '_')}-{version}", io.BytesIO()
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    about = {
        f"{stem}.dist-info/METADATA": metadata
        + "".join(f"Requires-Dist: {it}\n" for it in requires),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = {f"{stem}.dist-info/RECORD": "".join(f"{path},,\n" for path in [*files, *about])}
    with zipfile.ZipFile(archive, "w") as entries:
        for path, content in {**files, **about, **record}.items():
            entries.writestr(zipfile.ZipInfo(path), content)
    return f"{stem}-py3-none-any.whl", archive.getvalue()


def sdist(stem: str, files: Files) -> tuple[str, bytes]:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as entries:
        for path, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(f"{stem}/{path}")
            entry.size = len(data)
            entries.addfile(entry, io.BytesIO(data))
    return f"{stem}.tar.gz", archive.getvalue()


def add(page: Path, name: str, content: bytes) -> None:
    with (write(page, {name: content}) / "index.html").open("a") as index:
        index.write(
            f'<a href="{quote(name)}#sha256={hashlib.sha256(content).hexdigest()}">{name}</a>\n'
        )


def publish(root: Path) -> None:
    kernels = {
        f"torch/lib/rocblas/Kernels_{gpu}.dat": gpu for gpu in ["gfx90a", "gfx942", "gfx1100"]
    }
    onnx: Files = {
        "onnxruntime/__init__.py": PROVIDERS,
        "onnxruntime/capi/libonnxruntime_providers_rocm.so": library(
            "int puts(char *); void f() { puts(0); }"
        ),
    }
    indexes = {
        "pypi": [
            *(wheel(name, "2.0", {}) for name in EMPTY.split()),
            wheel("jupyterlab", "4.0", {"jupyterlab-4.0.data/scripts/jupyter": JUPYTER}),
            wheel("numpy", "1.26.4", {}),
            sdist("deepspeed-0.16.9", sources.deepspeed("0.16.9")),
            sdist("flash_attn-2.7.4.post1", sources.FLASH_ATTENTION),
            sdist("mpi4py-4.1.1", sources.MPI4PY),
            # None of these may be chosen.
            wheel("apex", "9.0", {}),
            wheel("torch", "2.7.1", {}),
            wheel("torchvision", "9.0", {}),
        ],
        "pytorch/whl/rocm6.3": [
            wheel("pytorch-triton-rocm", "3.3.1", {}),
            wheel(
                "torch",
                "2.7.1+rocm6.3",
                {"torch/__init__.py": TORCH, **kernels},
                "pytorch-triton-rocm==3.3.1",
            ),
            wheel("torchaudio", "2.7.1+rocm6.3", {}, "torch==2.7.1"),
            wheel("torchvision", "0.22.1+rocm6.3", {}, "torch==2.7.1"),
            wheel("torchvision", "0.23.0+rocm6.3", {}, "torch==2.8.0"),
        ],
    }
    for index, files in indexes.items():
        for name, content in files:
            add(root / index / name.split("-")[0].replace("_", "-"), name, content)
    add(
        root / "amd/rocm/manylinux/rocm-rel-6.3.1",
        *wheel("onnxruntime-rocm", "1.19.0", onnx, "numpy"),
    )
