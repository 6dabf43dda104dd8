import gc
import sys
import threading
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import decibels, noisy, photo, pixels_of, tiny, write

from restore_cli import Listener, RestoreError
from restore_cli.data.degrade import SYNTHESES
from restore_cli.engine import devices
from restore_cli.training import loop, optimizers, samples, splits
from restore_cli.training.objective import map_on
from restore_cli.training.prefetch import Prefetcher
from restore_cli.training.recipe import PRESETS, Recipe
from restore_cli.training.train import prepare
from restore_cli.weights import checkpoint

QUICK = ("--data", "clean", "-o", "m.safetensors", "--patch", 16, "--batch", 2)
OUTPUT, STATE = Path("m.safetensors"), Path("m.safetensors.resume")


@pytest.fixture(autouse=True)
def photos(sandbox, monkeypatch):
    monkeypatch.setattr(samples, "VALIDATION_SAMPLES", 3)
    small = {"widths": [16, 32], "encoder": [1], "decoder": [1], "attention": 1, "window": 8}
    monkeypatch.setitem(PRESETS, "denoise", PRESETS["denoise"]._replace(config=small))
    for index in range(4):
        write(f"clean/{index}.png", photo(80 + 9 * index, 90))


@pytest.mark.parametrize("task", SYNTHESES)
def test_a_trained_file_runs(restore, task):
    assert restore("train", task, *QUICK, "--steps", 3).status == 0
    assert restore(task, write("a.png"), "--weights", OUTPUT, "-o", "b.png").status == 0
    assert str(Path.cwd()).encode() not in OUTPUT.read_bytes()
    restore("train", task, *QUICK).refused(2, "--overwrite")


