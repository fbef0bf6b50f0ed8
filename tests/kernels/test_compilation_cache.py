"""Each test compiles two small kernels in subprocesses, on a copy of the cache's modules."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import daskhoals.kernels

KERNEL_HEADER = "from daskhoals.kernels.jit import compile_kernel\n"
CALLEE = KERNEL_HEADER + "@compile_kernel\ndef get_offset():\n    return {offset}\n"
CALLER = (
    KERNEL_HEADER + "from daskhoals.callee import get_offset\n"
    "@compile_kernel\ndef add_offset(value):\n    return value + get_offset()\n"
)
SCRIPT = "from daskhoals.caller import add_offset as f; print(f(1), len(f.stats.cache_hits))"


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "daskhoals"
    (directory / "kernels").mkdir(parents=True)
    for name in "jit.py", "compilation_cache.py", "compilation_digest.py", "compilation_notice.py":
        shutil.copy(Path(daskhoals.kernels.__file__).with_name(name), directory / "kernels")
    (directory / "__init__.py").touch()
    (directory / "callee.py").write_text(CALLEE.format(offset=10))
    (directory / "caller.py").write_text(CALLER)
    assert run_kernel(directory) == (11, False)
    return directory


def run_kernel(package, setup="", **variables):
    """Return the kernel's result, and whether it came from the cache."""
    variables |= {"PYTHONPATH": str(package.parent), "NUMBA_CACHE_DIR": str(package / "cache")}
    output = subprocess.check_output(
        [sys.executable, "-B", "-c", setup + SCRIPT], cwd=package.parent, env=os.environ | variables
    )
    result, hit_count = map(int, output.split())
    return result, hit_count > 0


def test_changed_callee_in_another_file_is_recompiled(package):
    assert run_kernel(package) == (11, True)
    (package / "callee.py").write_text(CALLEE.format(offset=20))
    assert run_kernel(package) == (21, False)


def test_only_a_constant_that_the_kernel_uses_recompiles_it(package):
    source = CALLEE.format(offset="OFFSET") + "OFFSET, UNUSED = {}, {}\n"
    for values, expected in ((1, 0), (2, False)), ((1, 5), (2, True)), ((2, 5), (3, False)):
        (package / "callee.py").write_text("\n" * values[1] + source.format(*values))
        assert run_kernel(package) == expected


def test_read_only_cache_is_read(package):
    # numba probes a directory with a temporary file. Permission bits would not stop root.
    setup = "import os, tempfile; tempfile.TemporaryFile = lambda **_: os.mkdir(os.sep); "
    assert run_kernel(package, setup, XDG_CACHE_HOME=str(package / "home")) == (11, True)


def test_damaged_entry_is_a_cache_miss(package):
    for path in package.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:-50] + bytes(50))
    assert run_kernel(package) == (11, False)
    assert run_kernel(package) == (11, True)


def test_each_cpu_has_a_separate_entry(package):
    assert run_kernel(package, NUMBA_CPU_NAME="generic") == (11, False)
    assert run_kernel(package) == (11, True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudoterminal")
def test_a_terminal_shows_one_message_while_compiling_and_none_with_the_cache(package):
    environment = os.environ | {"PYTHONPATH": str(package.parent), "NUMBA_CACHE_DIR": str(package)}
    controller, terminal = os.openpty()
    for _ in range(2):
        command = [sys.executable, "-c", SCRIPT]
        subprocess.run(command, cwd=package.parent, env=environment, stderr=terminal, check=True)
        os.write(terminal, b"|")
    output = b""
    while output.count(b"|") < 2:
        output += os.read(controller, 4096)
    os.close(controller)
    os.close(terminal)
    assert [run.count(b"compiling") for run in output.split(b"|")] == [1, 0, 0]
