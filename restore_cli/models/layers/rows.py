"""A loop that is a layer, so that a back end can see that its turns are independent."""

from collections.abc import Callable

from torch import Tensor, nn


class RowByRow(nn.Module):
    def forward(self, function: Callable[[int], Tensor], rows: int) -> list[Tensor]:
        return [function(row) for row in range(rows)]
