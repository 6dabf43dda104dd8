import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import decibels, noisy, photo, pixels_of, spawn, tiny, visible_files, write

import restore_cli
from restore_cli.cli import display


def test_denoise_writes_beside_the_input_and_names_its_model(restore):
    ran = restore("denoise", write("photo.png"))
    assert (ran.status, ran.out) == (0, "")
    assert all(word in ran.err.splitlines()[-1] for word in ("lite", " s: photo_denoised.png"))
    gain = decibels(pixels_of("photo_denoised.png"), photo()) - decibels(noisy(photo()), photo())
    assert gain > 4


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("missing.png", 1, "missing.png: no such file"),
        ("a.png -m restomer", 2, "Did you mean 'restormer'?"),
        ("a.png -m taylorformer", 2, "model for dehaze"),
        ("a.png -m best", 1, "real_denoising.pth"),
        ("a.png --weights missing.pth", 1, "missing.pth"),
        ("a.png --weights a.png", 1, "not a weights file"),
        ("a.png -m lite --weights a.png", 2, "not both"),
        ("a.png --tile 3", 2, "Tile size 3"),
        ("a.png --tile -1", 2, "negative"),
        ("a.png --tile 64 --overlap 64", 2, "Overlap 64"),
        ("a.png --tile big", 2, "--tile"),
        ("a.png --device cuda:99", 2, "cuda:99"),
        ("a.png --precision int4", 2, "--precision"),
        ("a.png --strength 3", 2, "between 0 and 2"),
        ("a.png --crop 1,2", 2, "X,Y,W,H"),
        ("a.png --crop 90,0,20,20", 1, "outside the 96x64"),
        ("a.png --max-megapixels 0.001", 1, "over the limit"),
        ("a.png -o a.png/b.png", 1, "cannot write a.png/b.png"),
        ("a.png -o b.xyz", 2, "xyz"),
        ("a.png -o b.png --format jpg", 2, "contradicts"),
        ("a.png -o a.png --overwrite", 2, "is the input"),
        ("a.png -o . --overwrite", 2, "is the input"),
        ("a.png -o - --json", 2, "stdout"),
        ("a.png --right a.png", 2, "dual-pixel"),
        ("a.png --files-from missing.txt", 2, "missing.txt"),
        ("", 2, "Name a picture"),
    ],
)
def test_mistakes_get_one_line_and_change_nothing(restore, arguments, status, words):
    before = Path(write("a.png")).read_bytes()
    restore("denoise", *arguments.split()).refused(status, words)
    assert visible_files() == ["a.png"]
    assert Path("a.png").read_bytes() == before


def test_an_idle_model_says_so_and_suggests_others(restore):
    network = tiny("restormer")
    torch.nn.init.zeros_(network.output.weight)
    torch.save(network.state_dict(), "idle.pth")
    ran = restore("deblur", write("a.png"), "--weights", "idle.pth")
    assert "changed almost nothing" in ran.err
    assert "restormer-defocus" in ran.err
    assert "changed almost nothing" not in restore("denoise", "a.png").err


def test_a_model_that_returns_nan_writes_nothing(restore):
    network = tiny("restormer")
    torch.nn.init.constant_(network.output.weight, torch.nan)
    torch.save(network.state_dict(), "w.pth")
    restore("denoise", write("a.png"), "--weights", "w.pth").refused(1, "not numbers")
    assert visible_files() == ["a.png", "w.pth"]


def test_dual_pixel_takes_left_then_right(restore):
    network = tiny("restormer", in_channels=6, dual_pixel=True)
    torch.save(network.state_dict(), "w.pth")
    left, right = write("l/a.png", photo()), write("r/a.png")
    restore("deblur", left, "--weights", "w.pth").refused(2, "--right")
    assert (
        restore("deblur", "l", "--right", "r", "--weights", "w.pth", "--precision", "fp32").status
        == 0
    )
    both = torch.from_numpy(np.dstack([photo(), pixels_of(right)])).permute(2, 0, 1)[None] / 255
    expected = network(both)[0].detach().clamp(0, 1).permute(1, 2, 0) * 255
    assert np.abs(pixels_of("l_deblurred/a.png") - expected.numpy()).max() < 0.6


