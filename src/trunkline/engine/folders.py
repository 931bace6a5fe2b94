"""Replaces the model in a folder. Even if the save is interrupted, the old and new files are never mixed."""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from trunkline import distributed
from trunkline._util.files import ADAPTER_BASE, CONFIG_CHANGES, GUIDANCE, PROCESSOR_FILES, on_disk, spare_folder
from trunkline._util.notices import notice, warn
from trunkline._util.output_lock import visiting
from trunkline.errors import TrunklineError

DRAFT = ".saving"
SWAP = ".swap.json"  # a draft that holds this file is complete
_CONFIGS = ("adapter_config.json", "config.json")  # no loader opens a folder without one
_SHARD = r"(-\d{5}(-of)?-\d{5})?"
_WEIGHTS = re.compile(rf"model{_SHARD}\.safetensors|model\.safetensors\.index\.json")
_PICKLED = re.compile(rf"pytorch_model{_SHARD}\.bin|pytorch_model\.bin\.index\.json")
_ADAPTER = re.compile(r"adapter_config\.json|adapter_model\.(safetensors|bin)")
_BASE_COPY = re.compile(rf"{ADAPTER_BASE}/({_WEIGHTS.pattern}|(generation_)?config\.json)")
_TEMPLATES = "additional_chat_templates"
_PARTS = re.compile(rf"heads{_SHARD}\.safetensors|{_TEMPLATES}/[^/]+\.jinja")
_SETTINGS = (
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json", GUIDANCE, *PROCESSOR_FILES),
)
_VOCABULARIES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt")


@dataclass(frozen=True)
class _Swap:
    """The files that must leave a folder before the new model's files are moved in."""

    deleted: list[str]
    moved: list[str]
    home: str  # the subfolder for the files in `moved`


def holds_model(folder: Path) -> bool:
    return any(_is_model_config(folder / name) for name in _CONFIGS)


def check_no_model(folder: Path) -> None:
    if holds_model(folder):
        raise TrunklineError(
            f"output_dir {folder} already holds a model, which this run would replace. Choose another output_dir, "
            "or set overwrite_output_dir=True."
        )


def write_model(folder: Path, fill: Callable[[Path], None], base: str, *, sharded: bool, replace: bool) -> list[str]:
    """Writes a model to `folder`. On rank 0 it returns the names of the files that all the ranks wrote.

    `fill` writes the files to the folder that it is given. `base` names the model that an adapter would need. A model
    that is already there is moved aside, unless `replace` is set.
    """
    draft = folder / DRAFT
    is_rank0 = distributed.rank() == 0
    names: list[str] = []

    def prepare(undo: ExitStack) -> None:
        if is_rank0:
            undo.enter_context(visiting(folder))
            tidy(folder)
            undo.callback(_discard_if_unfinished, draft)

    def publish() -> None:
        if is_rank0:
            (draft / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
            names.extend(sorted(_files(draft)))
            swap = _plan(folder, names, Path(base).resolve() if base else None, replace)
            (draft / SWAP).write_text(json.dumps(asdict(swap)))
            tidy(folder)

    careful = partial(on_disk, f"the model to {folder}", "Any model that was there is kept.")
    if sharded:
        distributed.barrier("save_model")
    with ExitStack() as undo:
        for work in (partial(prepare, undo), partial(fill, draft), publish):
            if sharded:
                distributed.run_and_gather(partial(careful, work))
            else:
                careful(work)
    return names


def tidy(folder: Path) -> None:
    """Moves a complete draft into `folder`, continuing from wherever a kill stopped. It deletes an incomplete draft."""
    draft = folder / DRAFT
    if swap := _planned(draft):
        new, home = sorted(_files(draft) - {SWAP}, key=lambda name: name in _CONFIGS), folder / swap.home
        leaving = {*swap.deleted, *swap.moved, *(name for name in new if name in _CONFIGS)}
        replaces = any(name not in swap.moved and (folder / name).exists() for name in new if name in _CONFIGS)
        for name in sorted(leaving, key=lambda name: (name not in _CONFIGS, name)):
            if name not in swap.moved:
                (folder / name).unlink(missing_ok=True)
            elif os.path.lexists(folder / name) and not os.path.lexists(home / name):  # otherwise this is the new file
                _move(folder / name, home / name)
        for name in new:
            _move(draft / name, folder / name)
        if replaces or swap.deleted:
            rest = f", and deleted the rest of it: {', '.join(swap.deleted)}" if swap.deleted else ""
            notice(f"Replaced the model that was in {folder}{rest}.")
        if swap.moved:
            warn(f"Moved to {home}, out of the new model's way: {', '.join(swap.moved)}.")
    shutil.rmtree(draft, ignore_errors=True)


def stale(present: Iterable[str], new: Collection[str], *, is_base: bool) -> list[str]:
    """Returns the old files that a loader would mix with the new model's. An adapter's own base model is kept."""
    present, whole = sorted(present), "config.json" in new
    old = [name for name in present if _ADAPTER.fullmatch(name) or name == CONFIG_CHANGES]
    old += [name for name in present if old and _BASE_COPY.fullmatch(name)]
    if whole or not is_base:
        # Beside safetensors, no loader reads a pickle.
        weights = [name for name in present if _WEIGHTS.fullmatch(name) or (not whole and _PICKLED.fullmatch(name))]
        settings = {*_SETTINGS, *(_VOCABULARIES if "tokenizer_config.json" in present else ())}
        settings |= {"config.json"} if weights else set()
        old += weights + [name for name in present if name in settings or _PARTS.fullmatch(name)]
    return [name for name in old if name not in new]


def _plan(folder: Path, new: list[str], base: Path | None, replace: bool) -> _Swap:
    """Decides which old files to delete and which to move.

    With `replace`, a model of the same kind is deleted. Anything else that is in the way is moved aside.
    """
    inner = [_TEMPLATES] if base == (folder / ADAPTER_BASE).resolve() else [_TEMPLATES, ADAPTER_BASE]
    present = [*os.listdir(folder), *(f"{place}/{name}" for place in inner for name in _files(folder / place))]
    old = stale(present, new, is_base=base == folder.resolve())
    same_kind = any(_is_model_config(folder / name) for name in new if Path(name).name in _CONFIGS)
    if same_kind and not replace and (base != folder.resolve() or "config.json" in new):
        moved = old + [name for name in new if (folder / name).exists()]
    elif same_kind and replace:
        kinds = [_ADAPTER] if "config.json" in new else [_WEIGHTS, _PICKLED]
        moved = [name for name in old if name == "config.json" or any(kind.fullmatch(name) for kind in kinds)]
    else:
        taken = [name for name in new if (folder / name).exists()]
        moved = old + [name for name in taken if not filecmp.cmp(folder / name, folder / DRAFT / name, shallow=False)]
    return _Swap([name for name in old if name not in moved], moved, spare_folder(folder).name)


def _is_model_config(path: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return any(key in json.loads(path.read_bytes()) for key in ("model_type", "peft_type"))
    return False


def _planned(draft: Path) -> _Swap | None:
    """Reads a draft's plan. A downloaded folder may hold such a file too, so paths that lead outside are refused."""
    with suppress(OSError, ValueError, TypeError):
        swap = _Swap(**json.loads((draft / SWAP).read_text()))
        paths = map(Path, [*swap.deleted, *swap.moved, swap.home])
        return None if any(path.is_absolute() or ".." in path.parts for path in paths) else swap
    return None


def _discard_if_unfinished(draft: Path) -> None:
    if _planned(draft) is None:
        shutil.rmtree(draft, ignore_errors=True)


def _move(path: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    path.replace(place)


def _files(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
