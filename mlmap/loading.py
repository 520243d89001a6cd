"""Open a saved fit or model."""

from collections.abc import Callable
from typing import Any

from mlmap.families.family import Family
from mlmap.inference import archive
from mlmap.inference.result import Fit
from mlmap.regression.result import RegressionFit

_KINDS: dict[str, type[Fit]] = {"Fit": Fit, "RegressionFit": RegressionFit}


def load(
    path: archive.PathLike,
    *,
    family: Family | None = None,
    function: Callable[..., Any] | None = None,
) -> Any:
    """Open a file written by ``save``. Loading runs no code from the file.

    The fit has its estimates, default covariance and verdict, and predicts. What needs the
    training rows, such as a profile or another kind of covariance, raises. A model from
    `mlmap.models` comes back as its own class.

    Parameters
    ----------
    path : str or path
    family : Family, optional
        Your own family again, if the fit had one and is to predict.
    function : callable, optional
        The mean function of `fit_curve` again, likewise, or the energy of an `EnergyModel`.

    Raises
    ------
    ValueError
        If the file is damaged, is not a saved fit, or is from a newer mlmap.

    Examples
    --------
    >>> import pathlib, tempfile, mlmap
    >>> fit = mlmap.regress("y ~ x", {"x": [0, 1, 2], "y": [1.0, 2.0, 6.0]})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fit.save(pathlib.Path(folder, "line.mlmap"))
    ...     again = mlmap.load(pathlib.Path(folder, "line.mlmap"))
    >>> again.predict({"x": [1]}).round(6)
    array([3.])
    """
    if not isinstance(family, Family | None) or not (function is None or callable(function)):
        raise TypeError(
            "family must be an mlmap.Family, and function the mean function of fit_curve."
        )
    state = archive.read(path)
    from mlmap import models  # on demand, to keep importing mlmap quick
    from mlmap.models.base import NeedsCode

    kinds = _KINDS | {name: getattr(models, name) for name in models.__all__}
    try:
        return kinds[state["kind"]]._restored(state, family=family, function=function)
    except NeedsCode as error:
        raise ValueError(str(error)) from None
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, SyntaxError) as error:
        raise archive.damaged(path, error) from error
