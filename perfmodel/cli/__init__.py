"""The `perfmodel` command. Each command imports what it needs, so that `--help` is quick."""

import sys

import typer

from perfmodel.cli import collect
from perfmodel.core.errors import PerfmodelError

app = typer.Typer(
    help="Predict the runtime, energy and best tile of GPU matrix multiplications.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(collect.collect)


@app.callback()
def _root() -> None:
    pass


def main() -> None:
    try:
        app(prog_name="perfmodel")
    except PerfmodelError as error:
        print(f"perfmodel: {error}", file=sys.stderr)
        sys.exit(2)
