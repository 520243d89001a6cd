"""Plots of fits. Each takes an optional `Axes` and returns the one it drew on.

They need matplotlib, which the ``plot`` extra installs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mlmap.errors import choose
from mlmap.inference.result import Fit
from mlmap.objective.data import as_column, columns_of
from mlmap.regression.paths import Path
from mlmap.regression.result import RegressionFit

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError(
        'mlmap.plot needs matplotlib: pip install ".[plot]" in mlmap\'s folder.'
    ) from error

__all__ = ["band", "coefficients", "contour", "convergence", "path", "profile", "residuals"]

_GUIDE: dict[str, Any] = {"color": "0.55", "linewidth": 0.8, "zorder": 0}


def _axes(ax: Axes | None, x: object = "", y: object = "", height: float = 3.6) -> Axes:
    ax = ax or plt.subplots(figsize=(5.6, height), layout="constrained")[1]
    ax.set(xlabel=_text(x), ylabel=_text(y))
    return ax


def _text(label: object) -> str:
    """Return a user's name so that matplotlib shows it as it is, not as mathematics."""
    return str(label).replace("$", r"\$")


def _points(ax: Axes, x: Any, y: Any) -> None:
    crowd = max(len(y) / 200, 1)
    ax.scatter(
        x,
        y,
        s=max(16 / crowd**0.5, 2),
        alpha=max(0.7 / crowd**0.4, 0.05),
        color="0.25",
        linewidths=0,
        rasterized=crowd > 25,
    )


def coefficients(
    fit: Fit, names: Sequence[str] | None = None, *, ax: Axes | None = None, **interval: Any
) -> Axes:
    """Draw estimates with their confidence intervals. One that has no interval is hollow.

    Parameters
    ----------
    fit : Fit
    names : list of str, optional
        By default a regression's coefficients but the intercept, or all parameters.
    ax : Axes, optional
    **interval
        Passed to `Fit.conf_int`, such as ``level=0.9`` or ``method="profile"``.

    Examples
    --------
    >>> import mlmap
    >>> ax = mlmap.plot.coefficients(mlmap.regress([0, 1, 2, 3], [1, 0, 4, 7], family="poisson"))
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['x0']
    """
    if names is None and isinstance(fit, RegressionFit):
        names = [name for name in fit.coef.index if not name.endswith("Intercept")] or None
    limits = fit.conf_int(names=names, **interval)
    if len(limits) > 200:
        raise ValueError(
            f"{len(limits):,} parameters are too many to label. Choose up to 200 with names=."
        )
    estimates, rows = fit.table().estimate[limits.index], np.arange(len(limits))
    ax = _axes(
        ax,
        f"estimate, with {100 * interval.get('level', 0.95):g}% interval",
        height=1 + 0.3 * len(rows),
    )
    ax.axvline(0, **_GUIDE)
    ax.hlines(rows, limits.lower, limits.upper, color="C0")
    ax.scatter(
        estimates,
        rows,
        c=np.where(np.isfinite(limits).all(axis=1), "C0", "white").tolist(),
        edgecolors="C0",
        zorder=3,
    )
    ax.set_yticks(rows, map(_text, limits.index))
    ax.set_ylim(len(rows) - 0.5, -0.5)
    return ax


