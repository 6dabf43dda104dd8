from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import decibels, noisy, photo, pixels_of, tiny, write

from restore_cli import Listener, RestoreError
from restore_cli.data.degrade import SYNTHESES
from restore_cli.training import loop, samples, state
from restore_cli.training.recipe import Recipe
from restore_cli.training.train import prepare
from restore_cli.weights import checkpoint

QUICK = ("--data", "clean", "-o", "m.safetensors", "--patch", 16, "--batch", 2)
OUTPUT = Path("m.safetensors")


@pytest.fixture(autouse=True)
def photos(sandbox, monkeypatch):
    monkeypatch.setattr(samples, "VALIDATION_SAMPLES", 3)
    for index in range(4):
        write(f"clean/{index}.png", photo(80 + 9 * index, 90))


@pytest.mark.parametrize("task", SYNTHESES)
def test_damage_is_seeded_broad_and_sometimes_absent(task):
    clean = photo(104, 104) / np.float32(255)
    pairs = [SYNTHESES[task].damage(clean, np.random.default_rng(seed)) for seed in range(80)]
    assert np.array_equal(pairs[0][0], SYNTHESES[task].damage(clean, np.random.default_rng(0))[0])
    assert all(a.shape == b.shape and a.dtype == b.dtype == np.float32 for a, b in pairs)
    levels = sorted(decibels(a, b, 1) for a, b in pairs)
    assert levels[0] < 22 < 100 < levels[-1]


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
    restore(
        "train", "denoise", *QUICK[2:], "--data", "pairs", "--steps", 60, "--loss", "charbonnier"
    )
    restore("denoise", write("a.png", photo() // 2), "--weights", OUTPUT)
    assert decibels(pixels_of("a_denoised.png"), photo() // 2 + 20) > 30


@pytest.mark.parametrize("arch", ["restormer", "uformer", "mb_taylorformer"])
def test_fine_tuning_a_published_layout(restore, arch):
    torch.save({"params": (before := tiny(arch).state_dict())}, "w.pth")
    assert restore("train", "denoise", *QUICK, "--from", "w.pth", "--steps", 2).status == 0
    after = checkpoint.load(OUTPUT).network.state_dict()
    assert 0 < max((after[key] - before[key]).abs().max() for key in before) < 1e-3


def trainer(output=OUTPUT, **changes):
    recipe = Recipe("denoise", ("clean",), **{"steps": 6, "patch": 16, "batch": 2} | changes)
    return prepare(recipe, output, Listener(), device="cpu")


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "soap"])
def test_a_resumed_run_equals_an_unbroken_one(monkeypatch, optimizer):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    unbroken = trainer(Path("u.safetensors"), optimizer=optimizer)
    unbroken.run(lambda *_: None)

    def die(status, _):
        if status.step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trainer(optimizer=optimizer).run(die)
    with pytest.raises(RestoreError, match="another seed"):
        trainer(optimizer=optimizer, seed=1)
    resumed = trainer(optimizer=optimizer)
    assert resumed.status.step == 3
    resumed.run(lambda *_: None)
    assert all(map(torch.allclose, resumed.parameters, unbroken.parameters))
    assert not state.path_of(OUTPUT).exists()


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
