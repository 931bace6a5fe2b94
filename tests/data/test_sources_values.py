"""Tests that nothing in a workbook or a JSON file is silently lost."""

import copy
import io
import json
import zipfile
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas
import pyarrow
import pytest

from tests import tiny
from tests.runs import sft
from trunkline.config.data import DataOptions
from trunkline.data.rows import open_data
from trunkline.data.sources.numbers import formatted
from trunkline.errors import TrunklineError

HEADER = ["prompt", "completion"]


def read(source, kind="sft", **options):
    return [row.values for row in open_data(source, DataOptions(**options), kind).indexed()]


def pairs(source, **options):
    return [(row["prompt"], row["completion"]) for row in read(source, **options)]


def reply(source):
    [row] = read(source)
    return row["completion"][0]["content"]


def workbook(rows, merged=(), formats=None, hidden=(), **others):
    book = openpyxl.Workbook()
    for title, content in {"Data": rows, **others}.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in content:
            sheet.append(row)
    for cells in merged:
        book["Data"].merge_cells(cells)
    for cell, code in (formats or {}).items():
        book["Data"][cell].number_format = code
    book.save("a.xlsx")
    return "a.xlsx"


def rewrite(name, *changes):
    with zipfile.ZipFile(io.BytesIO(Path(name).read_bytes())) as old, zipfile.ZipFile(name, "w") as new:
        for part in old.namelist():
            content = old.read(part).replace(b"<v></v>", b"<v/>").replace(b"<v />", b"<v/>")
            for before, after in changes:
                content = content.replace(before, after)
            new.writestr(part, content)
    return name


def test_a_cell_merged_downwards_belongs_to_each_row():
    rows = [
        ["Our quiz"],
        ["prompt", "completion", "topic"],
        ["a", "1", "sums"],
        [None, "2"],
        ["b", "3"],
        [],
        ["c", "4"],
    ]
    found = read(workbook(rows, ["A1:C1", "A3:A4", "C3:C6", "A5:A6", "B5:B6"]))
    assert [tuple(row.values()) for row in found] == [
        ("a", "1", "sums"),
        ("a", "2", "sums"),
        ("b", "3", "sums"),
        ("c", "4", ""),
    ]


def test_a_cell_merged_across_columns_is_a_bad_row():
    name = workbook([["prompt", "low", "high"], ["a", 1, 2], ["b", 3]], ["B3:C3"])
    with pytest.raises(TrunklineError, match="row 3: one merged cell spans the columns 'low', 'high'"):
        read(name, "prompt")
    wide = workbook([["prompt", None, "completion"], ["a", None, "b"]], ["A1:B1", "A2:B2"])
    assert pairs(wide) == [("a", "b")]


@pytest.mark.parametrize(
    ("saved", "calculated", "value"),
    [(b"<v/>", False, None), (b"<v>0</v>", False, None), (b"<v>0</v>", True, "0"), (b"<v>2</v>", False, "2")],
)
def test_a_formula_needs_a_saved_value(saved, calculated, value):
    name = workbook([["prompt", "gold"], ["a", "=1+1"]])
    rewrite(name, (b"<v/>", saved), *[(b' fullCalcOnLoad="1"', b"")] * calculated)
    if value is None:
        with pytest.raises(TrunklineError, match="row 2: cell B2 holds a formula with no saved value"):
            read(name, "prompt")
    else:
        assert read(name, "prompt") == [{"prompt": "a", "gold": value}]


def test_a_formula_may_give_the_empty_text():
    name = rewrite(workbook([["prompt", "gold"], ["a", '=""']]), (b'<c r="B2"', b'<c r="B2" t="str"'))
    assert read(name, "prompt") == [{"prompt": "a", "gold": ""}]


@pytest.mark.parametrize("more", [[["c", "d"], ["e", "f"]], [["Frage", "Antwort"], ["c", "d"]], [HEADER, ["c", "d"]]])
def test_another_sheet_that_could_hold_rows_needs_a_choice(more):
    with pytest.raises(TrunklineError, match="'Data', 'More'.*dataset_sheet"):
        read(workbook([HEADER, ["a", "b"]], More=more))


