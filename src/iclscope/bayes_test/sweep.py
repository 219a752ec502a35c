"""The verdicts on a sweep's runs, gathered into a table over seeds."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from iclscope.bayes_test.records import (
    Judgement,
    OverSeeds,
    RunVerdicts,
    SettingVerdicts,
    SweepSummary,
)
from iclscope.bayes_test.tolerance import as_number, rounded
from iclscope.intervals import Estimate, StoredEstimate, Verdict, estimate_mean
from iclscope.settings import Setting, spelled

TITLES = ("Settings", "Seeds", "bayesian", "suited", "Near Bayes", "Distance (nats)", "Gap (nats)")


def summarise(name: str, runs: list[RunVerdicts], unfinished: int) -> SweepSummary:
    """Sum up the finished `runs` of the sweep `name`."""
    by_settings: dict[str, list[RunVerdicts]] = defaultdict(list)
    for run in runs:
        by_settings[repr(_but_seed(run["settings"]))].append(run)
    table = [_over_runs(alike) for alike in by_settings.values()]
    exact = sum(row["bayesian"].get("holds", 0) for row in table)
    near = sum(sum(row["near"].values()) for row in table)
    suited = sum(row["suited"].get("holds", 0) for row in table)
    headline = (
        f"Of the {len(runs):,} runs in {name}, Bayes' rule holds for {exact:,}, and "
        f"{near:,} come near a known Bayesian. The prior suits the prompts in {suited:,}."
    )
    left_out = f"Runs that are not finished were left out: {unfinished:,}."
    return {
        "learner": name,
        "headline": headline,
        "finding": headline,
        "bayesian": _shared([run["bayesian"]["verdict"] for run in runs]),
        "suited": _shared([run["suited"]["verdict"] for run in runs]),
        "table": table,
        "runs": runs,
        "notes": [left_out] if unfinished else [],
    }


def in_words(row: SettingVerdicts) -> list[str]:
    """Return the cells of a row of the table, under `TITLES`."""
    settings = " ".join(f"{key}={spelled(value)}" for key, value in row["settings"].items())
    return [
        settings or "all",
        str(row["seeds"]),
        _counted(row["bayesian"]),
        _counted(row["suited"]),
        _counted(row["near"]),
        _with_interval(row["distance"]),
        _with_interval(row["gap"]),
    ]


def _but_seed(settings: Mapping[str, Setting]) -> dict[str, Setting]:
    return {key: value for key, value in settings.items() if key != "seed"}


def _over_runs(runs: Sequence[RunVerdicts]) -> SettingVerdicts:
    judgements = [run["bayesian"] for run in runs]
    nearest = [judgement["nearest"] for judgement in judgements]
    return {
        "settings": _but_seed(runs[0]["settings"]),
        "seeds": len(runs),
        "bayesian": dict(Counter(judgement["verdict"] for judgement in judgements)),
        "suited": dict(Counter(run["suited"]["verdict"] for run in runs)),
        "near": dict(Counter(one["name"] for one in nearest if one and one["near"])),
        "gap": _over_seeds([judgement["gap"] for judgement in judgements]),
        "distance": _over_seeds([one["distance"] if one else None for one in nearest]),
    }


def _over_seeds(estimates: Sequence[StoredEstimate | None]) -> OverSeeds | None:
    """Return the mean of a quantity that cannot be negative, or None if some seed lacks it."""
    values = [Estimate.of(estimate).value for estimate in estimates if estimate]
    if len(values) < len(estimates):
        return None
    mean = estimate_mean(values)
    interval = [max(0.0, mean.low), max(0.0, mean.high)] if len(values) > 1 else None
    return {"mean": sum(values) / len(values), "interval": interval}


def _shared(verdicts: Sequence[Verdict]) -> Judgement:
    counts = Counter(verdicts)
    verdict = verdicts[0] if len(counts) == 1 else "inconclusive"
    return {"verdict": verdict, "evidence": f"By run: {_counted(counts)}."}


def _counted(counts: Mapping[str, int] | Mapping[Verdict, int]) -> str:
    return ", ".join(f"{name} on {count}" for name, count in counts.items()) or "–"


def _with_interval(found: OverSeeds | None) -> str:
    if found is None:
        return "–"
    if found["interval"] is None:
        return rounded(found["mean"])
    return as_number(Estimate(found["mean"], *found["interval"]).record())
