"""What shell scripts rely on: steps, patterns, the JSON report, and one line for any error."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import noisy, photo, pixels_of, tiny, visible_files, write
from test_segment import segmenter

import restore_cli
from restore_cli import formats, images
from restore_cli.batch import selection
from restore_cli.cli import files

posix_only = pytest.mark.skipif(os.name != "posix", reason="uses pipes, devices or a shell")


def test_then_runs_the_steps_in_one_pass(restore):
    ran = restore("denoise", write("a.png"), "--then", "dehaze", "--then", "derain:lite", "--json")
    (record,) = ran.records
    assert record["steps"] == ["denoise", "dehaze", "derain"]
    assert (record["output"], record["models"]) == ("a_restored.png", ["lite"] * 3)
    first, second, third = map(restore_cli.load, record["steps"])
    expected = first.then(second).then(third)("a.png").pixels
    assert np.array_equal(pixels_of("a_restored.png"), expected)
    assert not np.array_equal(expected, first("a.png").pixels)


def test_a_mask_may_follow_a_restoration(restore, monkeypatch):
    models = {"denoise": restore_cli.load("denoise"), "segment": segmenter()}
    monkeypatch.setattr("restore_cli.api.load", lambda task, *_, **__: models[task])
    (record,) = restore("denoise", write("a.jpg"), "--then", "segment", "--json").records
    assert record["steps"] == ["denoise", "segment"]
    assert visible_files() == ["a.jpg", "a_segmented.json", "a_segmented.png"]
    expected = models["segment"](models["denoise"]("a.jpg")).labels
    assert np.array_equal(pixels_of("a_segmented.png"), expected)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--then", "dehase"], "Did you mean 'dehaze'?"),
        (["--then", "dehaze:none"], "no dehaze model 'none'"),
        (["--then", "segment", "--then", "dehaze"], "last step"),
        (["--crop", "1 0,0,8,8"], "X,Y,W,H"),
        (["--crop", "9" * 5000 + ",0,8,8"], "X,Y,W,H"),
        (["--shard", "1/" + "9" * 5000], "I/N"),
        (["--max-memory", "9" * 400 + "G"], "such as"),
        (["--max-megapixels", "nan"], "above 0"),
        (["-o", ""], "-o is empty"),
        ([""], "INPUT is empty"),
        (["-o", "-", "--compare"], "needs an output file"),
    ],
)
def test_wrong_usage(restore, arguments, words):
    restore("denoise", write("a.png"), *arguments).refused(2, words)
    assert visible_files() == ["a.png"]


def test_json_says_what_the_terminal_says(restore):
    (record,) = restore("deblur", write("a.png"), "--json").records
    assert (record["model"], record["steps"], record["device"]) == ("lite", ["deblur"], "cpu")
    assert any("Using lite instead" in note for note in record["notes"])
    (record,) = restore("denoise", "a.png", "--json").records
    assert 15 < record["change_db"] < 30
    assert record["notes"] == []
    network = tiny("restormer")
    torch.nn.init.zeros_(network.output.weight)
    torch.save(network.state_dict(), "idle.pth")
    (record,) = restore("derain", "a.png", "--weights", "idle.pth", "--json").records
    assert record["change_db"] == 100
    assert "changed almost nothing" in record["notes"][0]
    (record,) = restore("dehaze", "a.png", "--strength", 0, "--json").records
    assert (record["change_db"], record["steps"]) == (None, [])


def test_json_has_every_file_when_there_is_no_model(restore):
    ran = restore("denoise", write("a.png"), write("b.png"), "-m", "best", "--json")
    assert [record["status"] for record in ran.records] == ["failed", "failed"]


@pytest.mark.parametrize(
    ("flags", "taken"),
    [
        ("--include *.jpg", "a.JPG old/c.jpg x/old/[d].jpg"),
        ("--include *.jpg --include b* --exclude old", "a.JPG b.png"),
        ("--exclude x/old/ --exclude *.png", "a.JPG old/c.jpg"),
        ("--include old/*", "old/c.jpg"),
        ("--include **/*.jpg", "a.JPG old/c.jpg x/old/[d].jpg"),
        ("--include [d].jpg", "x/old/[d].jpg"),
    ],
)
def test_patterns(restore, flags, taken):
    for name in ("a.JPG", "b.png", "old/c.jpg", "x/old/[d].jpg"):
        write(f"in/{name}")
    records = restore("denoise", "in", *flags.split(), "--dry-run", "--json").records
    assert [Path(r["input"]).relative_to("in").as_posix() for r in records] == taken.split()
    assert records[-1]["left_out"] == {"by pattern": 4 - len(records)}


@posix_only
def test_what_is_left_out_is_counted(restore, monkeypatch):
    def scandir(path, real=os.scandir):
        if Path(path).name in ("lost+found", "locked"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    write("in/a.png"), os.mkfifo("in/b.png"), Path("in/c.MP4").touch(), os.mkdir("in/lost+found")
    monkeypatch.setattr(os, "scandir", scandir)
    ran = restore("denoise", "in")
    assert ran.status == 0
    assert "Left out 3 files: 1 not a file, 1 .mp4, 1 lost+found." in ran.err
    os.mkdir("in/locked")
    ran = restore("denoise", "in", "-o", "out", "--json")
    assert [record["status"] for record in ran.records] == ["ok", "failed"]
    assert "permission denied" in ran.records[1]["error"]
    assert ran.records[-1]["left_out"][".mp4"] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs long paths")
def test_a_very_deep_tree(restore):
    for depth in range(1101):
        os.mkdir(folder := "in" + "/d" * depth)
    write(f"{folder}/a.png")
    try:
        assert restore("denoise", "in", "-o", "out").status == 0
        assert pixels_of(f"out{folder[2:]}/a.png").shape == (64, 96, 3)
    finally:
        subprocess.run(["rm", "-rf", "in", "out"])  # too deep for pytest to remove


def test_a_crop_never_takes_the_results_name(restore):
    write("in/a.png")
    for source, output in (("in", "one/"), ("in/a.png", "two/")):
        restore("denoise", source, "--crop", "0,0,8,8", "-o", output)
        restore("denoise", source, "--skip-existing", "-o", output)
        sizes = {name: len(pixels_of(output + name)) for name in visible_files(output)}
        assert sizes == {"a.png": 64, "a_crop.png": 8}


def test_raw_files_get_tiffs_of_their_own(restore):
    write("in/a.jpg"), write("in/b.tif"), Path("in/a.CR2").touch(), Path("in/b.dng").touch()
    records = restore("denoise", "in", "--dry-run", "--json").records
    assert [Path(r["output"]).name for r in records] == ["a.tif", "a.jpg", "b.dng.tif", "b.tif"]


def test_a_comparison_too_wide_for_its_format(restore, monkeypatch):
    narrow = formats.FORMATS["WEBP"]._replace(longest_side=150)
    monkeypatch.setitem(formats.FORMATS, "WEBP", narrow)
    restore("denoise", write("a.webp", photo(90, 90)), "--compare").refused(1, "--compare needs")
    assert restore("denoise", write("b.webp"), "--compare").status == 0
    assert pixels_of("b_denoised_compare.webp").shape[:2] == (128, 96)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_frames_on_stdin_are_never_dropped(restore, monkeypatch, name):
    frames = io.BytesIO(Path(write(name)).read_bytes() * 10)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(frames))
    restore("denoise", "-", "-o", "b.png").refused(1, "stdin")
    assert visible_files() == [name]


@posix_only
def test_endless_input_is_refused(restore, monkeypatch):
    monkeypatch.setattr(selection, "LONGEST_STREAM", 1 << 21)
    restore("denoise", "--files-from", "/dev/zero").refused(2, "over the limit")


@posix_only
def test_a_device_is_written_into(restore):
    assert restore("denoise", write("a.png"), "-o", os.devnull).status == 0
    assert Path(os.devnull).is_char_device()


@posix_only
@pytest.mark.parametrize(("make", "what"), [("mkdir", "a folder"), ("mkfifo", "a pipe")])
def test_only_a_file_is_a_result(restore, make, what):
    getattr(os, make)("a_denoised.png")
    restore("denoise", write("a.png"), "--skip-existing").refused(1, f"it is {what}")


@pytest.mark.parametrize("place", ["read", "encode"])
def test_an_unexpected_error_costs_one_file_and_one_line(restore, monkeypatch, place):
    real, errors = getattr(images, place), [KeyError("odd")]

    def fail_once(*arguments, **options):
        with contextlib.suppress(IndexError):
            raise errors.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(images, place, fail_once)
    command = "denoise", write("in/a.png"), write("in/b.png", noisy(photo())), "-o", "out", "-q"
    restore(*command).refused(1, "KeyError", "RESTORE_DEBUG")
    assert len(visible_files("out")) == 1
    monkeypatch.setenv("RESTORE_DEBUG", "1")
    errors.append(KeyError("odd"))
    with pytest.raises(KeyError):
        restore(*command, "--overwrite")


def test_no_traceback_from_anywhere(restore, monkeypatch):
    monkeypatch.setattr(files, "Plan", None)
    restore("denoise", "a.png").refused(1, "unexpected TypeError")


@posix_only
@pytest.mark.parametrize(
    ("line", "status", "lines"),
    [
        ("denoise --files-from - <&-", 2, 1),
        ("denoise a.png --dry-run >&-", 1, 1),
        ("denoise missing.png 2>&-", 1, 0),
        ("denoise é.png --dry-run >/dev/null", 0, 0),
    ],
)
def test_closed_streams(line, status, lines):
    write("a.png"), write("é.png")
    script = f'PYTHONIOENCODING=ascii "$0" -m restore_cli {line}'
    ran = subprocess.run(["sh", "-c", script, sys.executable], capture_output=True)
    assert (ran.returncode, len(ran.stderr.splitlines()), ran.stdout) == (status, lines, b"")
