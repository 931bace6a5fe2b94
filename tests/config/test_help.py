"""Every option's help text stands alone, as far as simple signs can show."""

import argparse
import contextlib
import dataclasses
import re
from unittest import mock

import pytest

import trunkline
from trunkline.cli.main import COMMANDS, main
from trunkline.config.script import DatasetConfig

MIN_WORDS = 5
# An entry that opens like this continues another entry.
OPENS_BY_REFERRING_BACK = re.compile(
    r"(And|But|Or|So|Its?|They|Their|That|Those|These|This|Likewise|Ditto|Otherwise|By default|As in"
    r"|For (each of )?them|The (same|first|second|former|latter|others?))\b"
)
POINTS_AT_A_NEIGHBOUR = re.compile(r"\b((options?|flags?|see|as) (above|below)|(previous|next) (option|flag))\b", re.I)
# The command line adds these to an entry, so they do not count towards it.
APPENDED = re.compile(r" (One of|Default): .*", re.DOTALL)
CONFIGS = [
    *(getattr(trunkline, name) for name in trunkline.__all__ if name.endswith(("Config", "Arguments"))),
    DatasetConfig,
]


def problem_with(text):
    """Returns why `text` is not a standalone entry, or None."""
    if len(text.split()) < MIN_WORDS:
        return f"has fewer than {MIN_WORDS} words"
    if OPENS_BY_REFERRING_BACK.match(text):
        return "opens with words that refer back"
    if POINTS_AT_A_NEIGHBOUR.search(text):
        return "points at a neighbouring entry"
    if not text.endswith("."):
        return "does not end with a full stop"
    return None


def problems_in(entries):
    assert entries
    return {name: f"{text!r} {problem}" for name, text in entries.items() if (problem := problem_with(text))}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("The most.", "fewer than"),
        ("And for the others, whose advantage is negative.", "refer back"),
        ("Its decay for those with a negative advantage.", "refer back"),
        ("The same in evaluation. By default num_generations.", "refer back"),
        ("By default the spread of the first rollout's scores.", "refer back"),
        ("Sample with vLLM. The options below count only if so.", "neighbouring"),
        ("Number of completions to sample", "full stop"),
    ],
)
def test_an_entry_that_does_not_stand_alone_is_found(text, problem):
    assert problem in problem_with(text)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.__name__)
def test_each_option_of_a_config_has_help_that_stands_alone(config):
    assert problems_in({field.name: field.metadata.get("help", "") for field in dataclasses.fields(config)}) == {}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_flag_of_a_command_has_help_that_stands_alone(command):
    parsers = []
    capture = mock.patch.object(argparse.ArgumentParser, "print_help", lambda self, *_: parsers.append(self))
    with capture, contextlib.suppress(SystemExit):
        main([command, "--help"])
    shown = [action for action in parsers[0]._actions if action.help != argparse.SUPPRESS and action.dest != "help"]
    assert problems_in({action.dest: APPENDED.sub("", action.help or "") for action in shown}) == {}
