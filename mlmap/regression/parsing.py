"""Read a formula's terms with formulaic, and ask it which factors lose a level."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pandas as pd

from mlmap.errors import warn

FactorKey = tuple[str, bool]  # a factor's text, and whether it is an expression or just a name
Term = tuple[FactorKey, ...]  # the intercept is the empty term
Coding = tuple[tuple[FactorKey, bool], ...]  # factors, and whether each drops a level

_ALL_OTHERS = re.compile(r"(?<![\w.`])\.(?![\w.`])")


class Parsed(NamedTuple):
    """A formula's response, if it has one, and its terms."""

    response: FactorKey | None
    terms: tuple[Term, ...]
    collapsed: tuple[str, ...]  # factors raised to a power, which formula algebra ignores


def parse(formula: Any, columns: Any, argument: str = "formula") -> Parsed:
    """Parse `formula`, in which a dot stands for the rest of `columns`."""
    if not isinstance(formula, str):
        raise TypeError(f"{argument} must be text, such as 'y ~ x', not {type(formula).__name__}.")
    available = tuple(map(str, columns)) if _ALL_OTHERS.search(formula) else ()
    try:
        parsed = _parse(formula, available)
    except Exception as error:  # formulaic's own errors, and Python's for an expression
        reason = re.sub(r"\x1b\[[\d;]*m", "", str(error)).splitlines()[0]
        raise ValueError(
            f"{argument} {formula!r} cannot be read: {reason} "
            "Put backticks around a name that holds spaces or symbols: `unit price`."
        ) from error
    for name in parsed.collapsed:
        warn(
            f"In a formula, a power of {name} means just {name}. For its square write I({name}**2)."
        )
    return parsed


@lru_cache(maxsize=256)
def _parse(formula: str, available: tuple[str, ...]) -> Parsed:
    from formulaic import Formula, SimpleFormula
    from formulaic.parser.algos.tokenize import tokenize

    parsed: Any = Formula(formula, _context={"__formulaic_variables_available__": available})
    left, right = (None, parsed) if isinstance(parsed, SimpleFormula) else (parsed.lhs, parsed.rhs)
    if not isinstance(right, SimpleFormula) or not isinstance(left, SimpleFormula | None):
        raise ValueError("It has several parts. Give further predictors in formulas=.")
    responses = [_term(term) for term in left or ()]
    if len(responses) > 1 or any(len(term) != 1 for term in responses):
        raise ValueError("It needs one response on the left of ~.")
    tokens = list(tokenize(formula))
    collapsed = [
        a.token for a, b in zip(tokens, tokens[1:]) if b.token in ("**", "^") and a.token != ")"
    ]
    return Parsed(
        responses[0][0] if responses else None, tuple(map(_term, right)), tuple(collapsed)
    )


def _term(term: Any) -> Term:
    factors = [(factor.expr, factor.eval_method.value) for factor in term.factors]
    if any(method == "literal" and text != "1" for text, method in factors):
        raise ValueError(f"It has the constant in {term}. To scale a column, write I(2 * x).")
    return tuple((text, method == "python") for text, method in factors if method != "literal")


@lru_cache(maxsize=256)
def codings(terms: tuple[Term, ...], spanning: frozenset[FactorKey]) -> list[list[Coding]]:
    """Return for each term the products of factors that code it without repeating a column.

    The `spanning` factors are those, like categories, whose columns add up to a constant.
    """
    if not any(len(term) > 1 and spanning.intersection(term) for term in terms):
        return _main_effects(terms, spanning)
    from formulaic import Formula

    # The answer depends only on the kinds of factor, so two rows of stand-ins are enough.
    keys = list(dict.fromkeys(key for term in terms for key in term))
    names = {key: f"f{i}" for i, key in enumerate(keys)}
    frame = pd.DataFrame(
        {names[k]: pd.Categorical([0, 1]) if k in spanning else [0.0, 1.0] for k in keys}
    )
    texts = [":".join(names[key] for key in term) or "1" for term in terms]
    spec: Any = Formula(texts, _ordering="none").get_model_matrix(frame, output="numpy").model_spec
    return [
        [
            tuple((keys[int(f.factor.expr[1:])], f.reduced) for f in scoped.factors)
            for scoped in row.scoped_terms
        ]
        for row in spec.structure
    ]


def _main_effects(terms: Sequence[Term], spanning: frozenset[FactorKey]) -> list[list[Coding]]:
    coded, has_constant = [], () in terms
    for term in terms:
        coded.append([tuple((key, key in spanning and has_constant) for key in term)])
        has_constant = has_constant or bool(spanning.intersection(term))
    return coded
