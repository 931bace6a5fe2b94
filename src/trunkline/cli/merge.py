"""`trunkline merge` merges an adapter into its base model, and saves the result as a plain model."""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path

from trunkline._util.files import GUIDANCE
from trunkline._util.notices import notice
from trunkline.errors import TrunklineError


def run(argv: Sequence[str], summary: str) -> None:
    parser = argparse.ArgumentParser(prog="trunkline merge", description=summary, allow_abbrev=False)
    parser.add_argument("adapter", nargs="?", help="The adapter's folder or Hub name.")
    parser.add_argument("output", nargs="?", help="A new or empty folder for the merged model.")
    parser.add_argument(
        "--adapter",
        "--model",
        dest="model",
        metavar="ADAPTER",
        help="The adapter, given as a flag instead of by position.",
    )
    parser.add_argument(
        "--output_dir", "--output-dir", help="The output folder, given as a flag instead of by position."
    )
    parser.add_argument(
        "--base_model", "--base-model", help="The adapter's base model, if it has moved since training."
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="The dtype of the merged weights. The default is float32.",
    )
    parser.add_argument(
        "--trust_remote_code",
        "--trust-remote-code",
        action="store_true",
        help="Allow the model to run the Python code that comes with it.",
    )
    options = parser.parse_args(argv)
    positional = iter([options.adapter, options.output])
    adapter = options.model or next(positional)
    output = options.output_dir or next(positional)
    if not (adapter and output):
        raise TrunklineError("merge needs an adapter and an output folder: trunkline merge ADAPTER OUTPUT.")
    if Path(output).exists() and (Path(output).is_file() or any(Path(output).iterdir())):
        raise TrunklineError(f"{output} is not empty. Choose a new folder.")

    import torch

    from trunkline._util.files import writing
    from trunkline.model import export, heads
    from trunkline.model.loading import ModelSource

    source = ModelSource(adapter, trust_remote_code=options.trust_remote_code)
    if not source.adapter_base:
        raise TrunklineError(f"{adapter} holds no adapter_config.json, so there is nothing to merge.")
    source.adapter_base = options.base_model or source.adapter_base
    tokenizer = source.tokenizer()
    model = export.merged(source.load_frozen(torch.device("cpu"), to_save=True))
    export.cast_weights(model, getattr(torch, options.dtype))
    with writing(f"the model to {output}"):
        export.save_model(model, source.origin, tokenizer, source.stop_ids, Path(output), Path(output))
        if folder := source.heads_folder:
            for file in [*heads.head_files(folder), *folder.glob(GUIDANCE)]:
                shutil.copyfile(file, Path(output, file.name))
    notice(f"The merged model is in {output}.")
