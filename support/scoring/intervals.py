"""How sure is a score, and do two runs differ? The paper gives neither answer (Apriel Voice, Limitations).

A row's marks are counts that add up over rows, such as [wrong words, words]. The last count is the row's size.
A score is a function of the sums. So to see how it would vary on other data like this, draw the rows again with
replacement, and add up again (the bootstrap; Efron, 1979).

Shapes: R runs on the same rows, such as seeds; N rows; K counts; B draws.
"""

import numpy as np
from sacrebleu import BLEU

DRAWS = 2000
ERROR_RATES = ("wer", "wer_normalised", "cer")
MEASUREMENTS = ("kl", "latency_s", "responsiveness")  # amounts, which a failed row cannot get "wrong"
LOWER_IS_BETTER = (*ERROR_RATES, "kl", "latency_s")
FAST_S, SLOW_S = 0.25, 4.0  # the waits that get full and no responsiveness (8.4)


def score(name: str, sums: np.ndarray) -> float:
    """(K,) -> the score."""
    if name == "bleu":
        *grams, written, wanted = map(round, sums)
        return min(BLEU.compute_bleu(grams[:4], grams[4:], written, wanted, smooth_method="exp").score / 100, 1.0)
    mean = float(sums[0] / (sums[-1] or 1))
    return float(np.interp(mean, [FAST_S, SLOW_S], [1, 0])) if name == "responsiveness" else mean


def tables(records: list[dict]) -> dict[str, np.ndarray]:
    """(N, K) for each score. A failed row is wrong throughout; if its size is unknown, it has the mean size."""
    found = {}
    for name in dict.fromkeys(name for record in records for name in record["marks"]):
        mean = np.mean([record["marks"][name] for record in records if name in record["marks"]], axis=0)
        unknown = 0 * mean if name in MEASUREMENTS else mean
        table = found[name] = np.array([record["marks"].get(name, unknown) for record in records], float)
        failed = [i for i, record in enumerate(records) if record["error"] and name not in MEASUREMENTS]
        table[failed, :-1] = table[failed, -1:] if name in ERROR_RATES else 0
    return found


def resample(name: str, runs: np.ndarray) -> np.ndarray:
    """(R, N, K) -> (1 + B,): the score, then that of each draw of both runs and rows.

    The draws depend only on the shape. So two results are paired: their difference is the difference's bootstrap.
    """
    rng, (R, N, _) = np.random.default_rng(0), runs.shape
    draws = (runs[rng.integers(R, size=R)].sum(0)[rng.integers(N, size=N)].sum(0) for _ in range(DRAWS))
    return np.array([score(name, sums) for sums in (runs.sum((0, 1)), *draws)])


def estimate(scores: np.ndarray) -> dict:
    """(1 + B,) -> the value and its 95% interval."""
    return {"value": float(scores[0]), "interval": np.quantile(scores[1:], [0.025, 0.975]).tolist()}


def report(records: list[dict]) -> dict:
    """The scores as plain numbers, with their intervals under a key of their own."""
    figures = {name: estimate(resample(name, table[None])) for name, table in tables(records).items()}
    scores = {name: figure["value"] for name, figure in figures.items()}
    return scores | {"intervals": {name: f["interval"] for name, f in figures.items()}, "examples": len(records)}


def compare(name: str, ours: np.ndarray, theirs: np.ndarray) -> dict:
    """Two (N, K) tables -> ours minus theirs, and how often chance gives as large a gap.

    If the runs were equally good, it would not matter which of them gave which answer to a row. So swap the answers
    of a random half of the rows, and look at the gap again (a paired permutation test, two-sided).
    """
    rng, a, b, change = np.random.default_rng(0), ours.sum(0), theirs.sum(0), theirs - ours
    swaps = (change[rng.random(len(change)) < 0.5].sum(0) for _ in range(DRAWS))
    gap, *by_chance = (abs(score(name, a + swap) - score(name, b - swap)) for swap in (0, *swaps))
    p = (1 + sum(other >= gap - 1e-12 for other in by_chance)) / (1 + DRAWS)
    return estimate(resample(name, ours[None]) - resample(name, theirs[None])) | {"p": p}
