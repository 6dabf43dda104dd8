"""One job on one device: the picture is decoded, meets the models, and its files are written."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO, Self

import numpy as np

from restore_cli import api, formats, images, tasks
from restore_cli.batch.jobs import Job, Outcome, Settings, Step
from restore_cli.batch.selection import read_stream
from restore_cli.errors import (
    ImageError,
    OutputExistsError,
    RestoreError,
    UsageError,
    debugging,
    describe,
)
from restore_cli.events import Listener
from restore_cli.images import Picture
from restore_cli.inference.loop import OnProgress
from restore_cli.inference.pipeline import COPIES_HELD, Pipeline
from restore_cli.inference.segmenting import SegmentationPipeline
from restore_cli.masks import classes as class_lists
from restore_cli.masks.segmentation import Segmentation
from restore_cli.system import machine
from restore_cli.system.atomic import STREAM, Gate

LARGE_PICTURE_BYTES = 100 << 20

Writer = Callable[[BinaryIO], Sequence[str] | None]
"""Fills a file, and returns a line for each thing that it could not keep."""


class Processor:
    """The loaded models of a run's steps: any that restore, and then perhaps one that segments."""

    def __init__(self, models: Sequence[Any], settings: Settings) -> None:
        self.models, self.settings = models, settings
        self.engine = models[0].engine
        self.segmenter = models[-1] if isinstance(models[-1], api.Segmenter) else None
        restorers = models[:-1] if self.segmenter else models
        self.chain = api.Chain(restorers) if restorers else None
        if self.segmenter:
            class_lists.find(self.segmenter.known, settings.only)

    @classmethod
    def load(cls, settings: Settings, device: str, listener: Listener) -> Self:
        def load_step(step: Step, **own: Any) -> Any:
            own |= {} if tasks.find(step.task).labels else {"strength": settings.strength}
            options = {**settings.loading, **own, "device": device, "listener": listener}
            return api.load(step.task, step.model, weights=step.weights, **options)

        loaded = {step: load_step(step) for step in dict.fromkeys(settings.steps)}
        processor = cls([loaded[step] for step in settings.steps], settings)
        if (parts := settings.parts) and (chain := processor.chain):
            limit = chain.excepting if parts.excepted else chain.only
            processor.chain = limit(
                parts.names, load_step(parts.segmenter, tile=None, overlap=None)
            )
        return processor

    @property
    def loaded_steps(self) -> tuple[Step, ...]:
        """With each model named, so that no other device falls back to another."""
        return tuple(
            Step(step.task, model.entry.name) if model.entry else step
            for step, model in zip(self.settings.steps, self.models, strict=True)
        )


