"""`explain`: from a run or a language model to its measurements, its verdicts and its page."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.hardware import choose_hardware
from iclscope.llm.local import LocalModel
from iclscope.llm.spec import ModelSpec, open_model
from iclscope.llm.wording import TEMPLATES, Wording
from iclscope.mechanisms import claims, page
from iclscope.mechanisms.heads import excess
from iclscope.mechanisms.language import language_network, untrained_network
from iclscope.mechanisms.measuring import Measurer, ModelSeries
from iclscope.mechanisms.network import Network
from iclscope.mechanisms.records import ExplainSummary, HeadRow, StepMeasurements
from iclscope.mechanisms.sample import LANGUAGE_MODEL_COUNTS, PromptCounts, Sample, check_prompts
from iclscope.outputs import check_folder, claim_folder
from iclscope.progress import ProgressDisplay, duration
from iclscope.runs.results import Results
from iclscope.tasks import FAMILIES, task_for_learner
from iclscope.tasks.dirichlet import UrnTask
from iclscope.threads import sharing_cores
from iclscope.training.run import Run, load_run
from iclscope.user_code import Code
from iclscope.version import __version__

FAMILY_KEYS = ("classes", "length", "alpha", "tasks")  # Those of an urn, and of a chain.
_DRAWS = 32  # In a language model's prompts, unless `length` is given.


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. Printed, it gives the finding and the evidence for each claim.

    Attributes:
        summary: What `iclscope explain --json` prints: the `finding`, the `claims`, and the tables
            `heads`, `decoding`, `ablations` and `task_vectors`, with a row for each kept step.

    Example:
        >>> explanation = iclscope.explain("runs/grok", step=0, prompts=24)
        >>> print(explanation)
        No circuit was found, ...
    """

    summary: ExplainSummary

    def __str__(self) -> str:
        lines = [self.summary["finding"]]
        for claim in self.summary["claims"]:
            lines.append(f"{claim['name']}: {claim['verdict']}. {claim['evidence']}")
        for part in self.summary["left_out"]:
            lines.append(f"{part['name']}: left out. {part['reason']}")
        return "\n".join(lines)


@sharing_cores()
def explain(
    subject: Run | str | os.PathLike[str],
    *,
    model: Any = None,
    task: Code | None = None,
    step: int | None = None,
    split: str | None = None,
    prompts: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    template: str | None = None,
    names: Sequence[str] | None = None,
    separator: str = " ",
    tokenizer: Any = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    progress: bool = False,
    **keys: Any,
) -> Explanation:
    """Score a model's heads, decode the exact posterior from it, and ablate it, at each kept step.

    The arguments are the flags of `iclscope explain`, which `docs/explain.md` describes.

    Args:
        subject: A run or its folder. For a language model, the family "urn" or "markov", whose
            `task.*` keys follow as keywords.
        model: A language model, by its name or loaded. For a run of your own backbone, its class.
        task: For a run of your own task, its class.
        step: The one kept step to measure. By default all are, and the verdicts are on the last.
        split: The split that the prompts come from. By default, the held-out one.
        prompts: The number of prompts to decode. The other measurements scale with it.
        out: A folder for the page, from which the same call resumes. With None, nothing is written.
        tokenizer: Needed with a loaded language model.
        progress: Whether to report progress on standard error.

    Returns:
        An `Explanation`, whose `summary` has the finding, the verdicts and every measurement.

    Raises:
        ValueError: For a mistake in the arguments, or a run that keeps no weights.

    Example:
        >>> summary = iclscope.explain("runs/grok", step=12, prompts=24).summary
        >>> sorted({row["pattern"] for row in summary["heads"]})
        ['evidence', 'previous']
        >>> summary["ablations"][0]["site"]
        'embedding'
    """
    folder = None if out is None else Path(out).expanduser()
    if folder:
        check_folder(folder, page.FOLDER)
    _check_kinds(subject, step)
    check_prompts(prompts)
    with ExitStack() as held:
        results = None
        if is_family(subject, model):
            if step is not None or task is not None:
                raise UserError("A step and a task's class are for a run. Leave them out.")
            _check_family(str(subject), model)
            urn = task_for_learner(str(subject), {"length": _DRAWS, **keys}, seed)
            assert isinstance(urn, UrnTask)
            wording = _wording(urn, template, names, separator)
            counts = LANGUAGE_MODEL_COUNTS.scaled_to(prompts)
            sample = Sample(urn, split or urn.description.held_out, counts, seed)
            spec = ModelSpec(
                model, tokenizer, device=device, dtype=dtype, trust_remote_code=trust_remote_code
            )
            series = held.enter_context(_language_series(spec, wording, sample, seed))
        else:
            if keys:
                raise UserError(f"A run has a task of its own, so leave task.{min(keys)} out.")
            if template or names or tokenizer:
                raise UserError("A template and names are for a language model. Leave them out.")
            run = _opened(subject, model, task)
            results = run.folder.read()
            counts = PromptCounts.for_run(run.task.layout.length).scaled_to(prompts)
            sample = Sample(run.task, split or run.task.description.held_out, counts, seed)
            series = run_series(run, sample, step, device)
        return _explain(Measurer(series, sample), results, folder, progress)


def is_family(subject: object, model: object) -> bool:
    """Say whether the subject names a task family. A run's folder may have the same name."""
    if not isinstance(subject, str) or subject.lower() not in FAMILIES:
        return False
    names_a_language_model = model is not None and not isinstance(model, type)
    if isinstance(model, str) and ":" in Path(model).name:
        names_a_language_model = False
    return names_a_language_model or not Path(subject).is_dir()


