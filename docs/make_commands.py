"""Writes commands.md from the command line's own definition: python docs/make_commands.py"""

import re
from pathlib import Path

import typer

from restore_cli.cli.app import app

PAGE = Path(__file__).with_name("commands.md")
ALIKE = ("denoise", "deblur", "derain", "dehaze")


def option(parameter, context: typer.Context) -> str:
    if parameter.param_type_name == "argument":
        name = parameter.metavar
    else:
        listed = re.search(r"\w+(\|\w+)+", (parameter.get_help_record(context) or [""])[0])
        choices = listed[0].replace("|", "\\|") if listed else ""
        value = "" if parameter.is_flag else f" {parameter.metavar or choices}"
        name = ", ".join(sorted(parameter.opts, key=len) + parameter.secondary_opts) + value
    shown = parameter.default is not None and not isinstance(parameter.default, bool)
    return f"| `{name}` | {parameter.default if shown else ''} | {parameter.help or ''} |"


def section(title: str, command) -> list[str]:
    summary = (command.help or "").strip().split("\n\n")[0]
    rows = [option(parameter, typer.Context(command)) for parameter in command.params]
    table = ["| Option | Default | Meaning |", "|---|---|---|", *rows, ""]
    return [f"## {title}", "", summary, "", *(table if rows else [])]


def page() -> str:
    root = typer.main.get_command(app)
    lines = ["# Commands", "", "Made by `python docs/make_commands.py`.", ""]
    lines += section("`restore`", root)
    restoring = section(", ".join(f"`restore {name}`" for name in ALIKE), root.commands["deblur"])
    restoring[2] = "The four take the same options; `--right` is for `deblur`."
    lines += restoring
    for name, command in root.commands.items():
        if name not in ALIKE:
            lines += section(f"`restore {name}`", command)
        for inner, subcommand in getattr(command, "commands", {}).items():
            lines += section(f"`restore {name} {inner}`", subcommand)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
