"""Every address here is a server on the loopback interface that the test has started."""

import hashlib
import io
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import gdown
import pytest
import requests
import safetensors.torch
import torch
from conftest import spawn, tiny, write

from restore_cli.weights import catalog, sources, store


def saved(content, **options):
    torch.save(content, file := io.BytesIO(), **options)
    return file.getvalue()


WEIGHTS = saved({"params": tiny("restormer").state_dict(), "padding": torch.zeros(500_000)})
DIGEST = hashlib.sha256(WEIGHTS).hexdigest()
BODIES = {
    "html": b"<!DOCTYPE html><p>Sign in",
    "other": saved({"intro.weight": torch.ones(1)}),
    "altered": WEIGHTS[:-1] + b"!",
    "safetensors": safetensors.torch.save({"a": torch.zeros(1000)}),
    "legacy": saved({"a": torch.zeros(10_000)}, _use_new_zipfile_serialization=False),
    "quota": b'<html>\n<p class="uc-error-subcaption">Too many users have viewed or downloaded '
    b"this file recently. Please try accessing the file again later.</p>\n</html>",
}


class Handler(BaseHTTPRequestHandler):
    """The first part of the path says how to behave."""

    def do_HEAD(self):
        self.answer(send_body=False)

    def do_GET(self):
        self.server.gets.append((self.path, self.headers["Range"]))
        self.answer(send_body=True)

    def answer(self, send_body):
        mode = self.path.split("/")[1]
        if mode.isdigit():
            return self.send_error(int(mode))
        body = BODIES.get(mode, WEIGHTS)
        start = int((self.headers["Range"] or "bytes=0-")[6:].split("-")[0])
        if "/half/" in self.path:  # and no length
            self.send_response(200), self.end_headers()
            return self.wfile.write(body[: len(body) // 2] if send_body else b"")
        start = 0 if mode == "no-range" else start
        is_cut = (mode == "cut" and not start) or (
            mode == "no-range" and len(self.server.gets) == 1
        )
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.send_header("Content-Length", len(body) - start)
        if mode == "quota":
            self.send_header("Content-Type", "text/html")
        self.send_header("ETag", f'"{DIGEST}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if send_body:
            self.wfile.write(body[start : 1_200_000 if is_cut else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.gets, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.delenv("RESTORE_OFFLINE")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", os.path.abspath(".cache/hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield server
        server.shutdown()


def offer(*places, sha256=DIGEST, task="denoise", name="mine"):
    tables = (f'{{ url = "{p}/w.pth" }}' if p.startswith("http") else p for p in places)
    Path(".catalog.toml").write_text(
        f'[[model]]\ntask = "{task}"\nname = "{name}"\nfile = "w.pth"\n'
        f"sources = [{', '.join(tables)}]\n" + (f'sha256 = "{sha256}"' if sha256 else "")
    )
    return catalog.find(task, name)


def test_a_model_is_downloaded_once(server, restore):
    entry = offer(f"{server.url}/good")
    for output in ("b.png", "c.png"):
        assert restore("denoise", write("a.png"), "-m", "mine", "-o", output).status == 0
    assert entry.path.read_bytes() == WEIGHTS
    assert len(server.gets) == 1


def test_a_cut_download_resumes(server, restore):
    entry = offer(f"{server.url}/cut")
    assert restore("models", "download", "mine").status == 0
    assert entry.path.read_bytes() == WEIGHTS
    assert server.gets[-1][1] not in (None, "bytes=0-")


@pytest.mark.parametrize(
    ("mode", "why"),
    [("403", "HTTP 403"), ("404", "HTTP 404"), ("html", "web page"), ("altered", "wrong SHA-256")],
)
def test_a_bad_source_is_named_or_passed_over(server, restore, mode, why):
    entry = offer(f"{server.url}/{mode}")
    ran = restore("denoise", write("a.png"), "-m", "mine")
    ran.refused(1, why, f"{server.url}/{mode}/w.pth", str(entry.path))
    assert not entry.path.exists()
    offer(f"{server.url}/{mode}", f"{server.url}/good")
    assert restore("models", "download", "mine").status == 0
    assert entry.path.read_bytes() == WEIGHTS


def test_silent_and_closed_hosts_are_given_up(server, restore, monkeypatch):
    monkeypatch.setattr(sources, "HEAD_START", 0.1)
    monkeypatch.setattr(sources, "PATIENCE", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        offer(*(f"http://127.0.0.1:{s.getsockname()[1]}" for s in (silent, closed)))
        restore("models", "download", "mine").refused(1, "no answer", "connection refused")


def test_the_default_falls_back_but_a_named_model_does_not(server, restore):
    offer(f"{server.url}/404", task="deblur", name="restormer")
    named = restore("deblur", write("a.png"), "-m", "restormer", "--json")
    assert (named.status, named.records[0]["status"]) == (1, "failed")
    ran = restore("deblur", "a.png", "--json")
    assert (ran.status, ran.records[0]["model"]) == (0, "lite")
    assert "HTTP 404" in ran.err


@pytest.mark.parametrize("how", ["--offline", "RESTORE_OFFLINE", "HF_HUB_OFFLINE"])
def test_offline_asks_nobody(server, restore, monkeypatch, how):
    offer(f"{server.url}/good")
    monkeypatch.setenv(how.strip("-"), "1")
    flags = [how] if how.startswith("-") else []
    restore("denoise", write("a.png"), "-m", "mine", *flags).refused(1, "offline")
    assert not server.gets


def test_an_unknown_hash_is_pinned_by_the_first_download_that_loads(server, restore):
    entry = offer(f"{server.url}/other", f"{server.url}/good", sha256=None)
    assert DIGEST in restore("denoise", write("a.png"), "-m", "mine").err
    assert "first copy" in restore("models", "verify").out
    entry.path.write_bytes(BODIES["altered"])
    restore("denoise", "a.png", "-m", "mine", "--overwrite").refused(1, "SHA-256", "models remove")
    assert restore("models", "remove", "mine").status == 0
    assert not entry.path.exists()


def test_a_mirror_is_used_only_with_a_hash(server, restore):
    mirror = f'{{ url = "{server.url}/good/w.pth", mirror = true }}'
    offer(f"{server.url}/404", mirror, sha256=None)
    assert restore("models", "download", "mine").status == 1
    assert not any("good" in path for path, _ in server.gets)
    offer(f"{server.url}/404", mirror)
    assert restore("models", "download", "mine").status == 0


def test_a_share_page_is_asked_for_the_file(server, restore):
    offer(f'{{ share_page = "{server.url}/good/x?e=1" }}')
    assert restore("models", "download", "mine").status == 0
    assert server.gets[0][0].endswith("?e=1&download=1")


def test_a_drive_folder_is_searched_for_the_file(monkeypatch, tmp_path):
    listing = [SimpleNamespace(id="no", path="x.pth"), SimpleNamespace(id="yes", path="B/w.pth")]
    asked = []
    monkeypatch.setattr(gdown, "download_folder", lambda **_: listing)
    monkeypatch.setattr(gdown, "download", lambda url, *_, **__: asked.append(url))
    sources.download(catalog.Source(drive_folder="f"), "w.pth", tmp_path, print)
    assert asked == ["https://drive.google.com/uc?id=yes"]


def test_two_processes_share_one_download_from_the_hub(server):
    entry = offer('{ hub = "404/repo" }', '{ hub = "good/repo" }')
    both = [spawn("models", "download", "mine") for _ in range(2)]
    assert [(p.communicate()[1], p.returncode) for p in both] == [(b"", 0)] * 2
    assert entry.path.read_bytes() == WEIGHTS
    assert sum("w.pth" in path for path, _ in server.gets) == 1


def test_a_file_placed_by_hand_is_checked_and_used(restore):
    entry = offer("http://127.0.0.1:1")
    entry.path.parent.mkdir(parents=True)
    entry.path.write_bytes(BODIES["html"])
    restore("denoise", write("a.png"), "-m", "mine").refused(1, "SHA-256")
    entry.path.write_bytes(WEIGHTS)
    assert restore("denoise", "a.png", "-m", "mine").status == 0


def test_an_unwritable_cache_is_named(server, restore, monkeypatch):
    monkeypatch.setenv("RESTORE_CACHE", write("a.png"))
    offer(f"{server.url}/good")
    restore("models", "download", "mine").refused(1, "RESTORE_CACHE")


def load(restore):
    return restore("denoise", write("a.png"), "-m", "mine", "--overwrite", "-q")


def test_a_hash_holds_for_a_cached_file(server, restore):
    entry = offer(f"{server.url}/good", sha256=None)
    assert load(restore).status == 0
    hashed_source = f'{{ url = "{server.url}/good/w.pth", sha256 = "{"b" * 64}" }}'
    for places, sha256 in [([server.url], "a" * 64), ([server.url, hashed_source], None)]:
        offer(*places, sha256=sha256)
        load(restore).refused(1, "SHA-256", "models remove")
        restore("models", "download", "mine").refused(1, "SHA-256")
    offer(f"{server.url}/good", sha256=DIGEST.upper())
    assert load(restore).status == 0
    before = entry.path.stat()
    entry.path.write_bytes(BODIES["altered"])
    os.utime(entry.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    load(restore).refused(1, "SHA-256")


def test_a_mirrors_own_hash_is_the_one_reported(server, restore):
    mirror = f'{{ url = "{server.url}/good/w.pth", mirror = true, sha256 = "{DIGEST}" }}'
    entry = offer(f"{server.url}/404", mirror, sha256="a" * 64)
    assert restore("models", "download", "mine").status == restore("models", "verify").status == 0
    assert store.known_sha256(entry) == DIGEST


def test_a_download_that_does_not_load_is_kept_and_not_fetched_again(server, restore):
    entry = offer(f"{server.url}/other", sha256=None)
    messages = [load(restore).err for _ in range(2)]
    (kept,) = entry.path.parent.glob("*.rejected")
    assert all(str(kept) in message and "NAFNet" in message for message in messages)
    assert (kept.read_bytes(), len(server.gets), entry.path.exists()) == (BODIES["other"], 1, False)
    restore("models", "remove", "mine")
    assert not kept.exists()


@pytest.mark.parametrize("kind", ["good", "safetensors", "legacy"])
def test_half_a_file_of_unstated_length_is_refused(server, restore, kind):
    entry = offer(f"{server.url}/{kind}/half", sha256=None)
    restore("models", "download", "mine").refused(1, "cut short")
    assert not entry.path.exists()
    body = BODIES.get(kind, WEIGHTS)
    entry.path.write_bytes(body[: len(body) // 2])
    restore("models", "verify").refused(1, "cut short", "models remove")
    entry.path.write_bytes(body)
    assert restore("models", "verify").status == 0


def test_a_server_that_cannot_resume_is_asked_anew(server, restore):
    entry = offer(f"{server.url}/no-range")
    assert restore("models", "download", "mine").status == 0
    assert entry.path.read_bytes() == WEIGHTS


def test_drives_own_words_are_passed_on(server, restore, monkeypatch):
    send = requests.adapters.HTTPAdapter.send

    def to_our_server(adapter, request, **options):
        request.url = f"{server.url}/quota"
        return send(adapter, request, **options | {"proxies": {}})

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", to_our_server)
    offer('{ url = "https://drive.google.com/uc?id=abc" }')
    restore("models", "download", "mine").refused(1, "Too many users", "again later")


@pytest.mark.parametrize(("suffix", "status"), [(DIGEST[:8], 0), ("0123abcd", 1), ("20240131", 0)])
def test_a_hash_in_a_files_name_is_checked(server, restore, suffix, status):
    entry = offer(f'{{ url = "{server.url}/good/w-{suffix}.pth" }}', sha256=None)
    assert restore("models", "download", "mine").status == status
    entry.path.write_bytes(WEIGHTS)
    assert restore("models", "verify").status == status
    setr = catalog.find("segment", "setr")
    assert store.expected_sha256(setr, setr.sources[0]) == "061f24f5"


def test_an_unused_mirror_is_named(server, restore):
    mirror = f"{server.url}/good/w.pth"
    offer(f"{server.url}/404", f'{{ url = "{mirror}", mirror = true }}', sha256=None)
    restore("models", "download", "mine").refused(1, "HTTP 404", f"mirror {mirror} ")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("name = 2024", "model[0].name"),
        ('scores = [{ dataset = "x", psnr = "31.5" }]', "scores[0].psnr"),
        ('scores = [{ dataset = "x", psnr = nan }]', "scores[0].psnr"),
        ('sha256 = "abc"', "sha256"),
        ('sources = "http://127.0.0.1:1"', "sources"),
        ("sources = [{}]", "one of url"),
        ('folder = "x"', "folder"),
        ('task = "denoize"', "Did you mean 'denoise'"),
        ("size =", "line"),
    ],
)
def test_a_wrong_catalogue_gets_one_line(restore, line, words):
    usual = ['task = "denoise"', 'name = "a"', 'file = "w.pth"']
    lines = [other for other in usual if other[:4] != line[:4]]
    Path(".catalog.toml").write_text("\n".join(["[[model]]", line, *lines]))
    restore("models").refused(2, ".catalog.toml", words)


def test_our_catalogue_starts_with_the_authors():
    published = [entry for entry in catalog.entries() if not entry.builtin]
    assert len(published) == 13 + 2 + 7 + 11 + 4
    assert all(store.trusted(entry)[0] is entry.sources[0] for entry in published)
    assert not any(entry.sources[0].mirror for entry in published)
