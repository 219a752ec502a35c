"""How a model gets from the result of one layer to its output.

The model is not inspected. The layer's result is replaced by known values, and the output shows
what became of them: which tensor they went to, through which `Link`, and at which positions.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from iclscope.calls.batches import Forward
from iclscope.calls.isolation import uncompiled
from iclscope.calls.layers import LayerSample, relative_rounding
from iclscope.calls.links import Link, links_behind, pattern
from iclscope.calls.outputs import predictions_in

_CHECKED = 64  # Positions of a pass that are compared.


class LayerNotCalledError(Exception):
    """A forward pass never reached the layer."""


@dataclass(frozen=True)
class Route:
    """The way from a layer's result to one tensor of the model's output.

    Attributes:
        link: What is done to the result on the way.
        index: The tensor's place among the output's predictions, or None if it has none.
        axis: The tensor's axis of classes, or None if it has no such axis.
        picks: Whether the tensor holds only some of the layer's positions.
    """

    link: Link
    index: int | None = None
    axis: int | None = -1
    picks: bool = False

    @property
    def is_direct(self) -> bool:
        """Whether the tensor is meant to be the layer's result itself."""
        return self.axis == -1 and self.link.ending == "logits" and not self.link.changes

    def returned(self, output: Any) -> Tensor:
        """That tensor of `output`, with its classes along the last axis."""
        prediction = predictions_in(output)[self.index or 0]
        return prediction[..., None] if self.axis is None else prediction.movedim(self.axis, -1)


class Trace(NamedTuple):
    """One forward pass, as it was seen at the layer's last call.

    Attributes:
        features: The layer's input.
        rows: Some of its positions, numbered in flat order.
        result: The layer's result at those, from before the model changed anything in place.
        calls: How often the layer ran.
        output: What the model returned.
        untouched: The whole result, unless the model went on to change it in place.
    """

    features: Float[Tensor, "*batch d"]
    rows: Int[Tensor, " rows"]
    result: Float[Tensor, "rows outputs"]
    calls: int
    output: Any
    untouched: Tensor | None

    def sample(self) -> LayerSample:
        """The layer's input and result at `rows`."""
        flat = self.features.reshape(-1, self.features.shape[-1])
        return LayerSample(flat[self.rows], self.result)

    def follows(self, route: Route) -> bool:
        """Whether the output is the link's image of every position, in their order."""
        predictions = predictions_in(self.output)
        if route.index is None:
            return not predictions
        if route.index >= len(predictions):
            return False
        if predictions[route.index] is self.untouched and route.is_direct:
            return route.link.outputs == self.result.shape[-1]
        returned = route.returned(self.output)
        classes = route.link.outputs
        positions = self.features.shape[:-1].numel()
        if returned.shape[-1] != classes or returned.numel() != positions * classes:
            return False
        if returned.ndim == 1:
            return _agree(route.link, self.result, returned[None])
        # PyTorch's own `unravel_index` imports SymPy, which takes half a second.
        places = np.unravel_index(self.rows.numpy(), returned.shape[:-1]) if positions else ()
        return _agree(route.link, self.result, returned[tuple(map(torch.from_numpy, places))])


class _Reached(BaseException):
    """Ends a forward pass at the layer. A model's own `except Exception` lets it through."""


