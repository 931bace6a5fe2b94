"""A file's bytes as text: compression, encodings and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from trunkline.data.sources.record import MAX_ROW_CHARS, TOO_LONG
from trunkline.errors import TrunklineError
from trunkline.notices import notice

HEAD_CHARS = 2**18
_SCANNED_MEGABYTES = 256
_SAMPLE_BYTES = 2**16
_COMPRESSIONS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ\x00": lzma.open}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# What other code pages look like in cp1252: runs of accents, symbols inside words, and capitals that end them.
_NOT_WESTERN = re.compile(r"[\xa1-\xff‚ƒ„†‡ˆ‰Š‹ŒŽšœžŸ]{4,}|[A-Za-z][£¤¥¦§¨¬¯±³¸¹¼¾¿ƒ‚„†‡ˆ‰‹][a-z]|[a-z][À-ÖØ-ÞŠŒŽŸ]")

# No decoder gives a lone surrogate, so one can stand for bad bytes and leave the other rows readable.
_UNDECODED = "\udcff"
codecs.register_error("trunkline.mark", lambda error: (_UNDECODED, getattr(error, "end", 0)))


def open_bytes(path: Path) -> IO[bytes]:
    """The file's content, decompressed whatever its name."""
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
        """Each line with its end. Files joined by `cat` have byte-order marks in the middle, which are dropped."""
        with self.open() as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARS:
                    raise TrunklineError(f"{self.name}, line {number}: {TOO_LONG}.")
                yield line.lstrip("\ufeff")

    def fault_in(self, text: str) -> str | None:
        if _UNDECODED in text:
            name = self.encoding.removesuffix("-sig").upper()
            return f"some bytes are not {name} text. Save the whole file as UTF-8, or set dataset_encoding"
        if "\0" in text:
            return "there is a NUL character, so the file is damaged or is not text. Remove it"
        return None


def text_file(path: Path, name: str, encoding: str | None) -> TextFile:
    """A byte-order mark decides the encoding, then the user, then the content."""
    with open_bytes(path) as stream:
        start = stream.read(4096)
    marked = next((codec for mark, codec in _MARKS.items() if start.startswith(mark)), None)
    return TextFile(path, name, marked or encoding or _wide_encoding(start) or _narrow_encoding(path, name))


def _wide_encoding(start: bytes) -> str | None:
    """UTF-16 without a mark shows as a zero beside each ASCII character, always on the same side."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) < max(2, len(start) // 50) or min(even, odd) > max(even, odd) // 4:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _narrow_encoding(path: Path, name: str) -> str:
    line, sample = _beyond_ascii(path)
    text = codecs.getincrementaldecoder("utf-8")("trunkline.mark").decode(sample)
    bad = text.count(_UNDECODED)
    good = len(text) - len(text.encode("ascii", "ignore")) - bad
    if good >= bad:
        return "utf-8"
    western = sample.decode("cp1252", "trunkline.mark")
    odd = sum(map(len, _NOT_WESTERN.findall(western))) + 4 * western.count(_UNDECODED)
    if odd * 5 > bad or "\0" in western:
        raise TrunklineError(
            f"{name}, line {line}: the file is not UTF-8, UTF-16 or cp1252 text. Save it as UTF-8, or name its "
            f"encoding with dataset_encoding{_guess(sample)}."
        )
    if good * 5 > bad:
        return "utf-8"  # a mix of both, whose cp1252 rows are reported one by one
    notice(f"{name} is not UTF-8, and is read as cp1252 (Western European). dataset_encoding names another encoding.")
    return "cp1252"


def _beyond_ascii(path: Path) -> tuple[int, bytes]:
    """The number of the first line that is not ASCII, and a sample of such lines."""
    first, line, sample = 0, 1, b""
    with open_bytes(path) as stream:
        for _ in range(_SCANNED_MEGABYTES):
            if len(sample) >= _SAMPLE_BYTES or not (chunk := stream.read(2**20) + stream.readline(2**20)):
                break
            if not chunk.isascii():
                found = [(at, text) for at, text in enumerate(chunk.split(b"\n"), line) if not text.isascii()]
                first, sample = first or found[0][0], sample + b"".join(text + b"\n" for _, text in found)
            line += chunk.count(b"\n")
    return first, sample


def _guess(sample: bytes) -> str:
    from charset_normalizer import from_bytes

    best = from_bytes(sample).best()
    return f" (it may be {best.encoding})" if best else ""
