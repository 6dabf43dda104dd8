"""The training loop: the schedule, averaged weights, validation, and saving."""

import copy
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from restore_cli.engine import devices
from restore_cli.errors import RestoreError
from restore_cli.models.base import Network
from restore_cli.system import workers
from restore_cli.system.atomic import Gate
from restore_cli.training import optimizers, state
from restore_cli.training.objective import Objective, map_on
from restore_cli.training.recipe import Recipe
from restore_cli.weights import checkpoint
from restore_cli.weights.checkpoint import Checkpoint

WARM_UP_STEPS = 100
DECAY_SHARE = 0.6
AVERAGED_STEPS, AVERAGED_SHARE = 500, 1 / 30  # the average spans whichever is less
SECONDS_BETWEEN_SAVES = 90
DIVERGED_DB = 15


@dataclass
class Status:
    step: int = 0
    seconds: float = 0.0
    done: float = 0.0
    """The share of the budget that is spent."""
    baseline: float = 0.0
    score: float = 0.0
    best: float = -math.inf
    start: float | None = None
    """The score of the weights that a fine-tune began with."""


def schedule(step: int, done: float) -> float:
    """The share of the peak learning rate: a warm-up, a plateau, and a straight line to 0."""
    return min(1, (step + 1) / WARM_UP_STEPS) * min(1, max(0, 1 - done) / DECAY_SHARE)


class Trainer:
    """Keeps the averaged weights with the best validation score in `output`."""

    def __init__(
        self, recipe: Recipe, model: Checkpoint, objective: Objective, output: Path, gate: Gate
    ) -> None:
        self.recipe, self.model, self.objective = recipe, model, objective
        self.output, self.gate = output, gate
        self.parameters = list(model.network.parameters())
        self.device = self.parameters[0].device
        self.bf16 = "bf16" in devices.native_precisions(self.device)
        small_and_new = recipe.arch == "lite" and not recipe.start
        from_scratch = 8e-4 if recipe.optimizer == "muon" else 1.5e-3  # faster, Muon kills ReLUs
        self.learning_rate = recipe.learning_rate or (from_scratch if small_and_new else 2e-4)
        self.optimizers = optimizers.build(recipe.optimizer, self.parameters)
        self.average = copy.deepcopy(model.network).requires_grad_(False)
        self.status = Status()

    def resume(self, saved: Mapping[str, Any]) -> None:
        """The model holds the output's weights. They are scored anew, since the validation
        samples change with the folders' content and between releases."""
        best = self.objective.score(self.average) if self.output.exists() else -math.inf
        with state.reading(self.output):
            self.model.network.load_state_dict(saved["network"])
            self.average.load_state_dict(saved["average"])
            for optimizer, values in zip(self.optimizers, saved["optimizers"], strict=True):
                optimizer.load_state_dict(values)
            self.status = replace(Status(**saved["status"]), best=best, start=None)

    def compare_with(self, start: Network) -> None:
        self.status.start = self.objective.score(start.to(self.device))

    def run(self, on_step: Callable[[Status, bool], None]) -> Status:
        """Train to the end of the budget. `on_step` is also told whether it has just validated."""
        status = self.status
        status.baseline = self.objective.baseline()
        saved, started = status.seconds, time.perf_counter() - status.seconds
        while status.done < 1:
            self._step()
            status.step += 1
            status.seconds = time.perf_counter() - started
            status.done = self.recipe.spent(status.step, status.seconds)
            if due := status.done >= 1 or status.seconds - saved >= SECONDS_BETWEEN_SAVES:
                self._validate_and_save()
                saved = time.perf_counter() - started
            on_step(status, due)
        state.path_of(self.output).unlink(missing_ok=True)
        return status

    def _step(self) -> None:
        batch = self.objective.batch(self.status.step, self.status.done)

        def gradients(part: Sequence[Any]) -> Sequence[Tensor]:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
                loss = self.objective.loss(part, self.status.done) / len(batch)
            return torch.autograd.grad(loss, self.parameters, materialize_grads=True)

        parts = min(workers.count(), len(batch)) if self.device.type == "cpu" else 1
        shares = map_on(self.device, gradients, [batch[i::parts] for i in range(parts)])
        map_on(self.device, self._update, [shares])

    def _update(self, shares: Sequence[Sequence[Tensor]]) -> None:
        for parameter, *pieces in zip(self.parameters, *shares, strict=True):
            parameter.grad = sum(pieces[1:], pieces[0])
        if not torch.nn.utils.clip_grad_norm_(self.parameters, 1.0).isfinite():
            raise self._diverged()
        step = self.status.step
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.learning_rate * schedule(step, self.status.done)
            optimizer.step()
        span = min(AVERAGED_STEPS, 1 + step * AVERAGED_SHARE)
        get_ema_multi_avg_fn(1 - 1 / span)(list(self.average.parameters()), self.parameters, None)

    def _validate_and_save(self) -> None:
        status = self.status
        status.score = self.objective.score(self.average)
        if not status.score > min(status.baseline, 25) - DIVERGED_DB:
            raise self._diverged()
        if status.score > status.best:
            status.best = status.score
            about = {**self.model.about, "recipe": self.recipe.shareable(), "steps": status.step}
            about[f"validation_{self.objective.metric}"] = status.score
            with self.gate.open(self.output) as file:
                file.write(
                    checkpoint.encode(replace(self.model, network=self.average, about=about))
                )
        if status.done < 1:
            saved = {
                "recipe": asdict(self.recipe),
                "status": asdict(status),
                "network": self.model.network.state_dict(),
                "average": self.average.state_dict(),
                "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            }
            with self.gate.open(state.path_of(self.output)) as file:
                torch.save(saved, file)
        self.gate.overwrite = True  # both files are now this run's own

    def _diverged(self) -> RestoreError:
        is_saved = self.status.best > -math.inf
        kept = f" {self.output} keeps the last good weights." if is_saved else ""
        return RestoreError(
            f"Training diverged at step {self.status.step}. "
            f"Try a --learning-rate below {self.learning_rate:g}.{kept}"
        )
