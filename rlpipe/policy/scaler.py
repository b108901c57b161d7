"""Between raw units and the units that the networks see."""

import torch
from torch import Tensor, nn

from rlpipe.policy.header import Header


class Scaler(nn.Module):
    mean: Tensor
    std: Tensor
    centre: Tensor
    half_range: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, header: Header) -> None:
        super().__init__()
        self.reward_scale = header.scaling.reward_scale
        action = header.spaces.action
        self.choices = action.size if action.kind == "discrete" else 0
        self.mask_entries = header.spaces.mask_entries
        low = torch.tensor(header.spaces.action.low, dtype=torch.float64)
        high = torch.tensor(header.spaces.action.high, dtype=torch.float64)
        values = {
            "mean": torch.tensor(header.scaling.observation_mean),
            "std": torch.tensor(header.scaling.observation_std),
            "centre": (high + low) / 2,
            "half_range": ((high - low) / 2).clamp_min(1e-30),
            "low": low,
            "high": high,
        }
        for name, value in values.items():
            self.register_buffer(name, value.float(), persistent=False)  # the header has them

    def observation(self, raw: Tensor, mask: Tensor | None = None) -> Tensor:
        """With discrete actions, the mask follows it. So no network or target can miss it."""
        scaled = (raw - self.mean) / self.std
        if not self.choices:
            return scaled
        if mask is None:
            entries = self.mask_entries
            mask = raw[:, entries] if entries else raw.new_ones(len(raw), self.choices)
        return torch.cat([scaled, (mask > 0).float()], dim=1)

    def action(self, raw: Tensor) -> Tensor:
        """In [-1, 1], or a one-hot choice."""
        if self.choices:
            return nn.functional.one_hot(raw[:, 0].long(), self.choices).float()
        return ((raw - self.centre) / self.half_range).clamp(-1, 1)

    def raw_action(self, scaled: Tensor) -> Tensor:
        if self.choices:
            return scaled.argmax(1, keepdim=True).float()
        return (scaled * self.half_range + self.centre).clamp(self.low, self.high)
