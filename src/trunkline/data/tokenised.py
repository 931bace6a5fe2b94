"""A corpus whose examples are tokenised once, and kept in the token cache."""

import json
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from trunkline import __version__
from trunkline._util.notices import notice, warn
from trunkline.data import supervised
from trunkline.data.cache import TokenCache
from trunkline.data.corpus import Corpus, Encoding
from trunkline.data.render import Renderer
from trunkline.data.rows import Data, Row
from trunkline.data.store import Examples, write_examples
from trunkline.data.survey import Survey, trained_part
from trunkline.data.tally import Encoded, Tally
from trunkline.errors import TrunklineError, counted, first_line

Encode = Callable[..., Encoded[supervised.Example]]  # (row, renderer, recipe)
_Encoder = Callable[[Row], Encoded[supervised.Example]]
FORMAT = 3  # of a cache entry; raise it when rendering or storage changes


def library_versions() -> dict[str, str]:
    """Returns the versions of the libraries that turn a row into tokens."""
    return {name: version(name) for name in ("transformers", "tokenizers", "jinja2")}


def tokenised(
    survey: Survey,
    renderer: Renderer,
    recipe: supervised.Recipe,
    cache: TokenCache,
    skip_bad_rows: bool,
    encode: Encode,
) -> Corpus[supervised.Example]:
    """Through the cache. The key holds the rows as they come out of any `formatting_func`, so none can be stale."""
    encoder, limit = partial(encode, renderer=renderer, recipe=recipe), f"max_length={recipe.max_length}"
    if recipe.max_prompt_length:
        limit += f" or max_prompt_length={recipe.max_prompt_length}"
    if survey.data.streaming:
        return Corpus.of(survey, encoder, limit)
    about = {"data": survey.data.name, "tokenizer": renderer.tokenizer.name_or_path, "max_length": recipe.max_length}

    def write(folder: Path) -> dict[str, Any]:
        notice(f"Tokenising {counted(len(survey.rows), 'row')} of {survey.data.name}.")
        return about | {"rows": _write(folder, survey.data, _unchanged(survey), encoder)}

    def encoding() -> Encoding[supervised.Example]:
        parts = [FORMAT, __version__, library_versions(), survey.fingerprint, asdict(recipe)]
        parts += [renderer.fingerprint, renderer.specimen, renderer.date, skip_bad_rows, encode.__name__]
        try:
            return cache.get(xxhash.xxh3_128_hexdigest(json.dumps(parts).encode()), write, _read)
        except _Changed:
            warn(f"{survey.data.name} gave other rows when it was read again, so its tokens are not cached.")
        except OSError as error:
            warn(f"The token cache in {cache.folder} cannot be used ({first_line(error)}). Using a temporary folder.")
        return _uncached(survey.data, encoder)

    return Corpus(survey, encoder, limit, encoding(), encoding)


def _uncached(data: Data, encoder: _Encoder) -> Encoding[supervised.Example]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            _write(Path(scratch), data, data, encoder)
        except OSError as error:
            raise TrunklineError(f"The tokens cannot be stored ({first_line(error)}). Set token_cache_dir.") from error
        return _read(Path(scratch))


class _Changed(Exception):
    """The file was edited between two passes, or a `formatting_func` draws at random."""


def _unchanged(survey: Survey) -> Iterator[Row]:
    content = xxhash.xxh3_128()
    for row in survey.data:
        content.update(trained_part(row.values, survey.only))
        yield row
    if content.hexdigest() != survey.fingerprint:
        raise _Changed


def _write(folder: Path, data: Data, rows: Iterable[Row], encoder: _Encoder) -> int:
    """Returns the number of rows."""
    tally = Tally()
    (folder / "checksum.txt").write_text(write_examples(folder, tally.encode(data, rows, encoder)))
    (folder / "lengths.bin").write_bytes(tally.lengths)
    (folder / "outcomes.bin").write_bytes(tally.outcomes)
    (folder / "unknown.bin").write_bytes(tally.unknown)
    (folder / "causes.json").write_text(json.dumps(list(tally.causes.items())))
    return len(tally.lengths)


def _read(folder: Path) -> Encoding[supervised.Example]:
    lengths, outcomes = (folder / "lengths.bin").read_bytes(), (folder / "outcomes.bin").read_bytes()
    causes = dict(json.loads((folder / "causes.json").read_text()))
    unknown = array("q", (folder / "unknown.bin").read_bytes())
    tally = Tally(array("i", lengths), array("b", outcomes), causes, unknown)
    return Encoding(Examples(folder), tally, (folder / "checksum.txt").read_text())
