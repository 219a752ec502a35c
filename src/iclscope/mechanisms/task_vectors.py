"""Task vectors (Hendel et al. 2023): whether a site's value at the query carries the task.

The value is taken from a *donor* prompt, and put at the query of a *recipient*. Each recipient gets
it from two donors in turn, so that whatever a patch merely destroys cancels. The difference between
its two predictions is then regressed on two others:

    task      that between the exact predictions of the two donors' tasks, for the recipient's query
    answer    that between the model's own answers to the two donors

So a site that holds only the donor's answer has coefficients of 0 and 1.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.intervals import Estimate
from iclscope.likelihoods import likelihood_of
from iclscope.mechanisms.decoding import Recording
from iclscope.mechanisms.estimates import Search, ends
from iclscope.mechanisms.network import Network
from iclscope.mechanisms.records import Recipient, TaskVectorRow
from iclscope.mechanisms.sample import Sample
from iclscope.models.sites import Edit
from iclscope.prompts import Layout, Tokens

# For each recipient: a prediction with its first donor, less that with its second.
Contrast = Float[Tensor, "recipients outputs"]


@dataclass(frozen=True)
class Recipients:
    """Prompts to patch. The donors of prompt i are the decoded prompts 2i and 2i + 1."""

    kind: Recipient
    tokens: Tokens
    exact_contrast: Contrast


def recipients_of(sample: Sample) -> list[Recipients]:
    """Make the prompts with no examples, and those of another task.

    Raises:
        OpaquePromptsError: If the task cannot move a query from one prompt to another.
    """
    task = sample.task
    prompts: dict[Recipient, Tokens] = {}
    if task.answers_every_example:
        inputs, answers = task.examples(sample.edited.tokens[: sample.counts.patched])
        prompts["no examples"] = task.write(*task.shortened(inputs, answers, task.fewest))
    if sample.counts.swapped:
        prompts["another task"] = sample.edited.tokens[: sample.counts.swapped]
    found = []
    for kind, tokens in prompts.items():
        donors = sample.decoded.tokens[: 2 * len(tokens)]
        exact = task.crossed_prediction(donors, tokens.repeat_interleave(2, 0))
        found.append(Recipients(kind, tokens, _contrast(exact, task.layout)))
    return found


def has_queries(sample: Sample) -> bool:
    """Say whether the exact prediction depends on the query. In an urn it does not."""
    tokens = sample.decoded.tokens[:16]
    own = sample.task.crossed_prediction(tokens, tokens)
    crossed = sample.task.crossed_prediction(tokens, tokens.roll(1, 0))
    return not torch.allclose(own, crossed)


def patch_each(
    network: Network,
    recording: Recording,
    recipients: Recipients,
    layout: Layout,
    step: int | None,
    search: Search,
) -> list[TaskVectorRow]:
    """Move each site's value from the donors' queries to the recipients'."""
    tokens = recipients.tokens.repeat_interleave(2, 0)
    answer_contrast = _contrast(recording.outputs[: len(tokens), -1], layout)
    at_query = recording.features["query"]
    search = search.times(len(at_query))
    found: list[TaskVectorRow] = []
    for site, values in at_query.items():
        vectors = values[: len(tokens), 0]
        outputs = [
            network.predict(tokens[rows], {site: _ending_with(vectors[rows])})[:, -1]
            for rows in network.passes(tokens)
        ]
        moved = _contrast(torch.cat(outputs), layout)
        task, answer = _regress(moved, recipients.exact_contrast, answer_contrast, search)
        row: TaskVectorRow = {
            "step": step,
            "site": site,
            "into": recipients.kind,
            "toward_task": task.value,
            "interval": ends(task),
            "toward_answer": answer,
        }
        found.append(row)
    return found


def _regress(
    moved: Contrast, task: Contrast, answer: Contrast, search: Search
) -> tuple[Estimate, float]:
    """Fit both coefficients by least squares. The first has a jackknife interval."""
    design = torch.stack([task, answer], -1)
    grams = design.mT @ design
    moments = (design.mT @ moved[..., None])[..., 0]
    coefficients = torch.linalg.pinv(grams.sum(0)) @ moments.sum(0)
    left_out = torch.linalg.pinv(grams.sum(0) - grams) @ (moments.sum(0) - moments)[..., None]
    # The jackknife's pseudo-values, moved so that their mean is the fit on every recipient.
    deviations = (len(moved) - 1) * (left_out[:, 0, 0].mean() - left_out[:, 0, 0])
    return search.mean(coefficients[0] + deviations), coefficients[1].item()


def _contrast(outputs: Float[Tensor, "donors outputs"], layout: Layout) -> Contrast:
    """Subtract each second prediction from the one before, as probabilities or as means."""
    likelihood = likelihood_of(layout)
    predictions = likelihood.mean(likelihood.point(likelihood.draw(outputs))).double()
    return predictions[0::2] - predictions[1::2]


def _ending_with(vectors: Float[Tensor, "batch width"]) -> Edit:
    return lambda value: torch.cat([value[:, :-1], vectors[:, None].to(value)], 1)
