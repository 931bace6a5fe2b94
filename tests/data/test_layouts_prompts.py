"""Tests that prompts are complete. The rows have the columns of public data sets, with made-up values."""

import json
import re

import pytest

from tests.data.layout_rows import A, B, Q, S, read, read_as_table, turn
from trunkline.config.data import DataOptions
from trunkline.data.rows import open_data
from trunkline.errors import TrunklineError

FIGS, LEFT = "Tom has 9 figs and sells 4.", "How many are left?"
WHOLE = f"{FIGS}\n\n{LEFT}"
WHY = "He sold four of the nine, and so five are left."
LISTED = f"{LEFT}\n\nA. four\nB. five"


def asked(rows):
    return rows[0]["prompt"][-1]["content"]


@pytest.mark.parametrize(
    ("kind", "replies"),
    [
        ("sft", {"Answer": 5}),
        (None, {"Answer": 5}),
        ("prompt", {"Answer": 5}),
        ("preference", {"chosen": "5", "rejected": "4"}),
        ("preference", {"response": "5", "rejected_response": "4"}),
        ("unpaired", {"chosen": "5", "rejected": "4"}),
        ("unpaired", {"response": "5", "label": True}),
    ],
)
def test_every_kind_of_training_gets_the_context(kind, replies):
    for name in ("Body", "passage", "context", "story", "article", "document", "table", "schema", "passage_text"):
        rows = read({name: FIGS, "Question": LEFT} | replies, kind)
        assert [row["prompt"] for row in rows] == [[turn("user", WHOLE)]] * len(rows)
        assert (name in rows[0]) == (kind == "prompt")  # the rewards still get it


