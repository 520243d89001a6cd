"""Probabilistic principal component analysis."""

import operator
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax
from jax.scipy.linalg import cho_solve

from mlmap.errors import listing, warn, whole
from mlmap.models.base import Model, as_matrix, column_names, learnt, require_finite
from mlmap.objective.base import Array
from mlmap.objective.parameters import Layout
from mlmap.objective.special import HALF_LOG_2PI
from mlmap.objective.staging import by_rows
from mlmap.objective.workers import fold_blocks, row_slices, serial_blas
from mlmap.reading import likelihood_of
from mlmap.solvers.limited_memory import limited_memory
from mlmap.solvers.progress import Progress

_SMALL = 150  # rows or columns
_ROUGH = 1e-7  # of the largest variance: below it, a cross-product has lost half its digits
_NONE = 1e-22  # likewise: below it, a variance is rounding


def _posterior(params: Any, rows: Any, complete: bool = False) -> tuple[Any, Any]:
    """Return each row's log-density over its observed cells, and its expected latent values."""
    loadings, log_noise = params["loadings"], params["log_noise"]
    q, width = loadings.shape
    seen = jnp.ones((1, width), bool) if complete else ~jnp.isnan(rows)
    centred = jnp.where(seen, rows, params["mean"]) - params["mean"]
    weight = jnp.exp(-log_noise)
    precision = jnp.eye(q) + weight * jnp.einsum(
        "nd,ijd->nij", seen * 1.0, loadings[:, None] * loadings
    )
    factor = jnp.linalg.cholesky(precision)
    pull = weight * centred @ loadings.T
    if complete:
        latent = cho_solve((factor[0], True), pull.T).T
    else:
        latent = cho_solve((factor, True), pull[..., None])[..., 0]
    # The latent values minimise the distance, so an error in them has no first-order effect.
    latent = lax.stop_gradient(latent)
    residuals = jnp.where(seen, centred - latent @ loadings, 0.0)
    distance = weight * (residuals**2).sum(1) + (latent**2).sum(1)
    volume = jnp.log(jnp.diagonal(factor, axis1=1, axis2=2)).sum(1)
    return -distance / 2 - volume - seen.sum(1) * (log_noise / 2 + HALF_LOG_2PI), latent


class _Axes(NamedTuple):
    """A normal distribution with `variances` along `components`, and `noise` across them."""

    mean: Array
    components: Array
    variances: Array
    noise: float

    @classmethod
    def of(cls, mean: Array, components: Array, variances: Array, rest: float) -> _Axes:
        """Share out the `rest` of the variance, and make each axis's largest entry positive."""
        largest = np.take_along_axis(components, abs(components).argmax(1)[:, None], 1)
        others = len(mean) - len(variances)
        return cls(mean, components * np.sign(largest), variances, rest / others if others else 0.0)

    @property
    def least(self) -> float:
        """The smallest variance in any direction."""
        return self.noise if len(self.variances) < len(self.mean) else float(self.variances[-1])

    def latent_form(self) -> dict[str, Any]:
        """Return the parameters of `_posterior`."""
        noise = max(self.least, 1e-14 * self.variances[0]) if self.is_flat else self.least
        lengths = np.sqrt(np.maximum(self.variances - noise, 0.0))
        loadings = lengths[:, None] * self.components
        return {"mean": self.mean, "loadings": loadings, "log_noise": np.log(noise)}

    @property
    def is_flat(self) -> bool:
        return not self.least > _NONE * self.variances[0]


