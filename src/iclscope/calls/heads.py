"""A model's head: the linear layer that makes its prediction, and the features that enter it.

Whatever is computed from the features must be the model's own prediction. So every pass that
reaches the model's output is compared with it, and a model that cannot be followed is refused.

    head = find_head(model, batch)
    features = head.run(batch).features
    logits = head.readout()(features)     # Those of model(batch), in float32 at least.

All of it belongs inside `isolated_eval(model)`, or at least `evaluating(model)`.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from iclscope.calls import layers
from iclscope.calls.batches import Forward, Mask, call
from iclscope.calls.labels import supervised, virtual_tokens
from iclscope.calls.links import Link
from iclscope.calls.meaning import OutputClues, declared_likelihood
from iclscope.calls.outputs import is_pair, moments_of, predictions_in
from iclscope.calls.routes import LayerNotCalledError, LayerTap, Route, Trace
from iclscope.errors import NonFiniteError, UserError

_NO_LAYER = "head is not an nn.Linear of this model."
_LAST_LAYERS = 3  # So many are tried as the head, or offered for it.


class PickedPositions(NamedTuple):
    """The `rows` that a model returns, in flat order, of all the head's positions `among`."""

    rows: Int[Tensor, "*batch"]
    among: torch.Size


class HeadPass(NamedTuple):
    """One batch at the head.

    Attributes:
        features: The head's input, at the positions that count as the model's predictions.
        logits: The model's own logits, if the pass made them.
        output: What the model returned, if the pass went so far.
        picked: Which positions these are, if the model returns only some.
    """

    features: Float[Tensor, "*batch d"]
    logits: Float[Tensor, "*batch outputs"] | None = None
    output: Any = None
    picked: PickedPositions | None = None


