"""`trunkline rft`"""

from functools import partial

from trunkline.cli import grpo

run = partial(grpo.run, method="RFT")
