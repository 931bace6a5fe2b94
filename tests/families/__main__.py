"""Checks model families against the stock model. With no model types, it checks all and rewrites docs/families.md."""

import argparse
import gc
import logging
import os
import sys
import traceback
import warnings
from contextlib import redirect_stdout
from dataclasses import astuple
from io import StringIO

# Some of transformers' modules look for kernels on the Hub when they are imported.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

from tests.families import build, sweep, table
from trunkline.errors import first_line


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.families", description=__doc__)
    parser.add_argument("model_types", nargs="*", help="such as llama or qwen3_5_text; failures then show a traceback")
    chosen = parser.parse_args().model_types
    if unknown := set(chosen) - set(build.MODEL_TYPES):
        parser.error(f"transformers has no causal LM of type {', '.join(sorted(unknown))}")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    gc.freeze()  # or each full collection walks every object of every library
    outcomes, failed = {}, []
    for model_type in chosen or build.MODEL_TYPES:
        try:
            with redirect_stdout(StringIO()):
                outcomes[model_type] = sweep.run(model_type)
        except Exception as error:
            outcomes[model_type] = sweep.Outcome("FAILS", reason=first_line(error))
            failed.append(model_type)
            if chosen:
                traceback.print_exc()
        print(f"{model_type}: {' | '.join(filter(None, astuple(outcomes[model_type])))}", flush=True)
    if not chosen:
        table.write(outcomes)
    return f"Wrong or crashed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
