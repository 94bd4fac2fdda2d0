"""A processor's tuning follows its name and the caches that Linux reports."""

import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from onnxjit.base import processor_caches
from onnxjit.base.processor_caches import CacheSizes
from onnxjit.codegen.isa import target as targets
from onnxjit.codegen.isa.tuning import tuning_for
from onnxjit.engine.cache import environment

FILES = ("level", "type", "size", "coherency_line_size")
CODE, LAST = ("1", "Instruction", "64K", "32"), ("3", "Unified", "32768K", "64")
DATA, SECOND = ("1", "Data", "48K", "128"), ("2", "Unified", "1024K", "64")
ZEN_3, ZEN_5 = CacheSizes(32768, 524288, 64), CacheSizes(49152, 1048576, 64)


@pytest.fixture
def report(tmp_path, monkeypatch):
    def write(*caches):
        for number, values in enumerate(caches):
            (folder := tmp_path / f"index{number}").mkdir()
            for name, value in zip(FILES, values, strict=False):
                (folder / name).write_text(f"{value}\n")

    monkeypatch.setattr(processor_caches, "_FOLDER", str(tmp_path))
    return write


@pytest.mark.parametrize(
    "caches, expected",
    [
        ([DATA, CODE, SECOND, LAST], (49152, 1048576, 128)),
        ([CODE, DATA, SECOND], (49152, 1048576, 128)),
        ([DATA, CODE], (49152, 524288, 128)),
        ([], (32768, 524288, 64)),
        # Arm's firmware may list a cache without its size.
        ([DATA[:2], CODE[:2], SECOND], (32768, 1048576, 64)),
        ([("1", "Data", "0K", "0"), ("2", "Unified", "unknown", "")], (32768, 524288, 64)),
    ],
)
def test_cache_sizes_are_those_reported_or_else_the_defaults(report, caches, expected):
    report(*caches)
    assert processor_caches.cache_sizes() == expected


@pytest.mark.parametrize("triple", [llvm.get_process_triple(), targets.NEON.triple])
def test_every_target_has_the_machines_caches(report, monkeypatch, triple):
    report(DATA, CODE, SECOND)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    tunings = [target.tuning for target in targets.runnable.__wrapped__().values()]
    sizes = {(each.l1_bytes, each.l2_bytes, each.cache_line_bytes) for each in tunings}
    assert sizes == {(49152, 1048576, 128)}


@pytest.mark.parametrize(
    "cpu, instruction_set, has_pipes, pays",
    [
        ("znver3", "avx2", True, False),
        ("znver5", "avx512", True, True),
        ("znver5", "avx2", True, False),
        ("sapphirerapids", "avx512", False, False),
    ],
)
def test_what_is_known_by_name(cpu, instruction_set, has_pipes, pays):
    tuning = tuning_for(cpu, instruction_set, CacheSizes())
    assert (tuning.has_separate_fadd_pipes, tuning.pairing_pays) == (has_pipes, pays)


@pytest.mark.parametrize(
    "caches, kilobytes",
    [(ZEN_3, (192, 512)), (ZEN_5, (192, 512)), (CacheSizes(l2_bytes=262144), (96, 256))],
)
def test_tiling_limits_shrink_with_the_second_level_cache(caches, kilobytes):
    tuning = tuning_for("generic", "avx2", caches)
    limits = tuning.min_tiled_sample_bytes, tuning.max_light_weight_bytes
    assert limits == tuple(1024 * each for each in kilobytes)


def test_other_caches_give_the_disk_cache_another_key(report):
    describe = environment.describe.__wrapped__
    before = describe()
    report(DATA, CODE, SECOND)
    assert before != describe() == describe()


def test_compared_ir_has_the_caches_of_its_target_and_not_of_this_machine():
    program = (
        "from tools.ir_snapshot import skip_the_back_end; skip_the_back_end('avx512');"
        "from onnxjit.codegen.isa.target import runnable; tuning = runnable()['avx512'].tuning;"
        "print(tuning.l1_bytes, tuning.l2_bytes, tuning.cache_line_bytes)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2])
    assert tuple(map(int, output.split())) == ZEN_5
