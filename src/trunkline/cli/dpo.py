"""`trunkline dpo`"""

from functools import partial

from trunkline.cli import preference

run = partial(preference.run, method="DPO")