def test_training_on_pairs_learns_them(restore):
    for index in range(4):
        write(f"pairs/input/{index}.png", photo(40 + index, 40) // 2)
        write(f"pairs/target/{index}.png", photo(40 + index, 40) // 2 + 20)
    options = ("--steps", 60, "--loss", "charbonnier", "--learning-rate", 0.01)
    restore("train", "denoise", *QUICK[2:], "--data", "pairs", *options)
    restore("denoise", write("a.png", photo() // 2), "--weights", OUTPUT)
    assert decibels(pixels_of("a_denoised.png"), photo() // 2 + 20) > 30


@pytest.mark.parametrize("arch", ["restormer", "uformer", "mb_taylorformer"])
def test_fine_tuning_a_published_layout(restore, arch):
    torch.save({"params": (before := tiny(arch).state_dict())}, "w.pth")
    assert restore("train", "denoise", *QUICK, "--from", "w.pth", "--steps", 2).status == 0
    after = checkpoint.load(OUTPUT).network.state_dict()
    assert 0 < max((after[key] - before[key]).abs().max() for key in before) < 1e-3


def trainer(output=OUTPUT, **changes):
    recipe = Recipe("denoise", ("clean",), steps=6, patch=16, batch=2)
    return prepare(replace(recipe, **changes), output, Listener(), device="cpu")


def stopped(**changes):
    """Leaves the files of a run that was killed after its third step."""

    def die(status, _):
        if status.step == 3:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
        trainer(**changes).run(die)


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "soap"])
def test_a_resumed_run_equals_an_unbroken_one(optimizer):
    unbroken = trainer(Path("u.safetensors"), optimizer=optimizer)
    unbroken.run(lambda *_: None)
    stopped(optimizer=optimizer)
    with pytest.raises(RestoreError, match="another seed"):
        trainer(optimizer=optimizer, seed=1)
    resumed = trainer(optimizer=optimizer)
    assert resumed.status.step == 3
    resumed.run(lambda *_: None)
    assert all(map(torch.allclose, resumed.parameters, unbroken.parameters))
    assert all(map(torch.allclose, resumed.average.parameters(), unbroken.average.parameters()))
    assert not STATE.exists()


def test_a_stopped_run_takes_a_new_budget_unless_that_is_spent():
    stopped()
    with pytest.raises(RestoreError, match="larger budget"):
        trainer(steps=3)
    assert trainer(steps=None).recipe.steps == 6
    assert trainer(steps=8).run(lambda *_: None).step == 8


def test_scores_from_other_samples_do_not_count():
    stopped()
    saved = torch.load(STATE)
    saved["status"]["best"] = 99.0
    torch.save(saved, STATE)
    resumed = trainer()
    assert resumed.status.best == resumed.objective.score(checkpoint.load(OUTPUT).network) < 60


def test_a_run_stopped_under_version_0_2_resumes(monkeypatch):
    stopped(optimizer="adamw")
    saved = torch.load(STATE)
    saved["optimizer"] = saved.pop("optimizers")[0]
    del saved["average"], saved["status"]["start"]
    for key in ("inputs", "targets", "val"):
        del saved["recipe"][key]
    torch.save(saved, STATE)
    monkeypatch.setitem(PRESETS, "denoise", PRESETS["derain"])
    resumed = trainer()
    assert (resumed.status.step, resumed.recipe.optimizer) == (3, "adamw")
    assert resumed.run(lambda *_: None).step == 6


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_resumed_run_does_not_map_its_output():
    stopped()
    resumed = trainer()
    gc.collect()
    assert resumed.status.step and str(OUTPUT.resolve()) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("harm", ["cut", "flipped", "foreign"])
def test_a_damaged_state_is_named_and_nothing_is_lost(restore, harm):
    stopped()
    whole, weights = STATE.read_bytes(), OUTPUT.read_bytes()
    half = len(whole) // 2
    STATE.write_bytes(whole[:half] + (bytes(999) + whole[half + 999 :] if harm != "cut" else b""))
    if harm == "foreign":
        torch.save({"recipe": 1}, STATE)
    restore("train", "denoise", *QUICK).refused(1, "m.safetensors.resume", "--overwrite")
    assert OUTPUT.read_bytes() == weights


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_a_full_disk_keeps_the_last_state(restore, monkeypatch):
    import resource

    stopped(data=(str(Path("clean").resolve()),))
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    before, limits = STATE.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        ran = restore("train", "denoise", *QUICK, "-q")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ran.status == 1 and "cannot write m.safetensors.resume" in ran.err.splitlines()[-1]
    assert STATE.read_bytes() == before


@pytest.mark.parametrize("option", [("--seed", 2**64), ("--minutes", "nan"), ("--input", "clean")])
def test_impossible_options_get_one_line(restore, option):
    restore("train", "denoise", *QUICK, *option).refused(2, option[0])


def test_a_fine_tune_that_got_worse_says_so(restore):
    options = ("--from", "lite", "--steps", 3, "--learning-rate", 0.05, "--gaussian-share", 1)
    ran = restore("train", "denoise", *QUICK, *options)
    assert "the starting weights score" in ran.err and "worse than lite" in ran.err


def test_the_file_tells_which_pictures_it_learnt():
    def digest():
        return trainer().model.about["data_sha256"]

    first = digest()
    Path("clean/0.png").rename("clean/renamed.png")
    trainer(steps=1).run(lambda *_: None)
    assert checkpoint.load(OUTPUT).about["data_sha256"] == first
    OUTPUT.unlink()
    write("clean/1.png", photo(50, 50))
    assert digest() != first


def test_pairs_are_never_taken_for_clean_photos(restore):
    for split, side, index in product(("train", "test"), ("old", "new"), range(4)):
        write(f"set/{split}/{side}/{index}.png", photo(40 + index, 40) // (1 + (side == "old")))
    quick = ("train", "denoise", *QUICK[2:], "--steps", 1, "--overwrite")
    restore(*quick, "--data", "set/train").refused(2, "--input", "--target")
    restore(*quick, "--data", "clean", "--val", "set/test").refused(2, "--val", "matching names")
    whole = ("--input", "set/train/old", "--target", "set/train/new")
    for options, summary in [
        (("--data", "set/train", "--input", "old", "--target", "new"), "0 clean photos and 3"),
        (("--data", "set", *whole), "0 clean photos and 3"),
        (("--data", "clean", *whole), "3 clean photos and 3"),
        ((*whole, "--val", "set/test"), "0 clean photos and 4"),
        (("--target", "set/train", "--val", "set/train/new"), "4 clean photos and 0"),
    ]:
        assert summary in restore(*quick, *options).err


def test_processes_make_the_same_samples():
    recipe = Recipe("denoise", ("clean",))
    source = samples.Samples(recipe, splits.find(recipe), 16)
    ahead = Prefetcher(source, processes=1)
    for key in [(0, 16, 2), (1, 16, 2), (2, 24, 1)]:
        assert np.array_equal(ahead.batch(*key), source.batch(*key))
    ahead.pool.shutdown()


def test_a_gpu_is_called_from_one_thread():
    threads = map_on(torch.device("mps"), lambda _: threading.current_thread(), range(4))
    assert set(threads) == {threading.current_thread()}


@pytest.mark.parametrize("task", SYNTHESES)
def test_bf16_steps_like_float32(task, monkeypatch):
    def gradients(bf16):
        monkeypatch.setattr(devices, "native_precisions", lambda _: ["bf16"] if bf16 else [])
        run = trainer(task=task, start="lite")
        run._step()
        return torch.cat([parameter.grad.flatten() for parameter in run.parameters])

    assert 0.8 < torch.cosine_similarity(gradients(True), gradients(False), 0) < 1


@pytest.mark.parametrize("shape", [(2, 16, 144), (1, 64, 16)])
def test_muon_evens_out_the_singular_values(shape):
    generator = torch.Generator().manual_seed(0)
    matrices = torch.randn(shape, generator=generator) * torch.logspace(0, -1.5, shape[2])
    values = torch.linalg.svdvals(optimizers.orthogonalize(matrices))
    assert 0.6 < values.min() < values.max() < 1.25


def test_divergence_keeps_the_last_good_weights(monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    run = trainer()
    with pytest.raises(RestoreError, match=r"diverged at step .*last good"):
        run.run(lambda *_: setattr(run, "learning_rate", 1e6))
    assert checkpoint.load(OUTPUT).about["steps"] == 1


def test_unusable_folders_are_named(restore):
    write("clean/small.png", photo(8, 8))
    restore("train", "denoise", *QUICK).refused(2, "small.png is 8x8")
    for name in ("small", "0"):
        Path(f"clean/{name}.png").unlink()
    restore("train", "denoise", *QUICK).refused(2, "at least 4", "found 3")
    write("pairs/input/a.png", noisy(photo(40, 40))), write("pairs/target/a.png", photo(40, 50))
    restore("train", "denoise", *QUICK, "--data", "pairs").refused(2, "40x40", "50x40")
