"""Histogram equalization, in torch's operations. DALI's own is another formula, up to 22 levels away."""

import torch


def equalized(frames: torch.Tensor) -> torch.Tensor:
    """Equalizes each plane of (..., H, W) on its own, and never makes the host wait for a GPU."""
    if frames.dtype is not torch.uint8:
        return equalized((frames * 255.999).byte()).float().mul_(1 / 255)
    levels = frames.reshape(-1, frames.shape[-2] * frames.shape[-1]).long()
    counts = levels.new_zeros(len(levels), 256).scatter_add_(1, levels, levels.new_ones(1).expand_as(levels))
    step = (levels.shape[1] - counts.gather(1, levels.amax(1, keepdim=True))) // 255
    table = ((counts.cumsum(1) - counts + step // 2) // step.clamp(min=1)).clamp_(max=255)
    table = torch.where(step == 0, torch.arange(256, device=frames.device), table)
    return table.byte().gather(1, levels).view(frames.shape)
