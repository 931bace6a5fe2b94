"""Tests that any bytes give rows or a clear error, and that any rows are read back as they were written."""

import csv
import gzip
import io
import json
from pathlib import Path
from unittest.mock import patch

import openpyxl
import pyarrow
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from trunkline.config.data import DataOptions
from trunkline.data.layouts.columns import KNOWN
from trunkline.data.rows import open_data
from trunkline.data.sources import json_files
from trunkline.errors import TrunklineError

SHAPES = {
    "sft": [{"text"}, {"messages"}, {"prompt", "completion"}, {"input_ids"}],
    "prompt": [{"prompt"}],
    "preference": [{"prompt", "chosen", "rejected"}],
    "unpaired": [{"prompt", "completion", "label"}],
    None: [set()],
}
KINDS = st.sampled_from(list(SHAPES))
NAMES = st.sampled_from(["a.json", "a.jsonl", "a.csv", "a.tsv", "a.txt", "a.xlsx", "a.parquet", "a.gz"])
ROLES = ["user", "assistant", "system", "tool", "gpt", "function_call"]
KEYS = ["role", "from", "content", "value", "type", "text", "tool_calls", "function", "name", "arguments", "loss"]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
WORDS = st.sampled_from([*ROLES, "text", "tool_use", "tool_result", "reasoning", "[]", '{"name": "f"}'])
VALUES = st.recursive(
    SCALARS | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(ROLES), "content": WORDS | VALUES}, optional={"tool_calls": VALUES, "weight": SCALARS}
)
COMMON = st.sampled_from(["prompt", "completion", "messages", "chosen", "rejected", "label"])
RECORDS = st.dictionaries(
    COMMON | st.sampled_from(sorted(KNOWN)), WORDS | st.lists(MESSAGES, max_size=3) | VALUES, max_size=4
)
CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), min_size=1).filter(str.strip)
PAIRS = st.lists(st.fixed_dictionaries({"prompt": CELLS, "completion": CELLS}), min_size=1, max_size=4)


def valid_files():
    rows = [{"prompt": "Café, please", "completion": "No"}] * 3
    book, sheet, columns = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in (rows[0].keys(), rows[0].values()):
        book.active.append(list(row))
    book.save(sheet)
    parquet.write_table(pyarrow.Table.from_pylist(rows), columns)
    lines, table = "\n".join(map(json.dumps, rows)).encode(), 'prompt,completion\n"Café, please",No\n'
    texts = [lines, json.dumps(rows, indent=1).encode(), table.encode(), table.encode("utf-16")]
    return [*texts, gzip.compress(lines, mtime=0), sheet.getvalue(), columns.getvalue()]


SOUND = valid_files()


@st.composite
def damaged(draw):
    content = SOUND[draw(st.integers(0, len(SOUND) - 1))]
    for _ in range(draw(st.integers(1, 3))):
        at, gone = draw(st.integers(0, len(content))), draw(st.sampled_from([0, 1, 1, 5, 10_000]))
        put = draw(st.binary(max_size=2) | st.sampled_from([b'"', b"\n", b",", b"[", b"{", b"\\", b"\t"]))
        content = content[:at] + put + content[at + gone :]
    return content


def check(source, name, kind, skip):
    try:
        rows = list(open_data(source, DataOptions(skip_bad_rows=skip), kind))
    except TrunklineError as error:
        assert str(error).startswith(name)
        assert len(str(error)) < 3000
        return
    assert rows
    for row in rows:
        assert row.where.startswith(name)
        assert any(shape <= row.values.keys() for shape in SHAPES[kind])
        if kind is not None and isinstance(row.values.get("prompt"), list):
            assert all(isinstance(message["content"], str) for message in row.values["prompt"])


@settings(max_examples=500)
@given(NAMES, st.binary(max_size=60) | damaged(), KINDS, st.booleans())
def test_any_bytes_give_rows_or_a_clear_error(name, content, kind, skip):
    Path(name).write_bytes(content)
    check(name, name, kind, skip)


@settings(max_examples=400)
@given(RECORDS)
def test_any_record_gives_a_row_or_a_clear_error(record):
    for kind in SHAPES:
        check([record], "train_dataset", kind, skip=False)


@given(PAIRS, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_tables_come_back_as_written(rows, separator, encoding):
    with open("a.csv", "w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, ["prompt", "completion"], delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
    assert [row.values for row in open_data("a.csv", DataOptions(), "sft")] == rows


@given(PAIRS, st.sampled_from([None, 0, 2]), st.booleans(), st.integers(1, 40))
def test_an_array_comes_back_wherever_its_chunks_end(rows, indent, escaped, chunk):
    rows = [{**row, "extra": [-1.5e-7, None, True]} for row in rows]
    Path("a.json").write_text(json.dumps(rows, indent=indent, ensure_ascii=escaped), encoding="utf-8")
    with patch.object(json_files, "_CHUNK", chunk):
        assert [row.values for row in open_data("a.json", DataOptions(), "sft")] == rows
