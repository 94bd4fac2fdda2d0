"""The operators, one module for each family."""

import importlib
from functools import cache

# Every module that defines operators. Importing one runs its `op` and `host_op` decorators.
MODULES = (
    "contrib.attention",
    "contrib.block_quantized",
    "contrib.dynamic",
    "contrib.fused",
    "contrib.group_query_attention",
    "contrib.normalization",
    "contrib.qlinear",
    "math.arithmetic",
    "math.cumulative",
    "math.determinant",
    "math.distances",
    "math.einsum",
    "math.elementary",
    "math.grouped_matmul",
    "math.matmul",
    "math.randomness",
    "math.ranking",
    "math.reductions",
    "ml.encoders",
    "ml.features",
    "ml.linear",
    "ml.maps",
    "ml.trees",
    "nn.activations",
    "nn.attention",
    "nn.conv_transpose",
    "nn.convolution",
    "nn.linear_attention",
    "nn.losses",
    "nn.normalization",
    "nn.optimizers",
    "nn.pooling",
    "nn.recurrent",
    "nn.rotary",
    "nn.softmax",
    "quantization.linear",
    "quantization.packing",
    "signal.fourier",
    "signal.spectral",
    "tensor.casts",
    "tensor.containers",
    "tensor.gathering",
    "tensor.generators",
    "tensor.reshaping",
    "tensor.scattering",
    "tensor.selecting",
    "tensor.slicing",
    "text.ngrams",
    "text.strings",
    "text.tokenizer",
    "vision.image_decoder",
    "vision.nms",
    "vision.resize",
    "vision.roi",
    "vision.sampling",
)


@cache
def load_all() -> None:
    """Fill `registry.DEFINITIONS`. A warm start never needs to."""
    for name in MODULES:
        importlib.import_module(f"{__name__}.{name}")