def test_the_sheets_that_are_not_read_are_named_once(said):
    rows = [HEADER, ["a", "b"]]
    name = workbook(rows, hidden=["Old"], Old=rows, Notes=[["By", "Ann"], ["In", "May"]], TestSet=[HEADER, ["t", "u"]])
    data = open_data(name, DataOptions(), "sft")
    assert [row.values["prompt"] for _ in range(2) for row in data] == ["a", "a"]
    assert said().count("not reading the sheets 'Old', 'Notes'") == said().count("and not 'TestSet'") == 1
    assert pairs(name, dataset_split="test") == [("t", "u")]


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (19.9, "0.00", "19.90"),
        (2.675, "0.00", "2.68"),
        (10 / 3, "0.0#", "3.33"),
        (3, "0.0#", "3.0"),
        (-0.001, "0.00", "0.00"),
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234.5, "#,##0.00_);[Red](#,##0.00)", "(1,234.50)"),
        (-5, "0;[Red]0", "-5"),
        (0, '_(* #,##0_);_(* \\(#,##0\\);_(* "-"_);_(@_)', "0"),
        (19.9, "#,##0.00\\ [$€-407]", "19.90 €"),
        (5, '0.0 "kg"', "5.0 kg"),
        (5, 'General "m"', "5 m"),
        (0.125, "0.00%", "12.50%"),
        (1234, "00000", "01234"),
        (5551234, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "555-1234"),
        (2025551234, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "(202) 555-1234"),
        (12_200_000, '0.0,,"M"', "12.2M"),
        (12345, "0.00E+00", "1.23E+04"),
        (0.09999, "0.0E+00", "1.0E-01"),
        (2.75, "# ?/?", "2 3/4"),
        (0.5, "# ?/16", "8/16"),
        (7.5, "@", "7.5"),
        (7.5, ";;;", "7.5"),
    ],
)
def test_a_number_is_shown_as_its_format_says(value, code, text):
    assert formatted(value, code) == text


def test_a_formatted_cell_trains_as_shown_and_converts_to_its_value():
    name = workbook([["question", "answer"], ["a", 1234.5]], formats={"B2": '"$"#,##0.00'})
    assert reply(name) == "$1,234.50"
    assert float(copy.deepcopy(read(name, "prompt")[0]["answer"])) == 1234.5


@pytest.mark.parametrize("spelling", ["19.90", "1e3", "2.50E-3", "0.12345678901234567890", "19.9", "7"])
@pytest.mark.parametrize("around", ["%s", "[\n%s]", '{"data": [%s]}'])
def test_a_json_number_keeps_its_spelling_and_its_value(spelling, around):
    Path("a.json").write_text(around % f'{{"question": "q", "answer": {spelling}}}')
    assert reply("a.json") == spelling
    gold = copy.deepcopy(read("a.json", "prompt")[0]["solution"])
    assert (gold * 2, f"{gold}", json.dumps(gold)) == (float(spelling) * 2, spelling, json.dumps(json.loads(spelling)))


@pytest.mark.parametrize("make", [lambda frame: frame, pyarrow.Table.from_pandas, datasets.Dataset.from_pandas])
def test_single_precision_gains_no_digits(make):
    assert reply(make(pandas.DataFrame({"question": ["q"], "answer": np.float32([19.9])}))) == "19.9"


def test_the_token_cache_tells_two_spellings_apart():
    for spelling in ("19.9", "19.90"):
        Path("a.jsonl").write_text(f'{{"question": "q", "answer": {spelling}}}')
        [sample] = sft("a.jsonl", token_cache_dir="cache")._data.items[0]
        assert tiny.tokenizer().decode(sample.target_ids, skip_special_tokens=True).strip() == spelling


def wrapped(**lists):
    Path("a.json").write_text(json.dumps(lists))
    return "a.json"


@pytest.mark.parametrize(
    "sibling",
    [[{"text": "c"}], ["one more text"], [[{"role": "user", "content": "c"}]], [1, 0], {"in": [{"text": "c"}]}],
)
@pytest.mark.parametrize("key", ["data", "train"])
def test_a_sibling_list_that_could_hold_rows_needs_a_choice(key, sibling):
    name = wrapped(**{key: [{"text": "a"}, {"text": "b"}], "more": sibling})
    with pytest.raises(TrunklineError, match=f"several lists .*'{key}', 'more.*dataset_split"):
        read(name)
    assert read(name, dataset_split=key) == [{"text": "a"}, {"text": "b"}]


def test_lists_may_be_joined_and_the_others_are_named(said):
    name = wrapped(data=[{"text": "a"}], more=["b c"], tags=["x", "y"], about={"authors": [{"name": "Ann"}]})
    assert read(name, dataset_split="data+more") == [{"text": "a"}, {"text": "b c"}]
    assert "not reading the lists 'tags', 'about/authors'" in said()
