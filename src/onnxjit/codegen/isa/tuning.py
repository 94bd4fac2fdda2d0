"""Every number that was chosen by timing a processor. Templates read it as `target.tuning`.

These numbers decide how fast code is. A constant that follows from an algorithm, or that bounds an
error or the time to compile, stays beside its code. Work is counted in estimated cycles.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from onnxjit.base.processor_caches import CacheSizes
from onnxjit.codegen.isa.gemm_tuning import GemmTuning

_DEFAULT_CACHES = CacheSizes()
_SEPARATE_FADD_PIPES = {"znver3", "znver4", "znver5", "znver6"}
_PAIRING_PAYS = {("znver5", "avx512")}


@dataclass(frozen=True)
class LoopTuning:
    """Element-wise loops and transpositions."""

    # Enough to hide a task's index arithmetic.
    elements_per_task: int = 2048
    # The tile that one task transposes.
    tile_rows: int = 32
    tile_columns: int = 128
    # The side of a square that is transposed in registers. Shorter axes get plain loops.
    min_square: int = 8
    max_square: int = 16


@dataclass(frozen=True)
class ReductionTuning:
    # A reduction waits on its accumulator, and so gains from several, if it is at least this long,
    min_latency_bound_length: int = 32
    # and has at most so many operations for each element,
    max_light_operations: int = 4
    # and at most so many with its epilogue, whose code grows with the number of accumulators.
    max_light_kernel_operations: int = 28
    # With no more results than this, threads share each reduction, in parts of a least size.
    max_results_to_split: int = 16
    min_part_elements: int = 1 << 15
    # From these sizes on, a normalisation across a channels-last tensor runs as separate passes.
    min_strided_norm_channels: int = 64
    max_fused_norm_length: int = 1024


@dataclass(frozen=True)
class SortTuning:
    # The most vectors that the keys of a running top-k may fill, if it is to stay in registers.
    max_top_k_vectors: int = 4
    work_per_top_k_result: int = 100
    # Up to here, comparing every pair of keys costs less than a radix sort.
    max_rank_sort_length: int = 48


@dataclass(frozen=True)
class TreeTuning:
    # Traversals that are interleaved. Each keeps its node in a register.
    traversals: int = 10
    # A task takes up to so many sets of that many rows, if that leaves enough tasks.
    max_sets_per_task: int = 24
    min_tasks: int = 16
    # Deeper trees are seldom balanced, and it pays to test whether all traversals have ended. It
    # pays sooner for those of several trees, which would all go as deep as the deepest.
    max_fixed_depth: int = 18
    max_fixed_depth_across_trees: int = 12
    levels_between_exit_tests: int = 4
    # For bit-vector evaluation: a vector's test, its comparison with a limit, and one row's vote.
    test_work: float = 1.75
    comparison_work: float = 0.7
    vote_work: int = 2


@dataclass(frozen=True)
class ThreadTuning:
    """The executor and the thread pool."""

    # Less work does not repay another thread's cache misses.
    min_work_per_thread: int = 7_000
    # Less work does not repay waking a worker that sleeps.
    min_work_to_wake: int = 60_000
    # Below this, waiting to get the GIL back could cost more than the call.
    min_work_to_release_gil: int = 20_000
    chunks_per_thread: int = 12
    # A waiting thread offers its core this often, in case there are more threads than cores.
    spins_between_yields: int = 256
    # What a launch costs beside its tasks, and an iteration of a model's loop beside its launches.
    launch_work: int = 40
    iteration_work: int = 50


@dataclass(frozen=True)
class BatchSplitTuning:
    """How small a micro-batch may be."""

    # Each reads all the weights again, which this much work hides.
    work_per_64_weight_bytes: int = 96
    # Each repeats the work that does not depend on the samples, which must be a small share.
    work_per_repeated_work: int = 24
    min_work: int = 200_000
    min_scratch_bytes: int = 256 << 10


@dataclass(frozen=True)
class Tuning:
    l1_bytes: int = _DEFAULT_CACHES.l1_bytes
    l2_bytes: int = _DEFAULT_CACHES.l2_bytes
    cache_line_bytes: int = _DEFAULT_CACHES.line_bytes
    # Whether vector additions have pipelines of their own, as many as multiply-adds have.
    has_separate_fadd_pipes: bool = False
    # Whether float GEMMs were measured to gain a tenth from using those. On Zen 3 they do not.
    pairing_pays: bool = False
    gemm: GemmTuning = field(default_factory=GemmTuning)
    loops: LoopTuning = LoopTuning()
    reductions: ReductionTuning = ReductionTuning()
    sort: SortTuning = SortTuning()
    trees: TreeTuning = TreeTuning()
    threads: ThreadTuning = ThreadTuning()
    batch_split: BatchSplitTuning = BatchSplitTuning()

    @property
    def max_light_weight_bytes(self) -> int:
        """Weights up to this size are cheap to read again for each sample.

        The limit was measured with second-level caches of 512 KB and 1 MB, and only shrinks.
        """
        return min(self.l2_bytes, 512 << 10)

    @property
    def min_tiled_sample_bytes(self) -> int:
        """Where a convolution moves less for each sample, the whole batch stays in the cache."""
        return self.max_light_weight_bytes * 3 // 8


def tuning_for(cpu: str, instruction_set: str, caches: CacheSizes) -> Tuning:
    """`cpu` is LLVM's name for the processor, and `instruction_set` the name of a target."""
    return Tuning(
        l1_bytes=caches.l1_bytes,
        l2_bytes=caches.l2_bytes,
        cache_line_bytes=caches.line_bytes,
        has_separate_fadd_pipes=cpu in _SEPARATE_FADD_PIPES,
        pairing_pays=(cpu, instruction_set) in _PAIRING_PAYS,
    )
