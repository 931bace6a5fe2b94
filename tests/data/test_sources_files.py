import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import os
import re
import threading
import time
import tracemalloc
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from pyarrow import feather, parquet

from trunkline.config.data import DataOptions
from trunkline.data.rows import open_data
from trunkline.data.sources.record import MAX_ROW_CHARS
from trunkline.errors import TrunklineError

ROWS = [
    {"prompt": "Zip, José?", "completion": "01234", "id": "1"},
    {"prompt": 'Two\nlines; "quoted"', "completion": "N/A", "id": "2"},
    {"prompt": "Un café “crème”, s’il vous plaît, et la même chose à emporter", "completion": " 5 €", "id": "3"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "completion", "id"), **options):
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator, lineterminator="\n", **options).writerows(
        [header, *(row.values() for row in ROWS)]
    )
    return stream.getvalue()


def opened(name, content, kind="sft", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_data(name, DataOptions(**options), kind)


def read(name, content, kind="sft", **options):
    return [row.values for row in opened(name, content, kind, **options)]


def workbook(**sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(stream)
    return stream.getvalue()


TEXTS = {
    "a.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "blank.jsonl": "\n" + JSONL.replace("}\n", "}\n  \n"),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "a.csv": table(),
    "A.CSV": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(";"),
    "declared.csv": "sep=;\n" + table(";"),
    "a.tsv": table("\t"),
    "export.txt": table("\t"),
    "title.csv": "Our questions, 2024\nExported by,Ann\n\n" + table(),
    "title.txt": "Prompt\t\t\n\t\t\n" + table("\t"),
    "blank.csv": table() + ",,\n\n",
    "joined.csv": table() + "prompt,completion,id\n",
    "upper.csv": table(header=(" PROMPT", "COMPLETION ", "ID")),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them_give_the_same_rows(name, encoding, end):
    assert read(name, TEXTS[name].replace("\n", end).encode(encoding)) == ROWS


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_compression_is_found_whatever_the_name(compress):
    assert read("a.csv.gz", compress(table().encode())) == read("a.jsonl", compress(JSONL.encode())) == ROWS


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
def test_arrow_padding_leaves_no_trace(write):
    def row(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {
            "messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        }

    rows = [row(a=1), row(b="x")]
    write(pyarrow.Table.from_pylist(rows), "a.bin")
    assert read("a.parquet", Path("a.bin").read_bytes()) == rows


def test_a_workbook_reads_like_its_export():
    rows = [
        ["Title"],
        [],
        ["Prompt ", "Completion", "id"],
        *([r["prompt"], r["completion"], int(r["id"])] for r in ROWS),
    ]
    assert read("a.xlsx", workbook(Notes=[["Read me"]], Data=rows)) == ROWS
    typed = [["prompt", "a", "b", "c", "d"], ["q", 0.1 + 0.2, True, datetime.datetime(2024, 2, 1), None]]
    assert read("a.xlsx", workbook(Data=typed), "prompt") == [
        {"prompt": "q", "a": "0.3", "b": "TRUE", "c": "2024-02-01", "d": ""}
    ]


def test_two_sheets_with_data_need_a_choice():
    content = workbook(One=[["text"], ["a"]], Two=[["text"], ["b"]])
    with pytest.raises(TrunklineError, match="'One', 'Two'.*dataset_sheet"):
        read("a.xlsx", content)
    assert read("a.xlsx", content, dataset_sheet="two") == [{"text": "b"}]
    assert read("a.xlsx", content, dataset_sheet="One/Two") == [{"text": "a"}, {"text": "b"}]


def test_plain_text_is_a_row_a_line():
    content = "One, two\n\n\tthree; four\n"
    assert read("a.txt", content) == [{"text": "One, two"}, {"text": "\tthree; four"}]
    assert read("a.txt", content, "prompt")[0] == {"prompt": "One, two"}


def test_prose_with_column_names_in_it_is_no_table():
    lines = ["My notes", "line two", "line three", "", "input, output", "the end, really"]
    assert read("a.txt", "\n".join(lines)) == [{"text": line} for line in lines if line]
    assert read("a.txt", "Our questions\n\n" + table()) == ROWS


def test_a_tsv_cell_may_hold_indented_lines():
    assert read("a.tsv", 'prompt\tcompletion\nq\t"if a:\n\tb"\n') == [{"prompt": "q", "completion": "if a:\n\tb"}]


def test_a_scored_text_needs_no_prompt():
    row = {"prompt": "", "completion": "abc", "reward": 0.5}
    assert read("a.jsonl", json.dumps(row)) == [row]
    assert read("a.csv", "prompt,completion,reward\n,abc,0.5\n") == [row | {"reward": "0.5"}]


def test_tsv_may_leave_quotes_unescaped():
    assert read("a.tsv", 'prompt\tcompletion\n"Hi" she said\tok\n') == [{"prompt": '"Hi" she said', "completion": "ok"}]


def test_a_space_after_each_separator_is_not_data():
    assert read("a.csv", 'prompt, completion\na, "b, c"\n') == [{"prompt": "a", "completion": "b, c"}]
    rows = read("a.csv", 'prompt, completion\na,"b, c"\nd, 01001\n')
    assert [row["completion"] for row in rows] == ["b, c", "01001"]


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("Děkuji vám a přijďte zítra. Těšíme se, že vás znovu uvidíme.", "cp1250"),
        ("Dziękuję bardzo, proszę przyjść jutro rano. Był tam słoń i mąka.", "cp1250"),
        ("Привет, как дела? Приходите завтра утром.", "cp1251"),
        ("Привет, как дела? Приходите завтра утром.", "koi8-r"),
        ("Ευχαριστώ πολύ, ελάτε αύριο το πρωί.", "cp1253"),
        ("Teşekkür ederim, yarın sabah görüşürüz.", "cp1254"),
        ("谢谢你，请明天再来。今天天气很好。", "gbk"),
        ("謝謝你，請明天再來。今天天氣很好。", "big5"),
        ("ありがとうございます。明日また来てください。", "shift_jis"),
        ("ありがとうございます。明日また来てください。", "iso2022_jp"),
        ("감사합니다. 내일 다시 오세요.", "euc-kr"),
    ],
)
def test_other_code_pages_are_detected_and_named(words, encoding, said):
    content = f'text\n"{words}"\n'.encode(encoding)
    assert read("a.csv", content, dataset_encoding=encoding) == [{"text": words}]
    assert not said()
    assert read("a.csv", content) == [{"text": words}]
    assert content.decode(re.search(r"a.csv is not Unicode, and is read as (\S+),", said())[1]).endswith(f'{words}"\n')


@pytest.mark.parametrize("encoding", ["cp1250", "utf-8"])
@pytest.mark.parametrize("piped", [False, True])
def test_the_first_accent_may_come_late(encoding, piped, said):
    words = "Děkuji vám a přijďte zítra. Těšíme se, že vás znovu uvidíme."
    content = ("text\n" + ("plain " * 5000 + "\n") * 100 + f'"{words}"\n').encode(encoding)
    if piped:
        os.mkfifo("a.csv")
        threading.Thread(target=Path("a.csv").write_bytes, args=(content,), daemon=True).start()
    else:
        Path("a.csv").write_bytes(content)
    assert list(open_data("a.csv", DataOptions(), "sft"))[-1].values == {"text": words}
    assert ("cp1250" in said()) == (encoding == "cp1250")


@pytest.mark.parametrize("words", ['<meta charset="koi8-r"> très', "# coding: cp1251\nтест", "+AGE- ~{ab~}", "%PNG é"])
def test_what_the_rows_say_of_encodings_changes_nothing(words, said):
    assert read("a.txt", words) == [{"text": line} for line in words.split("\n")]
    assert not said()


def test_a_mark_outranks_the_option_and_a_stray_byte_garbles_nothing():
    assert read("a.csv", table().encode("utf-16"), dataset_encoding="cp1251") == ROWS
    content = JSONL.encode() + b'{"text": "caf\xe9"}\n'
    with pytest.raises(TrunklineError, match="line 4: some bytes are not UTF-8.*dataset_encoding"):
        read("a.jsonl", content)
    assert read("a.jsonl", content, dataset_encoding="utf-8", skip_bad_rows=True) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": }\n', "a.jsonl, line 3: not JSON.*skip_bad_rows"),
        ("a.jsonl", '{"text": "a"\n{"text": "b"}\n', "line 1: not JSON"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: the key 'text' is given twice"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*surrogate"),
        ("a.jsonl", '{"text": "éé"}\n'.encode() + b'{"text": "\xff"}', "line 2: some bytes are not UTF-8"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n', "line 4: .*cut short"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: .*comma"),
        ("a.json", '[\n{"text": "a"},\n{\n"text": b}]', "line 4: not JSON"),
        ("a.json", '[{"role": "user", "content": "a"}]', "single message"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: the header has 2 columns and this row has 3"),
        ("a.csv", 'prompt,completion\n"a,b\nc,d\n', "line 2: a quote opens"),
        ("a.csv", "prompt,completion\na,\n", "line 2: 'completion' is empty"),
        ("a.csv", "prompt,Prompt \na,b\n", "line 1: 2 columns are named 'prompt'"),
        ("a.csv", "Prompt,Reply\nhi,hello\nbye,later\nquestion,answer\nx,y", "line 2: .*'prompt', 'Reply'"),
        ("a.csv", "Prompt,Reply\n\nhi,hello\n\nquestion,answer\n\nx,y", "line 3: .*'prompt', 'Reply'"),
        ("a.csv", "in,out\nhi,hello\nquestion,answer\nx,y", "line 2: .*'in', 'out'"),
        ("a.tsv", "Prompt\tReply\nhi\thello\nquestion,answer,x\ty", "line 2: .*'prompt', 'Reply'"),
        ("a.tsv", 'question\tanswer\n"Bye\tfarewell\nmid\tm\nSize 5"\tbig\nd\te', "line 2: a quote makes 3 lines one"),
        ("a.csv", "prompt,completion\n,a\n", "line 2: 'prompt' is empty"),
        ("a.csv", "prompt,completion\n", "a.csv has no rows"),
        ("a.txt", "in\tout\na\tb\n", "line 2: .*'in', 'out'.*--columns"),
        ("a.xlsx", "", "a.xlsx has no rows"),
        ("a.jsonl", json.dumps({"text": "a" * 300_000}) + "\noops", "line 2: not JSON.*skip_bad_rows"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "cut short"),
        ("a.csv", b"\x89PNG\r\n", "an image"),
        ("a.wav", b"RIFF0000WAVE", "audio"),
        ("a.parquet", b"PAR1\x15junk", "not valid Parquet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", workbook(Data=[["text"], ["#DIV/0!"]]), "sheet 'Data', row 2: cell A2"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_what_is_broken_is_named(name, content, message):
    with pytest.raises(TrunklineError, match=message):
        read(name, content)


def test_bad_rows_are_counted_again_in_each_pass():
    data = opened("a.jsonl", JSONL + "oops\n" * 30, skip_bad_rows=True)
    for _ in range(2):
        assert [row.values for row in data] == ROWS
        assert (data.layouts, data.skipped, len(data.skipped_examples)) == ({"prompt and completion": 3}, 30, 20)
    assert data.skipped_examples[0].startswith("a.jsonl, line 4: not JSON")
    with pytest.raises(TrunklineError, match="no usable rows.*line 1"):
        read("a.jsonl", "oops\n", skip_bad_rows=True)


@pytest.mark.parametrize("depth", [101, 1_000_000])
@pytest.mark.parametrize("around", ["%s", "[\n%s]"])
def test_nesting_has_a_limit(depth, around):
    with pytest.raises(TrunklineError, match="limit of 100 levels"):
        read("a.json", around % ('{"text": "a", "x": ' + "[" * depth + "]" * depth + "}"))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n")])
def test_an_endless_row_is_refused_quickly(name, start):
    content = gzip.compress(start.encode()) + gzip.compress(b"a" * MAX_ROW_CHARS, 1) * 20
    began = time.process_time()
    with pytest.raises(TrunklineError, match="longer than the limit"):
        read(name, content, dataset_encoding="utf-8")
    assert time.process_time() - began < 10


def test_a_large_array_is_read_in_little_memory():
    data = opened("a.json", json.dumps([{"text": f"{at} " + "word " * 2000} for at in range(3000)]))
    tracemalloc.start()
    try:
        assert [int(row.values["text"][:5].split()[0]) for row in data] == list(range(3000))
        assert tracemalloc.get_traced_memory()[1] < Path("a.json").stat().st_size / 3
    finally:
        tracemalloc.stop()