class Readout(nn.Module):
    """The map from features to logits, as the model does it, with no adapter or hook left."""

    def __init__(
        self, weight: Float[Tensor, "outputs d"], bias: Float[Tensor, " outputs"] | None, link: Link
    ) -> None:
        super().__init__()
        self.link = link
        self.linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        self.linear.weight = _frozen(weight)
        if bias is not None:
            self.linear.bias = _frozen(bias)

    def forward(self, features: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch outputs"]:
        return self.link(self.linear(features.to(self.linear.weight)))

    def restricted(self, classes: Sequence[int]) -> "Readout":
        """The read-out of some classes alone, such as the tokens of labels."""
        rows = list(classes)
        link = replace(self.link, scale=self.link.scale[rows], offset=self.link.offset[rows])
        bias = None if self.linear.bias is None else self.linear.bias[rows]
        return Readout(self.linear.weight[rows], bias, link)


class Head:
    """The `layer` of `model` that makes its prediction: an `nn.Linear`, or an adapter around one.

    The first `run` works out how the model gets from the layer's result to its output. That takes
    a few more passes, unless it returns the result itself.

    Attributes:
        name: The layer's name in the model.
        every_position: Give all positions that the layer sees, even if the model returns a few.
    """

    def __init__(self, model: nn.Module, layer: Any, forward: Forward | None = None) -> None:
        linear_layers = layers.linear_layers(model)
        for outer in linear_layers:
            if any(part is layer for part in outer.modules()):
                layer = outer
                break
        name = next((name for name, part in model.named_modules() if part is layer), None)
        if name is None or not layers.is_linear(layer):
            raise UserError(f"{_NO_LAYER} {_advice(model, list(linear_layers)[-1:])}")
        self.model = model
        self.layer: nn.Module = layer
        self.name: str = name
        self.forward = forward or call
        self.every_position = False
        self._tap = LayerTap(model, layer, self.forward)
        self._route: Route | None = None
        self._sample: layers.LayerSample | None = None
        self._is_called_once = False

    @property
    def link(self) -> Link:
        """What the model does to the layer's result. Until a pass shows more, that is nothing."""
        return self._route.link if self._route else Link.identity(self.shape[0])

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the layer's weights, with its bias as one more column."""
        return layers.weight_shape(self.layer)

    @property
    def weight(self) -> Tensor:
        """A weight that shows the head's device and type: its own, or else one of the model's."""
        return next(chain(self.layer.parameters(), self.model.parameters()))

    @property
    def picks(self) -> bool:
        """Whether the model returns only some of the layer's positions, as in `logits[:, -1]`."""
        return bool(self._route and self._route.picks)

    def run(self, batch: Any, *, to_output: bool = True) -> HeadPass:
        """Run the model on one batch, and compare its output with the head's result.

        Without `to_output` the pass may end at the head, whose logits can be huge, and then nothing
        is compared.
        """
        try:
            return self._run(batch, to_output)
        except LayerNotCalledError:
            fact = "The model called head 0 times in one forward pass."
            raise self._refusal(batch, fact) from None

    def check(self, batch: Any) -> HeadPass:
        """Run the model on one batch, taking nothing on trust from earlier passes."""
        self._route = None
        return self.run(batch)

    def readout(self, *, check: bool = True) -> Readout:
        """The read-out at the layer's present weights, whose memory it may share.

        Those of an adapter are merged, and `check` compares them with the last pass, so they must
        not have changed since.
        """
        layer: Any = self.layer
        if layers.is_plain(layer):
            weight, bias = layer.weight, layer.bias
        elif self._sample is None:
            raise RuntimeError("The head has not run yet. Call run(batch) first.")
        else:
            weight, bias = layers.measure_weights(layer, self.name, self._sample, check=check)
        link = self.link
        return Readout(weight[: link.outputs], None if bias is None else bias[: link.outputs], link)

    def clues(self, *, has_variance: bool, targets: Tensor | None) -> OutputClues:
        """What is known of the model's likelihood, once it has run."""
        declared = declared_likelihood(self.model)
        return OutputClues(self.link.outputs, self.link.ending, declared, has_variance, targets)

    def gives_variance(self, batch: Any) -> bool:
        """Whether the output is a (mean, variance) pair. A layer's raw result is not a variance."""
        recorded = layers.record_results(self.model, self.forward, batch)
        if not is_pair(recorded.output) or (self.picks and self.every_position):
            return False
        second = recorded.output[1]
        return bool((second > 0).all()) and not recorded.returned_in(second)

    def variance(self, batch: Any, head_pass: HeadPass) -> Tensor:
        """The second of the (mean, variance) pair that the model returns, in the mean's shape."""
        output = self.forward(self.model, batch) if head_pass.picked else head_pass.output
        _, variance = moments_of(output, None)
        if variance.numel() != head_pass.features.shape[:-1].numel() * self.link.outputs:
            raise UserError(
                "The model does not give a variance for each output of head. Pass noise_variance."
            )
        return variance

    def marked(
        self, batch: Any, head_pass: HeadPass, mask: Mask | None, *, broadcast: bool = False
    ) -> Bool[Tensor, "*batch"]:
        """The positions of a pass that count: by `mask(batch)`, or else by the batch's entries.

        With `broadcast`, one prompt's mask serves for all.
        """
        shape = head_pass.features.shape[:-1]
        device = head_pass.features.device
        if mask is None:
            keep = supervised(self.model, batch, shape)
            picked = head_pass.picked
            if picked and len(shape) == len(picked.among):
                keep &= supervised(self.model, batch, picked.among).flatten()[picked.rows]
            return keep.to(device)
        given = torch.as_tensor(mask(batch)).to(device, torch.bool)
        keep = given
        virtual = virtual_tokens(self.model, batch, shape)
        if virtual and given.shape[-1:] == (shape[1] - virtual,):
            keep = nn.functional.pad(given, (virtual, 0))
        if keep.shape != shape and not (broadcast and keep.shape == shape[1:]):
            raise UserError(
                f"The mask has shape {tuple(given.shape)}, but the head predicts at {tuple(shape)} "
                "positions. Return one value for each of those."
            )
        return keep.expand(shape)

    def fit_to_mask(self, batch: Any, head_pass: HeadPass, mask: Mask | None) -> HeadPass:
        """The pass that `mask` is for. A mask for all the layer's positions overrules the model's
        own choice among them, in this pass and from then on."""
        if mask is None or head_pass.picked is None:
            return head_pass
        if torch.as_tensor(mask(batch)).shape == head_pass.picked.rows.shape:
            return head_pass
        self.every_position = True
        return self.run(batch)

    def _run(self, batch: Any, to_output: bool) -> HeadPass:
        route = self._route
        if route and route.picks and not self.every_position:
            if picked := self._picked_pass(batch, route):
                return picked
            route = None  # The model has changed its ways.
        if route and (route.picks or not to_output):
            return HeadPass(self._tap.features(batch, stop=self._is_called_once))

        trace = self._tap.trace(batch)
        self._is_called_once = trace.calls == 1
        self._sample = trace.sample()
        if not trace.result.isfinite().all():
            raise NonFiniteError(
                "The model's logits hold NaN or inf. Check that it has not diverged, that no input "
                "is NaN, and that no prompt is wholly masked."
            )
        if not (route and trace.follows(route)):
            route = self._route = self._find_route(batch, trace)
        if route.picks:
            picked = None if self.every_position else self._picked_pass(batch, route)
            return picked or HeadPass(trace.features)
        if route.index is None or route.link.ending != "logits":
            return HeadPass(trace.features, None, trace.output)
        shape = (*trace.features.shape[:-1], route.link.outputs)
        return HeadPass(trace.features, route.returned(trace.output).reshape(shape), trace.output)

    def _picked_pass(self, batch: Any, route: Route) -> HeadPass | None:
        trace, rows = self._tap.picked_rows(batch, route)
        self._sample = trace.sample()
        if rows is None:
            return None
        picked = PickedPositions(rows, trace.features.shape[:-1])
        return HeadPass(trace.features.flatten(0, -2)[rows], None, trace.output, picked)

    def _find_route(self, batch: Any, trace: Trace) -> Route:
        if route := next(self._tap.routes(batch, trace), None):
            return route
        if trace.calls > 1:
            fact = f"The model called head {trace.calls} times in one forward pass."
        else:
            fact = (
                f"The model's output is not that of head ({self.name}), nor made from it by a "
                "scale, a soft cap, a fixed bias, a softmax, a sigmoid or a choice of positions."
            )
        raise self._refusal(batch, fact)

    def _refusal(self, batch: Any, fact: str) -> UserError:
        """The error for a layer that is not the head, which names any layer that plainly is."""
        recorded = layers.record_results(self.model, self.forward, batch)
        others = [own for own in recorded.returned_in(recorded.output) if own is not self.layer]
        if not others:
            return UserError(
                f"{fact} Pass as head the nn.Linear that makes the prediction, or return its "
                "result from forward=lambda model, batch: ..."
            )
        if self.layer in recorded.results:
            source = layers.linear_layers(self.model)[others[-1]]
            fact = f"head ({self.name}) is an inner layer: the model's output comes from {source}."
        return UserError(f"{fact} {_advice(self.model, others[-_LAST_LAYERS:])}")


def find_head(
    model: nn.Module, batch: Any, forward: Forward | None = None, layer: Any = None
) -> Head:
    """The head at `layer`, or with None the one that the model returns, tried on a small batch."""
    if layer is None:
        return _search(model, batch, forward)
    try:
        head = Head(model, layer, forward)
    except UserError:
        found = _search(model, batch, forward)
        raise UserError(f"{_NO_LAYER} {_advice(model, [found.layer])}") from None
    head.run(batch)
    return head


def _search(model: nn.Module, batch: Any, forward: Forward | None) -> Head:
    recorded = layers.record_results(model, forward or call, batch)
    called = list(recorded.results)
    if not called:
        raise UserError("The model must make its prediction with an nn.Linear that it calls.")
    predictions = predictions_in(recorded.output)
    if not predictions:
        raise UserError(
            "No nn.Linear clearly gives the model's output, so the head was not found. "
            + _advice(model, called[-1:])
        )
    likeliest_last = called[-_LAST_LAYERS:] + recorded.returned_in(recorded.output)
    heads: dict[nn.Module, Head] = {}
    refusals = []
    for layer in dict.fromkeys(reversed(likeliest_last)):
        if len(heads) == len(predictions):
            break
        try:
            head = Head(model, layer, forward)
            head.run(batch)
            heads[layer] = head
        except UserError as error:
            refusals.append(error)
    if len(heads) > 1:
        raise UserError(
            "Several layers give the model's output, so the head was not found. "
            + _advice(model, [layer for layer in called if layer in heads])
        )
    if not heads:
        raise refusals[0]
    return next(iter(heads.values()))


def _advice(model: nn.Module, options: list[nn.Module]) -> str:
    """A sentence that says how to pass one of these layers as the head."""
    if not options:
        return "The model must make its prediction with an nn.Linear."
    names = layers.linear_layers(model)
    arguments = (f"head=model.get_submodule({names[layer]!r})" for layer in options)
    return f"Pass {' or '.join(arguments)}."


def _frozen(tensor: Tensor) -> nn.Parameter:
    wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
    return nn.Parameter(wide, requires_grad=False)
