"""The door to PyTorch Geometric, which the ``pyg`` extra installs."""

import math

import torch
from torch import Tensor
from torch_geometric.nn.aggr import Aggregation

from .measures.modes import can_synchronize
from .nn import LOTPool
from .ops.registry import has_asynchronous_kernel
from .solvers.settings import Settings

__all__ = ["LOTAggregation"]


class LOTAggregation(Aggregation):
    """:class:`~torch_lot.LOTPool` as a ``torch_geometric`` aggregation, with the same arguments.

    It serves as a readout, and in ``MultiAggregation``. It is also an ``aggr`` for the layers of
    message passing that can take ``size * dim`` features, such as ``SAGEConv(-1, ...)``.

    Attributes:
        pool: The :class:`~torch_lot.LOTPool`.

    Example:
        >>> LOTAggregation(8, size=4)(torch.randn(5, 8), torch.tensor([0, 0, 0, 1, 1])).shape
        torch.Size([2, 32])
    """

    def __init__(
        self,
        dim: int,
        size: int = 16,
        *,
        blur: float = 0.3,
        learn_blur: bool = True,
        backend: str = Settings.backend,
    ) -> None:
        super().__init__()
        self.pool = LOTPool(dim, size, blur=blur, learn_blur=learn_blur, backend=backend)

    @property
    def out_features(self) -> int:
        """``size * dim``."""
        return self.pool.out_features

    def reset_parameters(self) -> None:
        """Draw a new reference, and forget what the blur has learned."""
        self.pool.reset_parameters()

    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
        max_num_elements: int | None = None,
    ) -> Tensor:
        """Pool the nodes on axis ``dim`` by ``index`` or ``ptr``, giving ``dim_size`` sets there.

        The last axis of ``x`` holds the features, and becomes ``out_features`` long. Each index of
        any other axis is pooled independently. ``max_num_elements`` is a padding length for dense
        aggregations, and has no effect.
        """
        if dim % x.dim() == x.dim() - 1:
            raise ValueError(f"dim={dim} is the feature axis of x, of shape {tuple(x.shape)}.")
        nodes = x.movedim(dim, 0) if x.dim() > 2 else x
        if index is None and ptr is not None:
            self._check_ptr(nodes, ptr)
            dim_size = ptr.shape[0] - 1 if dim_size is None else dim_size
            index = torch.repeat_interleave(ptr.diff(), output_size=nodes.shape[0])
        if x.dim() == 2:
            return self.pool(x, index, batch_size=dim_size)
        assert index is not None  # Aggregation.__call__ supplies both
        assert dim_size is not None
        extra_shape = nodes.shape[1:-1]
        count = math.prod(extra_shape)
        index = index[:, None] * count + torch.arange(count, device=index.device)
        pooled = self.pool(nodes.flatten(0, -2), index.flatten(), batch_size=dim_size * count)
        return pooled.unflatten(0, (dim_size, *extra_shape)).movedim(0, dim)

    def _check_ptr(self, x: Tensor, ptr: Tensor) -> None:
        backend = self.pool.embedding.settings.backend
        if not can_synchronize() or has_asynchronous_kernel("entropic", x, backend):
            # repeat_interleave asserts on the device that the sizes sum to the number of nodes.
            torch._assert_async(ptr[0] == 0, "ptr must start at 0.")
        elif ptr[0] != 0 or ptr[-1] != len(x):
            raise ValueError(f"ptr must run from 0 to the number of nodes, {len(x)}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.pool.extra_repr()})"