class PCA(Model):
    r"""Probabilistic PCA: :math:`x = \mu + W^T z + \epsilon`, with normal z and noise.

    On complete rows the maximum has a closed form, whose axes are those of the SVD and span what
    a linear autoencoder learns. NaN cells are left out of the likelihood.

    Parameters
    ----------
    n_components : int, default 2
    seed : int, default 0
        For the start, where cells are missing.
    progress : bool, optional
        Whether to show a bar. By default one appears after two seconds.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from mlmap.models import PCA
    >>> model = PCA(n_components=2).fit(load_iris().data)
    >>> model.variances.round(3), model.components[0].round(2)
    (array([4.2  , 0.241]), array([ 0.36, -0.08,  0.86,  0.36]))
    """

    _settings = ("n_components",)

    def __init__(
        self, n_components: int = 2, *, seed: int = 0, progress: bool | None = None
    ) -> None:
        super().__init__(seed, progress)
        self.n_components = whole("n_components", n_components)

    mean = learnt("mean", "The mean of each column.")
    components = learnt("components", "The axes, as orthonormal rows, largest variance first.")
    variances = learnt("variances", "The variance along each axis, with divisor n.")
    noise_variance = learnt("noise", "The variance in each direction across the axes.")

    @property
    def params(self) -> dict[str, Any]:
        """`mean`, `components`, `variances` and `noise_variance`, by name."""
        names = ("mean", "components", "variances", "noise_variance")
        return {name: getattr(self, name) for name in names}

    def fit(self, X: Any) -> Self:
        """Fit to the rows of an array or a frame, in which NaN is missing, and return the model."""
        rows, q = as_matrix(X), self.n_components
        n, width = rows.shape
        if q > min(n, width):
            raise ValueError(f"n_components is {q}, but X has {n} rows and {width} columns.")
        # NumPy and SciPy each have a BLAS, whose threads only hinder each other on small matrices.
        threads = serial_blas() if min(n, width) < _SMALL else nullcontext()
        with Progress(self.progress) as bar, threads:
            axes, stationary = _closed_form(rows, q, bar), True
            if axes is None:
                axes, value, stationary = _with_gaps(rows, q, self.seed, bar)
            elif not axes.is_flat:
                volume = np.log(axes.variances).sum() + (width - q) * np.log(axes.least)
                value = -n * (volume / 2 + width * (HALF_LOG_2PI + 0.5))
        found = axes._asdict() | {"columns": column_names(X), "width": width}
        if axes.is_flat:
            value, status, message = np.inf, "boundary", _FLAT
            warn(message)
        elif stationary:
            status, message = "converged", "Converged."
        else:
            raise self._failure("not_converged", _STALLED, log_likelihood=value, **found)
        self._found = found | {"status": status, "message": message, "log_likelihood": float(value)}
        return self

    @property
    def _axes(self) -> _Axes:
        return _Axes(*(self._fitted()[name] for name in _Axes._fields))

    def log_prob(self, X: Any) -> Array:
        """Return each row's log-density, over the cells that are not NaN."""
        rows, axes = self._like_training(X, missing=True), self._axes
        if axes.is_flat:
            raise ValueError(f"This model has no density. {_FLAT}")
        complete = not np.isnan(rows).any()
        return by_rows(lambda p, x: _posterior(p, x, complete)[0], axes.latent_form(), rows)

    def impute(self, X: Any) -> Array:
        """Return the rows with each NaN cell replaced by its mean given the rest of its row."""
        rows = self._like_training(X, missing=True).copy()
        gaps = np.isnan(rows).any(1)
        if gaps.any():
            params, part = self._axes.latent_form(), rows[gaps]
            latent = by_rows(lambda p, x: _posterior(p, x)[1], params, part)
            rows[gaps] = np.where(
                np.isnan(part), params["mean"] + latent @ params["loadings"], part
            )
        return rows

    def transform(self, X: Any) -> Array:
        """Return each row's coordinates along `components`, after `impute`."""
        return (self.impute(X) - self.mean) @ self.components.T

    def inverse_transform(self, Z: Any) -> Array:
        """Return the rows that have these coordinates."""
        scores = as_matrix(Z, "Z")
        if scores.shape[1] != self.n_components:
            raise ValueError(f"Z has {scores.shape[1]} columns, expected {self.n_components}.")
        return self.mean + scores @ self.components


_FLAT = (
    "Boundary: the components fit the rows exactly, so noise_variance runs to 0 and the likelihood "
    "has no limit. The axes and transform stand. For log_prob, use a smaller n_components."
)
_STALLED = (
    "Not converged: no maximum was found. Too many cells may be missing for so many components. "
    "Use a smaller n_components, or put the columns on similar scales."
)


