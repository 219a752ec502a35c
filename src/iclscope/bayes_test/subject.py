"""A learner on a task, with what it costs to ask and how much of it is asked."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from iclscope.bayes_test.language import (
    LanguageLearner,
    Wording,
    language_learner,
    takes_one_token_a_draw,
)
from iclscope.errors import UserError
from iclscope.evaluation import rollouts
from iclscope.identity import fingerprint
from iclscope.llm.interface import LanguageModel
from iclscope.llm.local import LocalModel
from iclscope.posteriors.base import Posterior
from iclscope.prompts import Tokens
from iclscope.tasks.base import Task
from iclscope.training.trainer import Trainer
from iclscope.user_code import source_of

# A model with no cache reads a whole prompt for each token that it draws. Its rollouts get this
# many tokens × weights, which is about half a minute of one CPU core.
_REREADING_BUDGET = 4e11
_TOKEN_OVERHEAD = 30_000  # What a token costs beyond its weights, in weights.
_RANGES = {"prompts": (8, 10_000), "rollouts": (2, 4096), "horizon": (1, 4096)}
_LEAST = {"rolled": 16, "rollouts": 16, "horizon": 1}


@dataclass(frozen=True)
class SampleSizes:
    """`prompts` are behind the verdicts, which read at most `longest` examples of each.

    The first `rolled` of them get `rollouts` each, of `horizon` more examples.
    """

    prompts: int = 256
    rolled: int = 96
    rollouts: int = 64
    horizon: int = 32
    longest: int = 256

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            size = getattr(self, name)
            if not low <= size <= high and (name, size) != ("rollouts", 0):
                usable = f"{low:,} to {high:,}" + (", or 0 for none" if name == "rollouts" else "")
                raise UserError(f"{size} is out of range for {name}. Use {usable}.")


# By what a prediction costs.
REFITTED = SampleSizes(prompts=64, rolled=16, rollouts=16, horizon=8)
LOCAL = SampleSizes(prompts=48, rolled=12, rollouts=8, horizon=12)
REQUESTED = SampleSizes(prompts=32, rolled=4, rollouts=4, horizon=4, longest=32)


@dataclass(frozen=True)
class Subject:
    """A learner on a task.

    `window` is the most tokens that it reads, and `fewest` the examples that it needs. With a
    `fingerprint`, which must change if the learner does, finished stages are kept and reused.
    """

    learner: Any
    task: Task
    name: str
    sizes: SampleSizes = SampleSizes()
    window: int | None = None
    fewest: int = 0
    posterior: Posterior | None = None
    fingerprint: str | None = None

    @staticmethod
    def of_run(trainer: Trainer, name: str) -> "Subject":
        config, task = trainer.config, trainer.task
        sources = filter(None, map(source_of, (config.task, config.model)))
        code = [source.digests for source in sources]
        return Subject(
            trainer.model,
            task,
            name,
            window=task.layout.length,
            posterior=trainer.fit(),
            fingerprint=fingerprint(trainer.model, repr(config), code, task.description.files),
        )

    @staticmethod
    def of_language_model(model: LanguageModel, wording: Wording, task: Task) -> "Subject":
        """A server's stages are not kept. Its replies are, and are checked against it."""
        learner = language_learner(model, wording)
        sizes = LOCAL if takes_one_token_a_draw(model, wording) else REQUESTED
        if not isinstance(model, LocalModel):
            return Subject(learner, task, model.name, sizes)
        classes = range(task.layout.classes)
        none = model.size(wording.request([], model.chat))
        each = max(model.size(wording.request([c] * 8, model.chat)) - none for c in classes) / 8
        window = 1 + int((model.scorer.window - none) / each)
        if window < task.layout.length:
            raise UserError(
                f"task.length={task.layout.length} draws pass the window of {model.name}, which "
                f"holds {window:,}. Lower task.length."
            )
        causes = fingerprint(model.fingerprint, wording, model.chat)
        return Subject(learner, task, model.name, sizes, window, fingerprint=causes)

    @property
    def again(self) -> Any:
        """The learner for a second asking, or None if it always answers alike."""
        if not isinstance(self.learner, LanguageLearner):
            return self.learner
        if isinstance(self.learner.model, LocalModel):
            return None
        return LanguageLearner(self.learner.model, self.learner.wording, repeat=True)

    def horizon(self, tokens: Tokens, wanted: int) -> int:
        """As much of it as fits after these prompts."""
        return wanted if self.window is None else min(wanted, self.task.room(tokens, self.window))

    def affordable(self, sizes: SampleSizes, fixed: set[str]) -> SampleSizes:
        """For a model with no cache, halve the rollouts' sizes in turn until they fit the budget.

        The sizes named in `fixed` were asked for, and stay.
        """
        if not isinstance(self.learner, nn.Module) or rollouts.reads_on(self.learner):
            return sizes
        while self._rereading(sizes) > _REREADING_BUDGET:
            free = {n: getattr(sizes, n) for n in _LEAST if n not in fixed}
            free = {n: size for n, size in free.items() if size > _LEAST[n]}
            if not free:
                break
            # The horizon's cost is its square, so it counts as larger than it is.
            name = max(free, key=lambda n: free[n] * (4 if n == "horizon" else 1))
            sizes = replace(sizes, **{name: max(_LEAST[name], free[name] // 2)})
        return sizes

    def most_requests(self, sizes: SampleSizes) -> int:
        """An upper bound for a language model, since equal prompts are sent once."""
        layout = self.task.layout
        at_each_size = sizes.prompts * (layout.length.bit_length() + 1) * (4 + layout.classes)
        by_position = 8 * sizes.rolled
        rolled = sizes.rollouts * sizes.horizon * (len(rollouts.SIZES) * sizes.rolled + 16)
        whole = (4 * sizes.prompts + max(32, sizes.prompts)) * max(
            33, min(layout.length, sizes.longest)
        )
        return len(self.learner.shifts) * (at_each_size + by_position + rolled) + whole

    def _rereading(self, sizes: SampleSizes) -> float:
        task, tokens_read = self.task, 0
        for n in rollouts.sizes_for(task, self.fewest):
            tokens = rollouts.contexts(task, task.description.held_out, 2, n, 0)
            if (horizon := self.horizon(tokens, sizes.horizon)) > 0:
                tokens_read += rollouts.tokens_reread(task, tokens, horizon)
        weights = sum(weight.numel() for weight in self.learner.parameters())
        count = min(sizes.rolled, sizes.prompts) * sizes.rollouts
        return count * tokens_read * (weights + _TOKEN_OVERHEAD)
