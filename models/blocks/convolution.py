"""A convolution whose stride is its kernel, as the matrix product that it is."""

import math

from shardline.models.parallel.layers import Cut, Linear


class StridedConvolution(Linear):
    """Takes rows that each hold one window, flattened with its channels first."""

    def __init__(self, channels: int, outputs: int, kernel: tuple[int, ...], bias: bool = False) -> None:
        super().__init__(channels * math.prod(kernel), outputs, bias)
        self.stored = outputs, channels, *kernel

    def cuts(self, path: str, parameter: str) -> list[Cut]:
        return [Cut(f"{path}.weight", self.stored)] if parameter == "weight" else super().cuts(path, parameter)
