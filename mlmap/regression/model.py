"""Assemble a regression's rows, designs and priors into a problem for the engine."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, cast

import jax
import numpy as np
import scipy.linalg
from scipy import sparse

from mlmap.errors import listing
from mlmap.families.continuous import gaussian
from mlmap.families.links import LINKS
from mlmap.inference.problem import Options, Problem
from mlmap.inference.solved import Rows
from mlmap.objective import devices
from mlmap.objective.base import Array, Likelihood, total
from mlmap.objective.chain import Predictor
from mlmap.objective.condensed import Condensed
from mlmap.objective.constraints import Marker
from mlmap.objective.leaves import Leaf, LinearLeaf, make_leaf
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.parameters import Layout
from mlmap.objective.stepped import Stepped
from mlmap.objective.streams import checksum
from mlmap.objective.team import Team
from mlmap.objective.workers import map_blocks
from mlmap.priors import Jeffreys
from mlmap.priors.terms import Assignment, assign
from mlmap.reading import described, on_device
from mlmap.regression import starts
from mlmap.regression.basis import COMPACT, SPARSE_FROM, Basis, conditioned
from mlmap.regression.condensing import WORTH_CONDENSING, can_condense, condensed
from mlmap.regression.fitted import Fitted
from mlmap.regression.jeffreys import jeffreys
from mlmap.regression.observation import Observation
from mlmap.regression.recipes import INTERCEPT
from mlmap.regression.sample import Sample, offset_of
from mlmap.regression.specification import Keywords
from mlmap.regression.table import COPY_CELLS
from mlmap.solvers.strategy import WIDE


class Model:
    """A family whose parameters are linear predictors, shared values, or known."""

    mean_function: Any = None  # a user's, in place of the first linear predictor
    chunks: Rows | None = None  # all the rows, if `sample` is only examples of them

    def __init__(
        self, sample: Sample, keywords: Keywords, options: Options, reusable: bool = False
    ) -> None:
        self.keywords, self.options, self.reusable = keywords, options, reusable
        self.spec, self.observation = sample.spec, sample.spec.observation
        self._notes = sample.table.dropped.notes()
        self._read(sample)
        self._checksums = self._summed()
        self.labels = {name: self._labels(name) for name in self.built}
        self._reads_once = (
            not reusable
            and can_condense(sample, self.built, keywords, options)
            and sample.table.n_rows * len(self.labels[self.spec.family.first]) > WORTH_CONDENSING
        )
        self.bases = {name: self._basis(name) for name in self.built}
        self._levels: dict[str, tuple[Array, float]] = {}
        self._check_fixed()
        self.layout = self._layout()
        self.problem = self._problem()

    @property
    def rows(self) -> Rows:
        """All the rows. As an attribute they would keep the model alive, through a cycle."""
        return self.chunks or described(lambda: [self], self.likelihood, Team(), None, self._notes)

    def _read(self, sample: Sample) -> None:
        self.sample = sample
        self.built = {
            name: recipe.build(sample.table) for name, recipe in self.spec.recipes.items()
        }
        self.offset, self.multiplier = offset_of(self.spec, sample.table)

    def on(self, sample: Sample) -> Model:
        """Return the same model on other rows. It must have been made `reusable`."""
        twin = copy.copy(self)
        twin._read(sample)
        twin.bases = {name: basis.on(twin.built[name]) for name, basis in self.bases.items()}
        twin.likelihood = on_device(twin._likelihood(), self.options.device)
        return twin

    def column(self, given: Any, argument: str) -> Any:
        """Return one more value for each fitted row, from a column's name or from an array."""
        return self.sample.table.column(given, argument)

    def fitted(self, values: Array) -> Fitted:
        """Return the model on its rows, at these natural values."""
        offsets = (self.offset, self.multiplier)
        return Fitted(self.spec, values, self.built, self.sample.columns, offsets, self.curve())

    @property
    def n_coef(self) -> int:
        """How many of the flat values, from the first, are coefficients."""
        return self.spec.n_curve + sum(map(len, self.labels.values()))

    @property
    def n_shared(self) -> int:
        """How many of the free values are the family's own, and alike in all rows."""
        return self.observation.kernel(Observation.log_density).n_shared

    @property
    def holds_coefficients(self) -> bool:
        """Whether ``fixed`` names any, rather than only the family's own parameters."""
        return not self.keywords.fixed.keys() <= self.spec.family.links.keys()

    @property
    def is_least_squares(self) -> bool:
        """Whether this is a Gaussian model with one estimated sigma, and nothing else."""
        observation = self.observation
        plain = observation.is_plain and self.keywords.prior is None
        return plain and observation.family is gaussian and observation.shared == ["sigma"]

    def _prefixes(self, name: str) -> list[str]:
        """Return what goes before the names of each of a parameter's predictors."""
        family = self.spec.family
        if name != family.first:
            return [f"{name}|"]
        if name not in family.sizes:
            return [""]
        return [f"{level}|" for level in (self.spec.levels or range(family.sizes[name] + 1))[1:]]

    def _labels(self, name: str) -> list[str]:
        return [
            prefix + label for prefix in self._prefixes(name) for label in self.built[name].names
        ]

    def _held(self, name: str) -> dict[int, float]:
        fixed, labels = self.keywords.fixed, self.labels[name]
        wanted = [key for key in fixed if key not in self.spec.family.links and key in labels]
        for key in wanted:
            if self.observation.size(name) > 1:
                raise ValueError(
                    f"fixed cannot hold {key!r}: {self.spec.family.name} has several predictors."
                )
            if (
                np.ndim(fixed[key])
                or np.asarray(fixed[key]).dtype.kind not in "iuf"
                or not np.isfinite(fixed[key])
            ):
                raise ValueError(f"fixed[{key!r}] must be one finite number.")
        return {labels.index(key): float(fixed[key]) for key in wanted}

    def _check_fixed(self) -> None:
        allowed = list(chain(list(self.spec.family.links)[1:], *self.labels.values()))
        for key in self.keywords.fixed:
            if key not in allowed:
                raise ValueError(
                    f"fixed names {key!r}, which the model does not have. It has "
                    f"{listing(allowed, 20)}."
                )

    def _basis(self, name: str) -> Basis:
        prior = self.keywords.prior
        # A prior on an intercept needs it to be a coordinate of its own.
        keys = map(str, prior) if isinstance(prior, Mapping) else ()
        centre = not any(key == "coef" or key.endswith(INTERCEPT) for key in keys)
        return conditioned(
            self.built[name],
            self.sample.columns["y"],
            self._held(name),
            centre=centre,
            rotate=prior is None,
            reusable=self.reusable,
            often=not self._reads_once,
        )

    def _linear_leaf(self, names: list[str]) -> LinearLeaf:
        bases = [self.bases[name] for name in names for _ in range(self.observation.size(name))]
        matrices, firsts = (
            [b.matrix for b in bases],
            np.cumsum([0, *(len(b.origin) for b in bases)]),
        )
        if len(bases) == 1:
            matrix = matrices[0]
        elif sum(m.shape[1] for m in matrices) > SPARSE_FROM:
            matrix = sparse.csr_array(sparse.block_diag([sparse.csr_array(m) for m in matrices]))
        else:
            matrix = scipy.linalg.block_diag(*matrices)
        return LinearLeaf(
            [label for name in names for label in self.labels[name]],
            matrix,
            np.concatenate([b.origin for b in bases]),
            np.concatenate([b.owners + first for b, first in zip(bases, firsts)]),
        )

    def _coefficients(self) -> tuple[dict[str, Any], list[Leaf], dict[str, Any]]:
        """Return the coefficients' part of ``params`` (as leaf numbers), its leaves, and constants.

        The constants are starting values for the family's parameters.
        """
        leaf, (first, *others) = self._linear_leaf(list(self.built)), self.built
        y = self.sample.columns["y"]
        start, values = self._from_least_squares() or (None, starts.constants(self.sample, y))
        leaf.start = np.concatenate(
            [
                self._level_start(first, values[first]) if start is None else start,
                *(self._level_start(name, values[name]) for name in others),
            ]
        )
        return {"coef": 0}, [leaf], values

    def _from_least_squares(self) -> tuple[Array, dict[str, Any]] | None:
        """Return a linear fit on the link's scale and constants for its residuals, if it suits."""
        first, y = self.spec.family.first, self.sample.columns["y"]
        free = self.keywords.prior is None and self.options.solver is None
        if not (free and starts.follows_link(self.observation, len(y))):
            return None
        link = LINKS[self.observation.link]
        (design, _, offset), line = self.predictor(first), link.forward(y)
        if self._condensed and (found := self._condensed.least_squares()):
            start, residuals = found[0], found[1] * np.array([-1.0, 1.0])
        elif starts.is_small(design):
            start, residuals = starts.least_squares(
                design, line if offset is None else line - offset
            )
        else:
            return None
        if starts.is_exact(residuals.std(), line):  # a start must leave sigma room to fall
            return start, starts.constants(self.sample, y)
        if self.observation.link == "identity":
            return start, starts.constants(self.sample, residuals)
        # The mean of a logarithm is not the logarithm of the mean, so the level is set again.
        centre = line.mean()
        values = starts.constants(self.sample, link.backward(centre + residuals))
        return start + (link.forward(values[first]) - centre) * self._level(first)[0], values

    def _level_start(self, name: str, value: Any) -> Array:
        """Return the free coefficients that make a predictor about constant at `value`."""
        if name not in self._levels:
            self._levels[name] = self._level(name)
        unit, offset = self._levels[name]
        return np.outer(starts.on_link(self.observation, name, value) - offset, unit).ravel()

    def _level(self, name: str) -> tuple[Array, float]:
        """Return the free coefficients of a predictor of 1, and the typical offset."""
        (design, _, offset), basis = self.predictor(name), self.bases[name]
        unit = np.zeros(design.width)
        if self.built[name].intercept and basis.owners[:1].tolist() == [0]:
            unit[0] = 1 / basis.matrix[0, 0]
        elif 0 < design.width <= WIDE and not self.spec.recipes[name].absorbed:
            unit = starts.least_squares(design, np.ones(design.n_rows))[0]
        if offset is None or self.observation.link_of(name) != "log":
            return unit, 0.0 if offset is None else offset.mean()
        return unit, offset.max() + np.log(np.exp(offset - offset.max()).mean())

    def starts_for(self, members: Iterable[tuple[Array, Any]]) -> Array:
        """Return a start for each member of a batch, given its response and its rows."""
        found = []
        for y, rows in members:
            columns = {key: column[rows] for key, column in self.sample.columns.items()} | {"y": y}
            found.append(starts.constants(self.sample._replace(columns=columns), y))

        def each(name: str) -> Array:
            return np.reshape([values[name] for values in found], (len(found), -1))

        observation = self.observation
        levels = [self._level_start(name, each(name)) for name in self.built]
        shared = [observation.constraint(name).free(each(name)) for name in observation.shared]
        return np.hstack([part.reshape(len(found), -1) for part in levels + shared])

    def _layout(self) -> Layout:
        tree, leaves, values = self._coefficients()
        taken, family = {name for leaf in leaves for name in leaf.names()}, self.spec.family
        for name in (name for name in family.links if name not in self.built):
            known = name in self.observation.known
            value = self.keywords.fixed[name] if known else values[name]
            if name in family.sizes and np.shape(value) != (family.sizes[name],):
                raise ValueError(f"fixed[{name!r}] must hold {family.sizes[name]} values.")
            if known and name not in family.sizes and (isinstance(value, str) or np.ndim(value)):
                continue  # one value a row is data, not a parameter
            marker = Marker(
                np.reshape(value, (-1,) if name in family.sizes else ()),
                self.observation.constraint(name),
                known,
            )
            tree[name] = len(leaves)
            leaves.append(
                make_leaf(
                    f"family.{name}" if name in taken else name, marker, f"The start of {name}"
                )
            )
        numbers, treedef = jax.tree.flatten(tree)
        layout = Layout(leaves, treedef, np.argsort(numbers).tolist())
        place = self.spec.n_curve
        for name, labels in self.labels.items():
            self.spec.places[name], place = place, place + len(labels)
        self.spec.places |= {
            name: layout.natural_slices[tree[name]].start
            for name in family.links
            if name in tree and name not in self.built
        }
        return layout

    def predictor(self, name: str) -> Predictor:
        """Return a parameter's predictor in the free coordinates."""
        given = self.offset if name == self.spec.family.first else None
        offsets = [part for part in (given, self.bases[name].offset) if part is not None]
        return Predictor(
            self.bases[name].design,
            self.observation.size(name),
            total(offsets) if offsets else None,
        )

    def _likelihood(self) -> Likelihood:
        density, sample = self.observation.kernel(Observation.log_density), self.sample
        known = list(sample.columns)[len(self.observation.columns) :]
        if known and all(isinstance(self.spec.sources.get(key, 0.0), float) for key in known):
            density = density.with_constants(len(known))
        predictors = [self.predictor(name) for name in self.built]
        parts = density, predictors, list(sample.columns.values()), sample.weights
        narrow = self.observation.narrow
        return LinearLikelihood(*parts) if narrow is None else Stepped(*parts, narrow)

    @cached_property
    def _condensed(self) -> Condensed | None:
        """The likelihood in condensed form, if it has one and stays on the host."""
        if not self._reads_once:
            return None
        name, linear = self.spec.family.first, cast(LinearLikelihood, self._likelihood())
        if devices.chosen(self.options.device, linear.arrays) is not None:
            return None
        level = (
            self._level_start(name, linear.columns[0].mean())
            if self.built[name].intercept
            else None
        )
        return condensed(linear, self.sample, level)

    def _problem(self) -> Problem:
        linear: Any = self._condensed or self._likelihood()
        self.likelihood, start = on_device(linear, self.options.device), self.layout.start
        problem = Problem(
            self.layout,
            self.likelihood,
            start,
            nearly_convex=True,
            kinked=linear.is_piecewise_linear(start),
        )
        if self.options.solver is not None:  # first-order steps need columns of one size
            n = self.sample.table.n_rows
            sizes = [
                np.tile(d.squares(np.full((1, n), 1 / n))[0], count)
                for d, count, _ in map(self.predictor, self.built)
            ]
            scale = np.sqrt(
                np.concatenate([*sizes, np.ones(self.layout.size - sum(map(len, sizes)))])
            )
            problem = replace(problem, scale=np.where(scale > 0, scale, 1.0))
        if isinstance(self.keywords.prior, Jeffreys):
            prior = jeffreys(self.sample, self.predictor(self.spec.family.first))
            return replace(problem, priors=[prior])
        return problem

    def assignment(self, prior: Any) -> Assignment:
        """Return which values each prior covers. One prior covers all but the intercepts."""
        if prior is None or isinstance(prior, Jeffreys):
            return []
        groups, intercepts = self.layout.groups(), []
        for name, built in self.built.items():
            for k, prefix in enumerate(self._prefixes(name)):
                first = self.spec.places[name] + k * len(built.names)
                intercepts += [first] * built.intercept
                for term, places in built.terms.items():
                    for key in {
                        prefix + term,
                        term if name == self.spec.family.first else prefix + term,
                    }:
                        groups[key] = [*groups.get(key, []), *(first + place for place in places)]
        return assign(
            prior,
            np.delete(np.arange(self.n_coef), intercepts),
            groups,
            self.layout.names,
            "prior",
        )

    def rebuilt(self, problem: Problem) -> Problem:
        """Return `problem` as the user's own functions would make it now."""
        self.spec.check_unchanged()
        if self._summed() != self._checksums:
            raise ValueError("The table has changed.")
        return replace(problem, likelihood=problem.likelihood.reread())

    def _summed(self) -> list[int]:
        """Return checksums of a table that the likelihood may have copied, and so cannot watch."""
        table = self.sample.table
        vectors = table.vectors() if COPY_CELLS < table.cells <= 2 * COMPACT else []
        vectors = [vector for vector in vectors if not devices.is_resident(vector)]
        return map_blocks(checksum, vectors) if vectors else []

    def curve(self) -> Any:
        """Return the user's mean function on the training rows, of which here there is none."""
        return None