def run_series(run: Run, sample: Sample, step: int | None, device: str) -> ModelSeries:
    """Return a run's model at each of its kept steps, or at one of them."""
    place = choose_hardware(device, "float32").device
    trial = sample.attended[:2]
    return ModelSeries(
        name=run.path.resolve().name,
        source=run.path,
        # With no kept step, asking for the model at the last one says what became of them.
        steps=[step] if step is not None else run.steps or [None],
        at=lambda step: Network(run.model(step).to(place), trial),
        untrained=lambda: nullcontext(Network(run.untrained_model().to(place), trial)),
    )


def _explain(
    measurer: Measurer, results: Results | None, folder: Path | None, progress: bool
) -> Explanation:
    claim = claim_folder(folder, page.FOLDER) if folder else None
    with Cache(folder and folder / page.CACHE, claim) as cache, ProgressDisplay() as display:

        def show(done: int, total: int, left: float) -> None:
            if done < total:
                text = f"Explained {done:,} of {total:,} steps. Time left: about {duration(left)}."
                display.update(done, total, text)

        if folder:
            _keep_to_one_model(folder, cache, measurer.series)
        records = measurer.measure_all(cache, show if progress else None)
        summary = _summarise(measurer, records, results)
        if folder:
            page.write(summary, records[-1], measurer, results, folder)
            summary["dir"] = str(folder)
            summary["report"] = str(folder / page.PAGE)
    return Explanation(summary)


def _keep_to_one_model(folder: Path, cache: Cache, series: ModelSeries) -> None:
    """Refuse a folder that explains another model. A run is known by its path from the folder."""
    source = series.source
    if isinstance(source, Path):
        same_drive = source.resolve().anchor == folder.resolve().anchor
        start = folder.resolve() if same_drive else source.resolve().anchor
        source = os.path.relpath(source.resolve(), start)
    if cache.get("source") not in (None, source):
        raise UserError(
            f"{folder} explains another run, model or task. Choose another output folder, or "
            "delete that one."
        )
    cache.put([("source", source)])


def _summarise(
    measurer: Measurer, records: list[StepMeasurements], results: Results | None
) -> ExplainSummary:
    sample = measurer.sample
    last = records[-1]
    phrases = claims.Phrases(sample.task.phrases)
    heads = [row for record in records for row in record["heads"]]
    formed = _step_formed(heads, last)
    eu_peak = results.summary["events"]["eu_peak"] if results else None
    return {
        "model": measurer.series.name,
        "task": sample.task.description.summary,
        "split": sample.split,
        "prompts": sample.counts.decoded,
        "seed": sample.seed,
        "version": __version__,
        "steps": [step for step in measurer.series.steps if step is not None],
        "finding": claims.finding(last, phrases, formed, eu_peak),
        "claims": claims.judge_all(last, phrases),
        "left_out": measurer.left_out,
        "formed": formed,
        "eu_peak": eu_peak,
        "loss": last["loss"],
        "gain": last["gain"],
        "circuits": last["circuits"],
        "heads": heads,
        "decoding": [row for record in records for row in record["decoding"]],
        "ablations": [row for record in records for row in record["ablations"]],
        "task_vectors": [row for record in records for row in record["task_vectors"]],
    }


def _step_formed(heads: list[HeadRow], last: StepMeasurements) -> float | None:
    """Date the leading circuit, if the kept steps show it rising from nothing."""
    circuit = claims.leading_circuit(last)
    if circuit is None:
        return None
    best = claims.best_scores(heads, circuit["pattern"])
    steps = [step for step in best if step is not None]
    if len(steps) < 3 or claims.head_verdict(best[steps[0]]) == "holds":
        return None
    return claims.step_of_rise(steps, [excess(best[step]) for step in steps])


def _check_kinds(subject: object, step: object) -> None:
    if not isinstance(subject, str | os.PathLike):
        raise UserError(
            f"A {type(subject).__name__} does not know its task. Pass the run or its folder, or "
            'for a language model write explain("urn", model=...).'
        )
    if step is not None and not isinstance(step, int):
        raise UserError(f"step={step!r} is no step. Pass one of run.steps, or None for all.")


def _opened(subject: Run | str | os.PathLike[str], model: Any, task: Code | None) -> Run:
    if not isinstance(subject, Run):
        return load_run(subject, model=model, task=task)
    if model is None and task is None:
        return subject
    return load_run(subject.path, model=model or subject.model_code, task=task or subject.task_code)


def _check_family(family: str, model: object) -> None:
    if family.lower() not in TEMPLATES:
        raise UserError(
            f"{family} is not a run's folder, and a language model is explained on draws. Give a "
            "run's folder, or the family urn or markov."
        )
    if model is None:
        raise UserError(
            f"{family} is a task family, and no run's folder. Name a language model as the model, "
            f"or give a folder such as runs/{family}."
        )


def _wording(
    task: UrnTask, template: str | None, names: Sequence[str] | None, separator: str
) -> Wording:
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",")]
    usual = TEMPLATES[task.config.family]
    return Wording.of(template or usual, names, separator, task.layout.classes)


@contextmanager
def _language_series(
    spec: ModelSpec, wording: Wording, sample: Sample, seed: int
) -> Iterator[ModelSeries]:
    trial = sample.attended[:2]
    with open_model(spec, chat=False) as model:
        assert isinstance(model, LocalModel)
        untrained = partial(untrained_network, model, wording, trial, seed)
        with language_network(model, wording, trial) as network:
            source = f"{model.name} on {sample.task.description.summary}"
            yield ModelSeries(model.name, source, [None], lambda _: network, untrained)
