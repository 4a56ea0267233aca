"""Buffers next to inaccessible pages, so that a kernel's out-of-bounds load is a segmentation fault."""

import ctypes
import mmap

import numpy as np

_PROT_NONE = 0


def allocate_guarded(content, *, align="end"):
    """Copy `content` to a uint8 array whose `align` side ("start" or "end") touches an inaccessible page."""
    page_size = mmap.PAGESIZE
    usable_size = -(-max(len(content), 1) // page_size) * page_size
    mapping = np.frombuffer(mmap.mmap(-1, usable_size + 2 * page_size), np.uint8)
    mprotect = ctypes.CDLL(None, use_errno=True).mprotect
    for offset in (0, page_size + usable_size):
        address = ctypes.c_void_p(mapping.ctypes.data + offset)
        if mprotect(address, ctypes.c_size_t(page_size), _PROT_NONE):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    start = page_size + (usable_size - len(content) if align == "end" else 0)
    guarded = mapping[start : start + len(content)]
    guarded[:] = np.frombuffer(content, np.uint8)
    return guarded
