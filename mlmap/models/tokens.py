"""Sequences of tokens, as python-crfsuite takes them, read into a sparse matrix."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, repeat
from typing import Any

import numpy as np
from scipy import sparse

from mlmap.objective.base import Array


def listed(items: Any, name: str, expected: str) -> list[Any]:
    """Return `items` as a list, refusing the strings and dicts that would iterate by accident."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{name} is of type {type(items).__name__}, expected {expected}.")
    return list(items)


def read(sequences: Any, known: dict[str, int] | None = None) -> tuple[Any, Array, dict[str, int]]:
    """Return a matrix with a row for each token, each sequence's length and each feature's column.

    Given the `known` columns, other features are ignored.
    """
    names: list[Any] = []
    ends, lengths, places, amounts = [0], [], [], []
    for i, sequence in enumerate(listed(sequences, "sequences", "a list of sequences")):
        tokens = listed(sequence, f"sequences[{i}]", "a list of tokens")
        lengths.append(len(tokens))
        for j, token in enumerate(tokens):
            if type(token) is list:
                names += token
            elif isinstance(token, Mapping):
                for name, amount in _features(token, "", (i, j)):
                    if amount != 1:
                        places.append(len(names))
                        amounts.append(amount)
                    names.append(name)
            else:
                names += listed(token, f"sequences[{i}][{j}]", "a list of features or a dict")
            ends.append(len(names))
    if not all(issubclass(kind, str) for kind in set(map(type, names))):
        wrong = next(name for name in names if not isinstance(name, str))
        raise TypeError(
            f"A token's features must be strings, not {wrong!r}. Give numbers in a dict, as in "
            "{'length': 3.0}."
        )
    if known is None:
        known = dict(zip(map(str, dict.fromkeys(names)), count()))
    columns = np.fromiter(map(known.get, names, repeat(-1)), np.int32, len(names))
    values = np.ones(len(names))
    values[places] = amounts
    rows, seen = np.repeat(np.arange(len(ends) - 1), np.diff(ends)), columns >= 0
    shape = (len(ends) - 1, len(known))
    matrix = sparse.csr_array((values[seen], (rows[seen], columns[seen])), shape)
    return matrix, np.array(lengths, int), known


def _features(token: Any, prefix: str, where: tuple[int, int]) -> Iterator[tuple[str, float]]:
    for key, value in token.items():
        name = f"{prefix}{key}"
        if isinstance(value, str):
            yield f"{name}:{value}", 1.0
        elif isinstance(value, Mapping):
            yield from _features(value, f"{name}:", where)
        elif isinstance(value, list | tuple | set | frozenset):
            yield from ((f"{name}:{item}", 1.0) for item in value)
        elif isinstance(value, numbers.Real | np.bool_) and abs(value) < 1e100:
            yield name, float(value)
        else:
            raise ValueError(
                f"Feature {name!r} of sequences[{where[0]}][{where[1]}] is {value!r}, expected a "
                "finite number below 1e100 in size, a string, a list of strings or a dict."
            )
