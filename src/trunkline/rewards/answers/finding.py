"""Finds the part of a text that gives its final answer. It never sees the gold answer, so it cannot favour it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from trunkline.rewards.answers import hedging
from trunkline.rewards.answers.notation import braced, plain
from trunkline.rewards.answers.prose import chosen_letter, is_prose, with_label
from trunkline.rewards.answers.quantities import RESCALING, read_quantity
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
_SECOND_THOUGHT = re.compile(
    r"(?:^|[.!?]\s)\W{0,4}(?:wait|actually|no,|or|maybe|perhaps|correction)(?!\w)", re.I | re.M
)
_OPENING = re.compile(r"(?:let|first|we|to|step|i)\b", re.I)
_COURTESY = re.compile(r"\W*(?:(?:i )?hope|let me know|feel free|thank|please|if you|would you|do you|is there)", re.I)
_REMARK = re.compile(
    r"\n[ \t*_#(]*(?:note|n\.?b\.?|p\.?s\.?|(?:double[- ]|sanity |quick )?check|verification|explanation|justification"
    r"|reason(?:ing)?)[*_]*:",
    re.I,
)
_CONCLUSION = re.compile(r"\n\W*(?:so|thus|therefore|hence)\b.*\d", re.I)
_MARKER = re.compile(
    r"^[ \t]*(?:(?:[-*•]|\d{1,2}[.)]|#+)[ \t]+(?=\S)|\**step \d+\W{1,4}|\**[(\[]\d{1,2}[)\]][.:*]*[ \t]+(?![-+*/=^]))",
    re.I | re.M,
)
_LAST_MARKER = re.compile(r"\n[ \t*#]*(?:[(\[]\d{1,2}[)\]]?|\d{1,2}\)|(?P<number>\d{1,2})\.)[.:*]*$")
_BROKEN_OFF = re.compile(
    r"(?:[,:=(\[{\\]|\s[-+*/]|\b(?:the|an|and|or|of|to|is|are|we|that|then|by|with|which|because|if|but|so))$"
)
_PART = re.compile(r"(?:^|[.:;\n])[ *#$]{0,8}(?:\((?:[a-h1-9]|i{1,3}|iv)\)|part \(?\w\b)", re.I)
_ENVIRONMENT = re.compile(r"\s?(\\begin\{(\w*(?:cases|matrix)|array)\}(?:(?!\\begin).){1,1000}?\\end\{\2\})", re.S)
_DISPLAY = re.compile(r"\s?(\$\$[^$]{1,1000}\$\$|\\\[(?:(?!\\\[).){1,1000}?\\\])", re.S)
_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\\!)(?<!\\right\.)(?<!, \.\.\.)(?<!,\.\.\.)"
    r"(?!(?:(?<=[\d)}! ]!)|(?<=\b[a-zA-Z]!))(?!\s+[A-Z][a-z ]))"  # a factorial, unless a sentence follows
    r"(?<!\b[A-Z]\.)(?<!\b(?:St|Mr|Ms|Dr|Mt|Rs|sq)\.)(?<!Mrs\.)"
    r"(?!(?<= (?:lb|oz|ft|hr)\.|lbs\.|hrs\.) [a-z])\s+(?![a-z]{1,2}\.)|\n|。"
)


class _Mark(NamedTuple):
    """An explicitly flagged answer, such as a box, and its position in the text."""

    start: int
    end: int
    text: str


def final_answers(text: str) -> list[str]:
    """Returns the final answer as a list, which has several entries if the text offers several, and may be empty."""
    blocks = [block for block in tagged_answers(text) if not _PLACEHOLDER.fullmatch(block)]
    answers = [answer for part in blocks or [text] for answer in _untagged(part[-TAIL_CHARACTERS:])]
    return list(dict.fromkeys(answers))


def with_words_after_box(answer: str, text: str) -> str:
    r"""Returns `answer` with the nouns or the magnitude that follow its box, as in "$\boxed{5}$ million"."""
    _, box, after = text.rpartition(f"\\boxed{{{answer}}}")
    words = re.match(r"(?: ?(?:\$|\\\)))? ([A-Za-z(][A-Za-z )]{0,80})", after) if box else None
    if not words or not read_quantity(number := plain(answer)):
        return answer
    return f"{number} {words[1]}" if RESCALING.match(words[1]) else with_label(number, words[1])


def boxed_parts(text: str) -> list[str]:
    """Returns the boxes of a text that answers parts (a), (b) and so on with one box each, and otherwise []."""
    text = text[-TAIL_CHARACTERS:]
    marks = list(_boxes(text))
    leads = [text[start : mark.start] for start, mark in zip([0, *(mark.end for mark in marks)], marks, strict=False)]
    are_parts = len(marks) > 1 and all(map(_PART.search, leads)) and not hedging.rethinks(text[marks[0].end :])
    return [mark.text for mark in marks] if are_parts else []


def _untagged(text: str) -> list[str]:
    """Returns the final answers of a text without regard to `<answer>` tags."""
    text = _END_TOKEN.sub(" ", _CALCULATOR.sub("", text)).strip()
    if marks := list(_boxes(text)) or list(_hash_lines(text)) or list(_json_fields(text)):
        return _resolve_marks(text, marks[-MAX_STATEMENTS:])
    text = _ALIGNMENT.sub("", text).strip()
    for block in (_ENVIRONMENT, _DISPLAY):
        text = block.sub(lambda match: " " + " ".join(match[1].split()), text)
    ends_in_marker = _ends_in_marker(text)
    text = _MARKER.sub("", text) if "\n" in text else text
    marks = list(_statements(text))
    if marks and not _SECOND_THOUGHT.search(text, marks[-1].end - 1):
        return _last_with_alternatives(text, marks)
    text = _without_remarks(text)
    line = text.rpartition("\n")[2]
    is_cut_off = ends_in_marker or (_BROKEN_OFF.search(line) and _has_number(line) and is_prose(line))
    return [] if is_cut_off else _closing(text)


def _ends_in_marker(text: str) -> bool:
    """Returns whether the text was cut off after a step's number. A last line "2." counts only after a line "1."."""
    if not (marker := _LAST_MARKER.search(text)):
        return False
    return not marker["number"] or bool(re.search(rf"^[ \t*#]*{int(marker['number']) - 1}\.\D", text, re.M))


