"""Reward functions for sums.jsonl. Each column of the data arrives as a list with one entry for each completion."""

import re


def brevity(completions, **kwargs):
    return [-len(reply[0]["content"]) / 100 for reply in completions]


def ends_on_the_sum(completions, solution, **kwargs):
    numbers = [re.findall(r"\d+", reply[0]["content"]) for reply in completions]
    return [float(found[-1:] == [wanted]) for found, wanted in zip(numbers, solution, strict=True)]
