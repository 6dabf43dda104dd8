"""Which back end the engine picks, and what it says when it cannot have the best."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import Scripted, tiny

from restore_cli import Listener, UsageError, models
from restore_cli.engine import Engine, backends, devices, is_out_of_memory, runner
from restore_cli.errors import CompileError
from restore_cli.kernels import library, target
from restore_cli.system import workers

CPU, GPU = torch.device("cpu"), torch.device("mps")
SHALLOW = {"widths": [16, 32], "encoder": [1], "decoder": [1], "attention": 1}


class Recorder(Listener):
    def __init__(self):
        self.notes, self.waits = [], []
        self.note, self.status = self.notes.append, self.waits.append


def engine_for(network, listener=None, device=CPU):
    return Engine(network, device, "fp32", lambda: "weights", None, listener)


@pytest.fixture
def compilations(monkeypatch, compiled_kernels):
    """An empty cache, and a compiler that answers at once."""
    code, asked = library._cached(library._path(target.host())), []
    Path(".cache/kernels").unlink()
    monkeypatch.setattr(library, "_loaded", {})
    monkeypatch.setattr(library, "compile_for", lambda chosen: asked.append(chosen) or code)
    return asked


def test_a_deep_network_compiles_once_and_says_so(compilations):
    listener = Recorder()
    for _ in range(2):
        library._loaded.clear()
        assert engine_for(tiny("uformer"), listener).backend == "kernels"
    assert len(compilations) == len(listener.waits) == 1


def test_a_small_job_does_not_wait_for_the_compiler(compilations, monkeypatch):
    monkeypatch.setattr(runner, "SMALL_JOB_PIXELS", 1500)
    network, x = models.build("lite", SHALLOW), torch.rand(1, 3, 32, 32)
    torch.nn.init.normal_(network.decoder[0][-1].weight, std=0.05)
    engine = engine_for(network)
    first = engine.run(x)
    assert (engine.backend, compilations) == ("torch", [])
    torch.testing.assert_close(engine.run(x), first)
    assert (engine.backend, len(compilations)) == ("kernels", 1)


@pytest.mark.parametrize("fault", ["cut", "another user's", "unwritable"])
def test_a_cache_that_cannot_be_trusted_or_written_is_done_without(
    fault, compilations, monkeypatch
):
    if fault == "unwritable":
        Path(".cache/kernels").touch()
    if fault == "another user's":
        monkeypatch.setattr(library, "_user", lambda: os.getuid() + 1)
    library.load(target.host())
    if fault == "cut":
        os.truncate(library._path(target.host()), 1000)
    library._loaded.clear()
    assert engine_for(tiny("uformer")).backend == "kernels"
    assert len(compilations) == 2


def test_without_numba_the_network_runs_in_torch(monkeypatch):
    Path(".cache/kernels").unlink()
    Path("broken").mkdir()
    Path("broken/numba.py").write_text("raise ImportError('no Numba here')")
    monkeypatch.syspath_prepend(Path("broken").resolve())
    monkeypatch.setattr(library, "_loaded", {})
    with pytest.raises(CompileError, match="no Numba here"):
        library.load(target.host())
    engine = engine_for(tiny("uformer"), listener := Recorder())
    assert engine.backend == "torch"
    assert "no Numba here" in listener.notes[0]
    assert engine.run(torch.rand(1, 3, 9, 9)).isfinite().all()


def test_cached_kernels_load_without_numba():
    script = """
import sys, restore_cli
assert restore_cli.load("denoise", device="cpu").engine.backend == "kernels"
assert "numba" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_an_unknown_network_gets_every_core():
    threads = []
    engine = engine_for(Scripted(lambda x: threads.append(torch.get_num_threads()) or x))
    workers.run(engine.run, [torch.zeros(1, 3, 8, 8)])
    assert (engine.backend, threads) == ("torch", [workers.count()])


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("quirk", "cause"),
    [
        (lambda result: result, None),
        (lambda result: result.flip(1), "differ from the CPU's"),
        (lambda _: fail(RuntimeError("CUDA error: no kernel image")), "no kernel image"),
        (lambda _: fail(RuntimeError("Invalid buffer size: 9 GB")), "out of memory"),
    ],
)
def test_a_gpu_that_disagrees_or_fails_is_not_used(quirk, cause, monkeypatch):
    class StandIn(backends.Torch):
        def ready(self, network, precision):
            return network

        def call(self, function, batch):
            return function(batch) if self.device == CPU else quirk(function(batch))

    monkeypatch.setattr(runner, "Torch", StandIn)
    engine = engine_for(Scripted(), listener := Recorder(), GPU)
    assert engine.device == (CPU if cause else GPU)
    assert [cause in note for note in listener.notes] == ([True] if cause else [])
    x = torch.rand(1, 3, 8, 8)
    assert torch.equal(engine.run(x), x)


def test_a_card_too_old_for_torch_is_passed_over(monkeypatch):
    monkeypatch.setattr(devices, "available", lambda: ["cuda:0", "cpu"])
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    assert devices.choose_device("auto", listener := Recorder()) == CPU
    assert "as old as cuda:0" in listener.notes[0]
    with pytest.raises(UsageError, match="no kernels"):
        devices.choose_device("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    assert devices.choose_device("auto").type == "cuda"


@pytest.mark.parametrize(
    "words", ["CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"]
)
def test_a_librarys_failed_allocation_is_out_of_memory(words):
    assert is_out_of_memory(RuntimeError(f"CUDA error: {words} when calling it"))
    assert not is_out_of_memory(RuntimeError("CUDA error: misaligned address"))
