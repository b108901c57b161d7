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

    def observation(self, raw: Tensor) -> Tensor:
        return (raw - self.mean) / self.std

    def action(self, raw: Tensor) -> Tensor:
        return ((raw - self.centre) / self.half_range).clamp(-1, 1)

    def raw_action(self, scaled: Tensor) -> Tensor:
        return (scaled * self.half_range + self.centre).clamp(self.low, self.high)
