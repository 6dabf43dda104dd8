"""Calls kernels on copies of their arrays that lie against pages which may not be touched."""

import ctypes
import mmap
import threading

import torch

PAGE = mmap.PAGESIZE


def guarded(size, at_end):
    """Bytes, all 0xFF and so not numbers, with a forbidden page right after or right before."""
    inner = -(-size // PAGE) * PAGE
    whole = torch.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), dtype=torch.uint8)
    whole[PAGE:-PAGE] = 0xFF
    for offset in (0, PAGE + inner):
        page = ctypes.c_void_p(whole.data_ptr() + offset)
        assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(PAGE), 0) == 0
    start = PAGE + (inner - size if at_end else 0)
    return whole[start : start + size]


class GuardedLibrary:
    """A read or write outside an array or the scratch memory ends the process."""

    def __init__(self, library, at_end):
        self.library, self.target, self.at_end = library, library.target, at_end
        self.lock = threading.Lock()

    def call(self, name, *arguments):
        copies = {}

        def number(x):
            if not isinstance(x, torch.Tensor):
                return x or 0
            storage = x.untyped_storage()
            if storage.data_ptr() not in copies:
                original = torch.empty(0, dtype=torch.uint8).set_(storage)
                copy = guarded(len(original), self.at_end).copy_(original)
                copies[storage.data_ptr()] = original, copy
            return copies[storage.data_ptr()][1].data_ptr() + x.data_ptr() - storage.data_ptr()

        with self.lock:
            function, numbers = (
                self.library.function(name, len(arguments)),
                [*map(number, arguments)],
            )
            scratch = guarded(function(*numbers, 0, 0), self.at_end)
            assert function(*numbers, scratch.data_ptr(), len(scratch)) == 0
            for original, copy in copies.values():
                original.copy_(copy)
