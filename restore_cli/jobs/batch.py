"""Runs a plan: files in, files out, one outcome for each, in order."""

import io
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from restore_cli import formats, images, machine, workers
from restore_cli.api import Restorer
from restore_cli.errors import ImageError
from restore_cli.images import Picture
from restore_cli.images.writing import check_size
from restore_cli.jobs.plan import STREAM, Job, Outcome
from restore_cli.pipeline import Crop, plan_for

IN_FLIGHT_BYTES = 1 << 30
IN_FLIGHT_ON_A_GPU = 8
LARGE_PICTURE_BYTES = 100 << 20


@dataclass(frozen=True)
class Settings:
    format: str | None = None
    quality: int | None = None
    strip_metadata: bool = False
    crop: Crop | None = None
    max_megapixels: float = formats.MAX_MEGAPIXELS


def _make_room(picture: Picture) -> None:
    """Decoder, model and encoder each keep their freed memory; with a huge picture it adds up."""
    if picture.pixels.nbytes > LARGE_PICTURE_BYTES:
        machine.release_freed_memory()


class Batch:
    """The calling thread decodes the next picture while others restore and write earlier ones."""

    def __init__(
        self, restorer: Restorer, settings: Settings, on_tiles: Callable[[Job, float, int], None]
    ) -> None:
        self.restorer, self.settings, self.on_tiles = restorer, settings, on_tiles
        self.stop = threading.Event()

    def run(self, jobs: Iterable[Job], on_outcome: Callable[[Outcome], None]) -> None:
        width = min(workers.count(), 8) + 1 if self.restorer.device == "cpu" else IN_FLIGHT_ON_A_GPU
        budget = min(IN_FLIGHT_BYTES, machine.free_memory() // 2)
        flying: deque[tuple[Future[Outcome], int]] = deque()

        def land_until(count: int, room: float) -> None:
            while flying and (
                len(flying) > count or sum(size for _, size in flying) > room or flying[0][0].done()
            ):
                on_outcome(flying.popleft()[0].result())

        with ThreadPoolExecutor(width, thread_name_prefix="restore-file") as pool:
            try:
                for job in jobs:
                    work, size = self._open(job)
                    land_until(width - 1, budget - size)
                    flying.append((pool.submit(work), size))
                land_until(0, 0)
            finally:
                self.stop.set()

    def _open(self, job: Job) -> tuple[Callable[[], Outcome], int]:
        """The rest of the job's work, and the memory that it will take."""
        if job.skip or job.error:
            return partial(Outcome.unworked, job), 0
        started = time.perf_counter()
        try:
            source = sys.stdin.buffer.read() if job.input == STREAM else job.input
            views = [images.read(source, max_megapixels=self.settings.max_megapixels)]
            if job.right:
                views.append(images.read_named(job.right))
            check_size(views[0], self._format(job, views[0]))
        except ImageError as error:
            return partial(Outcome, job, "failed", error=str(error)), 0
        _make_room(views[0])
        plan = plan_for(self.restorer.engine, self.restorer.options, *views[0].pixels.shape[:2])
        working = math.prod(plan.tile_shape) * plan.together * self.restorer.engine.bytes_per_pixel
        size = 3 * views[0].pixels.nbytes + working * (self.restorer.device == "cpu")
        return partial(self._finish, job, views, time.perf_counter() - started), size

    def _finish(self, job: Job, views: list[Picture], seconds: float) -> Outcome:
        started, crop = time.perf_counter() - seconds, self.settings.crop
        try:
            with workers.stopping_on(self.stop):
                result = self.restorer.restore(
                    views[0],
                    right=views[1] if job.right else None,
                    crop=crop,
                    on_progress=partial(self.on_tiles, job),
                )
            picture = result.picture
            if self.settings.strip_metadata:
                picture = replace(picture, metadata=picture.metadata.stripped())
            if job.comparison:
                pixels = np.hstack(
                    [(views[0].crop(*crop) if crop else views[0]).pixels, picture.pixels]
                )
                both = replace(picture, pixels=pixels, metadata=picture.metadata.stripped())
                images.save(both, job.comparison, quality=self.settings.quality)
            views.clear()  # the encoder needs the input's memory
            _make_room(picture)
            notes = picture.notes + self._write(job, picture)
        except (ImageError, MemoryError) as error:
            return Outcome(job, "failed", error=str(error) or "out of memory")
        return Outcome(job, "ok", time.perf_counter() - started, None, notes, result.change_db)

    def _format(self, job: Job, picture: Picture) -> str:
        if job.output != STREAM:
            return formats.format_of(Path(job.output).suffix)
        if self.settings.format:
            return formats.format_of(self.settings.format)
        return picture.format if picture.format and picture.format != "GIF" else "PNG"

    def _write(self, job: Job, picture: Picture) -> tuple[str, ...]:
        if job.output != STREAM:
            return images.save(picture, job.output, quality=self.settings.quality)
        encoded = io.BytesIO()
        notes = images.encode(
            picture, encoded, self._format(job, picture), quality=self.settings.quality
        )
        sys.stdout.buffer.write(encoded.getbuffer())
        sys.stdout.buffer.flush()
        return notes
