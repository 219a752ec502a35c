"""Whether new rows are drawn like the audit's, as every promise assumes.

Each test compares a sample of the new rows with the audit's test rows. A difference counts only if
it is both significant and large, or a million rows would always fail. Copies of a text count in a
share but add no evidence, and the new rows must differ from the audit's rows and from its texts.
"""

import base64
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import TypedDict

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg, sparse, stats

from iclscope.auditing.answers import Answers, Rows
from iclscope.auditing.features import presence_matrix, terms_of, unit_rows, words_of
from iclscope.files.tables import folded

FEWEST_ROWS = 10  # Different texts on each side, below which nothing is tested.

GUESSES = "guesses"
RISK = "risk"
LABEL_MASS = "label mass"
WORDING = "wording"
CLASS_MIX = "class mix"
ERRORS = "errors"
TESTS = (GUESSES, RISK, LABEL_MASS, WORDING, CLASS_MIX, ERRORS)

_SIGNIFICANCE = 0.003  # For each test, so that all together raise a false alarm under 2%.
_LARGE_SHIFT = 0.2  # Cohen's h between two shares: 50% to 60%, or 2% to 6%.
_LARGE_GAP = 0.15  # The Kolmogorov–Smirnov distance.
_LARGE_AUROC = 0.7
_ROUNDING = 0.02  # Nats by which a risk or a mass may move with the batch or the machine.

_MOST_STORED = 1000  # Rows of each kind that a predictor keeps.
_MOST_COMPARED = 2000  # New rows whose words are looked at.
_MOST_WORDS = 200  # That are read of one text.
_NUMBERED = re.compile(r"\b[A-Za-z_]*\d[\dA-Za-z_]*")
_BUCKETS = 2**16
_RIDGE = 0.3
_RECURRING = 5  # Copies, past which a text is traffic and no longer a row of the audit's own file.


class StoredProfile(TypedDict):
    """A `Profile` as JSON holds it."""

    guesses: list[int]
    risks: list[float]
    masses: list[float]
    sketches: list[str]
    checksums: list[int]


class ReferenceRecord(TypedDict):
    """What new rows are compared with. A *sketch* stands for a text, as the hashes of its words.

    Attributes:
        rows: The test rows, or if no row had a label, all the items.
        texts: The sample of their different texts, or null if no row has a copy.
        taught: Sketches of some other rows, which show what the texts of each label look like.
        taught_labels: Their labels.
        seen: A checksum of each text that was an example, chose the predictor or trained it.
    """

    rows: StoredProfile
    texts: StoredProfile | None
    taught: list[str]
    taught_labels: list[int]
    seen: str


class DriftTest(TypedDict):
    """One comparison. It has `moved` if the difference is both significant and large."""

    name: str
    p_value: float
    moved: bool
    finding: str


@dataclass(frozen=True)
class Profile:
    """What the tests look at in some rows, which are in a random order."""

    guesses: Int[np.ndarray, " rows"]
    risks: Float[np.ndarray, " rows"]
    masses: Float[np.ndarray, " rows"]
    sketches: list[str]
    checksums: list[int]

    @staticmethod
    def of(answers: Answers, texts: Sequence[str]) -> "Profile":
        """Return the profile of the first rows, if there are very many."""
        first = answers.subset(np.arange(min(len(answers), _MOST_COMPARED)))
        sketches = list(map(sketch, texts[:_MOST_COMPARED]))
        checksums = list(map(checksum, texts[:_MOST_COMPARED]))
        return Profile(first.guesses, first.risks.clip(max=1), first.masses, sketches, checksums)

    @staticmethod
    def from_record(record: StoredProfile) -> "Profile":
        return Profile(
            guesses=np.array(record["guesses"], int),
            risks=np.array(record["risks"], float),
            masses=np.array(record["masses"], float),
            sketches=record["sketches"],
            checksums=record["checksums"],
        )

    def record(self) -> StoredProfile:
        return {
            "guesses": self.guesses.tolist(),
            "risks": self.risks.tolist(),
            "masses": self.masses.tolist(),
            "sketches": self.sketches,
            "checksums": self.checksums,
        }

    @cached_property
    def texts(self) -> int:
        """The number of different texts, which is how much evidence the rows hold."""
        return len(set(self.checksums))

    def distinct_sketches(self, rows: int) -> list[str]:
        """Return the sketch of each different text among the first rows."""
        return list(dict(zip(self.checksums[:rows], self.sketches, strict=False)).values())


def build_reference(
    answers: Answers,
    texts: Sequence[str],
    samples: tuple[Rows, Rows],
    taught: Sequence[tuple[str, int]],
) -> ReferenceRecord:
    """Return what a predictor keeps of its audit's rows.

    Args:
        answers: The predictor's, to the items whose texts are `texts`.
        samples: The sample of rows and the sample of texts, each in a random order.
        taught: The text and label of each row that had a part in the predictor, in a random order.
    """

    def stored(rows: Rows) -> StoredProfile:
        kept = rows[:_MOST_STORED]
        return Profile.of(answers.subset(kept), [texts[row] for row in kept]).record()

    return {
        "rows": stored(samples[0]),
        "texts": None if np.array_equal(*samples) else stored(samples[1]),
        "taught": [sketch(text) for text, _ in taught[:_MOST_STORED]],
        "taught_labels": [label for _, label in taught[:_MOST_STORED]],
        "seen": _packed([checksum(text) for text, _ in taught], "<u4"),
    }


