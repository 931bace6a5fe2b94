"""bitsandbytes' 8-bit and paged optimizers."""

from typing import Any

from torch import Tensor, nn

_MOMENTS = ("state1", "state2")


def adamw_class(optim: str, model: nn.Module) -> Any:
    """Returns the class for the option `optim`, fitted to `model`."""
    import bitsandbytes

    name = ("PagedAdamW" if "paged" in optim else "AdamW") + ("8bit" if "8bit" in optim else "32bit")
    stock = getattr(bitsandbytes.optim, name)
    embeddings = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}

    class AdamW(stock):  # type: ignore[valid-type,misc]
        def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
            """Embeddings keep 32-bit moments, as under transformers' Trainer, since 8 bits are unstable there.

            The library's own way to say so is global, and would reach the next optimizer in this process.
            """
            config = super().get_config(gindex, pindex, group)
            return config | {"optim_bits": 32} if group["params"][pindex] in embeddings else config

        def load_state_dict(self, state_dict: dict[str, Any]) -> None:
            """The library would put all the moments into ordinary device memory, where paged ones may not fit."""
            super().load_state_dict(state_dict, move_to_device=False)
            for weight, state in self.state.items():
                for key, value in state.items():
                    if key in _MOMENTS:
                        state[key] = self.get_state_buffer(weight, value.dtype).copy_(value)
                    elif isinstance(value, Tensor):
                        state[key] = value.to(weight.device)

    AdamW.__name__ = name
    return AdamW