KNOWN_SETS = {
    "SVAMP": (
        {
            "ID": "c-1",
            "Body": FIGS,
            "Question": LEFT,
            "Equation": "( 9.0 - 4.0 )",
            "Answer": "5",
            "question_concat": f"{FIGS} {LEFT}",
        },
        WHOLE,
        "5",
    ),
    "SQuAD": (
        {
            "id": "7a",
            "title": "Figs",
            "context": FIGS,
            "question": LEFT,
            "answers": {"text": ["5"], "answer_start": [3]},
        },
        WHOLE,
        "5",
    ),
    "BoolQ": ({"question": LEFT, "answer": True, "passage": FIGS}, WHOLE, "True"),
    "Dolly": ({"instruction": LEFT, "context": FIGS, "response": "5", "category": "qa"}, f"{LEFT}\n\n{FIGS}", "5"),
    "Dolly, with no context": ({"instruction": LEFT, "context": "", "response": "5"}, LEFT, "5"),
    "ARC": (
        {"question": LEFT, "choices": {"text": ["four", "five"], "label": ["A", "B"]}, "answerKey": "B"},
        LISTED,
        "B",
    ),
    "ARC, numbered": (
        {"question": LEFT, "choices": {"text": ["four", "five"], "label": ["1", "2"]}, "answerKey": "2"},
        f"{LEFT}\n\n1. four\n2. five",
        "2",
    ),
    "ARC, nested": (
        {
            "question": {"stem": LEFT, "choices": [{"text": "four", "label": "A"}, {"text": "five", "label": "B"}]},
            "answerKey": "B",
        },
        LISTED,
        "B",
    ),
    "MMLU": (
        {"question": LEFT, "subject": "sums", "choices": ["1", "5", "0", "2"], "answer": 1},
        f"{LEFT}\n\nA. 1\nB. 5\nC. 0\nD. 2",
        "B",
    ),
    "MMLU-Pro": (
        {"question": LEFT, "options": ["four", "five"], "answer": "B", "answer_index": 1, "cot_content": WHY},
        LISTED,
        "B",
    ),
    "C-Eval": ({"question": LEFT, "A": "four", "B": "five", "answer": "B", "explanation": WHY}, LISTED, "B"),
    "MedQA": (
        {"question": LEFT, "answer": "five", "options": {"A": "four", "B": "five"}, "answer_idx": "B"},
        LISTED,
        "five",
    ),
    "Winogrande": (
        {"question": LEFT, "option1": "four", "option2": "five", "answer": "2"},
        f"{LEFT}\n\n1. four\n2. five",
        "2",
    ),
    "AQuA": (
        {"question": LEFT, "options": ["A)4", "B)5"], "rationale": WHY, "answer": "B"},
        f"{LEFT}\n\nA)4\nB)5",
        "B",
    ),
    "RACE": (
        {"article": FIGS, "answer": "B", "question": LEFT, "options": ["four", "five"]},
        f"{FIGS}\n\n{LISTED}",
        "B",
    ),
    "HotpotQA": (
        {
            "question": LEFT,
            "answer": "5",
            "supporting_facts": {"title": ["Tom"], "sent_id": [0]},
            "context": {"title": ["Tom", "Ann"], "sentences": [[FIGS, " He left."], ["She has none."]]},
        },
        f"Tom\n{FIGS} He left.\n\nAnn\nShe has none.\n\n{LEFT}",
        "5",
    ),
    "HotpotQA, as pairs": ({"question": LEFT, "answer": "5", "context": [["Tom", [FIGS]]]}, f"Tom\n{WHOLE}", "5"),
    "MS MARCO": (
        {"answers": ["5"], "passages": {"is_selected": [0, 1], "passage_text": ["Figs grow.", FIGS]}, "query": LEFT},
        f"Figs grow.\n\n{WHOLE}",
        "5",
    ),
    "MuSiQue": (
        {
            "paragraphs": [{"title": "Tom", "paragraph_text": FIGS, "is_supporting": True}],
            "question": LEFT,
            "answer": "5",
        },
        f"Tom\n{WHOLE}",
        "5",
    ),
    "PubMedQA": (
        {"question": LEFT, "context": {"contexts": [FIGS], "labels": ["AIM"]}, "long_answer": WHY, "answer": "5"},
        WHOLE,
        "5",
    ),
    "WikiTableQuestions": (
        {"question": LEFT, "answers": ["5"], "table": {"header": ["had", "sold"], "rows": [[9, 4]], "name": "t.csv"}},
        f"had | sold\n9 | 4\n\n{LEFT}",
        "5",
    ),
    "sql-create-context": (
        {"answer": "5", "question": LEFT, "context": "CREATE TABLE f (n INT)"},
        f"CREATE TABLE f (n INT)\n\n{LEFT}",
        "5",
    ),
    "APPS": ({"question": LEFT, "answer": "5", "starter_code": "def left():"}, f"{LEFT}\n\ndef left():", "5"),
    "OpenOrca": ({"id": "t0.1", "system_prompt": "", "question": LEFT, "response": "5"}, LEFT, "5"),
    "MetaMathQA": ({"query": LEFT, "original_question": WHY, "response": "5", "type": "GSM"}, LEFT, "5"),
    "medical-o1": ({"Question": LEFT, "Complex_CoT": WHY, "Response": "5"}, LEFT, "5"),
    "an instruction with a question": (
        {"instruction": "Count.", "question": LEFT, "answer": "5"},
        f"Count.\n{LEFT}",
        "5",
    ),
    "an input object": ({"input": {"context": FIGS, "question": LEFT}, "output": "5"}, WHOLE, "5"),
    "a question that holds its context": (
        {"context": FIGS, "question": f"{FIGS} {LEFT}", "answer": "5"},
        f"{FIGS} {LEFT}",
        "5",
    ),
    "a question that lists its options": (
        {"question": LISTED, "options": ["four", "five"], "answer": "B"},
        LISTED,
        "B",
    ),
    "a question that only mentions them": (
        {"question": "4 or 5?", "options": [4, 5], "answer": "B"},
        "4 or 5?\n\nA. 4\nB. 5",
        "B",
    ),
    "references": (
        {"document": "figs.pdf", "article": 12, "context_id": "x y z", "question": LEFT, "answer": "5"},
        LEFT,
        "5",
    ),
    "a table of numbers": (
        {"table": [[9, 4], [1, 2]], "question": LEFT, "answer": "5"},
        f"9 | 4\n1 | 2\n\n{LEFT}",
        "5",
    ),
    "a count of options": ({"options": 4, "question": LEFT, "answer": "5"}, LEFT, "5"),
    "a list that the question overlaps": (
        {"context": ["figs", "left"], "question": LEFT, "answer": "5"},
        f"figs\n\nleft\n\n{LEFT}",
        "5",
    ),
    "Alpaca, with JSON to read": (
        {"instruction": LEFT, "input": '{"value": 5, "query": "x"}', "output": "5"},
        LEFT + '\n{"value": 5, "query": "x"}',
        "5",
    ),
    "a missing option": ({"question": LEFT, "A": None, "B": "five", "answer": "B"}, f"{LEFT}\n\nB. five", "B"),
    "two candidate replies": ({"question": LEFT, "answer_a": "4", "answer_b": "5", "answer": "5"}, LEFT, "5"),
    "the operators of a sum": ({"op1": "+", "op2": "-", "question": LEFT, "answer": "5"}, LEFT, "5"),
    "the numbers of a sum": ({"a": 9, "b": 4, "c": 0, "d": 1, "question": LEFT, "answer": "5"}, LEFT, "5"),
}


