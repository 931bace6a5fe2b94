"""Finds the stretch of a text that gives its final answer. It never sees the gold answer, so it cannot favour it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from trunkline.rewards.answers.notation import braced, plain
from trunkline.rewards.answers.quantities import read_quantity
from trunkline.rewards.replies import tagged_answers

# These bound the work on a completion that never stops.
TAIL_CHARACTERS = 20_000
MAX_STATEMENTS = 50

_END_TOKEN = re.compile(r"<\|\w+\|>|</s>|<eos>|<end_of_turn>|</?answer>", re.I)
_ALIGNMENT = re.compile(r"\\(?:begin|end)\{(?:align|aligned|equation|gather)\*?\}|&(?=\s*=)")
_JSON_ANSWER = re.compile(r'"(?:final_)?answer"\s*:\s*(?:"([^"\n]*)"|([^\s,}]+))', re.I)
_CALCULATOR = re.compile(r"<<[^<>\n]*>>")
_PLACEHOLDER = re.compile(r"[\s.…]*|(?:(?:your|final|the) )*answer(?: here)?", re.I)
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*(?:\{|(?<=\s)(-?[\d.]*\d))")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^#\n]*)#*")
_STATEMENT = re.compile(
    r"(?P<final>\bfinal )?\banswer\b(?: to (?:the|this|your) \w+)?[*_ ]{0,4}"
    r"(?:(?P<verb>(?:is|would be|should be|must be|will be)\b)[*_ ]{0,3}:?|[:：=]|$)|(?P<chinese>答案)[是为:：]+",
    re.I | re.M,
)
_LEAD = re.compile(r"(?:[*_]+(?=\s)|[\s:])+")
_FILLER = r"or|and|maybe|perhaps|possibly|also|the|final|answer|is|it|could|might|be|text|q?quad|[a-z](?:_\d)?\s*="
_ONLY_FILLER = re.compile(rf"(?:\W|\b(?:{_FILLER})(?![a-z]))*+", re.I)
_ALTERNATIVE = re.compile(r"[\s$*,.()\\\]]*(?:or|maybe|perhaps)\b(?: maybe| perhaps)?[\s$\\(]*(-?\d[\d.,/]*%?)", re.I)
_SECOND_THOUGHT = re.compile(
    r"(?:^|[.!?]\s)\W{0,4}(?:wait|actually|no,|or|maybe|perhaps|correction)(?!\w)", re.I | re.M
)
_OPENING = re.compile(r"(?:let|first|we|to|step|i)\b", re.I)
_COURTESY = re.compile(r"\W*(?:(?:i )?hope|let me know|feel free|thank|please|if you|would you|do you|is there)", re.I)
_MARKER = re.compile(r"^[ \t]*(?:(?:[-*•]|\d{1,2}[.)]|#+)[ \t]+(?=\S)|\**step \d+\W{1,4})", re.I | re.M)
_DISPLAY = re.compile(r"\s?(\$\$[^$]{1,1000}\$\$|\\\[(?:(?!\\\[).){1,1000}?\\\])", re.S)
_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:St|Mr|Ms|Dr|Mt|Rs|sq)\.)(?<!Mrs\.)"
    r"(?!(?<= (?:lb|oz|ft|hr)\.|lbs\.|hrs\.) [a-z])\s+(?![a-z]{1,2}\.)|\n|。"
)


class _Mark(NamedTuple):
    start: int
    end: int
    text: str


def final_answers(text: str) -> list[str]:
    """The final answer. There are several where the text offers several side by side, and none where it has none."""
    blocks = [block for block in tagged_answers(text) if not _PLACEHOLDER.fullmatch(block)]
    answers = [answer for part in blocks or [text] for answer in _untagged(part[-TAIL_CHARACTERS:])]
    return list(dict.fromkeys(answers))


def _untagged(text: str) -> list[str]:
    text = _END_TOKEN.sub(" ", _CALCULATOR.sub("", text)).strip()
    if marks := list(_boxes(text)) or list(_hash_lines(text)) or list(_json_fields(text)):
        return _last_run(text, marks)
    text = _ALIGNMENT.sub("", text).strip()
    text = _DISPLAY.sub(lambda match: " " + " ".join(match[1].split()), text)
    text = _MARKER.sub("", text) if "\n" in text else text
    marks = list(_statements(text))
    if marks and not _SECOND_THOUGHT.search(text, marks[-1].end - 1):
        return _last_run(text, marks)
    return _closing(text)


def _last_run(text: str, marks: list[_Mark]) -> list[str]:
    """The last mark with all that stand right beside it. With reasoning in between, it replaces the earlier ones."""
    first = len(marks) - 1
    while first and _ONLY_FILLER.fullmatch(text, marks[first - 1].end, marks[first].start):
        first -= 1
    alternative = _ALTERNATIVE.match(text, marks[-1].end)
    return [mark.text for mark in marks[first:]] + ([alternative[1]] if alternative else [])


def _boxes(text: str) -> Iterator[_Mark]:
    end = 0
    while match := _BOX.search(text, end):
        content = match[1] or braced(text, match.end())
        if content is None:  # cut off
            return
        end = match.end() if match[1] else match.end() + len(content) + 1
        if not _PLACEHOLDER.fullmatch(content):
            yield _Mark(match.start(), end, content.strip())


def _hash_lines(text: str) -> Iterator[_Mark]:
    """GSM8K's marker, which is also a Markdown heading. Before the last line, only a number can follow it."""
    for match in _HASHES.finditer(text):
        is_last = match.end() == len(text) and not _STATEMENT.search(match[1])
        is_number = not re.match(r"\d+[.)] ", match[1]) and read_quantity(plain(match[1]))
        if match[1] and (is_last or is_number):
            yield _Mark(match.start(), match.end(), match[1].strip())


def _json_fields(text: str) -> Iterator[_Mark]:
    for match in _JSON_ANSWER.finditer(text):
        yield _Mark(match.start(), match.end(), (match[1] or match[2] or "").replace("\\\\", "\\"))


def _statements(text: str) -> Iterator[_Mark]:
    """Each "the answer is" or "Answer:", with the rest of its sentence."""
    for match in list(_STATEMENT.finditer(text))[-MAX_STATEMENTS:]:
        start = lead.end() if (lead := _LEAD.match(text, match.end())) else match.end()
        stop = _SENTENCE_END.search(text, start)
        end = stop.start() if stop else len(text)
        said = text[start:end].strip()
        is_certain = match["final"] or match["verb"] or match["chinese"] or end == len(text)
        is_verdict = re.match(r"(?:correct|right|wrong|incorrect|reasonable|consistent)\b", said)
        opens_reasoning = len(said.split()) > 4 or _OPENING.match(said) or "=" in said or said.endswith(":")
        if said and not is_verdict and (is_certain or not opens_reasoning):
            yield _Mark(match.start(), end, said)


def _closing(text: str) -> list[str]:
    sentences = [part.strip() for part in _SENTENCE_END.split(text) if re.search(r"[\w∞∅]", part)]
    while len(sentences) > 1 and _COURTESY.match(sentences[-1]):
        sentences.pop()
    if not sentences or re.match(r"\W*or\b", sentences[-1], re.I):
        return []
    run = [sentences.pop()]
    while sentences and read_quantity(plain(run[0])) and read_quantity(plain(sentences[-1])):
        run.insert(0, sentences.pop())  # bare numbers, one after another
    return run