def _closed_form(rows: Array, q: int, progress: Progress) -> _Axes | None:
    """Return the maximum (Tipping and Bishop), or None unless every cell is finite."""
    n, width = rows.shape
    with np.errstate(all="ignore"):
        if n >= width:
            mean, gram = _moments(rows, progress)
        else:  # the rows' cross-product is the smaller, and has the same eigenvalues
            centred = rows - (mean := rows.mean(0))
            gram = centred @ centred.T / n
    if not np.isfinite(gram).all():
        return None
    total, size = np.trace(gram), len(gram)
    if not total > 0 or ((rows[-1] == rows[0]).all() and (rows == rows[0]).all()):
        raise ValueError("Every row of X is the same, so there are no axes to find.")
    some = [size - q, size - 1] if 5 * q < size else None
    values, vectors = scipy.linalg.eigh(gram, subset_by_index=some, driver="evr" if some else "evd")
    variances, components = values[::-1][:q], vectors.T[::-1][:q]
    rest = total - variances.sum()
    if (rest / (width - q) if q < width else variances[-1]) > _ROUGH * variances[0]:
        if n < width:
            components = components @ centred / np.sqrt(n * variances)[:, None]
        return _Axes.of(mean, components, variances, rest)
    centred = rows - mean
    short = np.linalg.qr(centred, "r") if n > width else centred
    lengths, components = np.linalg.svd(short, full_matrices=False)[1:]
    return _Axes.of(mean, components[:q], lengths[:q] ** 2 / n, (lengths[q:] ** 2).sum() / n)


def _moments(rows: Array, progress: Progress) -> tuple[Array, Any]:
    """Return the mean and the covariance, in one pass that copies no more than a block."""
    n, width = rows.shape
    sample = rows[:: n // 256 + 1]
    shift = sample.mean(0)
    # Near zero, centring afterwards costs two digits at most, and saves a copy.
    far = (shift**2 > 100 * sample.var(0)).any()
    shift = shift * far

    def sums(part: slice) -> Array:
        block = rows[part] - shift if far else rows[part]
        progress.step()
        return np.vstack([np.ones(len(block)) @ block, block.T @ block])

    totals = fold_blocks(sums, row_slices(n, max(2**17 // width, 8 * width)), operator.add) / n
    return shift + totals[0], totals[1:] - np.outer(totals[0], totals[0])


def _with_gaps(rows: Array, q: int, seed: int, progress: Progress) -> tuple[_Axes, float, bool]:
    """Maximise the likelihood of the observed cells, from the axes of mean-filled rows."""
    require_finite(rows, "X", missing=True)
    seen = ~np.isnan(rows)
    if not seen.any(0).all():
        empty = listing(np.flatnonzero(~seen.any(0)))
        raise ValueError(f"Every cell of column {empty} of X is missing. Leave it out.")
    centre = np.nanmean(rows, 0)
    rows = rows[seen.any(1)] - centre
    (n, width), filled = rows.shape, np.nan_to_num(rows)
    start = _closed_form(filled, min(q, n), Progress(False))
    if start is None or q > n:
        raise ValueError("X has too few rows with values, or values too large to square.")
    init = start.latent_form()
    # Any covariance can be had from one axis fewer than there are columns.
    loadings, spread = init["loadings"][: max(width - 1, 1)], np.exp(init["log_noise"] / 2)
    # An axis of length zero is a saddle, and so are columns that are never seen together.
    jitter = 1e-3 * spread * np.random.default_rng(seed).standard_normal(loadings.shape)
    layout = Layout.of(init | {"loadings": loadings + jitter})
    likelihood = likelihood_of(lambda p, x: _posterior(p, x)[0], layout, rows, None)

    def metric(x: Array, slope: Array) -> Array:
        # On complete rows, the mean and each loading have about the covariance of a row over n.
        loadings, slopes = x[width:-1].reshape(-1, width), slope[:-1].reshape(-1, width)
        steps = slopes @ loadings.T @ loadings + np.exp(x[-1]) * slopes
        return np.append(steps, 2 * slope[-1] / max(width - q, 1)) / n

    def is_exact(x: Array) -> bool:  # then steps would crawl on through rounding
        return np.exp(x[-1]) < 1e-15 * start.variances[0]

    enough = 1e-12 * seen.sum()
    stop = limited_memory(likelihood, layout.start, metric, enough, progress, until=is_exact)
    params = layout.shape.unflatten(stop.x)
    lengths, components = np.linalg.svd(params["loadings"], full_matrices=q == width)[1:]
    noise = np.exp(params["log_noise"])
    noise *= stop.stationary or noise > 1e-12 * lengths[0] ** 2  # or it ran on until rounding
    variances = np.append(lengths, np.zeros(q - len(lengths))) ** 2 + noise
    axes = _Axes.of(params["mean"] + centre, components, variances, noise * (width - q))
    return axes, -stop.value, stop.stationary
