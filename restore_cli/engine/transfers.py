"""Moves batches to and from a device, and keeps CUDA's float32 exact while any of them runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def upload(batch: Tensor, device: torch.device) -> Tensor:
    """From pinned memory on a stream of its own, so that the GPU computes on meanwhile."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        moved = batch.contiguous().pin_memory().to(device, non_blocking=True)
    stream.synchronize()
    return moved


def download(result: Tensor) -> Tensor:
    """The way back, for a result whose computation has finished."""
    stream = torch.cuda.Stream(result.device)
    with torch.cuda.stream(stream):
        moved = result.to("cpu", non_blocking=True)  # which makes the copy a pinned one
    stream.synchronize()
    return moved


class _ExactConvolutions:
    """cuDNN's switch for TF32 is global, and several GPUs' threads come and go in any order.

    Its older form, `allow_tf32`, raises once a caller has used this one.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._before = threading.Lock(), 0, "none"

    @contextmanager
    def __call__(self) -> Iterator[None]:
        convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        with self._lock:
            if not self._users:
                self._before = convolutions.fp32_precision
            self._users += 1
            convolutions.fp32_precision = "ieee"
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    convolutions.fp32_precision = self._before


exact_convolutions = _ExactConvolutions()