def is_whole(reference: ReferenceRecord, labels: int) -> bool:
    """Whether the parts of a stored reference fit together. Bad base64 raises a ValueError."""
    profiles = list(filter(None, (reference["rows"], reference["texts"])))
    _unpacked(reference["seen"], "<u4")
    for sketches in (reference["taught"], *(profile["sketches"] for profile in profiles)):
        _features(sketches)
    return (
        len(reference["taught"]) == len(reference["taught_labels"])
        and set(reference["taught_labels"]) <= set(range(labels))
        and all(set(profile["guesses"]) <= set(range(-1, labels)) for profile in profiles)
        and all(len(set(map(len, astuple(Profile.from_record(one))))) == 1 for one in profiles)
    )


def unseen_rows(reference: ReferenceRecord, texts: Sequence[str]) -> Rows:
    """Return the places of the new rows that can be compared with the test rows.

    No test row had a part in the predictor, so neither may these, for it is surer of a text that it
    was trained on. But such a text stays if it is too common for the test rows to have missed it.
    """
    seen = set(_unpacked(reference["seen"], "<u4"))
    checksums = list(map(checksum, texts))
    counts = Counter(checksums)
    common = max(_RECURRING, 3 * len(texts) / max(1, len(reference["rows"]["guesses"])))
    return np.flatnonzero([own not in seen or counts[own] > common for own in checksums])


def drift_tests(reference: ReferenceRecord, new: Profile, labels: Sequence[str]) -> list[DriftTest]:
    """Return each test of new rows against the audit's that needs no label, and can be made."""
    stored = filter(None, (reference["rows"], reference["texts"]))
    profiles = [one for one in map(Profile.from_record, stored) if one.texts >= FEWEST_ROWS]
    if not profiles or new.texts < FEWEST_ROWS:
        return []
    found = [test for old in profiles for test in compare(old, new, labels)]
    if len(set(reference["taught_labels"])) > 1:
        taught = _features(reference["taught"])
        weights = _ridge(taught, np.eye(len(labels))[reference["taught_labels"]])
        found += [_class_mix(old, new, weights, labels) for old in profiles]
    found.sort(key=lambda test: (not test["moved"], test["p_value"]))
    weakest = {test["name"]: test for test in found}
    return [weakest[name] for name in TESTS if name in weakest]


def compare(old: Profile, new: Profile, labels: Sequence[str]) -> list[DriftTest]:
    """Compare two samples in their guesses, their risk, the mass on the labels, and their words."""
    kinds = ["have no guess", *(f"are guessed to be “{label}”" for label in labels)]
    tests = [
        _shares(GUESSES, (old.guesses + 1, new.guesses + 1), (old.texts, new.texts), kinds),
        _values(RISK, (old.risks, new.risks), (old.texts, new.texts), "The risk"),
        _wording(old, new),
    ]
    if min(old.masses.min(), new.masses.min()) < 1:  # A rival has no mass to lose.
        about = "The probability of all the labels together"
        tests.append(_values(LABEL_MASS, (old.masses, new.masses), (old.texts, new.texts), about))
    return [test for test in tests if test]


def error_test(wrong: tuple[np.ndarray, np.ndarray], texts: tuple[int, int]) -> DriftTest:
    """Test whether the guesses are wrong more often on labelled new rows than on the audit's.

    Args:
        wrong: Marks the errors among the audit's test rows, and among the new rows.
        texts: The number of different texts in each.
    """
    old, new = (float(marks.mean()) for marks in wrong)
    p_value = float(_fisher_tails(np.array(old), np.array(new), texts)[1])
    finding = f"{new:.0%} of the labelled rows are guessed wrong, against {old:.0%} in the audit."
    return _test(ERRORS, p_value, bool(_cohens_h(old, new) >= _LARGE_SHIFT), finding)


def sketch(text: str) -> str:
    """Return the hashes of a text's words and pairs of words, in place of the text.

    All words with a digit are one, since every new file has new dates and serial numbers.
    """
    terms = terms_of(words_of(_NUMBERED.sub("0", text))[:_MOST_WORDS])
    return _packed({zlib.crc32(term.encode()) % _BUCKETS for term in terms}, "<u2")


def checksum(text: str) -> int:
    """Return a number that copies of a text share, whatever their letter case and spacing."""
    return zlib.crc32(folded(text).encode())


