"""Finite mixtures of multivariate normals, or of any family."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax
from scipy.special import softmax

from mlmap.errors import listing, whole
from mlmap.families.family import Family
from mlmap.families.registry import CATEGORICAL, by_name, is_built_in
from mlmap.fitting import fit
from mlmap.inference.result import Fit
from mlmap.inference.verdict import FAILURES
from mlmap.models.base import Model, NeedsCode, as_matrix, column_names, require_finite
from mlmap.models.components import Members, Normals
from mlmap.models.partitions import partitions
from mlmap.objective.base import Array, Likelihood
from mlmap.objective.constraints import simplex
from mlmap.objective.parameters import Layout
from mlmap.objective.special import log
from mlmap.objective.staging import by_rows, staged
from mlmap.objective.workers import map_blocks
from mlmap.reading import likelihood_of
from mlmap.solvers.limited_memory import Stop, limited_memory
from mlmap.solvers.progress import Progress

_SAMPLE = 4096  # rows on which starts are compared, unless the parameters need more
_LIGHT = 1e5  # cells times components, up to which many starts are cheap
_HEAT = 10  # steps that every start gets
_HOPELESS = 0.05  # nats a row behind a maximum after them, past which a start is dropped
_EAGER = 3e5  # rows times parameters, past which the exact curvature waits until it is asked for

_End = tuple[dict[str, Any], float, bool]  # parameters, log-likelihood, whether stationary

_COLLAPSED = (
    "Unbounded: from every start, a component collapsed onto a few rows or a repeated value, where "
    "the likelihood grows without limit, or no maximum was found. Use a smaller n_components or "
    "more starts, drop columns that take few values, or choose a family for counts."
)


class Mixture(Model):
    r"""A finite mixture, :math:`p(x) = \sum_k w_k \, p(x \mid \theta_k)`.

    The best maximum from several starts is kept. A component that has collapsed onto a few rows
    is never returned, and no variance is floored to prevent it.

    Parameters
    ----------
    family : str or Family, default "gaussian"
        Gaussian components of a 2-D `X` have full covariances. With any other family, the columns
        are independent within a component.
    n_components : int, default 2
    starts : int, optional
        How many starts to try. By default 32, or 8 for a large fit.
    trials : int, optional
        For the binomial family.
    seed : int, default 0
        For the starts and the subsample.
    progress : bool, optional
        Whether to show a bar. By default one appears after two seconds.

    Examples
    --------
    >>> from mlmap.models import Mixture
    >>> model = Mixture("poisson", n_components=2).fit([0, 1, 2, 1, 49, 51])
    >>> model.params["mean"].round(3), model.stderr()["mean"].round(3)
    (array([ 1., 50.]), array([0.5, 5. ]))
    >>> model.predict([3, 40])
    array([0, 1])
    """

    _settings = ("n_components", "starts", "trials")

    def __init__(
        self,
        family: str | Family = "gaussian",
        n_components: int = 2,
        *,
        starts: int | None = None,
        trials: int | None = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> None:
        super().__init__(seed, progress)
        if not isinstance(family, str | Family):
            raise TypeError(f"family is {family!r}, expected a name or an mlmap.Family.")
        if family in CATEGORICAL or getattr(family, "sizes", None):
            raise ValueError(
                f"Mixture needs a family whose parameters are single numbers, unlike {family!r}. "
                'For categories, pass indicator columns with family="bernoulli".'
            )
        self.family = by_name(family) if isinstance(family, str) else family
        if self.family.needs_trials != (trials is not None):
            raise ValueError("trials= goes with the binomial family, which needs it.")
        if "weights" in self.family.links:
            raise ValueError("The family has a parameter called weights, as does the mixture.")
        self.n_components = whole("n_components", n_components)
        self.starts = starts if starts is None else whole("starts", starts)
        self.trials = trials if trials is None else whole("trials", trials)
        self._result: Fit | None = None
        self._unjudged: tuple[_Search, Any] | None = None

    def fit(self, X: Any) -> Self:
        """Fit to a vector, or to the rows of an array or a frame, and return the model.

        Raises
        ------
        FitError
            If every start ends in a collapsed component.
        """
        rows = as_matrix(X).copy()
        require_finite(rows, "X")
        full = self.family is by_name("gaussian") and np.ndim(X) == 2
        search = _Search(self._kind(full), rows, self.n_components)
        found = {"full": full, "columns": column_names(X), "width": rows.shape[1]}
        with Progress(self.progress) as bar:
            for params, value, stationary in search.maxima(self.starts, self.seed, bar):
                result, size = None, Layout.of(search.marked(params)).size
                if not stationary or size * max(len(rows), size**2) <= _EAGER:
                    result = search.judged(params, False)
                    if result.status in FAILURES or search.has_collapsed(result.params, rows):
                        continue
                    params, value = result.params, result.log_likelihood
                self._found = found | {"params": params, "log_likelihood": value}
                self._result, self._unjudged = result, None if result else (search, params)
                return self
        raise self._failure("unbounded", _COLLAPSED, params=search.last, **found)

    def _kind(self, full: bool) -> Normals | Members:
        return Normals() if full else Members(self.family, self.trials)

    @property
    def result(self) -> Fit:
        """The engine's `Fit`, with its table, intervals, AIC and BIC.

        After a large fit it is computed on first use, since it needs the exact curvature.
        """
        found = self._fitted()
        if self._unjudged is not None:
            search, params = self._unjudged
            self._result, self._unjudged = search.judged(params, self.progress), None
        if self._result is None or "status" in found:
            raise ValueError(f"There is no maximum to describe. {found.get('message')}")
        return self._result

    @property
    def status(self) -> str:
        """The verdict, in the words of `Fit.status`."""
        return str(self._fitted().get("status") or self.result.status)

    @property
    def message(self) -> str:
        """The verdict in full."""
        return str(self._fitted().get("message") or self.result.message)

    @property
    def aic(self) -> float:
        """Akaike's criterion. It does not wait for the curvature, as `result` does."""
        return 2 * self._counts()[0] - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """Schwarz's criterion, likewise."""
        n_params, n_rows = self._counts()
        return float(n_params * np.log(n_rows) - 2 * self.log_likelihood)

    def _counts(self) -> tuple[int, Any]:
        """Return the numbers of parameters and rows. Until a verdict, all count as identified."""
        if self._unjudged is None:
            return self.result.n_params, self.result.nobs
        search, params = self._unjudged
        return Layout.of(search.marked(params)).size, len(search.rows)

    def stderr(self, kind: str | None = None) -> Any:
        """Return standard errors, shaped like `params`. `kind` is as in `Fit.stderr`."""
        return self.result.stderr(kind)

    def summary(self) -> Any:
        """Return the verdict and the table of estimates."""
        return self.result.summary()

    def _by_rows(self, function: Any, X: Any) -> Array:
        rows, found = self._like_training(X), self._fitted()
        kind = self._kind(found["full"])
        kind.check(rows)
        return by_rows(lambda p, x: function(kind, p, x).T, found["params"], rows)

    def log_prob(self, X: Any) -> Array:
        """Return each row's log-density."""
        return self._by_rows(_log_prob, X)

    def predict_proba(self, X: Any) -> Array:
        """Return the probability that each row came from each component."""
        return softmax(self._by_rows(_joint, X), 1)

    def predict(self, X: Any) -> Array:
        """Return each row's likeliest component. They are numbered by their first parameter."""
        return self._by_rows(_joint, X).argmax(1)

    def _state(self) -> dict[str, Any]:
        name = self.family.name if is_built_in(self.family) else None
        family = {"family": name, "links": dict(self.family.links)}
        return super()._state() | family | self.result._state()

    @classmethod
    def _restored(cls, state: dict[str, Any], **given: Any) -> Self:
        family = state["family"] or given.get("family")
        if state["family"] is None and getattr(family, "links", None) != state["links"]:
            raise NeedsCode(
                "This mixture has a family of your own, which a file does not hold. Open it with "
                f"mlmap.load(path, family=...), with the links {state['links']}."
            )
        model = super()._restored(state | {"settings": state["settings"] | {"family": family}})
        model._result = Fit._restored(state)
        return model

    def __reduce__(self) -> Any:
        # A built-in family is made of lambdas, which cannot be pickled, so its name stands in.
        family = self.family.name if is_built_in(self.family) else self.family
        state = {name: value for name, value in vars(self).items() if name != "family"}
        if self._unjudged is not None:
            state |= {"_result": self.result, "_unjudged": None}
        return partial(type(self), family, trials=self.trials), (), state


