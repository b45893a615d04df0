import os
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

from mlxrt.system import blas

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a Mac has Accelerate")

REPORT = "from mlxrt.system import blas; blas.bind(); blas.warn_if_slow(); print(blas.describe())"
MULTIPLY = "import mlx.core as mx; assert (mx.ones((1, 8)) @ mx.ones((8, 2))).tolist() == [[8, 8]]"


def start(script, home, **variables):
    environment = {**os.environ, "MLXRT_HOME": str(home), **variables}
    return subprocess.Popen(
        [sys.executable, "-c", script],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output(process):
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return stdout, stderr


@pytest.mark.parametrize("rows", [1, 2, 7])
@pytest.mark.parametrize("transposed", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_products_match_numpy(rows, transposed):
    assert "scipy-openblas32" in blas.describe()
    random = np.random.default_rng(rows)
    a, b, c = (random.random(shape, np.float32) for shape in [(rows, 37), (37, 19), (rows, 19)])
    x, y = (
        mx.array(m.T.copy()).T if t else mx.array(m)
        for m, t in zip((a, b), transposed, strict=True)
    )
    np.testing.assert_allclose(x @ y, a @ b, rtol=1e-5)
    np.testing.assert_allclose(mx.addmm(mx.array(c), x, y, 2.0, 0.5), 2 * a @ b + c / 2, rtol=1e-5)


def test_the_linker_gives_mlx_the_bridge(tmp_path):
    _, bindings = output(start(f"{REPORT}; {MULTIPLY}", tmp_path, LD_DEBUG="bindings"))
    (line,) = [line for line in bindings.splitlines() if "libmlx" in line and "cblas_sgemm" in line]
    assert str(tmp_path) in line


def test_processes_that_start_together_share_one_bridge_and_repair_it(tmp_path):
    for process in [start(REPORT, tmp_path) for _ in range(3)]:
        assert output(process) == ("OpenBLAS (scipy-openblas32)\n", "")
    (bridge,) = (tmp_path / "cache").iterdir()
    assert "scipy" in output(start(REPORT, tmp_path, PATH=""))[0]  # No compiler is needed now.
    bridge.write_bytes(b"damaged")
    assert "scipy" in output(start(REPORT, tmp_path))[0]


def test_without_a_compiler_mlx_still_works(tmp_path):
    stdout, stderr = output(start(f"{REPORT}; {MULTIPLY}", tmp_path, PATH=""))
    assert stdout == "OpenBLAS (system)\n" or "install a C compiler" in stderr
    assert not list((tmp_path / "cache").iterdir())


def test_binding_too_late_warns(tmp_path):
    _, stderr = output(start(f"import mlx.core; {REPORT}", tmp_path))
    assert "import mlxrt before mlx" in stderr