def _shares(
    name: str, kinds: tuple[np.ndarray, np.ndarray], texts: tuple[int, int], words: Sequence[str]
) -> DriftTest:
    """Fisher's test on the share of each kind of row, with Bonferroni's correction."""
    old, new = (np.bincount(own, minlength=len(words)) / len(own) for own in kinds)
    present = np.count_nonzero(old + new)
    comparisons = present if present > 2 else 1
    p_values = 2 * comparisons * np.minimum(*_fisher_tails(old, new, texts))
    is_large = abs(_cohens_h(old, new)) >= _LARGE_SHIFT
    worst = int(np.lexsort((-new, p_values, ~is_large))[0])
    finding = f"{new[worst]:.0%} of the rows {words[worst]}, against {old[worst]:.0%} in the audit."
    return _test(name, p_values[worst], is_large[worst], finding)


def _values(
    name: str, values: tuple[np.ndarray, np.ndarray], texts: tuple[int, int], about: str
) -> DriftTest:
    """The Kolmogorov–Smirnov test, in which values that differ only by rounding are equal."""
    old, new = map(np.sort, values)

    def lead(lower: np.ndarray, upper: np.ndarray) -> float:
        reached = np.searchsorted(upper, lower * math.exp(_ROUNDING), "right") / len(upper)
        return float((np.searchsorted(lower, lower, "right") / len(lower) - reached).max())

    rise = lead(old, new)
    fall = lead(new, old)
    gap = max(rise, fall, 0)
    p_value = 2 * math.exp(-2 * gap**2 * texts[0] * texts[1] / sum(texts))
    direction = "higher" if rise > fall else "lower"
    finding = (
        f"{about} is {direction if gap else 'the same'}, with a median of "
        f"{np.median(new):.3g} against {np.median(old):.3g} in the audit."
    )
    return _test(name, p_value, gap >= _LARGE_GAP, finding)


def _wording(old: Profile, new: Profile) -> DriftTest | None:
    """Train a classifier to tell half of the texts apart, and rank the other half by it.

    The sides have about as many rows, since a larger sample holds rarer texts. A sketch's own hash
    decides its half, so that none is in both.
    """
    sides = [old.distinct_sketches(4 * len(new.risks)), new.distinct_sketches(2 * len(old.risks))]
    sketches = [*sides[0], *sides[1]]
    is_new = np.arange(len(sketches)) >= len(sides[0])
    teaches = np.array([checksum(own) % 7 < 3 for own in sketches])
    if min(np.bincount(2 * teaches + is_new, minlength=4)) < 2:
        return None
    features = _features(sketches)
    scores = features[~teaches] @ _ridge(features[teaches], is_new[teaches, None].astype(float))
    new_scores = scores[is_new[~teaches], 0]
    old_scores = scores[~is_new[~teaches], 0]
    ranked = stats.mannwhitneyu(new_scores, old_scores, alternative="greater")
    auroc = ranked.statistic / (len(new_scores) * len(old_scores))
    finding = (
        f"Their words tell these texts from the audit's with an AUROC of {auroc:.2f}, where chance "
        "is 0.5."
    )
    return _test(WORDING, ranked.pvalue, auroc >= _LARGE_AUROC, finding)


def _class_mix(old: Profile, new: Profile, weights: np.ndarray, labels: Sequence[str]) -> DriftTest:
    """Compare the labels that the words suggest, which shows a class that the predictor misses."""
    old_kinds, new_kinds = ((_features(one.sketches) @ weights).argmax(-1) for one in (old, new))
    words = [f"are worded most like “{label}”" for label in labels]
    return _shares(CLASS_MIX, (old_kinds, new_kinds), (old.texts, new.texts), words)


def _test(name: str, p_value: float, is_large: bool, finding: str) -> DriftTest:
    moved = bool(is_large and p_value <= _SIGNIFICANCE)
    return {"name": name, "p_value": min(1.0, float(p_value)), "moved": moved, "finding": finding}


def _fisher_tails(
    old: np.ndarray, new: np.ndarray, sizes: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """The chance of so low a new share, and of so high a one, in samples of these sizes."""
    hits = np.round(new * sizes[1])
    law = (sum(sizes), hits + np.round(old * sizes[0]), sizes[1])
    return stats.hypergeom.cdf(hits, *law), stats.hypergeom.sf(hits - 1, *law)


def _cohens_h(old: np.ndarray | float, new: np.ndarray | float) -> np.ndarray:
    return 2 * (np.arcsin(np.sqrt(new)) - np.arcsin(np.sqrt(old)))


def _ridge(features: sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    """The weights of a ridge regression on the targets less their mean."""
    gram = (features @ features.T).toarray() + _RIDGE * np.eye(features.shape[0])
    return features.T @ linalg.solve(gram, targets - targets.mean(0), assume_a="pos")


def _features(sketches: Sequence[str]) -> sparse.csr_array:
    return unit_rows(presence_matrix((_unpacked(own, "<u2") for own in sketches), _BUCKETS))


def _packed(numbers: Iterable[int], dtype: str) -> str:
    return base64.b64encode(np.array(sorted(numbers), dtype).tobytes()).decode()


def _unpacked(text: str, dtype: str) -> list[int]:
    return np.frombuffer(base64.b64decode(text), dtype).tolist()
