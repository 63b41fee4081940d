"""`vlm models`"""

import math
from typing import Annotated, Any

import typer

from vlm.cli.console import write, write_json, write_table
from vlm.cli.options import command
from vlm.configs.settings import Settings
from vlm.configs.sizes import PARAMETERS, usual_memory


@command()
def models(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="A shipped config or a YAML file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the shipped model configs with their sizes, or show one in full."""
    import yaml

    from vlm.configs.loader import as_config, load_settings
    from vlm.configs.model_config import load_config, require_config, shipped_configs

    if name is not None:
        require_config(name)
        resolved = as_config(load_settings({"config": name}))
        if as_json:
            write_json(resolved, indent=2)
        else:
            write(yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True))
        return
    configs = {name: load_config(path, Settings.max_nesting) for name, path in shipped_configs().items()}
    rows: list[dict[str, Any]] = [
        {"name": name, "model": config.engine["model"], "description": config.description}
        | {"parameters": PARAMETERS[name], "memory_bytes": usual_memory(PARAMETERS[name])}
        for name, config in configs.items()
    ]
    if as_json:
        write_json(rows, indent=2)
        return
    cells = [
        [
            row["name"],
            row["model"],
            f"{row['parameters'] / 1e9:.2g}B",
            f"{math.ceil(row['memory_bytes'] / 2**30)} GiB",
            row["description"],
        ]
        for row in rows
    ]
    write_table(["Name", "Model", "Size", "Memory", "Description"], cells)
