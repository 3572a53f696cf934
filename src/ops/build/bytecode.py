"""Gives each named source a .pyc that is valid once every file has the image's fixed time.

Arguments: that time, `packaged` or `scripted`, and the sources. Runs on any image's Python 3.
"""

import importlib.util
import os
import py_compile
import struct
import sys

HEADER = struct.Struct("<4sIII")
HASH_BASED = 1


def compiled_body(source: str, cache: str, epoch: int, packaged: bool) -> bytes:
    """Returns the code in `cache` if it is known to be that of `source`, and else nothing."""
    try:
        with open(cache, "rb") as file:
            data = file.read()
        magic, flags, mtime, size = HEADER.unpack_from(data)
    except (OSError, struct.error):
        return b""
    if magic != importlib.util.MAGIC_NUMBER:
        return b""
    if flags & HASH_BASED:
        with open(source, "rb") as file:
            is_current = data[8:16] == importlib.util.source_hash(file.read())
    else:
        # Packing changes a source's time, so a package's own .pyc is judged by size. One with the
        # fixed time is still here only as a proven copy. After a script, other times prove nothing.
        is_current = (packaged or mtime == epoch) and size == os.path.getsize(source)
    return data[HEADER.size :] if is_current else b""


def refresh(source: str, epoch: int, packaged: bool) -> None:
    os.utime(source, (epoch, epoch))
    for level in (0, 1, 2):
        cache = importlib.util.cache_from_source(source, optimization=level or "")
        exists = os.path.lexists(cache)
        if level and not exists:
            continue
        body = compiled_body(source, cache, epoch, packaged)
        if exists:
            os.remove(cache)
        if body:
            size = os.path.getsize(source) & 0xFFFFFFFF
            with open(cache, "wb") as file:
                file.write(HEADER.pack(importlib.util.MAGIC_NUMBER, 0, epoch, size) + body)
            continue
        try:
            mode = py_compile.PycInvalidationMode.TIMESTAMP
            py_compile.compile(source, cache, doraise=True, optimize=level, invalidation_mode=mode)
        except py_compile.PyCompileError:
            # Templates and test data end in .py too.
            return


if __name__ == "__main__" and hasattr(importlib.util, "source_hash"):  # new in Python 3.7
    for path in sys.argv[3:]:
        refresh(path, int(sys.argv[1]), sys.argv[2] == "packaged")