def _resolve_marks(text: str, marks: list[_Mark]) -> list[str]:
    """Returns the answers that `marks` give, allowing for denials, retractions and later corrections."""
    standing: list[_Mark] = []
    for mark in marks:
        if hedging.is_denied(_before(text, mark), text[mark.end : mark.end + hedging.CONTEXT_CHARACTERS]):
            standing = [other for other in standing if other.text != mark.text]
        else:
            standing.append(mark)
    after = text[marks[-1].end :]
    if not standing:
        return _untagged(after[stop.end() :]) if (stop := _SENTENCE_END.search(after)) else []
    if hedging.retracts(after):
        return _untagged(after)
    later = list(_statements(after))
    if later and _replaces(after, later[-1], standing[-1]):
        return _last_with_alternatives(after, later)
    return _last_with_alternatives(text, standing)


def _replaces(after: str, statement: _Mark, mark: _Mark) -> bool:
    """Returns whether a later "the answer is" gives a new answer, and does not just describe or round the mark."""
    said, marked = plain(statement.text), plain(mark.text)
    if hedging.rethinks(after[: statement.start]):
        return bool(_has_number(said) or chosen_letter(said) or said.istitle())
    is_number = re.match(r"[-$\d]", said) and read_quantity(said) and re.fullmatch(r"-?[\d,]+", marked)
    is_letter = chosen_letter(said) and chosen_letter(marked)
    return after[statement.start :].lower().startswith("final") and bool(is_number or is_letter)


def _last_with_alternatives(text: str, marks: list[_Mark]) -> list[str]:
    """Returns the last mark and every answer offered with it. Earlier marks are dropped if reasoning follows them."""
    first = len(marks) - 1
    lead = _before(text, marks[0])
    while first and hedging.side_by_side(lead, text[marks[first - 1].end : marks[first].start]):
        first -= 1
    after = text[marks[-1].end :]
    lines = [marks[-1].text, *after.split("\n")[1:2]]
    choices = lines[1:] if all(chosen_letter(plain(line)) for line in lines) else []  # the head of a list of choices
    return [*(mark.text for mark in marks[first:]), *hedging.other_offers(after), *choices]


