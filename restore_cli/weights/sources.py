"""Gets one file from one source: a plain address, the Hugging Face Hub, Drive or a share page."""

import io
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from restore_cli.errors import DownloadError, reason
from restore_cli.weights.catalog import Source

HEAD_START = 2.0
PATIENCE = 5.0
STALL = 30.0

Progress = Callable[[int, int | None], None]


def address(source: Source, file: str) -> str:
    """Where a person would go for the file."""
    if source.hub:
        return (
            f"https://huggingface.co/{source.hub}/resolve/{source.revision}/{source.file or file}"
        )
    if source.drive_folder:
        return f"https://drive.google.com/drive/folders/{source.drive_folder}"
    return source.url or source.share_page or ""


def host(source: Source) -> str:
    return urlsplit(address(source, "")).netloc


def in_hub_cache(source: Source, file: str) -> Path | None:
    """Where another program has already put the file, if one has. Uses no network."""
    if not source.hub:
        return None
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(source.hub, source.file or file, revision=source.revision)
    return Path(found) if isinstance(found, str) else None


def probe(sources: Sequence[Source], file: str) -> Iterator[tuple[Source, str | None]]:
    """Each source in order, with the reason to skip it, if there is one.

    The download libraries retry a silent host for minutes, and a name lookup has no timeout at
    all. So each host is tried from a thread that can be abandoned, and once one is slow the
    others are tried at the same time, which bounds the wait for all of them together.
    """
    answers: dict[Source, tuple[Future[str | None], float]] = {}

    def ask(source: Source) -> tuple[Future[str | None], float]:
        if source not in answers:
            answer: Future[str | None] = Future()
            answers[source] = answer, time.monotonic() + PATIENCE
            threading.Thread(
                target=lambda: answer.set_result(_obstacle(source, file)), daemon=True
            ).start()
        return answers[source]

    for source in sources:
        answer, deadline = ask(source)
        if not wait([answer], min(HEAD_START, deadline - time.monotonic())).done:
            for other in sources:
                ask(other)
            wait([answer], deadline - time.monotonic())
        yield source, answer.result() if answer.done() else "no answer"


def _obstacle(source: Source, file: str) -> str | None:
    try:
        if source.hub:
            from huggingface_hub import get_hf_file_metadata, hf_hub_url

            url = hf_hub_url(source.hub, source.file or file, revision=source.revision)
            get_hf_file_metadata(url, timeout=PATIENCE)
        else:
            import requests

            requests.head(address(source, file), timeout=PATIENCE)  # any status proves it is there
    except Exception as error:
        return describe(error)
    return None


def download(source: Source, file: str, folder: Path, progress: Progress) -> Path:
    """Fetch into `folder`, which is this source's own: what is left there is resumed."""
    try:
        if source.hub:
            return _from_hub(source.hub, source.revision, source.file or file, folder, progress)
        return _from_web(source, file, folder, progress)
    except Exception as error:  # requests, httpx, xet and gdown share no base class
        raise DownloadError(describe(error)) from error


def describe(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return f"HTTP {status}"
        if isinstance(cause, OSError) and isinstance(cause.strerror, str):
            return cause.strerror.lower()
        cause = cause.__cause__ or cause.__context__
    if drive := re.match(r"Failed to retrieve file url:\n\n(.+?)\n\n", str(error), re.S):
        return " ".join(drive[1].split()).rstrip(".")  # gdown quotes Drive, as on a spent quota
    return "no answer" if "Timeout" in type(error).__name__ else reason(error)[:120]


def _from_hub(repository: str, revision: str, file: str, folder: Path, progress: Progress) -> Path:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class Relay(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(
                total=options.get("total"), initial=options.get("initial", 0), file=io.StringIO()
            )

        def display(self, *_: Any, **__: Any) -> None:
            progress(int(self.n), int(self.total) if self.total else None)

    relay: Any = Relay
    return Path(
        hf_hub_download(repository, file, revision=revision, local_dir=folder, tqdm_class=relay)
    )


def _from_web(source: Source, file: str, folder: Path, progress: Progress) -> Path:
    import gdown

    common: dict[str, Any] = {"quiet": True, "use_cookies": False, "timeout": STALL, "retries": 2}
    url = address(source, file)
    if source.share_page:
        url += "&download=1" if "?" in url else "?download=1"
    if source.drive_folder:
        listing: Any = gdown.download_folder(id=source.drive_folder, skip_download=True, **common)
        found = [item.id for item in listing if Path(item.path).name == file]
        if not found:
            raise DownloadError(f"the folder has no {file}")
        url = f"https://drive.google.com/uc?id={found[0]}"
    fetch = partial(gdown.download, url, str(folder / file), resume=True, progress=progress)
    try:
        fetch(**common)
    except gdown.exceptions.DownloadError as error:
        if "byte range" not in str(error):
            raise
        shutil.rmtree(folder)  # the server cannot resume, so what has come is in the way
        folder.mkdir()
        fetch(**common)
    return folder / file
