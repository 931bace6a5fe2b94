"""The names of a run's files, and two things that several packages do with a file."""

import uuid
from pathlib import Path

import xxhash

RUN_FORMAT = 1
CONFIG, METRICS, COMPLETIONS, REPORT = "run_config.json", "metrics.jsonl", "completions.jsonl", "report.html"
# Beside a saved model: ILQL's settings, the stem of its or PPO's heads, and what an adapter needs to know of its base.
GUIDANCE, HEADS, CONFIG_CHANGES, ADAPTER_BASE = "ilql.json", "heads", "base_config_changes.json", "adapter_base"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
DRAFTS = f".*.{'[0-9a-f]' * 32}.draft"  # what a kill in `replace_file` leaves


def replace_file(path: Path, content: bytes) -> None:
    """Whole or not at all, even if another process is doing the same."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
