"""Each GEMM's own error in one plain pass, weighted by how much is seen to depend on it."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from opscope.precision.casts import round_trip
from opscope.precision.control.linears import Layer
from opscope.precision.control.site import Site
from opscope.precision.recipes import Recipe
from opscope.precision.rules.terms import GEMMS, is_columnwise
from opscope.torch_private.dispatcher import unobserved

Place = tuple[Layer, str]  # The second is the GEMM.


class LocalErrors:
    """Its `see` is shown all the tensors of every product."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._squares: dict[Place, float] = defaultdict(float)
        self._ran: dict[Place, None] = {}
        # Products that await their gradient, which comes to the last one first.
        self._waiting: dict[tuple[Layer, str], list[dict[str, Tensor]]] = defaultdict(list)

    def sizes(self) -> dict[Place, float]:
        """Give a size for each GEMM that ran. Those of one kind compare, and a wgrad's is 0."""
        return {place: math.sqrt(self._squares[place]) for place in self._ran}

    def see(self, site: Site, name: str, tensor: Tensor) -> None:
        waiting = self._waiting[site.layer, site.part]
        with unobserved():
            matrix = tensor.detach().reshape(-1, tensor.shape[-1])
            if name == "activation":
                waiting.append({name: matrix})
            elif name == "weight" and waiting:
                waiting[-1][name] = matrix
            elif name == "gradient" and waiting:
                operands = waiting.pop() | {name: matrix}
                rows, weight = operands["activation"], operands.get("weight")
                # A layer that is only heard from outside may have any shapes.
                fits = weight is not None and weight.shape == (matrix.shape[1], rows.shape[1])
                if fits and len(rows) == len(matrix) > 0:
                    self._add(site.layer, operands)
        self._ran |= {(site.layer, gemm): None for gemm in GEMMS if GEMMS[gemm].result == name}

    def _add(self, layer: Layer, plain: dict[str, Tensor]) -> None:
        plain = {name: matrix.float() for name, matrix in plain.items()}
        for gemm in ("fprop", "dgrad"):
            left, right = plain[GEMMS[gemm].left], plain["weight"]
            rounded = (
                self._rounded(gemm, GEMMS[gemm].left, left),
                self._rounded(gemm, "weight", right),
            )
            if gemm == "fprop":
                error = (rounded[0] @ rounded[1].t() - left @ right.t()) * plain["gradient"]
            else:
                error = rounded[0] @ rounded[1] - left @ right
                error *= plain["activation"].square().mean().sqrt()
            self._squares[layer, gemm] += float(torch.linalg.vector_norm(error)) ** 2

    def _rounded(self, gemm: str, name: str, matrix: Tensor) -> Tensor:
        columnwise = is_columnwise(gemm, name)
        return round_trip(matrix, self._recipe.cast(name, columnwise), columnwise=columnwise).values