def _joint(kind: Normals | Members, params: Any, rows: Any) -> Any:
    return jnp.log(params["weights"])[:, None] + kind.log_densities(params, rows)


def _log_prob(kind: Normals | Members, params: Any, rows: Any) -> Any:
    joint = _joint(kind, params, rows)
    top = lax.stop_gradient(joint).max(0)
    top = jnp.where(jnp.isfinite(top), top, 0.0)  # a row that no component can give
    return top + log(jnp.exp(joint - top).sum(0))


# Traced once for each shape. A user's family is traced at every fit, as its closure may change.
_normals_log_prob = jax.jit(partial(_log_prob, Normals()))


class _Search:
    """The search for the maxima of one mixture on one set of rows."""

    def __init__(self, kind: Normals | Members, rows: Array, k: int) -> None:
        kind.check(rows)
        self.kind, self.rows, self.k, self.last = kind, rows, k, None
        self.log_prob = _normals_log_prob if kind == Normals() else partial(_log_prob, kind)
        if len(rows) < k:
            raise ValueError(f"n_components is {k}, but X has only {len(rows)} rows.")
        if isinstance(kind, Normals):
            _require_full_rank(rows)

    def marked(self, params: Any) -> dict[str, Any]:
        weights = np.maximum(params["weights"], 1e-300)
        return {"weights": simplex(weights)} | self.kind.marked(params)

    def judged(self, params: Any, progress: bool | None) -> Fit:
        """Return the engine's fit from a stationary point, with its verdict and errors."""
        init = self.marked(params)
        return fit(self.log_prob, init, self.rows, on_failure="return", progress=progress)

    def maxima(self, starts: int | None, seed: int, bar: Progress) -> Iterator[_End]:
        """Yield the ends of searches in which nothing has collapsed, best first.

        If a round of starts gives none that is wanted, a larger round follows.
        """
        random, (n, width) = np.random.default_rng(seed), self.rows.shape
        size = max(_SAMPLE, 40 * self.k * width)
        sample = self.rows if n <= 2 * size else self.rows[random.choice(n, size, replace=False)]
        starts = starts or (32 if sample is self.rows and sample.size * self.k <= _LIGHT else 8)
        for count in (starts, 2 * starts):
            inits = [self._start(sample, p) for p in partitions(sample, self.k, count, random)]
            if inits:
                yield from self._best_first(inits, sample, bar)
            sample = self.rows  # a small group may be too small in a subsample

    def _start(self, rows: Array, labels: Array) -> dict[str, Any]:
        groups = [rows[labels == j] for j in range(self.k)]
        return {"weights": np.bincount(labels) / len(rows)} | self.kind.start(groups)

    def _best_first(self, inits: list[Any], sample: Array, bar: Progress) -> Iterator[_End]:
        layout = Layout.of(self.marked(inits[0]))
        n, thinned = len(self.rows), sample is not self.rows
        part = likelihood_of(self.log_prob, layout, sample, None, complete=True)
        # The blocks that were compiled for the subsample serve all the rows.
        whole = part.with_rows([self.rows], n, None)
        if not part.independent:
            whole = likelihood_of(self.log_prob, layout, self.rows, None)
        natural = staged(layout.natural, layout.start)
        metric = self.kind.metric(layout, part, natural)

        def climb(likelihood: Likelihood, x: Array, enough: float, steps: int) -> Stop:
            share = len(sample) / (likelihood.total_weight or 1.0)
            return limited_memory(
                likelihood, x, lambda x, v: share * metric(x, v), enough, bar, max_steps=steps
            )

        # Starts are compared roughly. Those that meet on the way are followed once.
        ends: list[Stop] = []
        heats = map_blocks(
            lambda x: climb(part, x, 0.02, _HEAT),
            [Layout.of(self.marked(init)).start for init in inits],
        )
        for stop in sorted(heats, key=lambda heat: np.nan_to_num(heat.value, nan=np.inf)):
            if ends and stop.value > ends[0].value + _HOPELESS * len(sample) + layout.size:
                break
            if not stop.stationary:
                stop = climb(part, stop.x, 0.02 if thinned else 1e-3, 100 if thinned else 200)
            self.last = natural(stop.x)
            if np.isfinite(stop.value) and all(abs(stop.value - e.value) > 0.05 for e in ends):
                ends += [] if self.has_collapsed(self.last, sample) else [stop]
        ends.sort(key=lambda end: end.value)
        while ends:
            # On a subsample, a lead of a few nats a parameter can be luck. All rows decide.
            margin = layout.size if thinned else 1.0
            count = sum(end.value < ends[0].value + margin for end in ends[:3])
            close, ends = [end.x for end in ends[:count]], ends[count:]
            if count > 1:
                stops = [climb(whole, x, 1e-6 * n, 40) for x in close]
                close = [stop.x for stop in sorted(stops, key=lambda stop: stop.value)]
            for x in close:
                stop = climb(whole, x, 1e-9 * n, 3000)
                self.last = params = natural(stop.x)
                if self.has_collapsed(params, self.rows):
                    continue
                # The engine can finish on a kink or along a ridge, where first-order steps stall.
                if stop.stationary or isinstance(self.kind, Members):
                    first = params[layout.leaves[1].name].reshape(self.k, -1)[:, 0]
                    order = np.argsort(first, kind="stable")
                    names = [leaf.name for leaf in layout.leaves]
                    yield (
                        {name: params[name][order] for name in names},
                        -stop.value,
                        stop.stationary,
                    )

    def has_collapsed(self, params: Any, rows: Array) -> bool:
        """Whether a component is a spike, or so small and thin that it fits an accident."""
        if isinstance(self.kind, Normals):
            counts, spreads = params["weights"] * len(rows), params["covariance"]
        elif self.kind.continuous:
            joint = by_rows(lambda p, x: _joint(self.kind, p, x).T, params, rows)
            if not np.isfinite(joint.max(1)).all():
                return True
            shares = softmax(joint, 1).T + 1e-300
            counts = shares.sum(1)
            spreads = np.array(
                [np.diag(s @ (rows - s @ rows) ** 2) for s in shares / counts[:, None]]
            )
        else:
            return False
        try:
            pooled = np.tensordot(counts / counts.sum(), spreads, 1)
            thinnest = np.array([scipy.linalg.eigvalsh(spread, pooled)[0] for spread in spreads])
        except np.linalg.LinAlgError, ValueError:
            return True
        least = 1 + (rows.shape[1] if isinstance(self.kind, Normals) else 1)
        accident = (counts < 5 * least) & (thinnest < 1e-3)
        # If all collapse together, none is thin beside the others, but they reach rounding level.
        rounding = (1e-13 * abs(rows[:: len(rows) // _SAMPLE + 1]).mean(0)) ** 2
        return bool((accident | (thinnest < 1e-14)).any() or (pooled.diagonal() <= rounding).any())


def _require_full_rank(rows: Array) -> None:
    for part in (rows[:: len(rows) // _SAMPLE + 1], rows):
        centred = part - part[0]
        centred -= centred.mean(0)
        scaled = centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-300)
        values, vectors = np.linalg.eigh(scaled.T @ scaled)
        if values[0] > 1e-14:
            return
    at_fault = np.flatnonzero(abs(vectors[:, values <= 1e-14]).max(1) > 1e-3)
    raise ValueError(
        f"Column {listing(at_fault)} of X is constant or a linear function of the others, so every "
        "covariance would be singular. Drop it, or reduce the columns with PCA first."
    )
