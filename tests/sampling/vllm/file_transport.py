"""Loaded by the server: vLLM's own NCCL engine, with files in place of the one part that needs GPUs."""

import os
import time
from pathlib import Path

import torch
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine


class FileEngine(NCCLWeightTransferEngine):
    def init_transfer_engine(self, init_info):
        assert (init_info.rank_offset, init_info.world_size, init_info.packed) == (1, 2, False)
        self.folder, self.received = Path(os.environ["FILE_TRANSPORT"]) / str(init_info.master_port), 0

    def update_weights(self, update_info):
        info = self.parse_update_info(update_info)
        for name, dtype, shape in zip(info.names, info.dtype_names, info.shapes, strict=True):
            self.model.load_weights([(name, self._receive().view(getattr(torch, dtype)).reshape(shape))])

    def _receive(self):
        """Bare bytes, as NCCL carries them."""
        path, deadline = self.folder / str(self.received), time.monotonic() + 20
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.002)
        data = bytearray(path.read_bytes())
        path.unlink()
        self.received += 1
        return torch.frombuffer(data, dtype=torch.uint8)


class Extension:
    """Naming it in --worker-extension-cls makes each worker import this file."""


WeightTransferEngineFactory.register_engine("file", FileEngine)
