"""GEMMs whose weights are quantized in blocks along K, and stay so in memory.

A *block* of weights shares a scale and a zero point. A *group* is the stretch of K that is summed
before it is scaled: a whole block, or less if the activations are quantized too.
"""