@dataclass(frozen=True)
class LayerTap:
    """Runs `forward(model, batch)` while it watches one layer, or replaces that layer's result."""

    model: nn.Module
    layer: nn.Module
    forward: Forward

    def features(self, batch: Any, *, stop: bool) -> Float[Tensor, "*batch d"]:
        """The layer's last input, or with `stop` its first, at which the pass then ends."""
        return self._run(batch, stop=stop)[0]

    def trace(self, batch: Any, replace_result: Callable[[Tensor], Tensor] | None = None) -> Trace:
        """One whole pass, in which the model gets `replace_result(result)` if that is given."""
        last: list[Any] = []

        def record(_: nn.Module, __: Any, result: Tensor) -> Tensor | None:
            flat = result.reshape(-1, result.shape[-1])
            rows = torch.arange(0, len(flat), math.ceil(len(flat) / _CHECKED) or 1)
            version = None if result.is_inference() else result._version
            last[:] = rows, flat[rows], result, version
            if replace_result is None:
                return None
            wide = torch.promote_types(result.dtype, torch.float32)
            replaced = replace_result(result).to(wide).to(result.device)
            return replaced.expand(result.shape).contiguous()

        with self.layer.register_forward_hook(record):
            features, calls, output = self._run(batch)
        rows, sampled, result, version = last
        is_untouched = version is not None and result._version == version
        return Trace(features, rows, sampled, calls, output, result if is_untouched else None)

    def routes(self, batch: Any, trace: Trace) -> Iterator[Route]:
        """The routes that the plain pass `trace` bears out, simplest first."""
        predictions = predictions_in(trace.output)
        width = trace.result.shape[-1]
        identity = Link.identity(width)
        if not predictions and trace.calls == 1:  # A loss alone, say. Nothing speaks against it.
            yield Route(identity)
        for index, prediction in enumerate(predictions):
            if prediction is trace.untouched:
                yield Route(identity, index)
        candidates = [
            Route(identity, index, axis)
            for (index, prediction), axis in product(enumerate(predictions), (-1, None, 1))
            if _may_hold_classes(prediction, axis, trace)
        ]

        @cache
        def responses(step: float) -> list[Tensor]:
            """The first row of each candidate, when every row of the result is the same."""
            output = self.trace(batch, lambda _: step * pattern(width)).output
            return [_first_row(candidate.returned(output)) for candidate in candidates]

        def response(number: int, step: float) -> Tensor:
            return responses(step)[number]

        for number, candidate in enumerate(candidates):
            try:
                for link in links_behind(partial(response, number)):
                    route = replace(candidate, link=link)
                    if trace.follows(route):
                        yield route
                    elif self._picks_positions(batch, route):
                        yield replace(route, picks=True)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, LookupError, AssertionError):
                continue  # What follows an inner layer can fail on made-up values.

    def picked_rows(self, batch: Any, route: Route) -> tuple[Trace, Int[Tensor, "*picked"] | None]:
        """A pass in which each position's result is its number, and the numbers that came out.

        They are None if what came out is no choice of positions.
        """
        largest = route.link.largest_step()

        def numbered(result: Tensor) -> Tensor:
            count = result.shape[:-1].numel()
            steps = torch.arange(1, count + 1, dtype=torch.float64) * largest / count
            wide = torch.promote_types(result.dtype, torch.float32)
            return steps.view(*result.shape[:-1], 1).to(wide) * pattern(result.shape[-1]).to(wide)

        trace = self.trace(batch, numbered)
        positions = trace.features.shape[:-1].numel()
        returned = route.returned(trace.output).cpu().double()
        numbers = route.link.steps_of(returned) * positions / largest - 1
        rows = numbers.round()
        are_positions = ((numbers - rows).abs() < 0.2) & (rows >= 0) & (rows < positions)
        return trace, rows.long() if are_positions.all() else None

    def _picks_positions(self, batch: Any, route: Route) -> bool:
        """Whether a plain pass returns the very positions that a numbered one does."""
        _, picked = self.picked_rows(batch, route)
        if picked is None:
            return False
        rows = picked.flatten()[:_CHECKED]
        results = []

        def record(_: nn.Module, __: Any, result: Tensor) -> None:
            results.append(result.reshape(-1, result.shape[-1])[rows])

        with self.layer.register_forward_hook(record):
            returned = route.returned(self._run(batch)[2])
        returned_rows = returned.reshape(-1, returned.shape[-1])[: len(rows)]
        return _agree(route.link, results[-1], returned_rows)

    def _run(self, batch: Any, *, stop: bool = False) -> tuple[Tensor, int, Any]:
        """The layer's last input, the number of its calls, and the model's output."""
        features = None
        calls = 0

        def record(_: nn.Module, args: tuple[Any, ...], kwargs: Any) -> None:
            nonlocal features, calls
            features = args[0] if args else next(iter(kwargs.values()))
            calls += 1
            if stop:
                raise _Reached

        hook = self.layer.register_forward_pre_hook(record, prepend=True, with_kwargs=True)
        with hook, uncompiled():
            try:
                output = self.forward(self.model, batch)
            except _Reached:
                output = None
        if features is None:
            raise LayerNotCalledError
        return features, calls, output


def _may_hold_classes(prediction: Tensor, axis: int | None, trace: Trace) -> bool:
    width = trace.result.shape[-1]
    if axis is None:
        return prediction.ndim < trace.features.ndim or width == 1
    if axis == 1:
        return prediction.ndim > 2 and prediction.shape[1] == width
    return prediction.shape[-1] <= width and (prediction.ndim > 1 or width > 1)


def _first_row(values: Tensor) -> Tensor:
    return values[(0,) * (values.ndim - 1)].cpu().double().clone()


def _agree(link: Link, result: Tensor, returned: Tensor) -> bool:
    if len(result) == 0:
        return True
    rounding = max(relative_rounding(result), relative_rounding(returned))
    return link.explains(result.cpu().double(), returned.cpu().double(), rounding)
