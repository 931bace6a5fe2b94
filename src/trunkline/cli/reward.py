"""`trunkline reward`"""

from functools import partial

from trunkline.cli import preference

run = partial(preference.run, method="Reward")
