"""`vlm stop`"""

import logging
from typing import Annotated

import typer

from vlm.cli.options import command
from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.text import count

logger = logging.getLogger(__name__)


@command()
def stop(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[ENGINE]...", help="A model or a PID from vlm ps. Default: all.")
    ] = None,
) -> None:
    """End the engines that --keep-alive left running."""
    from vlm.configs.model_config import model_named
    from vlm.frontend.keep_alive import engine_settings, kept_engines, stop_engines

    engines, pids = kept_engines() if names else [], set[int]()
    for name in names or ():
        model = engine_settings(Settings(model=model_named(name, Settings.max_nesting))).model
        if not (found := {one["pid"] for one in engines if name == str(one["pid"]) or model == one["model"]}):
            raise InputError(f"No engine is kept for '{name}'. vlm ps lists them.")
        pids |= found
    logger.info("Stopped %s.", count(stop_engines(pids or None), "engine"))
