"""Compiles the kernels for this CPU, once, and loads them."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
import torch  # noqa: F401  (it brings the OpenMP runtime that the kernels link to)
import xxhash

SOURCES = Path(__file__).parent
FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fPIC")
_TYPES = {"p": ctypes.c_void_p, "l": ctypes.c_long, "d": ctypes.c_double}
_SIGNATURES = {
    "pack": "pllllpl",
    "packed_product": "pppllll",
    "product": "pllpllpllllll",
    "norm": "pppllddl",
    "norm_backward": "ppppplllddl",
    "gated": "ppplll",
    "gated_backward": "ppppplll",
    "softmax": "ppplll",
    "tree_attention": "pppl",
    "tree_attention_backward": "pppppppll",
    "decode_attention": "ppppppplpplllldl",
}


@cache
def library() -> Any:
    """Raises `OSError` or `SubprocessError` where they cannot be built."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS]
    features = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags")), "")
    texts = [file.read_text() for file in sorted(SOURCES.glob("*.[ch]"))]
    name = xxhash.xxh3_64_hexdigest(repr([command, features, texts]).encode()) + ".so"
    folder = platformdirs.user_cache_path("trunkline") / "kernels"
    with suppress(OSError):  # it is not built yet, or is damaged
        return _load(folder / name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder)
    except OSError:  # a read-only home
        scratch = tempfile.TemporaryDirectory()
        folder = Path(scratch.name)
    with scratch as work:
        sources = sorted(SOURCES.glob("*.c"))
        # Linked without -fopenmp, so that they share torch's threads and do not spin beside them.
        for arguments in (["-fopenmp", "-c", *sources], ["-shared", "-o", name, *(f"{s.stem}.o" for s in sources)]):
            subprocess.run([*command, *arguments], cwd=work, check=True, capture_output=True, timeout=120)
        with (Path(work) / name).open("rb") as file:
            os.fsync(file.fileno())
        return _load((Path(work) / name).replace(folder / name))


def _load(path: Path) -> Any:
    loaded = ctypes.CDLL(str(path), os.RTLD_NOW)
    for name, signature in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = [_TYPES[letter] for letter in signature], None
    return loaded
