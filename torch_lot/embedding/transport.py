"""The result of a solve, as users see it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..kernels.interface import Batch, Inputs, SavedState
from ..measures import Measures
from ..measures.hosting import Movable, mapped, on_host
from ..measures.lattice import Lattice, find
from ..measures.meshes import bias, radius
from ..measures.numerics import normalise, or_one
from ..measures.validation import check_tensor
from ..ops import autograd, dispatch
from ..ops.arguments import SolveArguments
from ..solvers import loop
from ..solvers.cost import lost_variance, plan_cost
from ..solvers.unbalanced.features import unit_of, unpacked
from ..solvers.unbalanced.kernels import costs
from . import fields
from .default_blur import find_outliers

_COPIED_FIELDS = *Inputs._fields, "blur_change"
_STORED_ATTRIBUTE_NAMES = {"_call": "_arguments", "_memo": "_saved"}  # of format 2


@dataclass(eq=False)
class Transport(Movable):
    """Transport from ``R`` references to a batch, with ``K = channels * R`` solves a sample.

    Attributes:
        maps: ``(B, K, m, d)``, where each reference point goes, in the data's units.
        error: ``(B, K)``, the L1 error of the marginals; 0 with ``blur=0``.
        iterations: ``(B, K)``, passes over the kernel; 0 with ``blur=0``.
    """

    maps: Tensor
    error: Tensor
    iterations: Tensor
    _arguments: SolveArguments = field(repr=False)
    _saved: SavedState = field(repr=False)

    @classmethod
    def _solve(cls, arguments: SolveArguments) -> Self:
        """Solve on a copy of the inputs, which the plan and the cost are later computed from."""
        values = arguments._asdict()
        copies = {name: values[name].clone() for name in _COPIED_FIELDS if values[name] is not None}
        arguments = arguments._replace(**copies)
        output, channels = dispatch.solve(arguments, save=True), arguments.get_option("channels")
        row_count, reference_count = output.error.shape
        shape = row_count // channels, channels * reference_count
        maps = cls._compute_maps(output.values, arguments)
        maps = maps.view(*shape, *arguments.reference_points.shape[1:])
        error, iterations = output.error.view(shape), output.iterations.view(shape)
        return cls(maps, error, iterations, arguments, output.saved)

    @staticmethod
    def _compute_maps(values: Tensor, arguments: SolveArguments) -> Tensor:
        return values

    @property
    def device(self) -> torch.device:
        """Where the maps are."""
        return self.maps.device

    def _mapped(self, move: Callable[[Tensor], Tensor]) -> Self:
        results = {name: getattr(self, name) for name in ("maps", "error", "iterations")}
        return replace(self, **mapped(results, move))

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {_STORED_ATTRIBUTE_NAMES.get(name, name): value for name, value in state.items()}
        if "_arguments" not in state:  # format 1 saved no exact plans
            batch = Batch(state["_storage"].detach(), state["_reference"].detach())
            arguments = dispatch.make_arguments(batch, state["maps"].dtype, state["_settings"])
            stored = {name: state[name] for name in ("maps", "error", "iterations")}
            state = vars(self._solve(arguments)) | stored
        vars(self).update(state)

    @property
    def converged(self) -> Tensor:
        """``(B, K)``, whether the error is within ``tol``."""
        return self.error <= self._arguments.get_option("tol")

    @property
    @on_host
    def plan(self) -> Tensor:
        """``(B, K, N, m)``, the mass moved between each target and reference point.

        It is written out each time that it is read, and has no gradient.
        """
        autograd.check_not_transformed("Transport.plan", *self._arguments.get_inputs())
        plans = loop.compute_plans(
            self._arguments.get_solver(), self._arguments.detach_batch(), self._saved
        )
        return plans.view(*self.error.shape, *plans.shape[2:])

    @property
    @on_host
    def cost(self) -> Tensor:
        """``(B, K)``, the plan's mean squared distance, in data units: W2 squared at ``blur=0``.

        It has the maps' derivatives. The dense plan is not formed.
        """
        arguments = self._arguments
        if arguments.problem == "exact":  # summed over its arcs, in which nothing cancels
            arcs = arguments._replace(problem="distance", dtype=torch.float64)
            return (
                autograd.compute_values(arcs, self._saved).view_as(self.error).to(self.maps.dtype)
            )
        targets = arguments.get_batch().targets
        points, weights = arguments.points.double(), arguments.weights.double()
        reference, fractions = (
            arguments.reference_points.double(),
            normalise(arguments.reference_weights)[0],
        )
        maps = self.maps.reshape(targets.rows(), *reference.shape).double()
        mass, center = targets.totals(weights), (maps[:, 0] * fractions[0, :, None]).sum(1)
        squares = (points - targets.per_point(center)).square().sum(-1)
        variance = targets.totals(weights * squares) / or_one(mass)
        lost = lost_variance(variance[:, None], maps - center[:, None, None], fractions)
        cost = plan_cost(maps, reference, fractions, lost).clamp_min(0)
        return torch.where(mass[:, None] > 0, cost, 0).view_as(self.error).to(self.maps.dtype)

    @property
    @on_host
    def displacement(self) -> Tensor:
        """``(B, K, d, *grid)``, how far each pixel of a reference on a grid moves along each axis.

        It is in the data's units, and zero where the reference has no weight.
        """
        lattice, indices, has_weight = self._find_grid()
        shifts = self._split_maps_by_reference() - self._arguments.reference_points.to(
            self.maps.dtype
        )
        return fields.scatter_to_grid(
            (shifts * has_weight[..., None]).flatten(1, 2).mT, lattice, indices
        )

    @property
    @on_host
    def volume_change(self) -> Tensor:
        """``(B, K, *grid)``, the factor by which the map enlarges each pixel of such a reference.

        It is the determinant of the map's Jacobian, and 1 where the reference has no weight. The
        blur's pull away from edges, which would read as shrinkage there, is taken off first.
        """
        (lattice, indices, _), arguments = self._find_grid(), self._arguments
        blur = arguments.get_solver().settings.blur
        weights, changes = normalise(arguments.reference_weights.detach())[0], []
        for number, shifts in enumerate(self.displacement.unbind(1)):
            starts, own = (
                x[number % len(weights), None] for x in (arguments.reference_points, weights)
            )
            mass = fields.scatter_to_grid(own[0], lattice, indices)
            before = radius(starts.detach().double(), own).item()
            if blur and before:
                ratio = radius(self.maps[:, number].double(), own.expand(len(shifts), -1)) / before
                edges = bias(mass, lattice, blur * before)
                shifts = shifts - (ratio.view(-1, *[1] * edges.dim()) * edges).to(shifts.dtype)
            changes.append(fields.compute_volume_change(shifts, mass > 0, lattice))
        return torch.stack(changes, 1)

    @on_host
    def apply(self, points: Tensor) -> Tensor:
        """Where the maps send new points near the reference: ``(n, d)`` or ``(B, n, d)``.

        The result is ``(B, K, n, d)``. It is a local linear fit to the maps of the nearest
        reference points, so it goes through those, and is exact for a shift or a scaling.
        """
        check_tensor("points", points)
        arguments, (count, _, _, dim) = self._arguments, self.maps.shape
        if (
            points.shape[-1:] != (dim,)
            or points.shape[:-2] not in ((), (count,))
            or points.dim() < 2
        ):
            raise ValueError(
                f"points must be (n, {dim}) or ({count}, n, {dim}), not {tuple(points.shape)}."
            )
        if not points.isfinite().all():
            raise ValueError("points has a value that is not finite (NaN or inf).")
        maps, found = self._split_maps_by_reference(), []
        for own, starts, weights in zip(
            maps.unbind(2), arguments.reference_points, arguments.reference_weights, strict=True
        ):
            if points.dim() == 2:
                moved = fields.interpolate_maps(
                    own.flatten(0, 1), starts, weights, points
                ).unflatten(0, own.shape[:2])
            else:
                each = zip(own, points, strict=True)
                moved = torch.stack(
                    [fields.interpolate_maps(row, starts, weights, new) for row, new in each]
                )
            found.append(moved)
        return torch.stack(found, 2).flatten(1, 2).to(self.maps.dtype)

    def _split_maps_by_reference(self) -> Tensor:
        """The maps as ``(B, channels, R, m, d)``."""
        return self.maps.unflatten(1, (-1, len(self._arguments.reference_points)))

    def _find_grid(self) -> tuple[Lattice, Tensor, Tensor]:
        """The references' lattice, their points' indices, and which ``(R, m)`` have weight."""
        points = self._arguments.reference_points.detach()
        if (found := find(points[0])) is None or not (points == points[0]).all():
            raise ValueError(
                "Only maps of a reference on a grid are images: use references.template or "
                "references.grid, or read maps."
            )
        return *found, self._arguments.reference_weights > 0


def compute_maps_and_growth(
    values: Tensor, points: Tensor, weights: Tensor, reach: float
) -> tuple[Tensor, Tensor]:
    """From unbalanced values ``(..., R, m, d + 1)``, and references ``(R, m, d)``."""
    units = unit_of(points, weights, find_outliers(points, weights))
    return unpacked(values, points.to(values.dtype), units, reach)


class UnbalancedTransport(Transport):
    """A :class:`Transport` whose plans need not move all the mass.

    A reference point that finds no mass in reach stays where it is.
    """

    @staticmethod
    def _compute_maps(values: Tensor, arguments: SolveArguments) -> Tensor:
        given = arguments.reference_points, arguments.reference_weights, arguments.parameter
        return compute_maps_and_growth(values, *given)[0]

    def _compute_plans_and_targets(self) -> tuple[Tensor, Measures]:
        """The dense plans ``(rows, R, n, m)`` and the measures that they go to, in float64."""
        plans = self.plan.view(
            *self._arguments.get_batch().shape(), -1, self.maps.shape[2]
        ).double()
        return plans, Measures._of(self._arguments.get_batch().targets.detach(), torch.float64)

    @property
    @on_host
    def growth(self) -> Tensor:
        """``(B, K, m)``, the share of the sample that each reference point has, over its own.

        Each point of the sample that is in reach counts whole, and is divided as its row of the
        dense plan is. It has no gradient.
        """
        arguments, (plans, targets) = self._arguments, self._compute_plans_and_targets()
        weights = targets.weights[:, None, None]
        fractions = (weights @ (plans / or_one(plans.sum(3, keepdim=True))))[:, :, 0]
        growth = fractions / or_one(normalise(arguments.reference_weights.detach())[0])
        return growth.view(self.maps.shape[:3]).to(self.maps.dtype)

    @property
    @on_host
    def cost(self) -> Tensor:
        """``(B, K)``, the mean squared distance of the mass that the plan moves, in data units.

        It is summed over the dense plan, and has no gradient.
        """
        plans, targets = self._compute_plans_and_targets()
        starts = self._arguments.reference_points.detach().flatten(0, 1).T[None].double()
        lengths = costs(targets.points.mT, starts)
        lengths = lengths.unflatten(2, (plans.shape[1], -1)).transpose(1, 2)
        means = 2 * (plans * lengths).sum((2, 3)) / or_one(plans.sum((2, 3)))
        return means.view_as(self.error).to(self.maps.dtype)
