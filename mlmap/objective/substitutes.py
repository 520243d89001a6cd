"""Traces that stand in for a few of JAX's own functions, and have the same values."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective.special import log_beta

JAX_FOLDER = str(Path(jax.__file__).parent)


def body_of(call: Any) -> Any:
    """Return the jaxpr to put in the place of an equation, or None to keep it as it is."""
    if call.primitive.name == "jit":
        return _short_beta(call) or call.params["jaxpr"]
    return _in_floats(call) if call.primitive.name == "custom_jvp_call" else None


def _short_beta(call: Any) -> Any:
    """Replace ``betaln``, which is behind the t, beta and negative binomial densities.

    It has 900 operations, whose derivatives take seconds to compile.
    """
    if not _is_plain(call, call.params["jaxpr"], "_betaln"):
        return None
    if any(var.aval.dtype != np.float64 for var in (*call.invars, *call.outvars)):
        return None
    with jax.enable_x64(True):
        return log_beta.trace(*(var.aval for var in call.invars)).jaxpr


def _in_floats(call: Any) -> Any:
    """Replace the functions that have no slope when given whole numbers or truth values."""
    given, body = [var.aval for var in call.invars], call.params["call_jaxpr"]
    if not _is_plain(call, body, "xlogy", "xlog1py", "poch"):
        return None
    if all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in given):
        return None
    function = getattr(jax.scipy.special, body.debug_info.func_name)
    dtype = call.outvars[0].aval.dtype
    with jax.enable_x64(True):
        return jax.make_jaxpr(lambda *args: function(*(a.astype(dtype) for a in args)))(*given)


def is_from_jax(body: Any, *names: str) -> bool:
    """Whether `body` is the trace of one of these functions of JAX's."""
    return body.debug_info.func_name in names and JAX_FOLDER in body.debug_info.func_src_info


def _is_plain(call: Any, body: Any, *names: str) -> bool:
    """Whether it calls one of these functions of JAX's, on two values that simply broadcast."""
    if not is_from_jax(body, *names) or (len(call.invars), len(call.outvars)) != (2, 1):
        return False
    # Under `vmap` the axes may not line up as they do in broadcasting.
    whole, shapes = call.outvars[0].aval.shape, [var.aval.shape for var in call.invars]
    return len(whole) == len(set(whole)) and all(
        not shape or (len(shape) == len(whole) and all(n in (1, m) for n, m in zip(shape, whole)))
        for shape in shapes
    )