def band(
    fit: RegressionFit,
    data: Any,
    x: str | None = None,
    y: Any = None,
    *,
    interval: str = "confidence",
    ax: Axes | None = None,
    **keywords: Any,
) -> Axes:
    """Draw the fitted mean along one variable, with its band and the observations.

    Parameters
    ----------
    fit : RegressionFit
    data : frame, dict or 1-D array
        Rows that give the variable its range. Other columns are held at their median, or their
        commonest level.
    x : str, optional
        The variable, if `data` has columns.
    y : str or array_like, optional
        Responses to draw as points.
    interval : {"confidence", "prediction"}
    ax : Axes, optional
    **keywords
        Passed to `RegressionFit.predict`, such as ``level=0.9``.

    Examples
    --------
    >>> import mlmap
    >>> data = {"x": [0, 1, 2, 3], "c": [1, 0, 4, 7]}
    >>> mlmap.plot.band(mlmap.regress("c ~ x", data, family="poisson"), data, "x", "c").get_ylabel()
    'c'
    """
    if x is None and (np.ndim(data) != 1 or isinstance(data, dict)):
        raise ValueError("band needs x, the name of the column to draw along.")
    columns = {} if x is None else columns_of(data)
    values = np.asarray(data if x is None else as_column(columns[x]), float)
    grid = np.linspace(np.nanmin(values), np.nanmax(values), 200)
    rows = {name: grid if name == x else _typical(columns[name], len(grid)) for name in columns}
    limits = fit.predict(rows or grid, interval, **keywords)
    ax = _axes(ax, x or "x", y if isinstance(y, str) else "response")
    if y is not None:
        _points(ax, values, np.asarray(as_column(columns[y] if isinstance(y, str) else y)))
    by_level = (
        {level: limits[level] for level in fit.levels or ()}
        if limits.columns.nlevels > 1
        else {None: limits}
    )
    lines = [ax.plot(grid, part["mean"])[0] for part in by_level.values()]
    for line, part in zip(lines, by_level.values()):
        ax.fill_between(
            grid, part["lower"], part["upper"], color=line.get_color(), alpha=0.2, linewidth=0
        )
    if len(lines) > 1:
        ax.legend(lines, map(_text, by_level), frameon=False)
    return ax


