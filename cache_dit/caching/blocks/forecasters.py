"""TaylorSeer, FoCa and DMD: each forecasts one tensor from its values at the computed steps."""

import math

import torch

from cache_dit.caching.forecast import weighted_sum
from cache_dit.caching.storage import TensorStore


def _combine(*terms: tuple[float, torch.Tensor]) -> torch.Tensor:
    weights, tensors = zip(*terms, strict=True)
    return weighted_sum(weights, tensors).to(tensors[0].dtype)


class _StoredForecaster:
    def __init__(self, store: TensorStore) -> None:
        self.store = store
        self.steps: list[int] = []  # the computed ones

    def slopes_are_due(self) -> bool:
        """Whether enough steps have passed to use differences; those between the first steps are unreliable."""
        return self.steps[-1] - self.steps[0] >= 3


class TaylorSeer(_StoredForecaster):
    """TaylorSeer (Liu et al. 2025, arXiv:2503.06923): a Taylor series of finite differences, stored by order."""

    def __init__(self, store: TensorStore, n_derivatives: int = 1) -> None:
        super().__init__(store)
        self.order = n_derivatives

    def record(self, step: int, tensor: torch.Tensor) -> None:
        self.steps.append(step)
        terms = [tensor.clone()]
        for order in range(min(self.order, len(self.store)) if self.slopes_are_due() else 0):
            terms.append((terms[order] - self.store[order]) / (step - self.steps[-2]))
        self.store.update(enumerate(terms))

    def forecast(self, step: int) -> torch.Tensor:
        ahead = step - self.steps[-1]
        return _combine(*((ahead**order / math.factorial(order), term) for order, term in self.store.items()))


class FoCa(_StoredForecaster):
    """FoCa (Zheng et al. 2025): extrapolates the mean of the last computed change and the last change of any kind."""

    def record(self, step: int, tensor: torch.Tensor) -> None:
        self.steps.append(step)
        tensor = tensor.clone()
        self._push("computed", tensor)
        self._push("any", tensor)

    def forecast(self, step: int) -> torch.Tensor:
        store = self.store
        terms = [(1.0, last := store["computed"])]
        if len(self.steps) > 1:
            ahead = step - self.steps[-1]
            change = (last - store["computed before"]) + (store["any"] - store["any before"])
            terms.append((ahead / 2 if ahead <= 3 else 4.5 / ahead, change))
        value = _combine(*terms)
        self._push("any", value.clone())
        return value

    def _push(self, kind: str, tensor: torch.Tensor) -> None:
        if kind in self.store:
            self.store[f"{kind} before"] = self.store[kind]
        self.store[kind] = tensor


_Fit = tuple[torch.Tensor, torch.Tensor]  # eigenvalues, and each mode as weights on the values; small, on the host


class DMD(_StoredForecaster):
    """Dynamic mode decomposition (Schmid 2010) of the latest evenly spaced values; with fewer than four, a line."""

    def __init__(
        self, store: TensorStore, history: int = 6, rank: int = 0, ridge: float = 1e-8, svd_precision: str = "medium"
    ) -> None:
        super().__init__(store)  # every precision gets the exact decomposition
        self.history, self.rank, self.ridge = history, rank, ridge
        self._fits: list[_Fit | None] = []  # one for each item of the batch, until the next computed step

    def record(self, step: int, tensor: torch.Tensor) -> None:
        self.steps.append(step)
        self.store[step], self._fits = tensor.clone(), []
        for old in list(self.store)[: -self.history]:
            del self.store[old]

    def forecast(self, step: int) -> torch.Tensor:
        last = self.steps[-1]
        if not self.slopes_are_due():
            return self.store[last].clone()
        gap = last - self.steps[-2]
        ahead = (step - last) / gap
        even = [last]
        for earlier in list(self.store)[-2::-1]:
            if even[0] - earlier != gap:
                break
            even.insert(0, earlier)
        if len(even) < 4:
            return _combine((1 + ahead, self.store[last]), (-ahead, self.store[last - gap]))
        stored = [self.store[known] for known in even]
        values = torch.stack(stored).view(len(even), len(stored[0]) if stored[0].ndim > 1 else 1, -1)
        if not self._fits:
            self._fits = [self._fit(item) for item in values.unbind(1)]
        weights = torch.stack([_weights(fit, ahead, len(even)) for fit in self._fits], dim=1)  # [time, batch]
        precise = torch.promote_types(values.dtype, torch.float32)
        total = torch.zeros_like(values[-1], dtype=precise)
        for weight, value in zip(weights.to(precise).to(values.device), values, strict=True):
            total.addcmul_(weight[:, None], value.to(precise))
        return total.view(stored[0].shape).to(values.dtype)

    def _fit(self, values: torch.Tensor) -> _Fit | None:
        """Fit the linear map from each row of `values` to the next. None if there is no such fit.

        Only the rows' inner products matter, so the decomposition is of a matrix of `history` squared, on the host.
        """
        exact = (values.cpu() if values.is_mps else values).double()  # MPS has no float64
        gram = (exact @ exact.T).cpu()
        if not gram.isfinite().all():
            return None
        try:
            squares, basis = torch.linalg.eigh(gram)
            short = squares.clamp(min=0).sqrt()[:, None] * basis.T  # columns with the same inner products
            u, s, vh = torch.linalg.svd(short[:, :-1], full_matrices=False)
            rank = self.rank or max(1, int((s > 1e-4 * s[0]).sum()))
            mixing = vh[:rank].T / (s[:rank] + self.ridge)
            reduced = u[:, :rank].T @ short[:, 1:] @ mixing
            if not reduced.isfinite().all():
                return None
            eigenvalues, vectors = torch.linalg.eig(reduced)
            modes, short = mixing.to(vectors.dtype) @ vectors, short.to(vectors.dtype)
            return eigenvalues, modes * (torch.linalg.pinv(short[:, 1:] @ modes) @ short[:, -1])
        except torch.linalg.LinAlgError:
            return None


def _weights(fit: _Fit | None, ahead: float, count: int) -> torch.Tensor:
    """The weights on the last `count` values that give the one `ahead` gaps later; with no fit, the newest value."""
    weights = torch.zeros(count, dtype=torch.float64)
    if fit is not None:
        eigenvalues, modes = fit
        weights[1:] = (modes @ eigenvalues**ahead).real
    return weights if fit is not None and weights.isfinite().all() else torch.eye(count, dtype=torch.float64)[-1]