def _before(text: str, mark: _Mark) -> str:
    return text[max(mark.start - hedging.CONTEXT_CHARACTERS, 0) : mark.start]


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
    """Yields GSM8K's `####` answers. As that is also a Markdown heading, only numbers count before the last line."""
    for match in _HASHES.finditer(text):
        is_last = match.end() == len(text) and not _STATEMENT.search(match[1])
        is_number = not re.match(r"\d+[.)] ", match[1]) and read_quantity(plain(match[1]))
        if match[1] and (is_last or is_number):
            yield _Mark(match.start(), match.end(), match[1].strip())


def _json_fields(text: str) -> Iterator[_Mark]:
    for match in _JSON_ANSWER.finditer(text):
        yield _Mark(match.start(), match.end(), (match[1] or match[2] or "").replace("\\\\", "\\"))


def _statements(text: str) -> Iterator[_Mark]:
    """Yields the rest of the sentence after each "the answer is" or "Answer:"."""
    for match in list(_STATEMENT.finditer(text))[-MAX_STATEMENTS:]:
        start = lead.end() if (lead := _LEAD.match(text, match.end())) else match.end()
        stop = _SENTENCE_END.search(text, start)
        end = stop.start() if stop else len(text)
        said = text[start:end].strip()
        is_last = end == len(text) or (_REMARK.match("\n" + text[end:].lstrip()) and not _OPENING.match(said))
        is_certain = match["final"] or match["verb"] or match["chinese"] or is_last
        is_verdict = re.match(r"(?:correct|right|wrong|incorrect|reasonable|consistent)\b", said)
        opens_reasoning = len(said.split()) > 4 or _OPENING.match(said) or "=" in said or said.endswith(":")
        if said and not is_verdict and (is_certain or not opens_reasoning):
            yield _Mark(match.start(), end, said)


def _without_remarks(text: str) -> str:
    """Drops each closing "Note:" or "Check:" paragraph, unless the answer is in it and not before it."""
    for match in reversed(list(_REMARK.finditer(text))[-MAX_STATEMENTS:]):
        head, remark = text[: match.start()].rstrip(), text[match.end() :].strip()
        line = head.rpartition("\n")[2]
        is_paragraph = text[len(head) : match.end()].count("\n") > 1
        continues = ("\n\n" if is_paragraph else "\n") in remark or _CONCLUSION.search(remark)
        leads_in = line.endswith((":", "?")) or (
            len(line.split()) > 2 and not _has_number(line) and _OPENING.match(line)
        )
        if continues or leads_in or not head or hedging.rethinks(remark):
            break
        text = head
    return text


def _has_number(text: str) -> bool:
    return bool(re.search(r"\d", text))


def _closing(text: str) -> list[str]:
    """Returns the closing sentence, apart from courtesies, with any alternatives that directly precede it."""
    sentences = [part.strip() for part in _SENTENCE_END.split(text) if re.search(r"[\w∞∅]", part)]
    while len(sentences) > 1 and _COURTESY.match(sentences[-1]):
        sentences.pop()
    if not sentences or re.match(r"\W*or\b", sentences[-1], re.I):
        return []
    run = [sentences.pop()]
    while sentences and chosen_letter(plain(run[0])) and chosen_letter(plain(sentences[-1])):
        run.insert(0, sentences.pop())
    if chosen_letter(plain(run[-1])) in (chosen_letter(plain(line)) for line in run[:-1]):
        return run[-1:]  # the choices, and then the one that is chosen
    if len(run) == 1 and sentences and (offers := hedging.other_offers(run[0])) and _has_number(sentences[-1]):
        return [sentences[-1], *offers]
    while sentences and read_quantity(plain(run[0])) and read_quantity(plain(sentences[-1])):
        run.insert(0, sentences.pop())  # bare numbers, one after another
    return run
