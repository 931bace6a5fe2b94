"""What `eval` and `sample` share: the model and data that they take, and where they write."""

import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar

from trunkline.cli.flags import given
from trunkline.cli.grpo import RewardFlags
from trunkline.cli.inputs import AdapterInputs, Inputs
from trunkline.compat.swift_options import read_system
from trunkline.config.options import Foreign, OneOrMore, PathText, option
from trunkline.config.scoring import ScoringConfig
from trunkline.errors import TrunklineError
from trunkline.notices import notice

if TYPE_CHECKING:
    from trunkline.data.rows import Data
    from trunkline.trainers.scoring import Scorer

# JSON leaves these as they are, and a terminal or a reader of lines would act on them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(kw_only=True)
class ScoringInputs(RewardFlags):
    """Model and data"""

    aliases: ClassVar[dict[str, str]] = Inputs.aliases
    foreign: ClassVar[dict[str, Foreign]] = {field.name: Foreign(None) for field in fields(AdapterInputs)}

    model: PathText | None = option(None, "A Hub name, or the folder of a model, checkpoint or adapter. Required.")
    dataset: OneOrMore[PathText] | None = option(None, "Files, folders, globs or Hub names, mixed.")
    eval_dataset: OneOrMore[PathText] | None = option(None, "The same. eval takes it in place of dataset.")
    system: str | None = option(None, "A system message for rows that have none, or a .txt file that holds it.")
    dtype: str | None = option(None, "The precision that weights load in. By default float32.")
    attn_implementation: str | None = option(None, "The attention of a model that cannot take the tree.")
    model_revision: str | None = option(None, "A branch, tag or commit of that model on the Hub.")
    load_in_4bit: bool = option(False, "Quantise the weights to NF4. Needs bitsandbytes.")
    load_in_8bit: bool = option(False, "Quantise them to 8 bits.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not self.model:
            yield "--model is required."
        if self.load_in_4bit and self.load_in_8bit:
            yield "load_in_4bit and load_in_8bit are both set. Give one."

    def scorer(self, model: str, revision: str | None, config: ScoringConfig, rewards: list[Any]) -> "Scorer":
        from transformers import BitsAndBytesConfig

        from trunkline.trainers.scoring import Scorer
        from trunkline.trainers.setup import Setup

        args, quantization = config.online(), None
        loading = {"dtype": self.dtype, "attn_implementation": self.attn_implementation, "revision": revision}
        args.model_init_kwargs = (args.model_init_kwargs or {}) | {name: v for name, v in loading.items() if v}
        if self.load_in_4bit or self.load_in_8bit:
            quantization = BitsAndBytesConfig(self.load_in_8bit, self.load_in_4bit, bnb_4bit_quant_type="nf4")
        return Scorer(Setup(model, args, quantization=quantization), config, rewards, **self.turns())

    def with_system(self, data: "Data") -> "Data":
        from trunkline.compat.swift_data import WithSystem

        return data if (system := read_system(self.system)) is None else WithSystem(data, system)

    def name_unused(self, config: ScoringConfig, *more: str) -> None:
        if unused := [*more, *(name for name in vars(self) if name in self.foreign), *config.unused()]:
            notice(f"These options are for training, and do nothing here: {', '.join(unused)}.")


def layers(argv: Sequence[str]) -> list[dict[str, Any]]:
    """The options of `--config`, and those of the flags. A line that cannot be read is left for `parse` to report."""
    try:
        return given(argv)
    except TrunklineError:
        return [{}, {}]


class Output:
    """A file or standard output. The constructor refuses a file that cannot be written, and creates nothing."""

    def __init__(self, config: ScoringConfig) -> None:
        self.path = None if config.output in (None, "-") else Path(str(config.output))
        self._overwrite, self._stdout = config.overwrite, sys.stdout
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


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON that is safe to print, with a final newline."""
    text = json.dumps(_strict(value), ensure_ascii=False, indent=indent, default=str)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def _strict(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