def _typical(column: Any, length: int) -> Any:
    values = pd.Series(as_column(column)).dropna()
    if values.empty:
        return np.full(length, np.nan)
    middle = (
        values.sort_values().iloc[len(values) // 2]
        if values.dtype.kind in "iuf"
        else values.mode().iloc[0]
    )
    return [middle] * length


def profile(fit: Fit, name: str, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Draw one parameter's profile deviance, beside the parabola that its standard error implies.

    Parameters
    ----------
    fit : Fit
    name : str
    level : float, default 0.95
        Where to draw the cut whose crossings are the profile interval.
    ax : Axes, optional

    Examples
    --------
    >>> import mlmap
    >>> fit = mlmap.regress([0, 1, 2, 3], [1, 0, 4, 7], family="poisson")
    >>> mlmap.plot.profile(fit, "x0").get_xlabel()
    'x0'
    """
    curve, (estimate, error) = fit.profile(name), fit.table("observed").loc[name].iloc[:2]
    ax = _axes(ax, name, "deviance from the maximum")
    ax.plot(curve.value, curve.deviance, label="profile")
    ax.plot(
        curve.value, ((curve.value - estimate) / error) ** 2, "--", label="normal approximation"
    )
    ax.axhline(
        2 * fit._rows("A profile").profile_cut(level), label=f"{100 * level:g}% cut", **_GUIDE
    )
    ax.set_ylim(0, 1.3 * max(curve.deviance.max(), 4))
    ax.legend(frameon=False, loc="upper center")
    return ax


def contour(
    fit: Fit, x: str, y: str, *, levels: Sequence[float] = (0.68, 0.95), ax: Axes | None = None
) -> Axes:
    """Draw joint confidence regions of two parameters, with all others refitted.

    Parameters
    ----------
    fit : Fit
    x, y : str
    levels : sequence of float, default (0.68, 0.95)
    ax : Axes, optional

    Examples
    --------
    >>> import mlmap
    >>> fit = mlmap.regress([0, 1, 2, 3], [1, 0, 4, 7], family="poisson")
    >>> len(mlmap.plot.contour(fit, "Intercept", "x0", levels=[0.9]).lines)
    2
    """
    ax = _axes(ax, x, y)
    for level in levels:
        ax.plot(*fit.contour(x, y, level).to_numpy().T, label=f"{100 * level:g}%")
    ax.plot(*fit.table().estimate[[x, y]], "k+")
    ax.legend(frameon=False)
    return ax


def residuals(
    fit: RegressionFit, against: Any = "fitted", *, kind: str = "quantile", ax: Axes | None = None
) -> Axes:
    """Draw residuals. Quantile residuals of a right model are standard normal, in any family.

    Parameters
    ----------
    fit : RegressionFit
    against : {"fitted", "normal"} or array_like
        The fitted means, the quantiles of a normal sample, or any one value a row.
    kind : str, default "quantile"
        As in `RegressionFit.residuals`.
    ax : Axes, optional

    Examples
    --------
    >>> import mlmap
    >>> mlmap.plot.residuals(mlmap.regress([0, 1, 2, 3], [1, 0, 4, 7]), "normal").get_xlabel()
    'normal quantile'
    """
    values = fit.residuals(kind)
    if not isinstance(against, str):
        x, label = np.asarray(against), getattr(against, "name", "")
    elif choose("against", against, ("fitted", "normal")) == "fitted":
        means = np.asarray(fit.predict())
        x, label = means if means.ndim == 1 else means @ np.arange(means.shape[1]), "fitted mean"
    else:
        values = np.sort(values[np.isfinite(values)])
        x, label = special.ndtri((np.arange(len(values)) + 0.5) / len(values)), "normal quantile"
    ax = _axes(ax, label, f"{kind} residual")
    _points(ax, x, values)
    if label == "normal quantile":
        ax.axline((0, 0), slope=1 if kind == "quantile" else values.std(), **_GUIDE)
    else:
        ax.axhline(0, **_GUIDE)
    return ax


def path(result: Path, show: str = "coef", *, ax: Axes | None = None) -> Axes:
    """Draw a regularisation path, with a line at the strength that cross-validation prefers.

    Parameters
    ----------
    result : Path
    show : {"coef", "score"}
        The coefficients, or the held-out score with its standard error.
    ax : Axes, optional

    Examples
    --------
    >>> import mlmap
    >>> result = mlmap.path([0, 1, 2, 3], [1, 0, 4, 7], family="poisson", strengths=5, cv=None)
    >>> mlmap.plot.path(result).get_xscale()
    'log'
    """
    table = result.table()
    is_score = choose("show", show, ("coef", "score")) == "score"
    ax = _axes(ax, "prior strength", "held-out log-density per row" if is_score else "coefficient")
    ax.set_xscale("log")
    if is_score or "cv_score" in table:
        ax.axvline(result.best_strength, linestyle="--", **_GUIDE)
    if is_score:
        ax.errorbar(
            result.strengths, table.cv_score, table.cv_stderr, fmt="o-", markersize=3, linewidth=1
        )
        return ax
    coef = result.coef.loc[:, ~result.coef.columns.str.endswith("Intercept")]
    coef = coef[coef.abs().max().nlargest(200).index]
    lines = ax.plot(result.strengths, coef.to_numpy())
    for line in lines[10:]:  # the colours would repeat
        line.set(color="0.75", linewidth=0.7, zorder=1)
    ax.axhline(0, **_GUIDE)
    ax.legend(
        lines[:10],
        map(_text, coef.columns[:10]),
        frameon=False,
        fontsize="small",
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )
    return ax


def convergence(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw how far the log-posterior was below its best after each step of the solver.

    Parameters
    ----------
    fit : Fit
    ax : Axes, optional

    Examples
    --------
    >>> import mlmap
    >>> fit = mlmap.regress([0, 1, 2, 3], [1, 0, 4, 7], family="poisson")
    >>> mlmap.plot.convergence(fit).get_xlabel()
    'step'
    """
    history = fit.history
    gaps = np.nanmax([*history, fit.log_posterior]) - history
    ax = _axes(ax, "step", "log-posterior still to gain")
    ax.plot(
        np.arange(1, len(gaps) + 1),
        np.where(gaps > 0, gaps, np.nan),
        marker="o" if len(gaps) < 60 else "",
        markersize=3,
    )
    ax.set_yscale("log" if (gaps > 0).any() else "linear")
    ax.locator_params("x", integer=True)
    return ax
