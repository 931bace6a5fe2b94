"""What checkpoints and the token cache both need of a file."""

from pathlib import Path

import xxhash


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
