"""The data files in a folder, or that a pattern matches, in a fixed order."""

import glob
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from trunkline._util.notices import warn
from trunkline.data.sources.files import SUFFIXES, suffix_of
from trunkline.data.sources.record import Reading, listing
from trunkline.data.sources.splits import ALL, choose, named_splits, split_of
from trunkline.errors import TrunklineError

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|requirements)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow"
    r"|~\$.*|\..*|__macosx",
    re.IGNORECASE,
)


def in_folder(folder: Path, subset: str | None, reading: Reading) -> list[Path]:
    """Where names tell the splits apart, as in `train-00001.parquet` or `test/a.jsonl`, only the wanted one."""
    if subset:
        if not (folder / subset).is_dir():
            others = sorted(path.name for path in folder.iterdir() if path.is_dir())
            raise TrunklineError(f"{folder} has no subset {subset!r}. Its folders are {listing(others)}.")
        folder = folder / subset
    visible = _in_order(path for path in folder.rglob("*") if _is_visible(path, folder))
    files = [path for path in visible if suffix_of(path.name) in SUFFIXES]
    if not files:
        raise TrunklineError(f"{folder} holds no data files. Their names must end in {', '.join(sorted(SUFFIXES))}.")
    if unread := [path.relative_to(folder) for path in visible if suffix_of(path.name) not in SUFFIXES]:
        warn(f"{folder}: not reading {listing(unread, 5)}. Unpack any that hold data, or save them as CSV or JSON.")
    by_name = {path.relative_to(folder).as_posix(): path for path in files}
    return [by_name[name] for name in choose(list(by_name), str(folder), reading)]


def matching(pattern: str, reading: Reading) -> list[Path]:
    """Files of another split are left out, unless the pattern itself spells that split's name."""
    files = _in_order(path for path in map(Path, glob.glob(pattern, recursive=True)) if path.is_file())
    if not files:
        return []
    fixed = len(list(takewhile(lambda part: not glob.has_magic(part), Path(pattern).parts[:-1])))
    by_name = {"/".join(path.parts[fixed:]): path for path in files}
    spelled = () if reading.asked_splits else named_splits("/".join(Path(pattern).parts[fixed:]))
    return [by_name[name] for name in choose(list(by_name), pattern, reading, spelled, unnamed_too=True)]


def check_listed(files: Sequence[Path], reading: Reading) -> None:
    """A shell turns `data/*.jsonl` into a list of files, which nobody chose one by one."""
    if reading.evaluation or reading.asked_splits not in ([], ["train"]):
        return
    held_out = [path for path in files if split_of(path.name) not in (None, "train")]
    trained = {path.parent for path in files if split_of(path.name) == "train"}
    if beside := [path for path in held_out if path.parent in trained]:
        raise TrunklineError(
            f"The training data lists {listing(beside, 5)}, named as held-out data, beside its train split. Name the "
            f"folder or a pattern in quotes, or set dataset_split={ALL} to train on these too."
        )
    if 0 < len(held_out) < len(files):
        warn(f"Training on {listing(held_out, 5)}, although named as held-out data.")


def _is_visible(path: Path, folder: Path) -> bool:
    hidden = any(_NOT_DATA.fullmatch(part) for part in path.relative_to(folder).parts)
    return not hidden and not path.is_dir()


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """By name, with part-2 before part-10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path))
