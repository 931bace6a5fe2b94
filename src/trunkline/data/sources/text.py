"""Reads a file's bytes as text, handling compression, encodings and line endings."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import chardet

from trunkline._util.notices import warn
from trunkline.data.sources.record import MAX_ROW_CHARS, TOO_LONG, listing
from trunkline.errors import TrunklineError

HEAD_CHARS = 2**18
_SCANNED_MEGABYTES = 256
_CONTEXT_BYTES = 100
_ASCII_RUN = re.compile(rb"[^\0\x1b\x80-\xff]+")
_COMPRESSIONS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ\x00": lzma.open}
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

# No decoder produces a lone surrogate, so one can mark bad bytes while the other rows stay readable.
_UNDECODED = "\udcff"
codecs.register_error("trunkline.mark", lambda error: (_UNDECODED, getattr(error, "end", 0)))


def open_bytes(path: Path) -> IO[bytes]:
    """Opens a file, and decompresses it if its first bytes show that it is compressed."""
    with path.open("rb") as file:
        start = file.read(16)
    opener = next((opener for magic, opener in _COMPRESSIONS.items() if re.match(magic, start)), open)
    return opener(path, "rb")


@dataclass(frozen=True)
class TextFile:
    path: Path
    name: str
    encoding: str

    def open(self) -> IO[str]:
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, errors="trunkline.mark", newline=None)

    def head(self) -> str:
        with self.open() as stream:
            return stream.read(HEAD_CHARS).lstrip("\ufeff")

    def lines(self) -> Iterator[str]:
        """Yields each line with its newline. Byte-order marks, which `cat` leaves in mid-file, are dropped."""
        with self.open() as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARS:
                    raise TrunklineError(f"{self.name}, line {number}: {TOO_LONG}.")
                yield line.lstrip("\ufeff")

    def problem_in(self, text: str) -> str | None:
        if _UNDECODED in text:
            name = self.encoding.removesuffix("-sig").upper()
            return f"some bytes are not {name} text. Save the whole file as UTF-8, or set dataset_encoding"
        if "\0" in text:
            return "there is a NUL character, so the file is damaged or is not text. Remove it"
        return None


def text_file(path: Path, name: str, encoding: str | None) -> TextFile:
    """Finds a file's encoding from its byte-order mark, or else from the user's option, or else with chardet."""
    with open_bytes(path) as stream:
        marked = stream.read(4).startswith(_MARKS)
    return TextFile(path, name, encoding if encoding and not marked else _detected(path, name))


def _detected(path: Path, name: str) -> str:
    sample = _sample(path)
    found = chardet.detect(sample, prefer_superset=True, compat_names=False, exclude_encodings=["utf-7", "hz"])
    if not (encoding := found["encoding"]):
        raise TrunklineError(f"{name} is damaged or is not text. If it is text, name its dataset_encoding.")
    if not encoding.startswith("utf"):
        _refuse_mixed(TextFile(path, name, "utf-8"), sample)
        words = [word for word in sample.decode(encoding, "replace").split() if not word.isascii()]
        warn(
            f"{name} is not Unicode, and is read as {encoding}, which gives {listing(dict.fromkeys(words[:3]))}. "
            "If that is wrong, set dataset_encoding."
        )
    return encoding


def _sample(path: Path) -> bytes:
    """Returns the bytes that distinguish encodings, with some context. They may come late, and ASCII has none."""
    sample = b""
    with open_bytes(path) as stream:
        for chunk in islice(iter(lambda: stream.read(2**20), b""), _SCANNED_MEGABYTES):
            if not chunk.isascii() or b"\0" in chunk or b"\x1b$" in chunk:  # the last two: UTF-16 and ISO 2022
                sample += _ASCII_RUN.sub(_shortened, chunk)
            elif sample:
                sample += chunk[:2]  # these may complete a multi-byte character
            if len(sample) > chardet.DEFAULT_MAX_BYTES:
                break
    return sample


def _shortened(run: re.Match[bytes]) -> bytes:
    """Cuts the middle out of an ASCII run. An even number of bytes is removed, so that UTF-16 stays aligned."""
    cut = max(len(run[0]) // 2 - _CONTEXT_BYTES, 0) * 2
    return run[0][:_CONTEXT_BYTES] + run[0][_CONTEXT_BYTES + cut :]


def _refuse_mixed(file: TextFile, sample: bytes) -> None:
    """Rejects a mostly UTF-8 file with a few other bytes, because any code page would garble its valid rows."""
    words = [word.decode("utf-8", "trunkline.mark") for word in re.findall(rb"[\x80-\xff]+", sample)]
    if 4 * sum(_UNDECODED not in word for word in words) > len(words):
        number = next((number for number, line in enumerate(file.lines(), 1) if _UNDECODED in line), 1)
        raise TrunklineError(
            f"{file.name}, line {number}: some bytes are not UTF-8 text, and others are. Save the whole file in one "
            "encoding, or set dataset_encoding. With utf-8 and skip_bad_rows, such rows are left out."
        )
