"""A model's head: the linear layer that makes its prediction, and the features that enter it.

Whatever is computed from the features must be the model's own prediction. So every pass that
reaches the model's output is compared with it, and a model that cannot be followed is refused.

    head = find_head(model, batch)
    features = head.run(batch).features
    logits = head.readout()(features)     # Those of model(batch), in float32 at least.

All of it belongs inside `isolation.undisturbed(model)`, or at least `evaluating(model)`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from iclscope.calls.batches import Forward, Mask, call, supervised, virtual_tokens
from iclscope.calls.isolation import uncompiled
from iclscope.calls.links import Link, links_behind, pattern
from iclscope.calls.outputs import implied, is_pair, moments_of, predictions_in, require_fit
from iclscope.errors import NonFiniteError, UserError
from iclscope.likelihoods import Likelihood

_CHECKED = 64  # Positions of a pass that are compared.
_NO_LAYER = "head is not an nn.Linear of this model."
_WRAPPED = ("base_layer", "original_module", "token_adapter")  # Where PEFT keeps a layer.


class Pass(NamedTuple):
    """One batch at the head. `logits` are the model's own, if the pass made them."""

    features: Float[Tensor, "*batch d"]
    logits: Float[Tensor, "*batch outputs"] | None
    output: Any
    # If the model returns only some positions: which they are, among so many.
    picked: tuple[Int[Tensor, "*batch"], torch.Size] | None = None