@pytest.mark.parametrize("name", KNOWN_SETS)
def test_the_columns_of_known_data_sets(name, tmp_path):
    row, prompt, reply = KNOWN_SETS[name]
    for (trained,), (sampled,) in (
        (read(row), read(row, "prompt")),
        (read_as_table(tmp_path, row), read_as_table(tmp_path, row, "prompt")),
    ):
        assert trained["prompt"] == sampled["prompt"] == [turn("user", prompt)]
        assert trained["completion"] == [turn("assistant", reply)]
        assert str(sampled["solution"]) == reply


UNSURE = [
    ({"case_file": FIGS, "question": LEFT, "answer": "5"}, "case_file"),
    ({"question": LEFT, "given": FIGS, "answer": "5"}, "given"),
    ({"question": LEFT, "answer": "5", "Story intro": FIGS}, "Story intro"),
    ({"question": LEFT, "answer": "5", "meta": f'{{"context": "{FIGS}"}}'}, "meta.context"),
    ({"note": FIGS, "question": LEFT, "answer": "5"}, "note"),
    ({"question": LEFT, "answer": "5", "support": FIGS}, "support"),
    ({"question": LEFT, "answer": "5", "wiki_passage": FIGS}, "wiki_passage"),
    *(
        ({"question": LEFT, "answer": "5", name: FIGS}, name)
        for name in ("gold_passage", "supporting_context", "reference_text", "raw_context", "ctxs")
    ),
    ({"question": LEFT, "answer": "5", "meta": {"background": FIGS}}, "meta.background"),
    ({"question": LEFT, "story": FIGS, "answer": f"Figs\n{FIGS}"}, "story"),
    ({"question": LEFT, "answer": "5", "text": FIGS}, "text"),
    ({"query": LEFT, "input": FIGS, "answer": "5"}, "input"),
    ({"instruction": LEFT, "source": FIGS, "target": "5"}, "source"),
    ({"question": LEFT, "answer": "5", "metadata": {"year": 1, "found": {"passage": FIGS}}}, "metadata.found.passage"),
    ({"question": LEFT, "answer": "5", "hits": [{"rank": 1, "document": FIGS}]}, "hits.*.document"),
]


@pytest.mark.parametrize("kind", ["sft", "prompt"])
@pytest.mark.parametrize(("row", "path"), UNSURE)
def test_an_unsure_column_is_refused_and_both_flags_work(row, path, kind):
    with pytest.raises(TrunklineError, match=f"--columns '?{re.escape(path)}=context.*{re.escape(path)}=unused"):
        read(row, kind)
    assert sorted(asked(read(row, kind, columns=f"{path}=context")).split("\n\n")) == [LEFT, FIGS]
    (without,) = read(row, kind, columns=f"{path}=unused")
    assert without["prompt"] == [turn("user", LEFT)]
    if kind == "prompt":
        assert row.items() <= without.items()  # for the rewards


