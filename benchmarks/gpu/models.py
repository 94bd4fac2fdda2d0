"""Three models, each written once over operations that build an ONNX graph or call PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def transformer(ops, x, layers=6, heads=12):
    """An encoder of BERT's width."""
    width = 768
    for _ in range(layers):
        query, key, value = (ops.linear(x, width, width) for _ in range(3))
        mixed = ops.linear(ops.attention(query, key, value, heads, width // heads), width, width)
        x = ops.normalize(ops.apply("Add", x, mixed), width)
        hidden = ops.apply("Gelu", ops.linear(x, width, 4 * width))
        x = ops.normalize(ops.apply("Add", x, ops.linear(hidden, 4 * width, width)), width)
    return x


def convolutional(ops, x):
    """ResNet-18's layers, with the batch normalisations folded in."""
    x, channels = ops.pool(ops.apply("Relu", ops.convolve(x, 3, 64, 7, 2))), 64
    for features in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = features // channels
        y = ops.apply("Relu", ops.convolve(x, channels, features, 3, stride))
        y = ops.convolve(y, features, features, 3, 1)
        x = x if stride == 1 else ops.convolve(x, channels, features, 1, stride)
        x, channels = ops.apply("Relu", ops.apply("Add", x, y)), features
    return ops.linear(ops.average(x), channels, 1000)


def element_wise(ops, x):
    """Four gated steps, of five operators each."""
    for _ in range(4):
        gate = ops.apply("Sigmoid", ops.apply("Mul", x, ops.weights([4096], 1)))
        x = ops.apply("Tanh", ops.apply("Add", ops.apply("Mul", x, gate), ops.weights([4096], 1)))
    return x


@dataclass(frozen=True)
class Model:
    function: Callable
    shape: tuple  # Without the batch.
    large_batch: int


MODELS = {
    "transformer": Model(transformer, (128, 768), 64),
    "convolutional": Model(convolutional, (3, 224, 224), 64),
    "element-wise": Model(element_wise, (4096,), 4096),
}


class _Operations:
    def __init__(self):
        self._random = np.random.default_rng(0)

    def draw(self, shape, inputs):
        return self._random.standard_normal(shape, np.float32) / np.float32(inputs**0.5)


class Graph(_Operations):
    """Its values are names."""

    def __init__(self):
        super().__init__()
        self._nodes, self._initializers = [], []

    def build(self, model):
        result = model.function(self, "x")
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *model.shape])
        y = helper.make_tensor_value_info(result, TensorProto.FLOAT, None)
        graph = helper.make_graph(self._nodes, "model", [x], [y], self._initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)

    def _constant(self, array):
        self._initializers.append(numpy_helper.from_array(array, f"c{len(self._initializers)}"))
        return self._initializers[-1].name

    def weights(self, shape, inputs):
        return self._constant(self.draw(shape, inputs))

    def apply(self, name, *inputs, **attributes):
        self._nodes.append(helper.make_node(name, inputs, [f"v{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def linear(self, x, inputs, outputs):
        product = self.apply("MatMul", x, self.weights([inputs, outputs], inputs))
        return self.apply("Add", product, self.weights([outputs], inputs))

    def normalize(self, x, width):
        return self.apply("LayerNormalization", x, *(self.weights([width], n) for n in (1, width)))

    def attention(self, query, key, value, heads, head_dim):
        def split(x, order):
            x = self.apply("Reshape", x, self._constant(np.int64([0, 0, heads, head_dim])))
            return self.apply("Transpose", x, perm=order)

        scores = self.apply("MatMul", split(query, [0, 2, 1, 3]), split(key, [0, 2, 3, 1]))
        scores = self.apply("Div", scores, self._constant(np.array(head_dim**0.5, np.float32)))
        mixed = self.apply("MatMul", self.apply("Softmax", scores), split(value, [0, 2, 1, 3]))
        mixed = self.apply("Transpose", mixed, perm=[0, 2, 1, 3])
        return self.apply("Reshape", mixed, self._constant(np.int64([0, 0, heads * head_dim])))

    def convolve(self, x, channels, features, side, stride):
        shapes = [features, channels, side, side], [features]
        constants = (self.weights(shape, channels * side * side) for shape in shapes)
        return self.apply("Conv", x, *constants, strides=[stride] * 2, pads=[side // 2] * 4)

    def pool(self, x):
        return self.apply("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def average(self, x):
        return self.apply("Flatten", self.apply("GlobalAveragePool", x))


class Torch(_Operations):
    """Its values are the numbers of steps, which `build` puts into one eager function."""

    def __init__(self, device):
        import torch

        super().__init__()
        self._torch, self._functional, self._device = torch, torch.nn.functional, device
        self._steps = []

    def build(self, model):
        model.function(self, 0)
        steps, last_reads = self._steps, {}
        for number, (_, inputs) in enumerate(steps):
            last_reads.update((each, number) for each in inputs if isinstance(each, int))
        dead = [[v for v, last in last_reads.items() if last == n] for n in range(len(steps))]

        def forward(x):
            values = [x]
            for (function, inputs), unneeded in zip(steps, dead, strict=True):
                values.append(function(*[values[i] if type(i) is int else i for i in inputs]))
                for value in unneeded:
                    values[value] = None
            return values[-1]

        return forward

    def _step(self, function, *inputs):
        self._steps.append((function, inputs))
        return len(self._steps)

    def weights(self, shape, inputs):
        return self._torch.from_numpy(self.draw(shape, inputs)).to(self._device)

    def apply(self, name, *inputs):
        owner = self._functional if name == "Gelu" else self._torch
        return self._step(getattr(owner, name.lower()), *inputs)

    def linear(self, x, inputs, outputs):
        matrix = self.weights([inputs, outputs], inputs).T.contiguous()
        return self._step(self._functional.linear, x, matrix, self.weights([outputs], inputs))

    def normalize(self, x, width):
        scale, bias = (self.weights([width], n) for n in (1, width))
        return self._step(self._functional.layer_norm, x, (width,), scale, bias)

    def attention(self, query, key, value, heads, head_dim):
        def attend(*operands):
            split = (x.unflatten(-1, (heads, head_dim)).transpose(1, 2) for x in operands)
            return self._functional.scaled_dot_product_attention(*split).transpose(1, 2).flatten(2)

        return self._step(attend, query, key, value)

    def convolve(self, x, channels, features, side, stride):
        shapes = [features, channels, side, side], [features]
        constants = (self.weights(shape, channels * side * side) for shape in shapes)
        return self._step(self._functional.conv2d, x, *constants, (stride,) * 2, (side // 2,) * 2)

    def pool(self, x):
        return self._step(self._functional.max_pool2d, x, (3, 3), (2, 2), (1, 1))

    def average(self, x):
        return self._step(lambda x: x.mean((2, 3)), x)
