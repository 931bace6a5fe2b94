import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from trunkline.cli.main import main


def convert(capsys, *words):
    assert main(["convert", *words]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.fixture(autouse=True)
def _table(_own_folder):
    Path("a.csv").write_text("Question;Answer\nCafé?;01234\nBad;row;here\n", encoding="cp1252")


@pytest.mark.parametrize(
    "words",
    ["a.csv --skip_bad_rows", "--skip-bad-rows a.csv", "--skip_bad_rows true a.csv", "--dataset a.csv --skip_bad_rows"],
)
def test_rows_are_printed_and_skipped_rows_listed(words, capsys, said):
    assert convert(capsys, *words.split()) == [
        {"prompt": [{"role": "user", "content": "Café?"}], "completion": [{"role": "assistant", "content": "01234"}]}
    ]
    assert "1 row: question and answer\n1 row skipped:\n  a.csv, line 3: " in said()


def test_a_bad_row_is_an_error(capsys):
    assert main(["convert", "a.csv"]) == 2
    assert "error: a.csv, line 3: " in capsys.readouterr().err


def test_a_kind_shows_what_its_trainer_gets(capsys):
    assert convert(capsys, "a.csv", "--kind", "prompt", "--max_rows", "1", "--columns", "question=prompt") == [
        {"prompt": "Café?", "answer": "01234", "solution": "01234"}
    ]


def test_the_output_is_strict_json_that_cannot_drive_a_terminal(capsys):
    text = "\x1b[2J\x9b\u202e\u2028"
    Path("b.jsonl").write_text(json.dumps({"text": text, "score": float("nan")}))
    assert main(["convert", "b.jsonl"]) == 0
    out = capsys.readouterr().out
    assert out.rstrip("\n").isprintable()
    assert json.loads(out) == {"text": text, "score": None}


def test_it_reads_a_pipe_in_any_locale_without_torch():
    program = (
        "import sys; from trunkline.cli.main import main; code = main(['convert', '/dev/stdin']); "
        "sys.exit(code or len({'torch', 'transformers', 'datasets'} & set(sys.modules)))"
    )
    line, env = '{"text": "你好"}\n'.encode(), os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", program], input=line, capture_output=True, env=env)
    assert (done.returncode, done.stdout) == (0, line)


def test_two_unknown_columns_are_offered_as_a_chat(capsys):
    Path("b.csv").write_text("ticket,reply\nIt squeaks.,Oil it.\n")
    assert main(["convert", "b.csv", "--kind", "sft"]) == 2
    flag = re.search(r"--columns \S+answer", capsys.readouterr().err)[0]
    [row] = convert(capsys, "b.csv", *flag.split())
    assert (row["prompt"][0]["content"], row["completion"][0]["content"]) == ("It squeaks.", "Oil it.")


def test_the_flag_that_an_error_names_can_be_pasted(capsys):
    row = {"question": "Who?", "answer": "Ann", "Search hits": [{"passage": "Ann won."}, {"passage": "Bo lost."}]}
    Path("b.jsonl").write_text(json.dumps(row))
    assert main(["convert", "b.jsonl"]) == 2
    flag = re.search("Add it to the prompt with (.*), or", capsys.readouterr().err)[1]
    (found,) = convert(capsys, "b.jsonl", *shlex.split(flag))
    assert found["prompt"] == [{"role": "user", "content": "Ann won.\n\nBo lost.\n\nWho?"}]
