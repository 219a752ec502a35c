"""Which Bayes estimator a model with real-valued answers has become, in plain words."""

from typing import Any

from iclscope.runs.folder import Run

NEAR = 0.25  # A position within this of 0 or 1 is at that predictor's end of the line.
IRREDUCIBLE = (
    "The phase rules expect AU to fall near zero. Here some of it is irreducible, so do not rely "
    "on the phase."
)


def headline(run: Run) -> str:
    """The position counts once training has halved the distance to some estimator."""
    names, final, _ = _on_new_tasks(run)
    seen = run.rows_of(run.setup["task"]["seen"])
    if all(seen[-1][f"distance_{name}"] > seen[0][f"distance_{name}"] / 2 for name in names):
        return "The model is not yet near a Bayes estimator"
    position = final.get("memorisation")
    if position is None or position < NEAR:
        return f"The model generalises, like {names['generalising']}"
    # Such a model was never trained on new tasks, so there it need only lean the same way.
    if position > 0.5 and (seen[-1]["memorisation"] or 0) > 1 - NEAR:
        return f"The model has memorised its tasks, like {names['memorising']}"
    return f"The model is between {names['memorising']} and {names['generalising']}"


def evidence(run: Run) -> str:
    names, final, exact = _on_new_tasks(run)
    losses = " and ".join(f"{exact[name]['loss']:.3f} for {names[name]}" for name in names)
    gaps = " and ".join(f"{final[f'distance_{name}']:.2g} from {names[name]}" for name in names)
    words = (
        f"On new tasks its loss is {final['loss']:.3f}, against {losses}. Its distance Δ is {gaps}."
    )
    if final.get("memorisation") is None:
        return words
    apart = exact["memorising"]["distance_generalising"]
    seen = run.summary["final"][run.setup["task"]["seen"]]["memorisation"]
    also = "" if seen is None else f", and on seen tasks at {seen:.2f}"
    return (
        f"{words} Those two are {apart:.2g} apart. On the line from {names['generalising']} (0) "
        f"to {names['memorising']} (1), the model stands at {final['memorisation']:.2f}{also}."
    )


def caveats(run: Run) -> list[str]:
    return [IRREDUCIBLE]


def _on_new_tasks(run: Run) -> tuple[dict[str, str], dict[str, Any], dict[str, Any]]:
    """The estimators' names, the model's last row, and the estimators' metrics."""
    task = run.setup["task"]
    split = task["held_out"]
    return task["references"], run.summary["final"][split], run.setup["references"][split]
