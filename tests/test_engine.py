import json
import threading
import time
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from conftest import Scripted, photo, restorer_for

from restore_cli import ImageError, Picture, load, models
from restore_cli.engine import devices, precision, runner
from restore_cli.engine.batching import SharedBatches
from restore_cli.system import machine, workers
from restore_cli.training.recipe import PRESETS


@pytest.fixture
def native_bf16(monkeypatch):
    monkeypatch.setattr(devices, "native_precisions", lambda _: ["bf16"])


def test_auto_stays_in_fp32_without_native_support(monkeypatch):
    monkeypatch.setattr(devices, "native_precisions", lambda _: [])
    assert restorer_for(Scripted(), "auto").precision == "fp32"


def test_auto_probes_once_and_remembers(native_bf16):
    calls = []

    def gentle(x):
        calls.append(x.dtype)
        return x * 0.01

    assert restorer_for(Scripted(gentle), "auto").precision == "bf16"
    assert restorer_for(Scripted(gentle), "auto").precision == "bf16"
    assert calls == [torch.float32, torch.bfloat16]


def test_auto_refuses_touchy_weights(native_bf16):
    assert restorer_for(Scripted(lambda x: (x * 300).sin() / 10), "auto").precision == "fp32"


def test_auto_refuses_the_touchy_conformance_weights(native_bf16, monkeypatch):
    monkeypatch.setattr(precision, "PROBE_SIDE", 16)
    monkeypatch.setattr(runner, "_depth", lambda _: 0)  # in plain torch, all of it is rounded
    torch.save(reference.state_dict("restormer-biasfree"), "w.pth")
    assert load("denoise", weights="w.pth", device="cpu").precision == "fp32"
    (record,) = Path(".cache/precision").iterdir()
    assert 10 < json.loads(record.read_text())["decibels"] < 50


def test_a_tile_that_overflows_is_redone_in_fp32():
    result = restorer_for(Scripted(lambda x: (x + 1) * 1e5 * 1e-6), "fp16")(
        np.zeros((9, 9), np.uint8)
    )
    assert np.all(np.abs(result - 25.5) < 1)


def test_a_tile_that_is_never_finite_fails():
    with pytest.raises(ImageError, match="not numbers"):
        restorer_for(Scripted(lambda x: x * torch.nan), "bf16")(photo())


def short_of_memory(pixels, error):
    def residual(x):
        if x[:, 0].numel() > pixels:
            raise error
        return torch.full_like(x, 0.2)

    return Scripted(residual)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory"), MemoryError()],
)
def test_out_of_memory_shrinks_the_tile(error):
    result = restorer_for(short_of_memory(100**2, error))(
        Picture(np.zeros((300, 400, 3), np.uint8))
    )
    assert np.all(result.pixels == 51)
    assert "tiles shrank" in result.notes[0]


def test_out_of_memory_shrinks_the_batch_first(monkeypatch):
    restorer = restorer_for(
        short_of_memory(2 * 64**2, torch.OutOfMemoryError()), tile=64, overlap=8
    )
    monkeypatch.setattr(type(restorer.engine), "batches_tiles", True)
    result = restorer(Picture(np.zeros((203, 301, 3), np.uint8)))
    assert np.all(result.pixels == 51)
    assert not result.notes


def test_out_of_memory_at_the_smallest_tile_fails():
    with pytest.raises(ImageError, match="out of memory"):
        restorer_for(short_of_memory(0, MemoryError()))(photo())


def test_waiting_pictures_share_a_batch():
    sizes = []

    def double(batch):
        while not sizes and len(shared._waiting) < 3:
            time.sleep(0.001)
        sizes.append(len(batch))
        return batch * 2

    shared = SharedBatches(double)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(shared, [torch.full((1, 3, 4, 4), float(i)) for i in range(4)]))
    assert [float(result.mean()) for result in results] == [0, 2, 4, 6]
    assert sum(sizes) == 4
    assert len(sizes) <= 2


def test_workers_nest_and_leave_the_callers_threads_alone():
    before = torch.get_num_threads()
    nested = workers.run(lambda n: workers.run(lambda m: m * n, range(5)), range(4))
    assert nested == [[m * n for m in range(5)] for n in range(4)]
    assert set(workers.run(lambda _: torch.get_num_threads(), range(8))) == {1}
    assert torch.get_num_threads() == before


def test_finished_nested_work_is_freed_while_every_worker_is_busy():
    all_busy = threading.Barrier(workers.count())

    def outer(_):
        all_busy.wait()
        tensor = torch.ones(1)
        watch = weakref.ref(tensor)
        workers.run(tensor.add, range(4))
        del tensor
        freed = watch() is None
        all_busy.wait()
        return freed

    assert all(workers.run(outer, range(workers.count())))


def test_workers_stop_when_asked():
    stop, seen = threading.Event(), []
    with workers.stopping_on(stop), pytest.raises(CancelledError):
        workers.run(lambda n: (seen.append(n), stop.set()), range(1000))
    assert len(seen) <= workers.count()


def test_container_limits_are_respected(tmp_path, monkeypatch):
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/pod/job\n")
    (tmp_path / "pod/job/memory.max").write_text("max\n")
    (tmp_path / "pod/memory.max").write_text("5000\n")
    (tmp_path / "pod/memory.current").write_text("3000\n")
    (tmp_path / "pod/memory.stat").write_text("anon 2500\ninactive_file 500\n")
    (tmp_path / "pod/job/cpu.max").write_text("max 100000\n")
    (tmp_path / "pod/cpu.max").write_text("50000 100000\n")
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert (machine.free_memory(), machine.cpu_quota()) == (2500, 1)


def test_a_broken_dehazer_fails_too():
    network = models.build(*PRESETS["dehaze"][:2])
    torch.nn.init.constant_(network.body.down[0].weight, torch.nan)
    with pytest.raises(ImageError, match="not numbers"):
        restorer_for(network)(photo())
