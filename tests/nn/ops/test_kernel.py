"""Kernel compilation and execution: threading, caching and processor targets."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fieldcast.nn.ops import kernel
from fieldcast.nn.ops.depthwise import convolve_depthwise
from fieldcast.nn.ops.gating import pool_mean_and_max
from fieldcast.nn.ops.memory import retain_freed_memory
from fieldcast.nn.ops.precision import has_bfloat16

CONVOLUTION_SCRIPT = """
import torch
from fieldcast.nn.ops.depthwise import convolve_depthwise
features, weight, bias = torch.randn(2, 19, 5, 9), torch.randn(19, 1, 3, 3), torch.randn(19)
expected = torch.conv2d(features, weight, bias, 1, 1, 1, 19)
torch.testing.assert_close(convolve_depthwise(features, [weight], bias), expected)
"""


def convolve_in_new_process(**environment):
    command = [sys.executable, "-c", CONVOLUTION_SCRIPT]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def convolve():
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(5, 40, 17, 23), (40, 1, 7, 7), (40,)]]

    def run_convolution(*_):
        output = convolve_depthwise(inputs[0], inputs[1:2], inputs[2], dilation=2, gelu=True)
        return torch.cat([part.flatten() for part in (output, *torch.autograd.grad(output, inputs, output))])

    return run_convolution


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_kernel_results_are_independent_of_thread_count(convolve, threads):
    expected, original_thread_count = convolve(), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert torch.equal(convolve(), expected)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(original_thread_count)


def test_kernels_are_thread_safe(convolve):
    expected = convolve()
    with ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(result, expected) for result in pool.map(convolve, range(20)))


def test_kernels_run_without_openmp(convolve, monkeypatch):
    expected = convolve()
    monkeypatch.setattr(kernel, "_load_openmp", lambda: None)
    assert torch.equal(convolve(), expected)


def test_kernels_compile_for_generic_cpu_and_are_cached(tmp_path):
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    assert "data saved" in convolve_in_new_process(**environment)
    second = convolve_in_new_process(**environment, OMP_NUM_THREADS="2", OMP_THREAD_LIMIT="1")
    assert "data loaded" in second
    assert "data saved" not in second


def test_kernel_rejects_unsupported_dtype():
    with pytest.raises(TypeError, match="float32 or bfloat16"):
        convolve_depthwise(torch.ones(1, 2, 3, 3).double(), [torch.ones(2, 1, 3, 3)], torch.ones(2))


def test_empty_batch_falls_back_to_torch_ops():
    assert pool_mean_and_max(torch.ones(0, 3, 2, 2))[0].shape == (0, 3)


@pytest.mark.parametrize(
    ("features", "expected"),
    [({"avx512_bf16": True}, True), ({"bf16": True}, True), ({"avx512_f": True, "avx512_bf16": False}, False)],
)
def test_has_bfloat16_requires_native_support(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert has_bfloat16(torch.device("cpu")) == (expected and torch.backends.mkldnn.is_available())
    assert not has_bfloat16(torch.device("meta"))


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_freed_memory_is_retained_until_context_exits():
    def get_resident_megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

    with retain_freed_memory():
        block = torch.ones(200 << 20, dtype=torch.uint8)
        allocated_megabytes = get_resident_megabytes()
        del block
        assert get_resident_megabytes() > allocated_megabytes - 50
    assert get_resident_megabytes() < allocated_megabytes - 150
