"""Writes and syncs as many bytes as a file has, in the fastest way that is known: MODEL TARGET."""

import mmap
import os
import sys

HUGE_PAGE = 2 << 20

chunk = mmap.mmap(-1, HUGE_PAGE, flags=mmap.MAP_PRIVATE)
chunk.madvise(mmap.MADV_HUGEPAGE)
chunk.write(os.urandom(HUGE_PAGE))
target = os.open(sys.argv[2], os.O_CREAT | os.O_WRONLY | os.O_DIRECT)
for _ in range(os.stat(sys.argv[1]).st_size // HUGE_PAGE):
    os.write(target, chunk)
os.fsync(target)
