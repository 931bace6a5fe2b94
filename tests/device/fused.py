"""Stands in for CUDA kernels that the CPU lacks, or that are many operations there."""

import torch
from torch.nn.attention.flex_attention import AuxOutput


def flex_attention(
    device, query, key, value, score_mod=None, block_mask=None, scale=None, enable_gqa=False, return_aux=None
):
    if not all(map(device.holds, (query, key, value, block_mask.kv_indices))):
        device.fault("mixed devices in flex_attention")
    if not query.dtype == key.dtype == value.dtype:
        device.fault("mixed dtypes in flex_attention")

    def attend(query, key, value, lse=False):
        rows, columns = (torch.arange(x.shape[2], device=query.device) for x in (query, key))
        rows, size = rows[:, None], block_mask.BLOCK_SIZE[0]
        partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices)[rows // size, columns // size]
        full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)[rows // size, columns // size]
        visible = full | (partial & block_mask.mask_mod(0, 0, rows, columns))
        key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = score_mod(query.float() @ key.mT * scale, 0, 0, rows, columns)
        scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
        return (
            scores.logsumexp(-1) + 0 * value.sum() if lse else ((scores.softmax(-1) * visible) @ value).to(query.dtype)
        )

    lse = _OneKernel.apply(device, lambda *given: attend(*given, True), query, key, value) if return_aux.lse else None
    return _OneKernel.apply(device, attend, query, key, value), AuxOutput(lse=lse)


def rms_norm(device, values, shape, weight, eps):
    if not device.holds(weight):
        device.fault("mixed devices in rms_norm")
    return _OneKernel.apply(device, lambda x, weight: torch.rms_norm(x, shape, weight, eps), values, weight)


def bmm(left, right, out_dtype):
    return torch.bmm(left.to(out_dtype), right.to(out_dtype))


def _listed(counts, indices):
    """[query blocks, key blocks], from the first `counts` entries of each row of `indices`."""
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[0, 0, :, None]
    return torch.zeros_like(used).scatter(1, indices[0, 0].long(), used)


class _OneKernel(torch.autograd.Function):
    """Counts a function as one launch in each direction."""

    @staticmethod
    def forward(context, device, function, *inputs):
        context.device, context.function = device, function
        context.save_for_backward(*inputs)
        device.count("launches")
        with device.setting(quiet=True):
            return function(*inputs)

    @staticmethod
    def backward(context, gradient):
        context.device.count("launches")
        inputs = [tensor.detach().requires_grad_() for tensor in context.saved_tensors]
        with context.device.setting(quiet=True), torch.enable_grad():
            return None, None, *torch.autograd.grad(context.function(*inputs), inputs, gradient)
