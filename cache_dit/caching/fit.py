"""Choose each step's weights by least squares, so that the latent follows the uncached run's.

A *stretch* is a computed step and the skipped steps after it. Each of its answers is a weighted sum of the last few
computed values: a forecast of that step's value, plus an even share of what earlier answers are now known to have
missed. `calibrate` fits them to a recorded run; the dial fits them to `Prior`, which stands for any model.
"""

import functools

import numpy as np

from cache_dit.caching.samplers import Array, Sampler

WINDOW = 4  # computed values that an answer may read


class Ledger:
    """How far the answers given so far fall short of `truth`, the uncached run's values [steps, size]."""

    def __init__(self, sampler: Sampler, truth: Array) -> None:
        self.response, self.truth = sampler.response, truth
        self.missed = np.zeros_like(truth)
        self.since = 0  # what was missed before this step can no longer be repaid

    def drift(self, step: int, at: int) -> Array:
        """What the answers before `step` leave the latent before step `at` short of."""
        return self.response[at, self.since : step].astype(self.truth.dtype) @ self.missed[self.since : step]

    def wanted(self, step: int, end: int) -> Array:
        """Answers for a stretch that would bring the latent back onto the uncached trajectory by its end."""
        reach = float(self.response[end, step:end].sum())
        return self.truth[step:end] + (self.drift(step, end) / reach if abs(reach) > 1e-6 else 0)

    def give(self, step: int, answers: Array) -> None:
        self.missed[step : step + len(answers)] = self.truth[step : step + len(answers)] - answers


def solve(gram: Array, moments: Array) -> Array:
    """Weights [answers, values] from `values @ values.T` and `values @ wanted.T`."""
    return np.linalg.solve(gram + 1e-12 * (gram.trace() + 1e-12) * np.eye(len(gram)), moments).T


class Prior:
    """A cached run of a linear stand-in for the model. Its vectors' dot products are expectations over models."""

    def __init__(self, sampler: Sampler, precision: float) -> None:
        truth, self._stiffness = _stand_in(sampler, precision)
        self.ledger = Ledger(sampler, truth)
        self.values = truth[:0]

    def guess(self, step: int) -> Array:
        """Weights that forecast this step's value from the earlier ones."""
        return solve(self.values @ self.values.T, self.values @ self.ledger.truth[step])

    def compute(self, step: int, afresh: bool) -> None:
        """A computed step sees a latent that has drifted, so its value is off by the model's response to that."""
        if afresh:
            self.ledger.since, self.values = step, self.values[:0]
        self.ledger.missed[step] = 0  # until it is given weights, it is answered exactly
        stiffness = np.repeat(self._stiffness[step], self.values.shape[1] // self._stiffness.shape[1])
        value = self.ledger.truth[step] - stiffness * self.ledger.drift(step, step)
        self.values = np.vstack([self.values[1 - WINDOW :], value])

    def equations(self, step: int, end: int) -> tuple[Array, Array]:
        return self.values @ self.values.T, self.values @ self.ledger.wanted(step, end).T

    def give(self, step: int, weights: Array) -> None:
        self.ledger.give(step, weights @ self.values)


P = dict(
    e0=0.06,
    e1=0.054,
    ell=2.5,
    nu=0.0,
    al=-0.3,
    be=-0.3,
    net=0.014,
    lnet=0.9,
    nug=0.004,
    j=0.25,
    je=0.03,
    jsd=0.67,
    jl=0.4,
    rough=0.0,
    d0=3,
    eps=1.0,
    walk=0.1,
    sj=0.0,
)


@functools.lru_cache(maxsize=8)
def _stand_in(sampler: Sampler, precision: float) -> tuple[Array, Array]:
    s, gain = sampler.levels[:-1], abs(sampler.gain)
    t = np.log((s + P["e0"]) / (1 - s + P["e1"]))
    m, sm = (t[1:] + t[:-1]) / 2, (s[1:] + s[:-1]) / 2
    a = 0.35 * np.diff(t) * (2 * (sm + P["e0"])) ** P["al"] * (2 * (1 - sm + P["e1"])) ** P["be"]
    moves = np.exp(-((abs(m[:, None] - m) / P["ell"]) ** (1 + P["nu"]))) * a * a[:, None]
    if sampler.stochastic:
        moves = moves + np.diag(P["walk"] * abs(np.diff(t)))
    K = np.pad(moves.cumsum(0).cumsum(1), (1, 0)) + P["d0"] ** 2
    l = np.log((s + 0.01) / (1 - s + 0.003))
    d = abs(l[:, None] - l) / P["lnet"] * 1.7
    K += (
        gain
        * gain[:, None]
        * (P["net"] ** 2 * (1 + d) * np.exp(-d) + (P["nug"] ** 2 + (P["eps"] * precision) ** 2) * np.eye(len(s)))
    )
    K += P["rough"] ** 2 * np.exp(-abs(s[:, None] - s) / 0.05)
    L = np.linalg.cholesky(K + 1e-9 * np.eye(len(s)))
    J = P["j"] * s / (1 - s + P["je"]) + P["jl"] / (s + 0.1)
    if sampler.stochastic:
        J = P["sj"] + 0 * s
    return np.tile(L, 2) / np.sqrt(2), J[:, None] * (1 + P["jsd"] * np.array([-1, 1]))
