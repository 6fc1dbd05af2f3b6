"""The product with weights in panels."""

from itertools import pairwise

from torch import Tensor
from torch.nn import functional as F

from shardline.models.kernels.panels import Panels, from_panels


def panel_product(x: Tensor, panels: Panels, starts: Tensor | None = None) -> Tensor:
    """This one leaves the inputs unrounded. With `starts`, the panels are a stack of matrices, each for the rows from
    its start to the next, and the rows before the first give zeros."""
    if starts is None:
        return F.linear(x, *from_panels(panels))
    result = x.new_zeros(len(x), panels.outputs)
    for data, (start, end) in zip(panels.data, pairwise(starts.tolist()), strict=True):
        if start < end:
            result[start:end] = panel_product(x[start:end], panels._replace(data=data))
    return result
