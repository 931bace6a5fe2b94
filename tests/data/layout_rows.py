"""Helpers that the layout tests share."""

import csv
import json

from trunkline.config.data import DataOptions
from trunkline.data.rows import open_data


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def read(row, kind="sft", transform=None, **options):
    return [found.values for found in open_data([row], DataOptions(**options), kind, transform=transform)]


def read_as_table(folder, row, kind="sft", **options):
    """Reads the row from a CSV file, in which lists and objects are saved as JSON."""
    with (folder / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        cells = [json.dumps(value) if isinstance(value, list | dict) else value for value in row.values()]
        csv.writer(file).writerows([list(row), cells])
    return [found.values for found in open_data(folder / "rows.csv", DataOptions(**options), kind)]


S, Q, A, B = turn("system", "s"), turn("user", "q"), turn("assistant", "a"), turn("assistant", "b")
EXCHANGE = {"prompt": [Q], "completion": [A]}
