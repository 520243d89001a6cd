"""The device path, on CPU devices and on a GPU if there is one, and several processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import mlmap
from mlmap.objective import devices
from tests.test_streams import INIT, assert_same, chunked, line, rows


def check_placed_fits(device, lengths=(1001, 30_001)):
    for n in lengths:
        data, prior = rows(n), mlmap.priors.Normal(scale=0.1)
        placed, plain = (
            mlmap.fit(line, INIT, data, weights="w", device=d, progress=False)
            for d in (device, "cpu")
        )
        assert_same(placed, plain)
        assert_same(placed, plain, cluster="firm")
        placed, plain = (
            mlmap.regress("y ~ x * g", data, "poisson", prior=prior, device=d, progress=False)
            for d in (device, "cpu")
        )
        assert_same(placed, plain)
        assert_same(placed, plain, kind="HC3")
    return placed


def test_one_device():
    device = jax.devices()[0]
    assert f"Fitted on {device.device_kind}" in check_placed_fits(device).summary()


def test_sparse_float32_streams_and_verdicts_on_a_device(random):
    device, data = jax.devices()[0], rows(500)
    X = sparse.random(500, 5, 0.3, "csr", np.float32, random)
    for matrix in (X, X.toarray()):
        assert_same(
            mlmap.regress(matrix, data.y, device=device),
            mlmap.regress(X.toarray().astype(float), data.y),
        )
    assert_same(
        mlmap.regress("y ~ x + g", chunked(data), device=device, progress=False),
        mlmap.regress("y ~ x + g", data),
    )
    with pytest.warns(mlmap.FitWarning):
        assert mlmap.regress([0, 0, 1, 1], [2, 3, 0, 0], "poisson", device=device).flagged == ["x0"]


def test_data_too_large_for_the_device_streams_through_it(monkeypatch):
    monkeypatch.setattr(devices, "PIECE_BYTES", 4096)
    monkeypatch.setattr(devices.Placement, "holds", lambda *_: False)
    data = rows(1001)
    assert_same(mlmap.fit(line, INIT, data, device=jax.devices()[0]), mlmap.fit(line, INIT, data))


def test_asking_for_an_absent_gpu_gives_the_install_command():
    if jax.default_backend() == "gpu":
        pytest.skip("there is a GPU")
    with pytest.raises(ValueError, match=r"pip install.*cuda"):
        mlmap.regress([1, 2, 3], [1, 2, 4], device="gpu")


def on_four_devices():
    four, data = jax.devices(), rows(4000)
    assert check_placed_fits(four, [1001]).device == "4 × cpu"
    assert check_placed_fits(four[:3]).device == "3 × cpu"
    placed, plain = (
        mlmap.fit_many(line, INIT, data[data.firm < 19], by="firm", device=d) for d in (four, None)
    )
    assert_allclose(placed.table(), plain.table(), rtol=1e-7)
    # Data that is already sharded stays where it is.
    placement = devices.Placement(tuple(four))
    resident = {name: placement.put(data[name].to_numpy(), True) for name in "xy"}
    fit = mlmap.fit(line, INIT, resident)
    assert fit.device == "4 × cpu"
    assert_same(fit, mlmap.fit(line, INIT, data))
    fit = mlmap.regress(placement.put(data[["x"]].to_numpy(), True), resident["y"])
    assert fit.device == "4 × cpu"
    assert_same(fit, mlmap.regress(data[["x"]].to_numpy(), data.y))


def with_data_on_the_second_device():
    second = devices.Placement((jax.devices()[1],))
    for data in (rows(1000)[:500], rows(1000)[500:]):  # of one shape, so they share a trace
        x, y, w = (np.array(data[name], float) for name in "xyw")
        resident = {"x": second.put(x, True), "y": second.put(y, True)}
        fit = mlmap.fit(line, INIT, resident, weights=second.put(w, True))
        assert_same(fit, mlmap.fit(line, INIT, data, weights="w"))
        X = np.c_[x + data.index[0], x**2]
        X[3, 0] = np.nan
        with pytest.warns(mlmap.FitWarning, match="Dropped 1 "):
            placed, plain = (
                mlmap.regress(put(X), put(y), "poisson", weights=put(w))
                for put in (lambda array: second.put(array, True), np.asarray)
            )
        assert fit.device == placed.device == "cpu"
        assert_same(placed, plain, kind="HC3")
        assert_allclose(placed.predict(second.put(X[:3], True)), plain.predict(X[:3]), rtol=1e-6)


def in_two_processes(address, me):
    jax.distributed.initialize(
        address, 2, me, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    alone = {"device": jax.local_devices()[0]}
    for n in (600, 60_000):
        data, prior = rows(n), mlmap.priors.Normal(scale=0.1)
        mine = data[: n // 3] if me else data[n // 3 :]  # one process lacks most levels
        plain = mlmap.regress("y ~ x + g", data, "poisson", prior=prior, **alone)
        for share in (mine, chunked(mine), data[: n * me]):
            shared = mlmap.regress("y ~ x + g", share, "poisson", prior=prior)
            assert_same(shared, plain)
        assert_same(shared, plain, kind="HC3")
        shared, plain = (
            mlmap.fit(line, INIT, mine, log_prior={"b": prior}),
            mlmap.fit(line, INIT, data, log_prior={"b": prior}, **alone),
        )
        assert_same(shared, plain, cluster="firm")
    print(shared.table().estimate.tolist())
    with pytest.raises(ValueError if me else RuntimeError, match="must be a whole number"):
        mlmap.regress("y ~ x", mine.assign(y=mine.y - 100 * me), "poisson")


def child(call, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = [sys.executable, "-c", f"from tests.test_devices import *; {call}"]
    environment |= {"JAX_PLATFORMS": "cpu"} | variables
    return subprocess.Popen(
        command, cwd=Path(__file__).parents[1], env=environment, stdout=subprocess.PIPE, text=True
    )


def finished(*children):
    try:
        outputs = [process.communicate(timeout=280)[0] for process in children]
    finally:
        for process in children:
            process.kill()
    assert [process.returncode for process in children] == [0] * len(children)
    return outputs


def test_four_devices():
    finished(child("on_four_devices()", JAX_NUM_CPU_DEVICES="4"))


def test_data_on_one_other_device():
    finished(child("with_data_on_the_second_device()", JAX_NUM_CPU_DEVICES="2"))


def test_two_processes():
    try:
        loopback = socket.gethostbyname(socket.gethostname()).startswith("127.")
    except OSError:
        loopback = False
    if not loopback:
        pytest.skip("Gloo binds to the host's name, which here is not a loopback address")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    outputs = finished(*(child(f"in_two_processes({address!r}, {me})") for me in (0, 1)))
    assert outputs[0].splitlines()[-1] == outputs[1].splitlines()[-1]