class Readout(nn.Module):
    """From features to logits, as the model does it, with no adapter, hook or ending left."""

    def __init__(
        self, weight: Float[Tensor, "outputs d"], bias: Float[Tensor, " outputs"] | None, link: Link
    ) -> None:
        super().__init__()
        self.link, self.linear = link, nn.Linear(weight.shape[1], len(weight), False, "meta")
        for name, value in (("weight", weight), ("bias", bias)):
            if value is not None:
                wide = value.detach().to(torch.promote_types(value.dtype, torch.float32))
                setattr(self.linear, name, nn.Parameter(wide, requires_grad=False))

    def forward(self, features: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch outputs"]:
        return self.link(self.linear(features.to(self.linear.weight)))

    def restricted(self, classes: Sequence[int]) -> "Readout":
        """To some classes, such as the tokens of labels."""
        rows, (weight, bias), link = (
            list(classes),
            (self.linear.weight, self.linear.bias),
            self.link,
        )
        link = replace(link, scale=link.scale[rows], offset=link.offset[rows])
        return Readout(weight[rows], None if bias is None else bias[rows], link)


@dataclass(frozen=True)
class _Route:
    """From the head's result to prediction number `index` of the output, whose classes lie along
    `axis`. With None it has no such axis. `picks` says that it holds only some positions."""

    link: Link
    index: int | None = None
    axis: int | None = -1
    picks: bool = False

    def returned(self, output: Any) -> Tensor:
        prediction = predictions_in(output)[self.index or 0]
        return prediction[..., None] if self.axis is None else prediction.movedim(self.axis, -1)


class _Trace(NamedTuple):
    """Of the head's last call. `result` holds its `rows` only, from before any change in place."""

    features: Tensor
    rows: Tensor
    result: Tensor
    calls: int
    output: Any
    untouched: Tensor | None


class _Reached(BaseException):
    """Ends a forward pass at the head. A model's own `except Exception` lets it through."""


class Head:
    """`layer` of `model`, which is an `nn.Linear` or an adapter around one.

    The first `run` works out how the model gets from the layer's result to its output. That takes
    a few more passes, unless it returns the result itself.

    Attributes:
        every_position: Give all positions that the layer sees, even if the model returns a few.
    """

    def __init__(self, model: nn.Module, layer: Any, forward: Forward | None = None) -> None:
        layers = linear_layers(model)
        around = (whole for whole in layers if any(part is layer for part in whole.modules()))
        self.layer: nn.Module = next(around, layer)
        self.name = next((k for k, part in model.named_modules() if part is self.layer), None)
        if self.name is None or _sizes(self.layer) is None:
            raise UserError(f"{_NO_LAYER} {_advice(layers, [*layers][-1:])}")
        self.model, self.forward, self.every_position = model, forward or call, False
        self._route: _Route | None = None
        self._sample: tuple[Tensor, Tensor] | None = None  # Some features, and the layer's result.
        self._once = False

    @property
    def link(self) -> Link:
        """Until a pass has shown otherwise, the layer's result is taken for the logits."""
        return self._route.link if self._route else Link.identity(self.shape[0])

    @property
    def shape(self) -> tuple[int, int]:
        """Of the layer's weights, with its bias as one more column."""
        inputs, outputs = _sizes(self.layer) or (0, 0)
        return outputs, inputs + _has_bias(self.layer)

    @property
    def picks(self) -> bool:
        """Whether the model returns only some of the layer's positions, as in `logits[:, -1]`."""
        return bool(self._route and self._route.picks)

    def check(self, batch: Any) -> Pass:
        """`run`, taking nothing on trust from earlier passes."""
        self._route = None
        return self.run(batch)

    def run(self, batch: Any, *, to_output: bool = True) -> Pass:
        """One forward pass. Without `to_output` it may end at the head, whose logits can be huge,
        and then nothing is compared."""
        route = self._route
        if route and route.picks and not self.every_position:
            if found := self._picked(batch, route):
                return found
            route = None
        if route and (route.picks or not to_output):
            return Pass(self._trace(batch, stop=self._once).features, None, None)
        trace = self._trace(batch)
        self._once, features = trace.calls == 1, trace.features
        self._sample = features.reshape(-1, features.shape[-1])[trace.rows], trace.result
        if not trace.result.isfinite().all():
            raise NonFiniteError(
                "The model's logits hold NaN or inf. Check that it has not diverged, that no input "
                "is NaN, and that no prompt is wholly masked."
            )
        if not (route and _follows(route, trace)):
            route = self._route = self._find_route(batch, trace)
        if route.picks:
            return (not self.every_position and self._picked(batch, route)) or Pass(
                features, None, None
            )
        if route.index is None or route.link.ending != "logits":
            return Pass(features, None, trace.output)
        logits = route.returned(trace.output).reshape(*features.shape[:-1], len(route.link.scale))
        return Pass(features, logits, trace.output)

    def readout(self, *, check: bool = True) -> Readout:
        """With the layer's present weights, which it may share. Those of an adapter are merged,
        and `check` compares them with the last pass, so they must not have changed since."""
        link, layer = self.link, self.layer
        weight: Any
        bias: Any
        if _is_plain(layer):
            weight, bias = layer.weight, layer.bias
        else:
            weight, bias = self._measured(check)
        kept = len(link.scale)
        return Readout(weight[:kept], None if bias is None else bias[:kept], link)

    def likelihood(self, asked: Likelihood | None, seen: Pass) -> Likelihood:
        """`asked` if it can be the model's, or with None that of a classifier like this one."""
        link, outputs = self.link, len(self.link.scale)
        sigmoid = link.ending == "sigmoid"
        likelihood = asked or implied(self.model, seen.output, outputs == 1, sigmoid)
        require_fit(likelihood, outputs, link.normalises, sigmoid)
        rows = [p for p in predictions_in(seen.output)[:1] if p.ndim > 1 and p.shape[-1] > 1]
        if not asked and outputs == 1 and rows and not sigmoid:
            raise UserError(
                "head has one output, and the model returns several of its results for a prompt. "
                "If each is a logit of its own, pass likelihood='bernoulli', or for regression "
                "noise_variance. If they are rivals, use IVON or an Ensemble."
            )
        return likelihood

    def variance(self, batch: Any, seen: Pass) -> Tensor:
        """The second of the (mean, variance) pair that the model returns, in the mean's shape."""
        output = self.forward(self.model, batch) if seen.picked else seen.output
        variance = moments_of(output, None)[1]
        if variance.numel() != seen.features.shape[:-1].numel() * len(self.link.scale):
            raise UserError(
                "The model does not give a variance for each output of head. Pass noise_variance."
            )
        return variance

    def marked(
        self, batch: Any, seen: Pass, mask: Mask | None, *, broadcast: bool = False
    ) -> Bool[Tensor, "*batch"]:
        """The positions of `seen` that count: by `mask(batch)`, or else by the batch's entries.
        With `broadcast`, one prompt's mask serves for all."""
        shape = seen.features.shape[:-1]
        if mask is None:
            keep = supervised(self.model, batch, shape)
            if seen.picked and len(shape) == len(seen.picked[1]):
                keep &= supervised(self.model, batch, seen.picked[1]).flatten()[seen.picked[0]]
            return keep.to(seen.features.device)
        keep = torch.as_tensor(mask(batch)).to(seen.features.device, torch.bool)
        given, virtual = keep.shape, virtual_tokens(self.model, batch, shape)
        if virtual and given[-1:] == (shape[1] - virtual,):
            keep = nn.functional.pad(keep, (virtual, 0))
        if keep.shape != shape and not (broadcast and keep.shape == shape[1:]):
            raise UserError(
                f"The mask has shape {tuple(given)}, but the head predicts at {tuple(shape)} "
                "positions. Return one value for each of those."
            )
        return keep.expand(shape)

    def suit(self, batch: Any, seen: Pass, mask: Mask | None) -> Pass:
        """A mask for all the layer's positions overrules the model's own choice among them."""
        if mask and seen.picked and torch.as_tensor(mask(batch)).shape != seen.picked[0].shape:
            self.every_position = True
            return self.run(batch)
        return seen

    def _trace(
        self, batch: Any, *, stop: bool = False, put: Callable[[Tensor], Tensor] | None = None
    ) -> _Trace:
        """`put` gives what the model gets in place of the layer's result."""
        calls, features, rows, sample, result, version = 0, None, None, None, None, None

        def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            nonlocal calls, features
            calls, features = calls + 1, args[0] if args else next(iter(kwargs.values()))
            if stop:
                raise _Reached

        def after(_: nn.Module, __: Any, made: Tensor) -> Tensor | None:
            nonlocal rows, sample, result, version
            flat = made.reshape(-1, made.shape[-1])
            rows = torch.arange(0, len(flat), -(-len(flat) // _CHECKED) or 1)
            sample, result, version = (
                flat[rows],
                made,
                None if made.is_inference() else made._version,
            )
            if put is None:
                return None
            wide = torch.promote_types(made.dtype, torch.float32)
            return put(made).to(wide).to(made.device).expand(made.shape).contiguous()

        with (
            uncompiled(),
            self.layer.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
            self.layer.register_forward_hook(after),
        ):
            try:
                output = self.forward(self.model, batch)
            except _Reached:
                output = None
        if features is None:
            raise self._refusal(batch, "The model called head 0 times in one forward pass.")
        same = result is not None and version is not None and result._version == version
        return _Trace(features, rows, sample, calls, output, result if same else None)  # type: ignore[arg-type]

    def _find_route(self, batch: Any, trace: _Trace) -> _Route:
        for route in self._routes(batch, trace):
            return route
        if trace.calls > 1:
            fact = f"The model called head {trace.calls} times in one forward pass."
        else:
            fact = (
                f"The model's output is not that of head ({self.name}), nor made from it by a "
                "scale, a soft cap, a fixed bias, a softmax, a sigmoid or a choice of positions."
            )
        raise self._refusal(batch, fact)

    def _routes(self, batch: Any, trace: _Trace) -> Iterator[_Route]:
        """Those that the plain pass `trace` bears out."""
        predictions, width = predictions_in(trace.output), trace.result.shape[-1]
        identity = Link.identity(width)
        if not predictions and trace.calls == 1:  # A loss alone, say. Nothing speaks against it.
            yield _Route(identity)
        for index, prediction in enumerate(predictions):
            if prediction is trace.untouched:
                yield _Route(identity, index)
        routes = [
            _Route(identity, index, axis)
            for (index, prediction), axis in product(enumerate(predictions), (-1, None, 1))
            if _may_hold_classes(prediction, axis, trace)
        ]

        @cache
        def responses(step: float) -> list[Tensor]:
            """The first row of each route, when every row of the result is the same."""
            output = self._trace(batch, put=lambda _: step * pattern(width)).output
            rows = (route.returned(output) for route in routes)
            return [row[(0,) * (row.ndim - 1)].cpu().double().clone() for row in rows]

        for number, route in enumerate(routes):
            try:
                for link in links_behind(lambda step, at=number: responses(step)[at]):  # type: ignore[misc]
                    if _follows(whole := replace(route, link=link), trace):
                        yield whole
                    elif self._picks_by(picking := replace(whole, picks=True), batch):
                        yield picking
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, LookupError, AssertionError):
                continue  # What follows an inner layer can fail on made-up values.

    def _picked(self, batch: Any, route: _Route) -> Pass | None:
        """Each position's result is replaced by its number, to see which ones come out."""
        largest = route.link.largest_step()

        def numbered(made: Tensor) -> Tensor:
            count = made.shape[:-1].numel()
            steps = torch.arange(1, count + 1, dtype=torch.float64) * largest / count
            wide = torch.promote_types(made.dtype, torch.float32)
            return steps.view(*made.shape[:-1], 1).to(wide) * pattern(made.shape[-1]).to(wide)

        trace = self._trace(batch, put=numbered)
        features, shape = trace.features.flatten(0, -2), trace.features.shape[:-1]
        self._sample = features[trace.rows], trace.result
        returned = route.returned(trace.output).cpu().double()
        numbers = route.link.steps_of(returned) * len(features) / largest - 1
        rows = numbers.round()
        if not (((numbers - rows).abs() < 0.2) & (rows >= 0) & (rows < len(features))).all():
            return None
        return Pass(features[rows.long()], None, trace.output, (rows.long(), shape))

    def _picks_by(self, route: _Route, batch: Any) -> bool:
        """Whether a plain pass returns the very positions that a numbered one does."""
        found = self._picked(batch, route)
        if found is None or found.picked is None:
            return False
        rows, results = found.picked[0].flatten()[:_CHECKED], []
        with self.layer.register_forward_hook(
            lambda _, __, made: results.append(made.reshape(-1, made.shape[-1])[rows])
        ):
            returned = route.returned(self._trace(batch).output)
        return _agree(
            route.link, results[-1], returned.reshape(-1, returned.shape[-1])[: len(rows)]
        )

    def _measured(self, check: bool) -> tuple[Tensor, Tensor | None]:
        """A linear map is known by what it makes of zero and of each axis."""
        if self._sample is None:
            raise RuntimeError("The head has not run yet. Call run(batch) first.")
        (features, result), stretch = self._sample, 2**8
        width, wide = features.shape[-1], torch.promote_types(result.dtype, torch.float32)
        axes = torch.eye(width + 1, width, dtype=features.dtype, device=features.device) * stretch
        advice = "Merge its adapter into the weights, or pass the plain nn.Linear that ends it."
        try:
            with uncompiled():
                images = self.layer(axes[None])[0].to(wide)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise UserError(
                f"head ({self.name}) cannot run apart from the model ({error}). {advice}"
            ) from error
        weight, bias = (images[:-1] - images[-1]).T / stretch, images[-1]
        if check:
            given = features.to(weight)
            reach = (given.abs() @ weight.abs().T + bias.abs()).max()
            if (given @ weight.T + bias - result).abs().max() > _rounding(result) * reach:
                raise UserError(
                    f"head ({self.name}), a {type(self.layer).__name__}, is not a linear map of "
                    f"its input. {advice}"
                )
        return weight, bias if _has_bias(self.layer) or bias.any() else None

    def _refusal(self, batch: Any, fact: str) -> UserError:
        layers = linear_layers(self.model)
        results, output = _results(self.model, list(layers), self.forward, batch)
        others = [layer for layer in results if layer is not self.layer]
        if exact := [layer for layer in others if _returned(results[layer], output)]:
            if self.layer in results:
                fact = (
                    f"head ({self.name}) is an inner layer: the model's output comes from "
                    f"{layers[exact[-1]]}."
                )
            return UserError(f"{fact} {_advice(layers, exact[-3:])}")
        return UserError(
            f"{fact} Pass as head the nn.Linear that makes the prediction, or return its result "
            "from forward=lambda model, batch: ..."
        )


def find_head(
    model: nn.Module, batch: Any, forward: Forward | None = None, layer: Any = None
) -> Head:
    """Check `layer`, or with None find the one whose result the model returns. `batch` should be
    small."""
    if layer is None:
        return _search(model, batch, forward)
    try:
        head = Head(model, layer, forward)
    except UserError:
        found = _search(model, batch, forward).layer
        raise UserError(f"{_NO_LAYER} {_advice(linear_layers(model), [found])}") from None
    head.run(batch)
    return head


def _search(model: nn.Module, batch: Any, forward: Forward | None) -> Head:
    layers = linear_layers(model)
    results, output = _results(model, list(layers), forward or call, batch)
    if not results:
        raise UserError("The model must make its prediction with an nn.Linear that it calls.")
    if not (predictions := predictions_in(output)):
        raise UserError(
            "No nn.Linear clearly gives the model's output, so the head was not found. "
            + _advice(layers, [*results][-1:])
        )
    found: list[Head] = []
    refusals = []
    exact = [layer for layer, result in results.items() if _returned(result, output)]
    for layer in dict.fromkeys(exact[::-1] + [*results][:-4:-1]):
        if len(found) == len(predictions):
            break
        try:
            (head := Head(model, layer, forward)).run(batch)
            found.append(head)
        except UserError as error:
            refusals.append(error)
    if len(found) > 1:
        options = [layer for layer in results if any(head.layer is layer for head in found)]
        raise UserError(
            "Several layers give the model's output, so the head was not found. "
            + _advice(layers, options)
        )
    if not found:
        raise refusals[0]
    return found[0]


def gives_variance(head: Head, batch: Any) -> bool:
    """Whether the output is a (mean, variance) pair. A layer's raw result is not a variance."""
    results, output = _results(head.model, list(linear_layers(head.model)), head.forward, batch)
    if not is_pair(output) or (head.picks and head.every_position):
        return False
    raw = any(_returned(result, output[1]) for result in results.values())
    return bool((output[1] > 0).all()) and not raw


def linear_layers(model: nn.Module) -> dict[nn.Module, str]:
    """With their names. An adapter and the layer that it wraps count as one."""
    layers: dict[nn.Module, str] = {}
    inner: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in inner and isinstance(_innermost(module), nn.Linear):
            layers[module] = name
            inner.update(module.modules())
    return layers


def _innermost(module: Any) -> Any:
    inner = (module._modules[name] for name in _WRAPPED if module._modules.get(name) is not None)
    return module if (wrapped := next(inner, None)) is None else _innermost(wrapped)


def _sizes(layer: nn.Module) -> tuple[int, int] | None:
    inner = _innermost(layer)
    if hasattr(inner, "in_features") and hasattr(inner, "out_features"):
        return inner.in_features, inner.out_features
    return None


def _has_bias(layer: nn.Module) -> bool:
    return getattr(_innermost(layer), "bias", None) is not None


def _is_plain(layer: nn.Module) -> bool:
    """Whether its `weight` and `bias` say all that it does."""
    if getattr(layer.forward, "__func__", None) is not nn.Linear.forward:
        return False
    hooked = layer._forward_hooks or layer._forward_pre_hooks
    return not hooked and type(layer.weight) in (Tensor, nn.Parameter)


def _may_hold_classes(prediction: Tensor, axis: int | None, trace: _Trace) -> bool:
    width = trace.result.shape[-1]
    if axis is None:
        return prediction.ndim < trace.features.ndim or width == 1
    if axis == 1:
        return prediction.ndim > 2 and prediction.shape[1] == width
    return prediction.shape[-1] <= width and (prediction.ndim > 1 or width > 1)


def _follows(route: _Route, trace: _Trace) -> bool:
    """Whether the output is the link's image of every position, in their order."""
    if route.index is None or route.index >= len(predictions_in(trace.output)):
        return route.index is None and not predictions_in(trace.output)
    returned, kept = route.returned(trace.output), len(route.link.scale)
    if returned.shape[-1] != kept or returned.numel() != trace.features.shape[:-1].numel() * kept:
        return False
    places = torch.unravel_index(trace.rows, returned.shape[:-1]) if returned.ndim > 1 else None
    return _agree(route.link, trace.result, returned[places])


def _agree(link: Link, result: Tensor, returned: Tensor) -> bool:
    rounding = max(_rounding(result), _rounding(returned))
    return not len(result) or link.explains(
        result.cpu().double(), returned.cpu().double(), rounding
    )


def _rounding(tensor: Tensor) -> float:
    return max(1e-4, 2 * torch.finfo(tensor.dtype).eps)


def _results(
    model: nn.Module, layers: list[nn.Module], forward: Forward, batch: Any
) -> tuple[dict[nn.Module, Tensor], Any]:
    """The last result of each layer that ran, in their order, and the model's output."""
    results: dict[nn.Module, Tensor] = {}

    def record(layer: nn.Module, _: Any, result: Tensor) -> None:
        results.pop(layer, None)
        results[layer] = result

    with ExitStack() as stack:
        stack.enter_context(uncompiled())
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(record))
        return results, forward(model, batch)


def _returned(result: Tensor, output: Any) -> bool:
    return any(
        result.numel() == p.numel() and torch.equal(result.flatten().to(p), p.flatten())
        for p in predictions_in(output)
    )


def _advice(layers: dict[nn.Module, str], options: list[nn.Module]) -> str:
    if not options:
        return "The model must make its prediction with an nn.Linear."
    calls = (f"head=model.get_submodule({layers[layer]!r})" for layer in options)
    return f"Pass {' or '.join(calls)}."
