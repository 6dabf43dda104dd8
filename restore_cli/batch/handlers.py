"""What becomes of one decoded picture: it meets the model, and its files are written."""

import io
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from restore_cli import api, formats, images
from restore_cli.api import Model, Restorer, Segmenter
from restore_cli.batch.order import Order
from restore_cli.batch.plan import STREAM, Job, Outcome
from restore_cli.errors import ImageError, reason
from restore_cli.events import Listener
from restore_cli.images import Picture
from restore_cli.inference.loop import OnProgress
from restore_cli.masks import classes as class_lists
from restore_cli.system import atomic, machine

LARGE_PICTURE_BYTES = 100 << 20

Written = TypeVar("Written")


def open_handler(order: Order, device: str, listener: Listener) -> "Handler":
    model: Model = api.load(order.task, **order.model, device=device, listener=listener)
    return Segmenting(model, order) if isinstance(model, Segmenter) else Restoring(model, order)


def make_room(picture: Picture) -> None:
    """Decoder, model and encoder each keep their freed memory; with a huge picture it adds up."""
    if picture.pixels.nbytes > LARGE_PICTURE_BYTES:
        machine.release_freed_memory()


class Handler:
    def __init__(self, model: Model, order: Order) -> None:
        self.model, self.order = model, order

    def pinned(self, order: Order) -> Order:
        """`order` with this model named, so that no other device gets another."""
        entry, path = self.model.entry, self.model.path
        chosen = {"model": entry.name} if entry else {"weights": path.absolute()}
        return replace(order, model={**order.model, **chosen})

    def admit(self, job: Job, picture: Picture) -> int:
        """The bytes that the model will work in. Raises now what would stop the writing later."""
        raise NotImplementedError

    def finish(self, job: Job, views: list[Picture], on_progress: OnProgress) -> Outcome:
        """May empty `views`, to free their memory."""
        raise NotImplementedError

    def _format(self, job: Job, picture: Picture) -> str:
        if job.output != STREAM:
            return formats.format_of(Path(job.output).suffix)
        if self.order.format:
            return formats.format_of(self.order.format)
        return picture.format if picture.format and picture.format != "GIF" else "PNG"

    def _save(self, job: Job, picture: Picture) -> tuple[str, ...]:
        if self.order.strip_metadata:
            picture = replace(picture, metadata=picture.metadata.stripped())
        kind, quality = self._format(job, picture), self.order.quality
        return _write(job.output, lambda file: images.encode(picture, file, kind, quality=quality))


class Restoring(Handler):
    model: Restorer

    def admit(self, job: Job, picture: Picture) -> int:
        formats.check_writable(self._format(job, picture), picture.size)
        return self.model.plan(picture, right=picture if job.right else None).working_bytes

    def finish(self, job: Job, views: list[Picture], on_progress: OnProgress) -> Outcome:
        crop, right = self.order.crop, views[1] if job.right else None
        result = self.model.restore(views[0], right=right, crop=crop, on_progress=on_progress)
        picture = result.picture
        if comparison := job.extra("compare"):
            pixels = np.hstack(
                [(views[0].crop(*crop) if crop else views[0]).pixels, picture.pixels]
            )
            both = replace(picture, pixels=pixels, metadata=picture.metadata.stripped())
            images.save(both, comparison, quality=self.order.quality)
        views.clear()
        make_room(picture)
        notes = picture.notes + self._save(job, picture)
        return Outcome(job, "ok", notes=notes, change_db=result.change_db)


class Segmenting(Handler):
    model: Segmenter

    def __init__(self, model: Segmenter, order: Order) -> None:
        super().__init__(model, order)
        class_lists.find(model.classes, order.only)

    def admit(self, job: Job, picture: Picture) -> int:
        formats.check_writable(self._format(job, picture), picture.size)
        return self.model.plan(picture).working_bytes

    def finish(self, job: Job, views: list[Picture], on_progress: OnProgress) -> Outcome:
        result, only = self.model(views[0], on_progress), self.order.only
        notes: tuple[str, ...] = ()
        if overlay := job.extra("overlay"):
            images.save(result.overlay(only), overlay)
        if legend := job.extra("legend"):
            text = json.dumps(result.legend, indent=2) + "\n"
            _write(legend, lambda file: file.write(text.encode()))
        if self.order.cutout:
            notes = views[0].notes + self._save(job, result.cutout(only))
        elif only:
            self._save(job, Picture(result.mask(only)[..., None] * np.uint8(255)))
        else:
            _write(job.output, result.write)
        present = {entry["index"] for entry in result.found}
        if only and not present.intersection(class_lists.find(result.classes, only)):
            notes += (f"no {' or '.join(only)} was found",)
        return Outcome(job, "ok", notes=notes, classes=result.found)


def _write(name: str, write: Callable[[BinaryIO], Written]) -> Written:
    if name == STREAM:
        written = write(encoded := io.BytesIO())
        sys.stdout.buffer.write(encoded.getbuffer())
        sys.stdout.buffer.flush()
        return written
    try:
        with atomic.replacing(Path(name)) as file:
            return write(file)
    except OSError as error:
        raise ImageError(f"cannot write {name}: {reason(error).lower()}") from error
