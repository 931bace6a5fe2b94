from pathlib import Path

import pytest
from transformers import TrainerCallback

from tests.runs import grpo, lines, spread_reward
from trunkline import RewardError
from trunkline.train import journal


@pytest.fixture
def refreshed(monkeypatch):
    """The last step in the metrics, each time that the page was written."""
    steps, write = [], journal.write_report

    def watched(folders, target, **keywords):
        steps.append(lines(folders[0] / "metrics.jsonl")[-1]["step"])
        return write(folders, target, **keywords)

    monkeypatch.setattr(journal, "write_report", watched)
    monkeypatch.setattr(journal, "INTERVAL_SECONDS", 1e6)
    return steps


def test_the_page_is_written_at_the_first_step_each_save_and_the_end(refreshed):
    grpo(max_steps=7, save_strategy="steps", save_steps=3).train()
    assert sorted(set(refreshed)) == [1, 3, 6, 7] and Path("out/report.html").stat().st_size


def test_a_run_that_fails_leaves_a_current_page(refreshed):
    def fails(trainer_state, **keywords):
        return spread_reward(**keywords) if trainer_state.global_step < 3 else 1 / 0

    with pytest.raises(RewardError):
        grpo(rewards=fails, max_steps=5).train()
    assert refreshed == [1, 3]


def test_a_page_that_cannot_be_written_warns_once_and_stops_nothing(said):
    class Blocks(TrainerCallback):
        def on_train_begin(self, *_, **__):
            Path("out/report.html/taken").mkdir(parents=True)

    assert grpo(callbacks=[Blocks()], save_strategy="steps", save_steps=1).train().global_step == 2
    assert said().count("trunkline report rebuilds it") == 1 and "The report is" not in said()


def test_the_last_lines_name_the_trouble(said):
    grpo(rewards=lambda completions: [0.0] * len(completions), max_steps=12).train()
    assert "signal" in said().partition("No learning signal for 5 steps")[2].partition("\n")[2]