class Work:
    """A job, decoded and planned. Making one raises what would stop the writing later."""

    def __init__(self, processor: Processor, job: Job, gate: Gate) -> None:
        started, settings = time.perf_counter(), processor.settings
        self.processor, self.settings, self.job, self.gate = processor, settings, job, gate
        self.notes: list[str] = []
        self.side_writers: dict[str, Writer] = {}
        picture, right = self._read()
        _release_memory(picture)
        extension = os.path.splitext(job.output)[1].lower()
        named = extension if extension in formats.WRITABLE else settings.format
        self.format = formats.format_of(named) if named else formats.default_format(picture.format)
        self.pipeline: Pipeline | SegmentationPipeline = (
            processor.chain.plan(picture, right=right, crop=settings.crop)
            if processor.chain
            else processor.models[0].plan(picture)
        )
        width, height = settings.crop[2:] if settings.crop else picture.size
        formats.check_writable(self.format, (width, height))
        longest = formats.FORMATS[self.format].longest_side
        self.compare_axis = 1 if 2 * width <= longest else 0
        if "compare" in job.side_kinds and 2 * min(width, height) > longest:
            raise ImageError(
                f"--compare needs a side of {2 * min(width, height)} pixels, and {self.format} "
                f"holds at most {longest}; write PNG or TIFF"
            )
        working = self.pipeline.working_bytes if processor.models[0].device == "cpu" else 0
        self.main_memory = COPIES_HELD * picture.pixels.nbytes + working
        self.seconds = time.perf_counter() - started

    def _read(self) -> tuple[Picture, Picture | None]:
        read = partial(images.read, max_megapixels=self.settings.max_megapixels)
        try:
            name = self.job.input
            picture = read(read_stream(sys.stdin.buffer) if name == STREAM else name)
        except OSError as error:
            raise ImageError(f"cannot be read: {describe(error)}") from error
        try:
            return picture, read(self.job.right) if self.job.right else None
        except ImageError as error:
            raise ImageError(f"its right view {self.job.right}: {error}") from error

    def finish(self, on_progress: OnProgress) -> Outcome:
        started, models = time.perf_counter() - self.seconds, self.processor.models
        result = self.pipeline.run(on_progress)
        change_db, steps, classes = None, tuple[str, ...](), None
        if not isinstance(result, Segmentation):
            change_db, steps = result.change_db, result.steps
            self._compare(result.picture)
            if self.processor.segmenter:
                result = self.processor.segmenter(result.picture, on_progress)
        del self.pipeline  # and with it the input's pixels
        _release_memory(result.picture)
        if isinstance(result, Segmentation):
            steps, classes = (*steps, "segment"), result.found
            self._write(self._mask_writer(result))
        else:
            self.notes += result.picture.notes
            self._write(self._encoder(result.picture))
        return Outcome(
            self.job,
            "ok",
            notes=tuple(self.notes),
            seconds=time.perf_counter() - started,
            device=models[0].device,
            precision="+".join(dict.fromkeys(model.precision for model in models)),
            steps=steps,
            change_db=change_db,
            classes=classes,
        )

    def _compare(self, after: Picture) -> None:
        if "compare" in self.job.side_kinds and isinstance(self.pipeline, Pipeline):
            pair = np.concatenate([self.pipeline.original.pixels, after.pixels], self.compare_axis)
            both = replace(after, pixels=pair, bands=None, metadata=after.metadata.stripped())
            self.side_writers["compare"] = self._encoder(both)

    def _mask_writer(self, result: Segmentation) -> Writer:
        only, present = self.settings.only, {entry["index"] for entry in result.found}
        if only and not present.intersection(class_lists.find(result.known, only)):
            self.notes.append(f"no {' or '.join(only)} was found")
        legend = (json.dumps(result.legend, indent=2) + "\n").encode()
        self.side_writers["legend"] = lambda file: file.writelines([legend])
        if "overlay" in self.job.side_kinds:
            self.side_writers["overlay"] = self._encoder(result.overlay(only))
        if self.settings.cutout:
            cutout = result.cutout(only)
            self.notes += cutout.notes
            return self._encoder(cutout)
        if only:
            return self._encoder(Picture(result.mask(only)[..., None] * np.uint8(255)))
        return result.write

    def _encoder(self, picture: Picture) -> Writer:
        if self.settings.strip_metadata:
            picture = replace(picture, metadata=picture.metadata.stripped())
        return partial(images.encode, picture, kind=self.format, quality=self.settings.quality)

    def _write(self, writer: Writer) -> None:
        """No file takes its name until all are written, and the output takes its own last: so
        where there is an output, the job is done."""
        with ExitStack() as stack:
            file = stack.enter_context(self.gate.open(self.job.output, self.job.sources))
            self.notes += writer(file) or ()
            file.flush()
            for kind, name in self.job.side_files.items():
                stack.enter_context(self._keeping(name))
                file = stack.enter_context(self.gate.open(name, self.job.sources))
                self.side_writers[kind](file)
                file.flush()

    @contextmanager
    def _keeping(self, name: str) -> Iterator[None]:
        try:
            yield
        except OutputExistsError:
            if not self.settings.skip_existing:
                raise
            self.notes.append(f"{name} was not written: a different file has that name")


def outcome_of(error: Exception, job: Job, settings: Settings) -> Outcome:
    """Whatever went wrong with one file, the others go on; unless it is wrong for them all."""
    if isinstance(error, UsageError) or (debugging() and not isinstance(error, RestoreError)):
        raise error
    if isinstance(error, OutputExistsError) and settings.skip_existing:
        return Outcome(job, "skipped")
    return Outcome(job, "failed", describe(error))


def _release_memory(picture: Picture) -> None:
    """Decoder, model and encoder each keep their freed memory; with a huge picture it adds up."""
    if picture.pixels.nbytes > LARGE_PICTURE_BYTES:
        machine.release_freed_memory()
