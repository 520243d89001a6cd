"""Prior densities, each a smooth log-density plus perhaps an L1 term."""

from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from scipy.special import erfcx

from mlmap.objective.special import log, log_normal, log_student


@dataclass(frozen=True, eq=False)
class Prior:
    """A density that applies to each value on its own. Its settings are numbers or arrays.

    Calling a prior on a pytree gives the total log-density, for use inside a ``log_prior``.

    Examples
    --------
    >>> from mlmap.priors import Normal
    >>> round(float(Normal(scale=1.0)([0.0, 1.0])), 4)
    -2.3379
    """

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if (isinstance(value, str) and self.is_open) or isinstance(value, Tracer):
                continue
            name = f"{field.name} of {type(self).__name__}"
            if np.asarray(value).dtype.kind not in "iuf":
                raise TypeError(f"{name} is {value!r}, expected a number or an array of them.")
            array = np.array(value, float)
            needs, valid = {
                "loc": ("finite", np.isfinite(array)),
                "scale": ("above 0", array > 0),
                "df": ("finite and above 0", np.isfinite(array) & (array > 0)),
            }.get(field.name, ("finite and not negative", np.isfinite(array) & (array >= 0)))
            if not valid.all():
                raise ValueError(f"{name} is {value!r}, but must be {needs}.")
            object.__setattr__(self, field.name, array if array.ndim else float(array))

    @property
    def is_open(self) -> bool:
        """Whether the scale is still to be chosen by evidence."""
        return False

    @property
    def _is_even(self) -> bool:
        """Whether it has one setting of each kind, for however many values it covers."""
        return not any(np.ndim(getattr(self, field.name)) for field in fields(self))

    @staticmethod
    def _smooth(value: Any, *settings: Any) -> Any:
        """Return the smooth part of the log-density."""
        raise NotImplementedError

    def _settings(self) -> tuple[Any, ...]:
        """Return the further arguments of `_smooth`."""
        raise NotImplementedError

    def _sharp(self) -> tuple[Any, Any]:
        """Return the strength and the centre of the L1 term."""
        return 0.0, 0.0

    def _vertex(self) -> Any:
        """Return where the smooth part peaks, if it is a parabola, and otherwise NaN."""
        return np.nan

    def _flat(self) -> Any:
        """Return where the prior says nothing, and so adds nothing."""
        return getattr(self, "scale", 1.0) == np.inf

    def times(self, strength: float) -> Self:
        """Return the prior whose penalty near its centre is `strength` times this one's."""
        return replace(self, scale=self.scale * strength**-0.5)  # ty: ignore[missing-attribute]

    def log_prob(self, value: Any) -> Any:
        """Return the log-density of each value."""
        if self.is_open:
            raise ValueError(
                'Normal(scale="evidence") has no density until a fit has chosen its scale.'
            )
        if isinstance(value, Tracer) and value.dtype == np.float64:
            return self._log_prob(value)
        with jax.enable_x64(True):
            result = self._log_prob(
                jnp.asarray(np.array(value, float) if _is_known(value) else value)
            )
        return np.asarray(result) if _is_known(result) else result

    def _log_prob(self, value: Any) -> Any:
        strength, centre = self._sharp()
        result = self._smooth(value, *self._settings())
        if not _is_known(strength) or np.any(strength):
            result = result - strength * abs(value - centre)
        return jnp.where(self._flat(), 0.0, result)

    def __call__(self, params: Any) -> Any:
        """Return the total log-density of every value in a pytree."""
        return sum(self.log_prob(leaf).sum() for leaf in jax.tree.leaves(params))


def _is_known(value: Any) -> bool:
    return not isinstance(value, Tracer)


@dataclass(frozen=True, eq=False)
class Normal(Prior):
    r"""The normal prior, whose MAP estimate is ridge regression.

    :math:`\lVert Xw - y\rVert^2 + \lambda\lVert w\rVert^2` is ``fixed={"sigma": 1}`` with
    ``scale=λ**-0.5``.

    Parameters
    ----------
    loc : float or array, default 0
    scale : float, array or "evidence"
        The standard deviation, in the units of the coefficient. ``"evidence"`` picks the scale
        that maximises `Fit.log_evidence`. An infinite scale is flat.

    Examples
    --------
    >>> import mlmap
    >>> prior = mlmap.priors.Normal(scale=1.0)
    >>> fit = mlmap.regress([1, 2], [3, 6], intercept=False, fixed={"sigma": 1}, prior=prior)
    >>> round(float(fit.coef["x0"]), 6)  # Σxy / (Σx² + 1)
    2.5
    """

    loc: Any = 0.0
    scale: Any = None

    @property
    def is_open(self) -> bool:
        return isinstance(self.scale, str) and self.scale == "evidence"

    @staticmethod
    def _smooth(value: Any, *settings: Any) -> Any:
        loc, scale = settings
        return log_normal((value - loc) / scale, log(scale))

    def _settings(self) -> tuple[Any, ...]:
        return self.loc, self.scale

    def _vertex(self) -> Any:
        return self.loc


