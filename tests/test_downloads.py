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
import torch
from conftest import spawn, tiny, write

from restore_cli.weights import catalog, sources, store


def saved(content):
    torch.save(content, file := io.BytesIO())
    return file.getvalue()


WEIGHTS = saved({"params": tiny("restormer").state_dict(), "padding": torch.zeros(500_000)})
DIGEST = hashlib.sha256(WEIGHTS).hexdigest()
BODIES = {
    "html": b"<!DOCTYPE html><p>Sign in",
    "other": saved({"intro.weight": torch.ones(1)}),
    "altered": WEIGHTS[:-1] + b"!",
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
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.send_header("Content-Length", len(body) - start)
        self.send_header("ETag", f'"{DIGEST}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if send_body:
            self.wfile.write(body[start : 1_200_000 if mode == "cut" and not start else None])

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


def test_our_catalogue_starts_with_the_authors():
    published = [entry for entry in catalog.entries() if not entry.builtin]
    assert len(published) == 13 + 2 + 7 + 11
    assert all(store.trusted(entry)[0] is entry.sources[0] for entry in published)
    assert not any(entry.sources[0].mirror for entry in published)
