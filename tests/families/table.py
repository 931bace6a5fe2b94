"""Reads and writes the table of paths in docs/families.md."""

import re
from collections import defaultdict
from dataclasses import astuple
from pathlib import Path

import transformers

from tests.families.sweep import Outcome

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
HEADING = "## Paths\n"


def read():
    """Returns the path that the page gives for each model type."""
    lines = PAGE.read_text(encoding="utf-8").split(HEADING)[1].splitlines()
    _, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in lines if line.startswith("|"))
    return {model_type: Outcome(*cells) for *cells, names in rows for model_type in re.findall(r"`(.+?)`", names)}


def write(paths):
    """Replaces everything under the page's last heading with a row for each distinct path."""
    groups = defaultdict(list)
    for model_type, path in sorted(paths.items()):
        groups[path].append(f"`{model_type}`")
    on_tree = sum(path.training.startswith("tree") for path in paths.values())
    lines = [
        f"Of the {len(paths)} model types in transformers {transformers.__version__}, {on_tree} train on the tree.\n",
        "| Training | Sampling | Why not on the tree | Model types |",
        "|---|---|---|---|",
    ]
    for path in sorted(groups, key=_order):
        cells = [cell.replace("|", "/") for cell in astuple(path)]
        lines.append(f"| {' | '.join(cells)} | {', '.join(groups[path])} |")
    introduction = PAGE.read_text(encoding="utf-8").split(HEADING)[0]
    PAGE.write_text("\n".join([introduction + HEADING, *lines, ""]), encoding="utf-8")


def _order(path):
    """Puts the fastest paths first."""
    kind = next((at for at, start in enumerate(("tree", "padded", "refused")) if path.training.startswith(start)), 3)
    return kind, path.training, path.sampling != "tree", path.sampling, path.reason
