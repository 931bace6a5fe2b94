"""The flags that `eval`, `sample` and `chat` share, and the file to which they write."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar

from trunkline._util.notices import notice
from trunkline.cli.flags import given
from trunkline.cli.inputs import AdapterInputs, Inputs, RewardFlags
from trunkline.compat.swift.options import read_system
from trunkline.config.idle import if_config, warn_idle
from trunkline.config.model import LoadingOptions
from trunkline.config.options import OneOrMore, PathText, UnsupportedOption, option
from trunkline.config.scoring import ScoringConfig
from trunkline.config.unsupported_options import FOR_TRAINING
from trunkline.errors import TrunklineError


class Output:
    """A file or standard output. The constructor refuses a file that cannot be written, and creates nothing."""

    def __init__(self, path: str | None = None, overwrite: bool = False) -> None:
        self.path = None if path in (None, "-") else Path(str(path))
        self._overwrite, self._stdout = overwrite, sys.stdout
        self._file: BinaryIO | None = None
        if self.path is None:
            return
        if os.path.isdir(self.path):
            raise TrunklineError(f"--output {self.path} is a folder. Name a file.")
        if os.path.lexists(self.path) and not self._overwrite:
            raise TrunklineError(f"--output {self.path} exists. Name another file, or add --overwrite.")
        if not (os.path.isdir(self.path.parent) and os.access(self.path.parent, os.W_OK)):
            raise TrunklineError(f"--output {self.path}: {self.path.parent} is not a folder that can be written to.")

    @contextmanager
    def open(self) -> Iterator[Callable[[str], None]]:
        """Gives a function that writes UTF-8 at once. The file is opened by the first call, so a run that fails
        before it has anything to write leaves an earlier file whole. What users' code prints goes to stderr."""
        try:
            with redirect_stdout(sys.stderr):
                yield self._write
        except _ReaderLeft:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stdout.fileno())
        finally:
            if self._file:
                self._file.close()

    def _write(self, text: str) -> None:
        try:
            if self.path and not self._file:
                self._file = open(self.path, "wb" if self._overwrite else "xb", buffering=0)  # noqa: SIM115
            stream, data = self._file or self._stdout.buffer, text.encode()
            while data:
                data = data[stream.write(data) :]
            stream.flush()
        except BrokenPipeError:
            raise _ReaderLeft from None
        except OSError as error:
            place = f"--output {self.path}" if self.path else "Standard output"
            raise TrunklineError(f"{place} cannot be written ({error.strerror}).") from error


class _ReaderLeft(Exception):
    """It has seen enough, as `head` does."""


if TYPE_CHECKING:
    from trunkline.cli.scorer import Scorer
    from trunkline.data.corpus import Corpus
    from trunkline.data.rows import Data
    from trunkline.engine.setup import Setup
    from trunkline.rollout.task import Task


@dataclass(kw_only=True)
class ScoringInputs(LoadingOptions, RewardFlags):
    """Model and data"""

    evaluates: ClassVar[bool] = False
    aliases: ClassVar[dict[str, str]] = Inputs.aliases
    unsupported: ClassVar[dict[str, UnsupportedOption]] = {field.name: FOR_TRAINING for field in fields(AdapterInputs)}

    model: PathText | None = option(None, "A Hub name, or the folder of a model, checkpoint or adapter. Required.")
    dataset: OneOrMore[PathText] | None = option(
        None,
        "Files, folders, globs or Hub names, mixed.",
        when=if_config(lambda c: not (c.evaluates and c.eval_dataset), "eval_dataset takes its place"),
    )
    eval_dataset: OneOrMore[PathText] | None = option(
        None,
        "The same. eval takes it in place of dataset.",
        when=if_config(lambda c: c.evaluates, "only training and eval read it"),
    )
    system: str | None = option(None, "A system message for rows that have none, or a .txt file that holds it.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not self.model:
            yield "--model is required."

    def scorer(self, model: str, revision: str | None, config: ScoringConfig, rewards: list[Any]) -> "Scorer":
        from trunkline.cli.scorer import Scorer

        return Scorer(self.setup(model, revision, config), config, rewards, **self.turns())

    def setup(self, model: str, revision: str | None, config: ScoringConfig) -> "Setup":
        from trunkline.engine.setup import Setup

        args = config.online()
        loading = {"dtype": self.dtype, "attn_implementation": self.attn_implementation, "revision": revision}
        args.model_init_kwargs = (args.model_init_kwargs or {}) | {name: v for name, v in loading.items() if v}
        return Setup(model, args, quantization=self.quantization_config())

    def with_system(self, data: "Data") -> "Data":
        from trunkline.compat.swift.data import WithSystem

        return data if (system := read_system(self.system)) is None else WithSystem(data, system)

    def name_idle(
        self, argv: Sequence[str], config: ScoringConfig, task: "Task", corpus: "Corpus[Any]", train: Any, held_out: Any
    ) -> None:
        """A training run's file is meant to serve here too, so what it sets in vain is no cause for a warning."""
        from trunkline.trainers.idle import facts_before_loading

        facts = facts_before_loading(task.setup, corpus, train, held_out, task)
        idle, (in_file, flags) = self.idle_options(facts) | config.idle_options(facts), layers(argv)
        shared = [name for name in idle if name in in_file and name not in flags]
        if any(idle[name] == FOR_TRAINING.why_idle for name in shared):
            notice(f"These options of --config are for training, and do nothing here: {', '.join(shared)}.")
            idle = {name: reason for name, reason in idle.items() if name not in shared}
        warn_idle(idle)


def layers(argv: Sequence[str]) -> list[dict[str, Any]]:
    """The options of `--config`, and those of the flags. A line that cannot be read is left for `parse` to report."""
    try:
        return given(argv)
    except TrunklineError:
        return [{}, {}]
