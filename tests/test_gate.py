"""Every written file is whole or absent, is no input, replaces nothing and stays private."""

import contextlib
import errno
import os
import stat
from pathlib import Path

import pytest
from conftest import visible_files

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
