"""`vlm pull`"""

from typing import Annotated, Any

import typer

from vlm.cli.console import write
from vlm.cli.options import command
from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError


@command(Settings)
def pull(
    engine: dict[str, Any],
    name: Annotated[str | None, typer.Argument(metavar="MODEL", help="The same as --model.")] = None,
) -> None:
    """Download a model, with its tokenizer and adapters, and print its folder."""
    from vlm.configs.loader import load_settings

    if name is not None and engine.setdefault("model", name) != name:
        raise SettingsError("The model is given twice, as an argument and as --model.")
    settings = load_settings(engine)
    from vlm.models.loader import ModelLoader

    # The loader refuses a model that could not run. It may be meant for another machine, so it need not fit this one.
    files = ModelLoader(settings).files
    files.tokenizer_folder(settings)
    files.weights()
    write(f"{files.folder}\n")
