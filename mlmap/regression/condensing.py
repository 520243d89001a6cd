"""Decide which regressions are fitted on `Condensed` rows."""

from collections.abc import Mapping

import numpy as np

from mlmap.families.continuous import gaussian
from mlmap.inference.problem import Options
from mlmap.objective.base import Array
from mlmap.objective.condensed import Condensed
from mlmap.objective.linear import LinearLikelihood
from mlmap.priors import Normal
from mlmap.regression import starts
from mlmap.regression.recipes import Built
from mlmap.regression.response import fixed_key
from mlmap.regression.sample import Sample
from mlmap.regression.specification import Keywords
from mlmap.solvers.strategy import WIDE

WORTH_CONDENSING = 2**13  # cells, for one fit
_WIDEST = 2500  # dense columns, whose cross-products cost as much as a matrix-free search
_LONG = 100_000  # rows
_POWERS = {"var_weights": 1.0, fixed_key("sigma"): -2.0}  # of each column in a row's precision


def can_condense(
    sample: Sample, built: Mapping[str, Built], keywords: Keywords, options: Options, count: int = 1
) -> bool:
    """Whether rows far outnumber columns, and matter only through their squared residuals.

    A larger `count` of responses share the work, and so need fewer rows to gain by it.
    """
    observation, design = sample.spec.observation, built[sample.spec.family.first].design
    squares = observation.family is gaussian and observation.link == "identity"
    alike = _POWERS.keys() >= set(list(sample.columns)[1:]) and len(built) == 1
    if not (squares and alike and options.solver is None):
        return False
    # Sparse columns are cheap to multiply as they are, and a lasso reads only some columns.
    reads_all = keywords.prior is None or isinstance(keywords.prior, Normal)
    widest = min(2 * design.dense_width, _WIDEST) if reads_all else 0
    held = sum(key in built[observation.family.first].names for key in keywords.fixed)
    return held < design.width <= min(max(WIDE, widest), design.n_rows * count // (count + 3))


def condensed(rows: LinearLikelihood, sample: Sample, level: Array | None) -> Condensed:
    """Return the rows condensed around a rough fit: the `level` one, or a better if that is cheap.

    Around a poor one, a response with little noise has to be read twice.
    """
    (design, _, offset), y = rows.predictors[0], rows.columns[0]
    if design.n_rows > max(_LONG, 200 * design.width) and design.width <= 2 * design.dense_width:
        level = starts.least_squares(design, y if offset is None else y - offset)[0]
    powers = [_POWERS[key] for key in list(sample.columns)[1:]]
    return Condensed(rows, np.zeros(design.width) if level is None else level, powers)
