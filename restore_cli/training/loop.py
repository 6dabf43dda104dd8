"""The training loop: cosine decay, validation, and a resumable state."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from restore_cli.errors import RestoreError, UsageError
from restore_cli.system import atomic, workers
from restore_cli.training.course import Course
from restore_cli.training.recipe import Recipe
from restore_cli.weights import checkpoint
from restore_cli.weights.checkpoint import Checkpoint

WARM_UP_STEPS = 100
SECONDS_BETWEEN_SAVES = 90
DIVERGED_DB = 15


@dataclass
class Status:
    """A resumable state holds these by position."""

    step: int = 0
    seconds: float = 0.0
    done: float = 0.0
    """The share of the budget that is spent."""
    baseline: float = 0.0
    score: float = 0.0
    best: float = -math.inf


def state_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


class Trainer:
    """Keeps the weights with the best validation score in `output`."""

    def __init__(
        self, recipe: Recipe, model: Checkpoint, course: Course, output: Path, *, resume: bool
    ) -> None:
        self.recipe, self.model, self.course, self.output = recipe, model, course, output
        self.network = model.network
        self.parameters = list(self.network.parameters())
        self.device = self.parameters[0].device
        small_and_new = recipe.arch == "lite" and not recipe.start
        self.learning_rate = recipe.learning_rate or (1.5e-3 if small_and_new else 2e-4)
        self.optimizer = self._make_optimizer()
        self.status = Status()
        if resume:
            self._resume()

    def _make_optimizer(self) -> torch.optim.Optimizer:
        settings: dict[str, Any] = {"betas": (0.9, 0.99), "weight_decay": 1e-3}
        if self.recipe.optimizer == "adamw":
            return torch.optim.AdamW(self.parameters, **settings)
        try:
            from pytorch_optimizer import SOAP
        except ImportError:
            raise UsageError("SOAP needs an extra package: pip install pytorch-optimizer") from None
        return SOAP(
            self.parameters, precondition_frequency=20, max_precondition_dim=1024, **settings
        )

    def run(self, on_step: Callable[[Status, bool], None]) -> Status:
        """Train to the end of the budget. `on_step` is also told whether it has just validated."""
        recipe, status = self.recipe, self.status
        if not status.step:
            status.baseline = self.course.baseline()
        saved = status.seconds
        while status.done < 1:
            started = time.perf_counter()
            self._step()
            status.step += 1
            status.seconds += time.perf_counter() - started
            status.done = max(
                status.step / (recipe.steps or math.inf),
                status.seconds / 60 / (recipe.minutes or math.inf),
            )
            if due := status.done >= 1 or status.seconds - saved >= SECONDS_BETWEEN_SAVES:
                self._validate_and_save()
                saved = status.seconds
            on_step(status, due)
        state_path(self.output).unlink(missing_ok=True)
        return status

    def _step(self) -> None:
        step, done = self.status.step, self.status.done
        batch = self.course.batch(step, done)

        def gradients(part: Sequence[Any]) -> Sequence[Tensor]:
            loss = self.course.loss(part, done) / len(batch)
            return torch.autograd.grad(loss, self.parameters, materialize_grads=True)

        parts = min(workers.count(), len(batch)) if self.device.type == "cpu" else 1
        shares = workers.run(gradients, [batch[i::parts] for i in range(parts)])
        for parameter, *pieces in zip(self.parameters, *shares, strict=True):
            parameter.grad = sum(pieces[1:], pieces[0])
        if not torch.nn.utils.clip_grad_norm_(self.parameters, 1.0).isfinite():
            raise self._diverged()
        decay = min(1, (step + 1) / WARM_UP_STEPS) * (1 + math.cos(math.pi * done)) / 2
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate * decay
        workers.run(lambda optimizer: optimizer.step(), [self.optimizer])

    def _validate_and_save(self) -> None:
        status = self.status
        status.score = self.course.score()
        if not status.score > min(status.baseline, 25) - DIVERGED_DB:
            raise self._diverged()
        if status.score > status.best:
            status.best = status.score
            recipe = replace(  # a file that gets shared should not reveal its maker's folders
                self.recipe,
                data=tuple(Path(folder).resolve().name for folder in self.recipe.data),
                start=self.recipe.start and Path(self.recipe.start).name,
            )
            about = {"recipe": asdict(recipe), "steps": status.step}
            about[f"validation_{self.course.measure}"] = status.score
            checkpoint.save(replace(self.model, about=about), self.output)
        state = {
            "recipe": asdict(self.recipe),
            "status": asdict(status),
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }
        with atomic.replacing(state_path(self.output)) as file:
            torch.save(state, file)

    def _resume(self) -> None:
        path = state_path(self.output)
        state = torch.load(path, map_location=self.device, weights_only=True)
        changed = [
            key for key, now in asdict(self.recipe).items() if state["recipe"].get(key) != now
        ]
        if changed:
            raise UsageError(
                f"{path} belongs to a run with another {' and '.join(changed)}. "
                "Repeat that run's command to resume it, or start anew with --overwrite."
            )
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.status = Status(*state["status"].values())

    def _diverged(self) -> RestoreError:
        kept = f" {self.output} keeps the last good weights." if self.output.exists() else ""
        return RestoreError(
            f"Training diverged at step {self.status.step}. "
            f"Try a --learning-rate below {self.learning_rate:g}.{kept}"
        )
