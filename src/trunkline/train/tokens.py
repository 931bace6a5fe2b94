"""Holds a resumed run to the tokens of the unbroken one: it gets its date back, and anything else is refused."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trunkline import __version__, distributed
from trunkline._util.notices import notice, warn
from trunkline.config.training import TrainingConfig
from trunkline.data.clock import Clock
from trunkline.data.corpus import Corpus
from trunkline.data.render import Renderer
from trunkline.data.tokenised import library_versions
from trunkline.train.checkpoints import AUTO, RUN_STATE, Checkpoints

_SHUFFLED = 1000  # numbers in the shuffle that shows whether NumPy's has changed


@dataclass(frozen=True)
class Tokens:
    """Describes the training tokens for a checkpoint, and compares them with such a description."""

    renderer: Renderer
    data: Corpus[Any] | None
    encode_again: Callable[[], None]  # brings all of the trainer's rows up to date with the clock

    @property
    def items(self) -> int:
        return len(self.data.items) if self.data else 0

    def state(self) -> dict[str, Any]:
        shuffle = np.random.default_rng([0, 0]).permutation(_SHUFFLED)  # NumPy does not promise to keep this
        return {
            "clock": self.renderer.clock.readings,
            "checksum": self.data.encoding.checksum if self.data else None,
            "shuffle": xxhash.xxh3_64_hexdigest(shuffle.astype("<i8").tobytes()),
            "versions": {"trunkline": __version__, "numpy": np.__version__, **library_versions()},
        }

    def restore_clock(self, stored: dict[str, Any] | None) -> None:
        shown = self.renderer.date
        if stored is not None:
            self.renderer.clock.set(stored["clock"])
        elif shown:
            warn("The chat template writes the date, and the checkpoint does not say when its run began. Using today.")
        if self.renderer.date != shown:
            notice("The chat template writes the date, so the rows are rendered again for the day that the run began.")
            self.encode_again()

    def change_since(self, stored: dict[str, Any] | None) -> str | None:
        own = self.state()
        if stored and stored["checksum"] != own["checksum"]:
            return "the same rows now give other tokens"
        return "NumPy now shuffles in another way" if stored and stored["shuffle"] != own["shuffle"] else None

    def upgrades(self, stored: dict[str, Any]) -> list[str]:
        old, new = stored["versions"], self.state()["versions"]
        return [
            f"{name} {old[name]} -> {version}" for name, version in new.items() if old.get(name, version) != version
        ]


def set_clock(clock: Clock, args: TrainingConfig) -> None:
    """Gives every rank one date before any row is rendered.

    Where the options name a checkpoint, that is its date, which spares the resume a second rendering of the rows.
    """
    clock.set(distributed.on_first(lambda: _stored_clock(args) or clock.readings))


def _stored_clock(args: TrainingConfig) -> dict[str, str] | None:
    """Only looks. `train` chooses and verifies the checkpoint, and sets the clock again."""
    if not (wanted := args.resume_from_checkpoint):
        return None
    folder = Path(args.output_dir if wanted in (True, AUTO) else str(wanted))
    with suppress(OSError, ValueError, LookupError, TypeError):
        checkpoint = [folder, *Checkpoints(folder).all()][-1]
        return dict(json.loads((checkpoint / f"{RUN_STATE}.json").read_bytes())["tokens"]["clock"])
    return None