@dataclass(frozen=True, eq=False)
class Laplace(Prior):
    r"""The Laplace prior :math:`e^{-|b - loc|/scale} / 2 scale`, whose MAP estimate is the lasso.

    Parameters
    ----------
    loc : float or array, default 0
    scale : float or array
        One over the L1 strength on the summed log-likelihood.

    Examples
    --------
    >>> import mlmap
    >>> prior = mlmap.priors.Laplace(scale=0.5)
    >>> X, y = [[1.0, 0.0], [0.0, 1.0]], [5.0, 1.0]
    >>> mlmap.regress(X, y, intercept=False, fixed={"sigma": 1}, prior=prior).coef.round(6).tolist()
    [3.0, 0.0]
    """

    loc: Any = 0.0
    scale: Any = None

    @staticmethod
    def _smooth(value: Any, *settings: Any) -> Any:
        return 0 * value - log(2 * settings[0])

    def _settings(self) -> tuple[Any, ...]:
        return (self.scale,)

    def _sharp(self) -> tuple[Any, Any]:
        return 1 / self.scale, self.loc

    def times(self, strength: float) -> Self:
        return replace(self, scale=self.scale / strength)


@dataclass(frozen=True, eq=False)
class ElasticNet(Prior):
    r"""The prior with log-density :math:`-l_1 |b| - l_2 b^2 / 2`, plus its normalising constant.

    Parameters
    ----------
    l1, l2 : float or array
        Strengths on the summed log-likelihood: n times those of glmnet and scikit-learn.

    Examples
    --------
    >>> import mlmap
    >>> prior = mlmap.priors.ElasticNet(l1=2.0, l2=0.5)
    >>> X, y = [[1.0, 0.0], [0.0, 1.0]], [5.0, 1.0]
    >>> mlmap.regress(X, y, intercept=False, fixed={"sigma": 1}, prior=prior).coef.round(6).tolist()
    [2.0, 0.0]
    """

    l1: Any = 0.0
    l2: Any = 0.0

    @staticmethod
    def _smooth(value: Any, *settings: Any) -> Any:
        l2, log_area = settings
        return -l2 * value**2 / 2 - log_area

    def _settings(self) -> tuple[Any, ...]:
        l1, l2 = np.asarray(self.l1), np.asarray(self.l2)
        with np.errstate(all="ignore"):
            area = np.where(l2 > 0, np.sqrt(2 * np.pi / l2) * erfcx(l1 / np.sqrt(2 * l2)), 2 / l1)
        return self.l2, np.log(area)

    def _sharp(self) -> tuple[Any, Any]:
        return self.l1, 0.0

    def _vertex(self) -> Any:
        return 0.0

    def _flat(self) -> Any:
        return self.l1 + self.l2 == 0

    def times(self, strength: float) -> Self:
        return replace(self, l1=self.l1 * strength, l2=self.l2 * strength)


@dataclass(frozen=True, eq=False)
class StudentT(Prior):
    """Student's t prior, which shrinks small coefficients and spares large ones.

    Parameters
    ----------
    df : float or array
        Degrees of freedom; 1 is the Cauchy.
    scale : float or array
    loc : float or array, default 0

    Examples
    --------
    >>> import mlmap
    >>> prior = mlmap.priors.StudentT(df=1, scale=2.5)
    >>> mlmap.regress([1, 2, 3, 4], [0, 0, 1, 1], family="bernoulli", prior=prior).status
    'converged'
    """

    df: Any = None
    scale: Any = None
    _: KW_ONLY
    loc: Any = 0.0

    @staticmethod
    def _smooth(value: Any, *settings: Any) -> Any:
        df, loc, scale = settings
        return log_student((value - loc) / scale, log(scale), df)

    def _settings(self) -> tuple[Any, ...]:
        return self.df, self.loc, self.scale


@dataclass(frozen=True)
class Jeffreys:
    """Jeffreys' prior, the root determinant of the information: Firth's bias reduction.

    It covers all coefficients, the intercept included, and keeps them finite under separation.
    In `mlmap.fit` it uses the observed information of all free parameters.

    Examples
    --------
    >>> import mlmap
    >>> prior = mlmap.priors.Jeffreys()
    >>> fit = mlmap.regress("y ~ 1", {"y": [1, 1, 1]}, family="bernoulli", prior=prior)
    >>> round(float(fit.predict()[0]), 6)  # (3 + 1/2) / (3 + 1)
    0.875
    """
