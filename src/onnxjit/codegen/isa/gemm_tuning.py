"""Block sizes and thresholds of speed for GEMM, convolution and attention.

The defaults suit AMD Zen 3 and Zen 5. The bounds on accuracy are the same on every processor, so
they are not here.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class GemmTuning:
    # A tile's height, at most. Each row needs an address register.
    max_tile_rows: int = 8
    # A tile with fewer accumulators waits for the latency of its multiply-adds.
    min_accumulators: int = 10
    # The rows of one task, at most.
    block_rows: int = 216
    # The part of a panel that stays in the first-level cache, at most. A small cache lowers it.
    max_k_block_bytes: int = 24 << 10
    # A K up to this many blocks long stays whole: cutting it would cost more than it saves.
    max_uncut_k_blocks: float = 1.6
    # A thread that has rows of its own reads all the weights. That pays from so many rows on.
    min_thread_rows_for_light_weights: int = 16
    min_thread_rows_for_heavy_weights: int = 48
    max_light_weight_bytes: int = 1 << 20
    # With a shorter K, the epilogue's operands would not arrive in time.
    min_k_to_prefetch_epilogue: int = 48

    # Weights are kept in 16 bits only if they overflow a cache, and rows are so few that the GEMM
    # waits for memory.
    min_weights_to_narrow: int = 1 << 16
    max_m_to_narrow: int = 12

    # Below these sizes, scaling the rows of a paired GEMM costs more than pairing saves.
    min_paired_m: int = 5
    min_paired_n: int = 128
    min_paired_k: int = 96

    # With block-quantized weights: the rows of one task, at most, and how far ahead the weights
    # are prefetched, which must cover the latency of memory.
    quantized_block_rows: int = 128
    quantized_prefetch_bytes: int = 8192

    # Winograd's transforms cost as much as this many channels of its GEMMs.
    winograd_transform_channels: int = 24
    # Streaming a weight from memory costs as much as multiplying this many rows by it.
    rows_per_weight_load: int = 20
    # Regrouping for Winograd copies the image, so the multiplications must fall by this factor.
    min_regrouping_saving: float = 1.8
    # The transformed tiles of an image this large overflow the cache, so they are taken in blocks.
    # But each block reads all the weights, which must therefore be few.
    min_blockwise_pixels: int = 700
    max_blockwise_weights: int = 9 * 256 * 256
    # A block's transformed tiles stay in the second-level cache. A small cache lowers this.
    max_winograd_block_bytes: int = 300 << 10
    # Whatever their size, enough tiles must share each weight.
    min_winograd_block_tiles: int = 26
    max_winograd_block_tiles: int = 54

    # Neighbouring results of a depthwise convolution that are computed together, to share loads:
    # as a rule, and at most where there are 32 registers.
    depthwise_strip: int = 4
    max_depthwise_strip: int = 7
    # The last axis of a depthwise filter is unrolled whole, up to this many taps.
    max_unrolled_taps: int = 64
    # A long filter that is not too dilated is unrolled a few taps at a time.
    min_long_filter_taps: int = 17
    max_long_filter_dilation: int = 16
    long_filter_unroll: int = 8

    # The scores and values of so many keys stay in the first-level cache. It must be even.
    attention_key_block: int = 72
    # Up to this many queries are faster one by one.
    max_single_queries: int = 3
