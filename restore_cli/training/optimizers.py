"""AdamW, Muon and SOAP, behind one function."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from restore_cli.errors import UsageError
from restore_cli.training.objective import map_on
from restore_cli.training.recipe import Optimizer

ADAM: dict[str, Any] = {"betas": (0.9, 0.99), "weight_decay": 1e-3}
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalize(matrices: Tensor) -> Tensor:
    """(N, rows, columns), with every singular value moved close to 1.

    A convolution's matrix is far wider than tall, so the iteration runs on its small Gram matrix.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for steps in (2, 3):  # the Gram matrix is taken anew before its rounding errors have grown
        gram = matrices @ matrices.mT
        factors: list[Tensor] = []
        for left in reversed(range(steps)):
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            factors.insert(0, factor)
            gram = factor @ gram @ factor if left else gram
        matrices = reduce(torch.matmul, [*factors, matrices])
    return matrices


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum (Jordan et al. 2024), with steps of AdamW's size.

    torch's own takes no convolutions, and works in bf16 even where that is emulated.
    """

    def __init__(self, matrices: Sequence[nn.Parameter]) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": 0.0, "momentum": 0.95, "weight_decay": 0.1})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        map_on(self.param_groups[0]["params"][0].device, self._step_group, self.param_groups)

    def _step_group(self, group: dict[str, Any]) -> None:
        parameters, momentum = group["params"], group["momentum"]
        gradients = torch.stack([parameter.grad.flatten(1) for parameter in parameters])
        state = self.state[parameters[0]]
        average = state["average"] = state.get("average", gradients).lerp(gradients, 1 - momentum)
        updates = orthogonalize(gradients.lerp_(average, momentum))
        size = 0.2 * max(updates.shape[1:]) ** 0.5 * group["lr"]
        for parameter, update in zip(parameters, updates, strict=True):
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.sub_(update.reshape(parameter.shape), alpha=size)


def build(
    name: Optimizer | None, parameters: Sequence[nn.Parameter]
) -> list[torch.optim.Optimizer]:
    """The optimizers that share these parameters."""
    if name == "muon":
        is_matrix = [p.ndim in (2, 4) and min(p.shape[:2]) > 1 for p in parameters]
        matrices = [p for p, chosen in zip(parameters, is_matrix, strict=True) if chosen]
        others = [p for p, chosen in zip(parameters, is_matrix, strict=True) if not chosen]
        return [Muon(matrices), torch.optim.AdamW(others, **ADAM)]
    if name != "soap":
        return [torch.optim.AdamW(parameters, **ADAM)]
    try:
        from pytorch_optimizer import SOAP
    except ImportError:
        raise UsageError("SOAP needs an extra package: pip install pytorch-optimizer") from None
    return [SOAP(parameters, precondition_frequency=20, max_precondition_dim=1024, **ADAM)]