def test_a_crop_previews_the_full_result(restore):
    write("a.png", photo(200, 300) // 2 + 110)
    restore("dehaze", "a.png")
    restore("dehaze", "a.png", "--crop", "40,30,100,50", "--compare")
    part = np.s_[30:80, 40:140]
    crop = pixels_of("a_dehazed_crop.png")
    assert decibels(crop, pixels_of("a_dehazed.png")[part]) > 60
    both = np.hstack([pixels_of("a.png")[part], crop])
    assert np.array_equal(pixels_of("a_dehazed_crop_compare.png"), both)


def test_progress_counts_tiles_and_estimates_the_rest(restore, monkeypatch):
    clock = iter(range(10_000))
    monkeypatch.setattr(display, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    lines = restore("denoise", write("a.png"), "--tile", 32).err.splitlines()
    assert "tile " in lines[0]
    assert " s left" in lines[0]
    assert restore("denoise", "a.png", "-q", "--overwrite").err == ""


def test_names_stay_text_on_the_terminal(restore):
    ran = restore("denoise", "[red]a\x1b[2J\n.png")
    ran.refused(1, "[red]a\\x1b[2J\\n.png")


def test_models_lists_and_describes(restore):
    records = restore("models", "--json").records
    defaults = {r["task"]: r["name"] for r in records if r["default"]}
    assert defaults == {
        "denoise": "lite",
        "deblur": "restormer",
        "derain": "lite",
        "dehaze": "lite",
        "segment": "setr",
    }
    assert all(r["cached"] == r["name"].startswith("lite") and r["licence"] for r in records)
    assert "38.99 dB on Rain100L" in restore("models", "list", "derain").out
    assert "SHA-256" in restore("models", "info", "dehaze", "best").out
    restore("models", "download", "restormer").refused(2, "denoise/restormer or deblur/restormer")
    restore("models", "remove", "denoise/lite").refused(2, "not a download")
    restore("models", "download", "taylorformer").refused(1, "OTS-MB-TaylorFormer-L.pth from https")


def test_a_users_catalogue_adds_a_local_model(restore):
    torch.save(tiny("uformer").state_dict(), "w.pth")
    Path(".catalog.toml").write_text('[[model]]\ntask = "derain"\nname = "ours"\nfile = "w.pth"')
    assert restore("derain", write("a.png"), "-m", "ours", "--json").records[0]["model"] == "ours"
    Path(".catalog.toml").write_text('[[model]]\ntask = "derain"\nnom = "ours"')
    restore("models").refused(2, ".catalog.toml", "nom")


def test_info_and_version(restore):
    assert restore("--version").out == f"restore {restore_cli.__version__}\n"
    assert restore("info", "--json").records[0]["cache"] == os.environ["RESTORE_CACHE"]


def test_help_and_models_import_no_torch():
    script = """
import sys
from restore_cli.cli.app import run
for line in ("--help", "denoise --help", "models", "models info lite", "models verify denoise/lite",
             "models download --all", "models remove --all"):
    run(line.split())
sys.exit(len({"torch", "cv2", "numpy"} & set(sys.modules)))
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("derain -m r", ["restormer"]),
        ("bench segment set -m setr-m", ["setr-mla"]),
        ("models info derain/l", ["derain/lite"]),
    ],
)
def test_the_shell_completes_model_names(typed, offered):
    words = {"COMP_WORDS": f"restore {typed}", "COMP_CWORD": str(len(typed.split()))}
    environment = os.environ | words | {"_RESTORE_COMPLETE": "complete_bash"}
    assert spawn(env=environment, text=True).communicate()[0].split() == offered