def test_a_prompt_column_outside_trls_layouts_is_not_known_to_be_whole():
    for row, columns in (({"prompt": LEFT, "response": "5"}, None), ({"q": LEFT, "completion": "5"}, "q=prompt")):
        with pytest.raises(TrunklineError, match="'context' may be part of the prompt"):
            read(row | {"context": FIGS}, columns=columns)


def test_an_object_of_unknown_shape_is_refused_until_a_flag_chooses():
    row = {"context": {"stock": 9, "text": "figs"}, "question": LEFT, "answer": "5"}
    with pytest.raises(TrunklineError, match=r"context=context.*context\.FIELD=context.*context=unused"):
        read(row)
    assert asked(read(row, columns="context=context")) == f'{{"stock": 9, "text": "figs"}}\n\n{LEFT}'
    assert asked(read(row, columns="context.stock=context")) == f"9\n\n{LEFT}"


def test_the_layout_names_the_fields_of_a_passage_that_are_left_out():
    row = {"passages": [{"title": "Tom", "text": FIGS, "author": "Ann", "rank": 1}], "question": LEFT, "answer": "5"}
    data = open_data([row], DataOptions(), "sft")
    assert asked([found.values for found in data]) == f"Tom\n{WHOLE}"
    assert list(data.layouts) == ["question and answer, passages without its author"]


def test_the_layout_names_a_sentence_under_any_name_and_no_object_that_is_trained():
    row = {"source": FIGS, "asked": {"text": LEFT}, "answer": "5", "category": "Word problems"}
    data = open_data([row], DataOptions(columns="asked.text=question"), "sft")
    assert asked([found.values for found in data]) == LEFT
    assert list(data.layouts) == ["question and answer (not using source)"]


@pytest.mark.parametrize("name", ["context", "document", "Paragraph"])
def test_a_context_beside_a_files_lists_goes_into_each_prompt(name, tmp_path):
    rows = [{"question": LEFT, "answer": "5"}]
    whole = {name: FIGS, "schema": {"version": 1}, "description": WHY, "train": rows * 2, "test": rows}
    (tmp_path / "a.json").write_text(json.dumps(whole))
    assert [asked([row.values]) for row in open_data(tmp_path / "a.json", DataOptions(), "sft")] == [WHOLE] * 2
    (tmp_path / "a.json").write_text(json.dumps({"background": FIGS, "data": rows}))
    with pytest.raises(TrunklineError, match="--columns background=context"):
        list(open_data(tmp_path / "a.json", DataOptions(), "sft"))


def test_the_rewards_get_a_tables_context_under_its_own_spelling(tmp_path):
    (row,) = read_as_table(tmp_path, {"Context": FIGS, "Question": LEFT}, "prompt")
    assert asked([row]) == WHOLE and row["Context"] == FIGS


def test_a_system_message_column_opens_the_chat():
    assert read({"question": "q", "answer": "a", "system_message": "s"})[0]["prompt"] == [S, Q]


def test_max_rows_counts_the_questions_of_a_paragraph():
    row = {"context": FIGS, "qas": [{"question": LEFT, "answer": "5"}] * 3}
    assert len(read(row)) == 3 and len(read(row, max_rows=2)) == 2


