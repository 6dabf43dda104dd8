"""`restore train`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from restore_cli import tasks
from restore_cli.cli import options
from restore_cli.cli.display import Display, duration
from restore_cli.errors import UsageError
from restore_cli.training.recipe import ARCHITECTURES, Loss, Optimizer, Recipe

DEFAULT_STEPS = 5000


def train(
    task: options.TaskName,
    data: Annotated[
        list[Path],
        Option(metavar="DIR", help="Pairs, clean photos, or pictures and masks; may be repeated."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .safetensors file to write.")
    ],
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
        Optimizer, Option(help="soap learns faster and needs the 'soap' extra.")
    ] = Recipe.optimizer,
    learning_rate: Annotated[
        float | None,
        Option(min=0, metavar="X", help="Its peak. Default: 0.0015 for a new lite, else 0.0002."),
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
    seed: Annotated[int, Option(min=0, metavar="N", help="Of weights and samples.")] = Recipe.seed,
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
    if start and arch != Recipe.arch:
        raise UsageError("--from brings its own architecture; leave --arch out.")
    if gaussian_share and task != "denoise":
        raise UsageError("--gaussian-share is for denoise only.")
    labels = tasks.find(task).labels
    if labels and (loss, pair_share) != (Recipe.loss, Recipe.pair_share):
        raise UsageError("--loss and --pair-share are not for segment.")
    unit = "mIoU" if labels else "dB"
    from restore_cli.training.loop import Status
    from restore_cli.training.train import prepare

    recipe = Recipe(
        task,
        tuple(str(folder.resolve()) for folder in data),
        start=start,
        arch=arch,
        steps=steps or (None if minutes else DEFAULT_STEPS),
        minutes=minutes,
        patch=patch,
        batch=batch,
        progressive=progressive,
        loss=loss,
        optimizer=optimizer,
        learning_rate=learning_rate,
        pair_share=pair_share,
        gaussian_share=gaussian_share,
        seed=seed,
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
            display.note(f"Training on {trainer.course.summary}.")
        if trainer.status.step:
            display.note(f"Resuming at step {trainer.status.step}.")
        status = trainer.run(on_step)
    if not quiet:
        before = "" if labels else f"from the input's {status.baseline:.2f} "
        display.note(
            f"Trained {status.step} steps in {duration(status.seconds)}, "
            f"{before}to {status.best:.2f} {unit}: {output}"
        )
