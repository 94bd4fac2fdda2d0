"""A model with the feeds of its calls."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
from onnx import helper

from tests.differential.graph import without_shape
from tests.differential.oracle import Oracle, reads


@dataclass(eq=False)
class Case:
    model: onnx.ModelProto
    feeds: list

    @property
    def opset(self):
        return self.model.opset_import[0].version

    @property
    def outputs(self):
        return [y.name for y in self.model.graph.output]

    @cached_property
    def values(self):
        """For each call, every value of the graph."""
        return [Oracle(self.opset).run(self.model.graph, feed) for feed in self.feeds]

    def copy(self):
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        return Case(model, [dict(feed) for feed in self.feeds])

    def with_outputs(self, names):
        other = self.copy()
        del other.model.graph.output[:]
        other.model.graph.output.extend(without_shape(y, self.values[0][y].dtype) for y in names)
        return other

    def cut(self, node, values):
        """Feed a node's results in place of computing them. `values` has them for each call."""
        other = self.copy()
        other.model.graph.node.remove(node)
        for name in node.output:
            arrays = [np.array(each[name], order="C") for each in values]
            sizes = zip(*(array.shape for array in arrays), strict=True)
            shape = [size[0] if len(set(size)) == 1 else None for size in sizes]
            kind = helper.np_dtype_to_tensor_dtype(arrays[0].dtype)
            other.model.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
            for feed, array in zip(other.feeds, arrays, strict=True):
                feed[name] = array
        return other

    def prune(self):
        """Drop whatever no output needs."""
        graph, needed = self.model.graph, set(self.outputs)
        for number in reversed(range(len(graph.node))):
            if needed.isdisjoint(graph.node[number].output):
                del graph.node[number]
            else:
                needed |= reads(graph.node[number])
        for entries in (graph.input, graph.initializer):
            for number in reversed(range(len(entries))):
                if entries[number].name not in needed:
                    del entries[number]
        self.feeds = [{x.name: feed[x.name] for x in graph.input} for feed in self.feeds]
        return self

    def __str__(self):
        graph = onnx.GraphProto()
        graph.CopyFrom(self.model.graph)
        del graph.initializer[:]
        lines = [f"opset {self.opset}", onnx.printer.to_text(graph)]
        arrays = [(x.name, onnx.numpy_helper.to_array(x)) for x in self.model.graph.initializer]
        for title, entries in [("constants", arrays), *(("call", f.items()) for f in self.feeds)]:
            lines.append(f"{title}:")
            for name, x in entries:
                shown = f" = {x.tolist()}" if x.size <= 12 else ""
                lines.append(f"  {name}: {x.dtype}{list(x.shape)}{shown}")
        return "\n".join(lines)
