"""`trunkline sample`"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from trunkline._util.files import to_json
from trunkline._util.notices import notice, warn
from trunkline.cli.flags import parse
from trunkline.cli.scoring import Output, ScoringInputs, layers
from trunkline.config.scoring import SampleConfig
from trunkline.errors import TrunklineError

if TYPE_CHECKING:
    from trunkline.cli.scorer import Scorer
    from trunkline.data.prompts import Prompt

Record = dict[str, Any]  # of `Rollout.records`
WRITTEN = "written"
LOST = ("empty", "truncated", "unscored")  # the others are left out by their reward, as was asked


def run(argv: Sequence[str], summary: str) -> None:
    from_file, flags = layers(argv)
    if (from_file | flags).get("best_of"):  # a file's num_generations is a group to train on, and no number to keep
        argv = ["--num_generations=1", *argv]
    inputs, config = parse(argv, "sample", summary, [ScoringInputs, SampleConfig])
    if not inputs.dataset:
        raise TrunklineError("--dataset is required.")
    with Output(config.output, config.overwrite).open() as write:
        rewards = inputs.rewards(config.online())

        from trunkline.data.corpus import announce
        from trunkline.data.rows import open_splits

        scorer = inputs.scorer(inputs.model, inputs.model_revision, config, rewards)
        for name in ("best_of", "min_reward"):
            if getattr(config, name) is not None and not scorer.has_rewards:
                raise TrunklineError(f"--{name} chooses by reward, so it needs --reward_funcs.")
        corpus = scorer.task.held_out(inputs.with_system(open_splits(inputs.dataset, None, config, "prompt")[0]))
        announce(corpus)
        inputs.name_idle(argv, config, scorer.task, corpus, inputs.dataset, None)
        counts, done = Counter({WRITTEN: 0}), 0
        for prompts, rollout in scorer.chunks(corpus):
            write("".join(map(to_json, _rows(scorer, config, prompts, rollout.records, counts))))
            done += len(prompts)
            notice(f"{done:,} prompts. Completions: {', '.join(f'{n:,} {fate}' for fate, n in counts.items())}.")
        if corpus.survey.data.streaming:
            corpus.announce_stream()
        if lost := [f"{counts[fate]:,} {fate}" for fate in LOST if counts[fate]]:
            warn(f"Completions that were left out: {', '.join(lost)}.")


def _rows(
    scorer: "Scorer", config: SampleConfig, prompts: list["Prompt"], records: list[Record], counts: Counter[str]
) -> Iterator[dict[str, Any]]:
    for number, prompt in enumerate(prompts):
        group = records[number * config.group : (number + 1) * config.group]
        faults = [_fault(record, config) for record in group]
        usable = [record for record, fault in zip(group, faults, strict=True) if not fault]
        kept = sorted(usable, key=lambda one: -one["reward"])[: config.num_generations] if config.best_of else usable
        counts.update([*filter(None, faults), *["not the best"] * (len(usable) - len(kept)), *[WRITTEN] * len(kept)])
        yield from (_row(scorer, prompt, record) for record in kept)


def _fault(record: Record, config: SampleConfig) -> str | None:
    """Why a completion is not written."""
    if isinstance(record["completion"], str) and not record["completion"].strip():
        return "empty"
    if config.drop_truncated and record["finish_reason"] == "length":
        return "truncated"
    if (config.best_of or config.min_reward is not None) and math.isnan(record["reward"]):
        return "unscored"
    return "under min_reward" if config.min_reward is not None and record["reward"] < config.min_reward else None


def _row(scorer: "Scorer", prompt: "Prompt", record: Record) -> dict[str, Any]:
    """TRL's prompt and completion. The data's own columns are nested, so that none is taken for another layout."""
    reply = record["completion"]
    if isinstance(reply, str) and not isinstance(record["prompt"], str):
        reply = [{"role": "assistant", "content": reply}]
    optional = {
        "tools": scorer.task.environments.tools_for(prompt),
        "chat_template_kwargs": (scorer.config.chat_template_kwargs or {}) | (prompt.template_kwargs or {}),
        "extra": record.get("extra"),
        "columns": {name: v for name, v in prompt.columns.items() if name not in ("tools", "chat_template_kwargs")},
    }
    names = ("finish_reason", *(("reward", "rewards") if scorer.has_rewards else ()), "row")
    row = {"prompt": record["prompt"], "completion": reply} | {name: record[name] for name in names}
    return row | {name: value for name, value in optional.items() if value}
