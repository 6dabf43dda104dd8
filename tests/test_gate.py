"""Every written file is whole or absent, is no input, replaces nothing and stays private."""

import contextlib
import errno
import os
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import noisy, photo, pixels_of, spawn, tiny, visible_files, write
from test_segment import segmenter

from restore_cli import formats, images
from restore_cli.errors import OutputExistsError, UsageError, WriteError
from restore_cli.system.atomic import Gate

resource = pytest.importorskip("resource")


@contextlib.contextmanager
def size_limit(size):
    """As `ulimit -f`: the write that crosses the limit is short, and only the next one fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(name):
    return stat.S_IMODE(os.stat(name).st_mode)


def test_a_failure_that_the_encoder_swallows_still_counts():
    def careless(file):
        with contextlib.suppress(OSError):
            file.write(bytes(100_000))

    with size_limit(1000), pytest.raises(WriteError, match="too large"), Gate().open("a") as file:
        careless(file)
    assert visible_files() == []


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_file_that_appears_meanwhile_is_kept(monkeypatch, hard_links):
    def unsupported(*_):
        raise OSError(errno.EPERM, "no hard links here")

    if not hard_links:
        monkeypatch.setattr(os, "link", unsupported)
    with pytest.raises(OutputExistsError), Gate().open("a") as file:
        file.write(b"ours")
        Path("a").write_text("theirs")
    Gate().write_text("b", "ours")
    Gate().write_text("b", "ours")
    assert {name: Path(name).read_text() for name in visible_files()} == {
        "a": "theirs",
        "b": "ours",
    }


def test_an_input_is_refused_by_any_name():
    Path("a").write_text("input")
    gate = Gate(["a"], overwrite=True)
    os.link("a", "hard"), os.symlink("a", "soft"), os.symlink(".", "here")
    for name in ("a", "hard", "soft", "here/a", "new/../a", Path("a").absolute()):
        with pytest.raises(UsageError, match="is the input a"):
            gate.check(name)
        with pytest.raises(UsageError, match="is the input a"):
            gate.write_text(name, "output")
    assert Path("a").read_text() == "input"


@pytest.mark.parametrize(
    ("names", "words"),
    [("a", "--overwrite"), (".", "a folder"), ("a/b", "not a directory"), ("b ./b", "different")],
)
def test_check_names_the_obstacle(names, words):
    Path("a").touch()
    Gate().check("new/b", os.devnull)
    with pytest.raises(UsageError, match=words):
        Gate().check(*names.split())


@pytest.mark.parametrize(
    ("source", "old", "expected"),
    [
        (0o644, None, 0o644),
        (0o777, None, 0o644),
        (0o444, None, 0o644),
        (0o600, None, 0o600),
        (0o660, None, 0o640),
        (0o644, 0o400, 0o400),
        (0o644, 0o664, 0o664),
        (0o600, 0o644, 0o600),
    ],
)
def test_permissions(source, old, expected):
    for name, mode in {"in": source, "out": old}.items():
        if mode:
            Path(name).touch(), os.chmod(name, mode)
    with Gate(overwrite=True).open("out", ["in"]):
        (partial,) = Path().glob(".restore-*")
        assert mode_of(partial) == expected
    assert mode_of("out") == expected


@pytest.mark.parametrize(
    "extension", sorted({kind: e for e, kind in formats.WRITABLE.items()}.values())
)
def test_a_short_write_leaves_no_file_in_any_format(restore, extension):
    if formats.WRITABLE[extension] == "HEIF":
        pytest.importorskip("pillow_heif")
    command = "denoise", write("a.png", noisy(photo(32, 48))), "-o", f"b{extension}"
    assert restore(*command).status == 0
    size = os.path.getsize(command[-1])
    os.unlink(command[-1])
    for limit in (size // 2, size - 1):
        with size_limit(limit):
            restore(*command).refused(1, f"cannot write b{extension}: file too large")
        assert visible_files() == ["a.png"]


@pytest.fixture
def by_colour(monkeypatch):
    monkeypatch.setattr("restore_cli.api.load", lambda *_, **__: segmenter())


@pytest.mark.parametrize("task", ["deblur", "derain", "dehaze"])
def test_a_result_is_written_with_its_comparison_or_not_at_all(restore, task):
    command = task, write("a.bmp"), "-m", "lite", "--compare"
    with size_limit(os.path.getsize("a.bmp") + 100):
        restore(*command).refused(1, "_compare.bmp: file too large")
    assert visible_files() == ["a.bmp"]


def test_a_mask_is_written_with_its_side_files_or_not_at_all(restore, by_colour):
    command = "segment", write("a.png"), "--overlay"
    for limit in (50, 8000):
        with size_limit(limit):
            restore(*command).refused(1, "file too large")
        assert visible_files() == ["a.png"]


def test_unbuffered_stdout_is_whole_or_empty():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    options = {"env": os.environ | {"PYTHONUNBUFFERED": "1"}, "preexec_fn": limit}
    with open("b.png", "wb") as picture, open("report", "wb") as report:
        runs = [
            spawn("denoise", write("a.png"), "-o", "-", stdout=picture, **options),
            spawn("denoise", "a.png", "--dry-run", "--json", stdout=report, **options),
        ]
    for process in runs:
        (line,) = process.communicate()[1].splitlines()
        assert (process.returncode, b"stdout: file too large" in line) == (1, True)
    assert os.path.getsize("b.png") == 0


def test_skip_existing_replaces_neither_results_nor_side_files(restore, by_colour):
    write("a_denoised.png", photo())
    ran = restore("denoise", write("a.png"), "--skip-existing", "--compare", "--json")
    assert ran.records[0]["status"] == "skipped"
    assert np.array_equal(pixels_of("a_denoised.png"), photo())
    write("ph/a.jpg"), Path("ph/a.json").write_text("mine")
    command = "segment", "ph", "-o", "ph"
    restore(*command).refused(2, "a.json exists")
    (record,) = restore(*command, "--skip-existing", "--json").records
    assert (record["status"], Path("ph/a.json").read_text()) == ("ok", "mine")
    assert "a.json was not written" in record["notes"][0]


@pytest.mark.parametrize(
    ("name", "flags", "status"),
    [
        ("b.png", [], "failed"),
        ("b.png", ["--skip-existing"], "skipped"),
        ("b_compare.png", [], "failed"),
        ("b_compare.png", ["--skip-existing"], "ok"),
    ],
)
def test_a_file_that_appears_during_a_run_is_kept(restore, monkeypatch, name, flags, status):
    def read_slowly(*arguments, read=images.read, **options):
        Path(name).write_text("theirs")
        return read(*arguments, **options)

    monkeypatch.setattr(images, "read", read_slowly)
    ran = restore("denoise", write("a.png"), "-o", "b.png", "--compare", "--json", *flags)
    assert (ran.records[0]["status"], Path(name).read_text()) == (status, "theirs")


def test_weights_lists_and_stdin_are_inputs_too(restore):
    torch.save(tiny("uformer").state_dict(), "w.pth")
    Path("list").write_text(write("a.png"))
    for target, flags in {"w.pth": "a.png --weights w.pth", "list": "--files-from list"}.items():
        os.link(target, "a_denoised.png")
        restore("denoise", *flags.split(), "--overwrite").refused(2, f"is the input {target}")
        os.unlink("a_denoised.png")
    with open("a.png", "rb") as source:
        process = spawn("denoise", "-", "-o", "a.png", "--overwrite", stdin=source)
    assert b"is the input" in process.communicate()[1]


def test_results_of_private_pictures_are_private(restore):
    os.chmod(write("in/sub/a.png"), 0o600), write("in/sub/b.png"), os.chmod("in", 0o700)
    restore("denoise", "in", "--compare")
    names = ("", "sub", "sub/a.png", "sub/a_compare.png", "sub/b.png")
    modes = [mode_of(f"in_denoised/{name}") for name in names]
    assert modes == [0o700, 0o755, 0o600, 0o600, 0o644]


def test_a_groups_right_to_read_passes_to_no_other_group(monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "not a member")

    Path("in").touch(0o640)
    Gate().write_text("same", "", ["in"])
    monkeypatch.setattr(os, "fchown", refuse)
    Gate().write_text("other", "", ["in"])
    assert (mode_of("same"), mode_of("other")) == (0o640, 0o600)


@pytest.mark.parametrize("option", ["--csv", "--html", "--markdown", "--latex"])
def test_benchs_reports_pass_the_gate(restore, option):
    torch.save(tiny("restormer").state_dict(), "w.pth")
    picture = write("clean/a.png", photo(32, 32))
    command = "bench", "denoise", "clean", "--sigma", 25, "--weights", "w.pth", "-q", option
    for name in (picture, "w.pth"):
        restore(*command, name, "--overwrite").refused(2, "is the input")
    with size_limit(20):
        restore(*command, "report").refused(1, "file too large")
    assert visible_files() == [picture, "w.pth"]
    Path("report").write_text("mine")
    restore(*command, "report").refused(2, "--overwrite")


def test_trained_weights_pass_the_gate(restore, monkeypatch):
    monkeypatch.setattr("restore_cli.training.samples.VALIDATION_SAMPLES", 3)
    pictures = [write(f"clean/{index}.png", photo(80 + index, 90)) for index in range(4)]
    command = "train denoise --data clean -o m.safetensors --patch 16 --batch 2 --steps 1"
    with size_limit(100_000):
        ran = restore(*command.split())
    assert (ran.status, visible_files()) == (1, pictures)
    assert "cannot write m.safetensors: file too large" in ran.err
    os.link(pictures[0], "m.safetensors")
    ran = restore(*command.split(), "--overwrite")
    assert (ran.status, "is the input" in ran.err) == (2, True)


def test_training_never_replaces_the_file_of_the_model_that_it_starts_from(restore):
    Path("mine.safetensors").write_bytes(b"weights")
    entry = '[[model]]\ntask = "denoise"\nname = "mine"\nfile = "mine.safetensors"'
    Path(".catalog.toml").write_text(entry)
    options = ("--data", ".", "--from", "mine", "-o", "mine.safetensors", "--overwrite")
    restore("train", "denoise", *options).refused(2, "is the input")
