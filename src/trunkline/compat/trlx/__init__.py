"""trlX's interface, translated to trunkline's trainers. Import it with `from trunkline.compat import trlx`."""

from trunkline.compat.trlx.data import default_configs as _configs
from trunkline.compat.trlx.data.default_configs import *  # noqa: F403 (every config class and preset)
from trunkline.compat.trlx.entry import train

__all__ = ["train"]
__all__ += _configs.__all__
