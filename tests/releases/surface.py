"""Prints the public surface of the installed vlm as JSON. Run it at a release, into that release's folder."""

import dataclasses
import inspect
import json
import re
import sys
from contextlib import redirect_stdout
from io import StringIO

import vlm
from vlm.cli.main import run
from vlm.configs.foreign import CONVERTED, FOREIGN
from vlm.configs.model_config import shipped_configs
from vlm.configs.server import ServerSettings
from vlm.configs.settings import Settings
from vlm.core.options import options_of, spellings_of

COMMANDS = (
    "generate",
    "serve",
    "embed",
    "devices",
    "models",
    "verify",
    "bench",
    "stop",
    "ocr",
    "search",
    "chat",
    "doctor",
    "pull",
)


def parameters(function):
    return [p.name + ("" if p.default is p.empty else "=") for p in inspect.signature(function).parameters.values()]


def python_api():
    for name in vlm.__all__:
        yield name, []
        public = getattr(vlm, name)
        for member, value in inspect.getmembers(public):
            is_ours = inspect.isfunction(value) and value.__module__.startswith("vlm")
            if not member.startswith("_") or (member == "__init__" and is_ours):
                yield f"{name}.{member}", parameters(value) if is_ours else []
        for field in dataclasses.fields(public) if dataclasses.is_dataclass(public) else ():
            yield f"{name}.{field.name}", []


def flags(command):
    with redirect_stdout(shown := StringIO()):
        run([command, "--help-all"]) and run([command, "--help"])
    lines = re.findall(r"^  (-.*?)(?:  |$)", shown.getvalue(), re.MULTILINE)
    return sorted({flag for line in lines for flag in re.findall(r"(?<![\w-])--?[\w][\w-]*", line)})


def surface():
    declarations = (Settings, vlm.SamplingParams, ServerSettings)
    return {
        "python": dict(python_api()),
        "flags": {command: flags(command) for command in COMMANDS},
        "options": {kind.__name__: sorted(spellings_of(kind)) for kind in declarations}
        | {"foreign": sorted({*FOREIGN, *CONVERTED})},
        "defaults": {
            f"{kind.__name__}.{n}": repr(o.default) for kind in declarations for n, o in options_of(kind).items()
        },
        "configs": sorted(shipped_configs()),
    }


if __name__ == "__main__":
    sections = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in surface().items())
    sys.stdout.write("{\n" + ",\n".join(sections) + "\n}\n")
