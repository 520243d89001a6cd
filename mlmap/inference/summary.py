"""A fit in words and numbers, as text and as HTML. The verdict comes first."""

import html
import textwrap
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from mlmap.inference.record import Record

MAX_ROWS = 100
_COLOURS = {"converged": "#1a7f37", "boundary": "#bf8700", "unidentified": "#bf8700"}


class Summary(str):
    """Text that shows as itself at a prompt and as a table in Jupyter."""

    html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def render(status: str, verdict: str, lines: list[str], table: pd.DataFrame) -> Summary:
    """Lay out a verdict, lines of fact and a table."""
    more = [f"... and {len(table) - MAX_ROWS:,} more rows, in table()."] * (len(table) > MAX_ROWS)
    cells = table.head(MAX_ROWS).map(_cell)
    if "p_value" in cells:
        cells["p_value"] = [_cell(p, 3) for p in table["p_value"].head(MAX_ROWS)]
    paragraphs = [textwrap.fill(line, 96, break_on_hyphens=False) for line in (verdict, *lines)]
    with pd.option_context("display.max_colwidth", None):
        summary = Summary("\n".join([*paragraphs, "", cells.to_string(col_space=10), *more]))
        body = cells.to_html(border=0, escape=True)
    colour = _COLOURS.get(status, "#cf222e")
    summary.html = (
        # The classes keep MathJax away from dollar signs in users' names.
        '<div class="mlmap-summary tex2jax_ignore mathjax_ignore">'
        f'<p style="border-left: 4px solid {colour}; padding-left: 8px">'
        f"<strong>{html.escape(verdict)}</strong></p>"
        f"<p>{'<br>'.join(map(html.escape, lines))}</p>{body}"
        f"{''.join(f'<p>{m}</p>' for m in more)}</div>"
    )
    return summary


def facts(record: Record, aic: float, bic: float) -> str:
    """Return the size and the scores of a fit in one line."""
    bound = "" if record.has_whole_ridge else "at most "
    parts = [f"{bound}{record.n_params:,} parameter{'s' * (record.n_params != 1)}"]
    if record.nobs is not None:
        parts.insert(0, f"{record.nobs:,.12g} row{'s' * (record.nobs != 1)}")
    parts.append(f"log-likelihood {record.log_likelihood:.7g}")
    if record.has_prior:
        parts.append(f"log-posterior {record.log_posterior:.7g}")
    if record.prior_scale is not None:
        parts.append(f"prior scale {record.prior_scale:.6g} by evidence")
    parts += [
        f"{name} {value:.7g}" for name, value in (("AIC", aic), ("BIC", bic)) if value == value
    ]
    return f"{', '.join(parts)}. Fitted on {record.device}."


def _cell(value: object, digits: int = 5) -> str:
    if not isinstance(value, float):
        return str(value)
    return "-" if value != value else f"{value:#.{digits}g}".rstrip(".") if value else "0"