def test_columns_that_describe_a_row_or_serve_the_rewards_are_no_error():
    extras = ("title", "source", "topic", "rubric", "test_cases", "expected_output", "json_schema", "answer_text")
    extras += ("domain_description", "generation_config")
    row = dict.fromkeys(extras, WHY) | {"question": LEFT, "answer": "5", "my_own": WHY, "meta": {"why": WHY}}
    assert asked(read(row)) == asked(read(row, "prompt")) == LEFT


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ({"prompt": LEFT}, "prompt"),
        ({"prompt": [Q], "solution": "5"}, "prompt"),
        ({"prompt": [Q], "completion": [A]}, "sft"),
        ({"messages": [Q, A]}, "sft"),
        ({"prompt": [Q], "chosen": [A], "rejected": [B]}, "preference"),
        ({"prompt": [Q], "completion": [A], "label": True}, "unpaired"),
    ],
)
def test_trl_rows_stay_as_they_are_with_one_warning(row, kind, said):
    row = {"case_file": FIGS, "context": FIGS, "hint": WHY, "meta": {"passage": FIGS}, "options": {"cold": True}} | row
    data = open_data([row, row], DataOptions(), kind)
    assert [found.values for found in [*data, *data]] == [row] * 4
    assert said().count("'context' is not in the prompt") == said().count("--columns context=context") == 1


@pytest.mark.parametrize("column", ["context", "passage", "input"])
@pytest.mark.parametrize(
    ("kind", "replies"),
    [
        ("sft", {"completion": " 5"}),
        ("preference", {"chosen": " 5", "rejected": " 4"}),
        ("unpaired", {"completion": " 5", "label": True}),
    ],
)
def test_a_bare_prompt_beside_a_context_that_nothing_reads_is_refused(kind, replies, column):
    row = {column: FIGS, "prompt": LEFT} | replies
    with pytest.raises(TrunklineError, match=f"--columns {column}=context.*--columns {column}=unused"):
        read(row, kind)
    assert read(row, kind, columns={column: "context"})[0]["prompt"] == WHOLE
    assert read(row, kind, columns={column: "unused"})[0]["prompt"] == LEFT
    assert read(row | {"prompt": WHOLE}, kind)[0]["prompt"] == WHOLE


def test_a_prompt_that_was_made_from_the_other_columns_gives_no_warning(said):
    read({"prompt": f"Read: {FIGS}\n{LEFT} four or five", "context": FIGS, "choices": ["four", "five"]}, "prompt")
    assert not said()


def test_named_context_and_choices_go_into_any_prompt():
    extra, flags = {"x": FIGS, "one": "four", "two": "five"}, "x=context,one=choices,two=choices"
    whole = f"{FIGS}\n\n{LISTED}"
    assert read({"prompt": LEFT} | extra, "prompt", columns=flags)[0]["prompt"] == whole
    pair = {"chosen": [S, turn("user", LEFT), A], "rejected": [S, turn("user", LEFT), B]}
    assert [row["prompt"] for row in read(pair | extra, "unpaired", columns=flags)] == [[S, turn("user", whole)]] * 2
    assert read({"messages": [Q, A, Q, B]} | extra, columns=flags) == [
        {"messages": [turn("user", f"{FIGS}\n\nq"), A, turn("user", "q\n\nA. four\nB. five"), B]}
    ]


def test_a_message_takes_in_its_own_context():
    chat = [turn("user", LEFT, context=FIGS, mood="calm"), A]
    assert read({"messages": chat}) == [{"messages": [turn("user", WHOLE, mood="calm"), A]}]
    assert chat[0]["context"] == FIGS


@pytest.mark.parametrize(("target", "reply"), [("answer_index", "B"), ("answer_number", "A"), ("response", "1")])
def test_a_number_that_could_count_the_options_needs_a_flag(target, reply):
    row = {"question": LEFT, "choices": ["four", "five"], "answer": 1}
    for kind in ("sft", "prompt"):
        with pytest.raises(TrunklineError, match=f"from 0 or from 1.*answer={target}"):
            read(row, kind)
    assert read(row, columns=f"answer={target}")[0]["completion"] == [turn("assistant", reply)]
    assert str(read(row, "prompt", columns=f"answer={target}")[0]["solution"]) == reply


