"""`restore train`"""

import math
from pathlib import Path
from typing import Annotated

from typer import Option

from restore_cli import tasks
from restore_cli.cli import options
from restore_cli.cli.display import Display, duration
from restore_cli.errors import UsageError
from restore_cli.training.recipe import ARCHITECTURES, DEFAULT_STEPS, Loss, Optimizer, Recipe


def train(
    task: options.TaskName,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .safetensors file to write.")
    ],
    data: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Pairs, clean photos, or pictures and masks; may be repeated."),
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        Option("--input", metavar="DIR|PATTERN", help="The damaged side of pairs, or the photos."),
    ] = None,
    targets: Annotated[
        list[Path] | None,
        Option(
            "--target",
            metavar="DIR|PATTERN",
            help="Their clean side or masks. Alone: clean photos.",
        ),
    ] = None,
    val: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="To validate on; may be repeated. Default: 3% of the pictures."),
    ] = None,
    start: Annotated[
        str | None,
        Option(
            "--from",
            metavar="NAME|FILE",
            help="A model to fine-tune.",
            autocompletion=options.model_names,
        ),
    ] = None,
    arch: Annotated[
        str, Option(metavar="NAME", help=f"From scratch: lite, {', '.join(ARCHITECTURES)}.")
    ] = Recipe.arch,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help=f"Step budget. Default: {DEFAULT_STEPS}.")
    ] = None,
    minutes: Annotated[float | None, Option(min=0.01, metavar="X", help="Time budget.")] = None,
    patch: Annotated[
        int | None, Option(min=16, metavar="N", help="First patch side. Default: the task's.")
    ] = None,
    batch: Annotated[
        int | None, Option(min=1, metavar="N", help="First batch size. Default: the task's.")
    ] = None,
    progressive: Annotated[
        bool, Option(help="Let patches grow as the batch shrinks.")
    ] = Recipe.progressive,
    loss: Annotated[
        Loss, Option(help="psnr is the logarithm of each sample's error.")
    ] = Recipe.loss,
    optimizer: Annotated[
        Optimizer | None,
        Option(help="Default: muon for lite, else adamw. soap needs the 'soap' extra."),
    ] = Recipe.optimizer,
    learning_rate: Annotated[
        float | None,
        Option(
            min=0,
            metavar="X",
            help="Its peak. Default: 0.0002; a new lite: 0.0008 with muon, else 0.0015.",
        ),
    ] = None,
    pair_share: Annotated[
        float, Option(min=0, max=1, metavar="X", help="Share of pairs, beside clean photos.")
    ] = Recipe.pair_share,
    gaussian_share: Annotated[
        float,
        Option(
            min=0, max=1, metavar="X", help="Denoise: share of photos with plain Gaussian noise."
        ),
    ] = Recipe.gaussian_share,
    single_view: Annotated[
        bool,
        Option("--single-view", help="Segment: encode each picture once, and enlarge none."),
    ] = Recipe.single_view,
    seed: Annotated[
        int, Option(min=0, max=2**64 - 1, metavar="N", help="Of weights and samples.")
    ] = Recipe.seed,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Start anew, though the output exists.")
    ] = False,
    device: Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda[:N] or mps.")] = "auto",
    offline: options.Offline = False,
    quiet: options.Quiet = False,
) -> None:
    """Train or fine-tune a model.

    Repeat a stopped run's command to resume it. Run the result with --weights.

    \b
    Examples:
      restore train denoise --data photos/ -o mine.safetensors --minutes 30
      restore train derain --data pairs/ --from lite -o mine.safetensors
      restore train segment --data labelled/ -o mine.safetensors
    """
    if not (data or targets):
        raise UsageError("Name the pictures with --data, or with --input and --target.")
    if inputs and len(inputs) != len(targets or ()):
        raise UsageError("Give one --target for each --input, and clean photos with --data.")
    if not math.isfinite((minutes or 0) + (learning_rate or 0) + pair_share + gaussian_share):
        raise UsageError("--minutes, --learning-rate and the shares must be finite numbers.")
    if start and arch != Recipe.arch:
        raise UsageError("--from brings its own architecture; leave --arch out.")
    if gaussian_share and task != "denoise":
        raise UsageError("--gaussian-share is for denoise only.")
    labels = tasks.find(task).labels
    if labels and (loss, pair_share) != (Recipe.loss, Recipe.pair_share):
        raise UsageError("--loss and --pair-share are not for segment.")
    if single_view and not labels:
        raise UsageError("--single-view is for segment only.")
    unit = "mIoU" if labels else "dB"
    from restore_cli.training.loop import Status
    from restore_cli.training.train import prepare

    recipe = Recipe(
        task,
        tuple(str(folder.resolve()) for folder in data or ()),
        start=start,
        arch=arch,
        steps=steps,
        minutes=minutes,
        patch=patch,
        batch=batch,
        progressive=progressive,
        loss=loss,
        optimizer=optimizer,
        learning_rate=learning_rate,
        pair_share=pair_share,
        gaussian_share=gaussian_share,
        single_view=single_view,
        seed=seed,
        inputs=tuple(map(str, inputs or ())),
        targets=tuple(map(str, targets or ())),
        val=tuple(str(folder.resolve()) for folder in val or ()),
    )
    with Display(quiet=quiet) as display:

        def on_step(status: Status, validated: bool) -> None:
            display.progress(f"Training {task}", min(status.done, 1), f"step {status.step}")
            if validated and not quiet:
                display.note(
                    f"Step {status.step}: {status.score:.2f} {unit} on the held-back pictures"
                )

        trainer = prepare(
            recipe, output, display, device=device, overwrite=overwrite, offline=offline
        )
        if not quiet:
            display.note(f"Training on {trainer.objective.summary}.")
        if trainer.status.step:
            display.note(f"Resuming at step {trainer.status.step}.")
        status = trainer.run(on_step)
    others = [] if labels else [f"the input scores {status.baseline:.2f}"]
    if status.start is not None:
        others.append(f"the starting weights score {status.start:.2f}")
    compared = f" ({', '.join(others)})" if others else ""
    if not quiet:
        display.note(
            f"Trained {status.step} steps in {duration(status.seconds)}, "
            f"to {status.best:.2f} {unit}{compared}: {output}"
        )
    if status.start is not None and status.best < status.start - 0.005:
        display.note(
            f"{output} is {status.start - status.best:.2f} {unit} worse than {start}. "
            "Try more steps or a lower --learning-rate."
        )
