"""The saved form of a fit: a ZIP archive of one JSON header and NumPy arrays. No code, no rows."""

import collections
import io
import json
import os
import secrets
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from mlmap.objective.team import Team

FORMAT = "mlmap"
VERSION = 1
_HEADER = "header.json"

PathLike = str | os.PathLike[str]


def write(path: PathLike, content: dict[str, Any]) -> None:
    """Write `content` so that `path` holds either its old bytes or all of the new ones."""
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{secrets.token_hex(8)}.mlmap-part")
    try:
        with open(scratch, "xb") as file:
            if target.exists():
                scratch.chmod(target.stat().st_mode)
            _dump(content, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        scratch.unlink(missing_ok=True)


def read(path: PathLike) -> dict[str, Any]:
    """Return what `write` was given."""
    with open(path, "rb") as file:
        try:
            version, content = _load(file)
        except Exception as error:
            raise damaged(path, error) from error
    if version > VERSION:
        raise ValueError(
            f"{os.fspath(path)} has format version {version}, from a newer mlmap than this one, "
            f"which reads up to version {VERSION}. Upgrade mlmap to open it."
        )
    return dict(content)


def gathered(team: Team, content: Any) -> list[Any]:
    """Return every process's `content`, which travels in the same form as in a file."""
    if team.size == 1:
        return [content]
    _dump(content, buffer := io.BytesIO())
    return [_load(io.BytesIO(payload))[1] for payload in team.gather(buffer.getvalue())]


def _dump(content: Any, file: IO[bytes]) -> None:
    arrays: list[Any] = []
    header = json.dumps({"format": FORMAT, "version": VERSION, "content": _encode(content, arrays)})
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), header)
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _load(file: IO[bytes]) -> tuple[int, Any]:
    archive = zipfile.ZipFile(file)
    # Nothing is compressed, so no file can unpack to more than its own size.
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise ValueError("it has compressed members")
    header = json.loads(archive.read(_HEADER))
    if header["format"] != FORMAT:
        raise ValueError("its header names another format")
    version = header["version"]
    return version, _decode(header["content"], archive) if version <= VERSION else None


def damaged(path: PathLike, error: Exception) -> ValueError:
    """Return the error for a file that cannot be read as a fit."""
    return ValueError(
        f"{os.fspath(path)} is not a saved mlmap fit, or is truncated or damaged ({error}). "
        "Only files written by .save() can be loaded."
    )


def _encode(value: Any, arrays: list[Any]) -> Any:
    """Return JSON for `value`, in which every object is a tag and its payload."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {"dict": [_encode(list(item), arrays) for item in value.items()]}
    if not isinstance(value, list | tuple):
        raise TypeError(f"A {type(value).__name__} cannot be saved as data.")
    items = [_encode(item, arrays) for item in value]
    if hasattr(value, "_fields"):
        return {"namedtuple": [type(value).__name__, list(value._fields), items]}
    return items if isinstance(value, list) else {"tuple": items}


def _decode(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_decode(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, payload),) = value.items()
    if tag == "array":
        with archive.open(f"{int(payload)}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)
    if tag == "namedtuple":
        name, fields, items = payload
        return collections.namedtuple(name, fields)(*_decode(items, archive))
    return {"float": float, "dict": dict, "tuple": tuple}[tag](_decode(payload, archive))
