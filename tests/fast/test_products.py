"""The small matrix products, and through them the vectors of fast/kernels/simd.py."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from tiny_runs import ROOT

from rightnet.fast.kernels import products


@pytest.mark.parametrize(("rows", "terms", "columns"), [(5, 130, 33), (1, 1, 1), (4, 7, 16), (7, 3, 47)])
def test_a_product_is_numpys_and_writes_nothing_beside_it(rows, terms, columns):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(rows, terms)).astype("f"), rng.normal(size=(terms, columns)).astype("f")
    out = np.ones((rows + 1, columns + 40), "f")
    expected = out.astype(float)
    expected[:rows, :columns] += x.astype(float) @ w
    products.add_product(out[:rows, :columns], x, w)
    np.testing.assert_allclose(out, expected, atol=3e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names the features of an x86 processor")
def test_vectors_of_eight_serve_a_processor_without_avx_512(tmp_path):
    code = """
import numpy as np
from rightnet.fast.kernels import products, simd
x, w, out = (np.random.default_rng(0).normal(size=shape).astype("f") for shape in ((5, 9), (9, 21), (5, 21)))
expected = out + x @ w
products.add_product(out, x, w)
np.testing.assert_allclose(out, expected, atol=4e-6)
print(simd.LANES)
"""
    older = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=os.environ | older, text=True) == "8\n"