def test_a_number_that_is_an_option_stays_and_a_position_must_exist():
    assert read({"question": LEFT, "choices": [1, 2], "answer": 1}, "prompt")[0]["solution"] == 1
    with pytest.raises(TrunklineError, match="'answer' is 0, and there are 2 options, counted from 1"):
        read({"question": LEFT, "choices": ["x", "y"], "answer": 0}, columns="answer=answer_number")


def test_options_that_numpy_printed_are_not_run_together(tmp_path):
    with pytest.raises(TrunklineError, match="as NumPy prints it"):
        read_as_table(tmp_path, {"question": LEFT, "choices": "['four' 'five']", "answer": "B"})
    assert asked(read_as_table(tmp_path, {"question": LEFT, "choices": "['four', 'five']", "answer": "B"})) == LISTED


def test_several_columns_under_one_name_are_joined_in_the_flags_order():
    row = {"q": LEFT, "setting": FIGS, "blank": None, "answer": "5"}
    assert asked(read(row, columns="setting=query,blank=query,q=query")) == WHOLE
    row = {"context": "Figs grow.", "setting": FIGS, "question": LEFT, "answer": "5"}
    assert asked(read(row, columns="setting=context")) == f"Figs grow.\n\n{WHOLE}"


def test_columns_reach_nested_fields(tmp_path, said):
    row = {"item": {"Ask": "q", "steps": [{"say": "x"}, {"say": "y"}]}, "a.b": "s"}
    for path, reply in (("item.steps.0.say", "x"), ("item.steps.-1.say", "y"), ("item.steps.*.say", "x\ny")):
        flags = f"item.ask=query,{path}=response,a.b=system"
        for (found,) in (read(row, columns=flags), read_as_table(tmp_path, row, columns=flags)):
            assert (found["prompt"], found["completion"]) == ([S, Q], [turn("assistant", reply)])
    assert not said()
    assert read(row, "prompt", columns="item.ask=query")[0]["item"] == row["item"]
    with pytest.raises(TrunklineError, match=r"renames 'item\.steps\.2\.say', which the row lacks"):
        read(row, columns="item.ask=query,item.steps.2.say=response")


def test_each_question_of_a_paragraph_is_a_row_with_its_context():
    questions = [
        {"id": 1, "question": LEFT, "answers": [{"text": "5", "answer_start": 0}]},
        {"id": 2, "question": "Why?", "answers": []},
    ]
    article = {"id": 0, "title": "Figs", "paragraphs": [{"context": FIGS, "qas": questions}]}
    data = open_data([article], DataOptions(skip_bad_rows=True), "sft")
    exchange = {"prompt": [turn("user", WHOLE)], "completion": [turn("assistant", "5")]}
    assert [row.values for row in data] == [exchange | {"id": 1, "title": "Figs"}]
    assert data.skipped_examples == ["train_dataset, row 0, paragraphs.0, qas.1: 'answers' is empty. Fill it in"]
    story = {"story": FIGS, "items": [{"ask": LEFT}, {"ask": "Why?", "story": "He is poor."}]}
    prompts = [row["prompt"][0]["content"] for row in read(story, "prompt", columns="ask=question")]
    assert prompts == [WHOLE, f"{FIGS}\n\nHe is poor.\n\nWhy?"]
    assert [asked([row]) for row in read(story, "prompt", columns="items.0.ask=question,items=unused")] == [WHOLE]


@pytest.mark.parametrize(
    "row", [{"cases": [{"input": "1", "output": "2"}]}, {"test": [{"question": "q", "answer": "a"}]}]
)
def test_test_cases_and_test_questions_do_not_become_rows(row):
    with pytest.raises(TrunklineError, match="there is no prompt"):
        read({"context": FIGS} | row)


def test_a_file_of_one_passage_and_its_questions(tmp_path):
    (tmp_path / "one.json").write_text(json.dumps({"passage": FIGS, "questions": [{"question": LEFT}]}, indent=1))
    assert asked([row.values for row in open_data(tmp_path / "one.json", DataOptions(), "prompt")]) == WHOLE
