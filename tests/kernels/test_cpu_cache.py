"""The CPU kernels compile whether or not Numba can keep them on disk."""

import errno
import os
import runpy
from unittest import mock

import numba
import pytest
import torch

from shardline.models.kernels.cpu import jit

SOURCE = """
from shardline.models.kernels.cpu.jit import floats, inlined, kernel

@inlined
def doubled(x):
    return 2 * x

@kernel
def double(arguments):
    floats(arguments[0])[0] = doubled(floats(arguments[0])[0])
"""


@pytest.fixture
def compile_and_run(tmp_path, monkeypatch):
    """A function that compiles a kernel from a file in `tmp_path`, whose `__pycache__` Numba tries first."""
    (tmp_path / "doubling.py").write_text(SOURCE)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    monkeypatch.syspath_prepend(tmp_path)
    jit._warn_once.cache_clear()

    def run():
        x = torch.tensor([21.0])
        runpy.run_module("doubling", alter_sys=True)["double"](False, x.data_ptr())
        assert x.item() == 42

    return run


def test_a_kernel_is_cached_where_it_can_be(compile_and_run, tmp_path, caplog):
    compile_and_run()
    assert list(tmp_path.glob("__pycache__/*.nbc"))
    assert "NUMBA_CACHE_DIR" not in caplog.text


def test_no_folder_is_writable(compile_and_run, tmp_path, caplog):
    # A file in a folder's place stops even root, which permissions do not.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "user-cache").touch()
    compile_and_run()
    compile_and_run()
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1


def test_the_disk_is_full(compile_and_run, caplog):
    with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):
        compile_and_run()
    assert "NUMBA_CACHE_DIR" in caplog.text


def test_the_cache_is_damaged(compile_and_run, tmp_path, caplog):
    compile_and_run()
    (index,) = tmp_path.glob("__pycache__/*.nbi")
    index.write_bytes(b"")
    compile_and_run()
    assert "NUMBA_CACHE_DIR" in caplog.text
