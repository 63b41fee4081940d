"""`make docs`: rewrites the table of model types in docs/models.md from the sweep's own list."""

import re
import runpy
from pathlib import Path

from vlm.models.native.families import FAMILIES

ROOT = Path(__file__).resolve().parent.parent
SWEEP = runpy.run_path(str(ROOT / "tests/support/recipes.py"))


def page() -> str:
    rows = ["| `model_type` | Route | Tested on | Config |", "|---|---|---|---|"]
    for name, recipe in sorted(SWEEP["RECIPES"].items()):
        model_type, _, variant = name.partition(" ")
        needs = ", needs torchvision" if recipe.get("needs_torchvision") and model_type not in FAMILIES else ""
        weights = f"Real weights: {SWEEP['REAL_WEIGHTS'][name]}" if name in SWEEP["REAL_WEIGHTS"] else "Random weights"
        configs = ", ".join(f"`{config}`" for config in SWEEP["CONFIGS"].get(name, "").split())
        rows.append(f"| {f'`{model_type}` {variant}'.strip()} | {recipe['route']}{needs} | {weights} | {configs} |")
    table = re.compile(r"^\| `model_type` .*?\n\n", re.MULTILINE | re.DOTALL)
    return table.sub("\n".join(rows) + "\n\n", (ROOT / "docs/models.md").read_text())


if __name__ == "__main__":
    (ROOT / "docs/models.md").write_text(page())
