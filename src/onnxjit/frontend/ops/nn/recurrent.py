"""RNN, GRU and LSTM.

The inputs of all steps are projected in one matmul, so a step multiplies only its state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

from onnxjit import ir
from onnxjit.base.dtypes import INT64
from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.nn import activations as library
from onnxjit.frontend.ops.nn.window_geometry import fitted
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor

Activation = Callable[[Tensor], Tensor]
# (rows, direction) -> the rows times that direction's weights
Projection = Callable[[Tensor, int], Tensor]
# (direction, this step's projected input, state) -> the next state, with the hidden one first
Cell = Callable[[int, Tensor, Sequence[Tensor]], Sequence[Tensor]]


def _affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


def _scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return ir.tanh(x * beta) * alpha


# Each function, and how many of alpha and beta it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "relu": (library.relu, 0),
    "tanh": (ir.tanh, 0),
    "sigmoid": (ir.sigmoid, 0),
    "affine": (_affine, 2),
    "leakyrelu": (library.leaky_relu, 1),
    "thresholdedrelu": (library.thresholded_relu, 1),
    "scaledtanh": (_scaled_tanh, 2),
    "hardsigmoid": (library.hard_sigmoid, 2),
    "elu": (library.elu, 1),
    "softsign": (library.softsign, 0),
    "softplus": (library.softplus, 0),
}
_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_LENGTH_IN_RANGE = ir.Check(InvalidArgument, "the sequence length {value} is outside [0, {limit}]")


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    supplies = [("alpha", list(alphas)), ("beta", list(betas))]
    result: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise InvalidGraph(f'"{name}" is not an activation of recurrent layers')
        function, count = _ACTIVATIONS[name.lower()]
        given = {keyword: values.pop(0) for keyword, values in supplies[:count] if values}
        result.append(partial(function, **given))
    return result


def _split(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [x.slice(-1, number * size, size) for number in range(count)]


def _times(weights: Tensor) -> Projection:
    return lambda rows, direction: rows @ weights.at(0, direction).transposed


class Recurrent:
    """What the three layers share: attributes, layouts, directions and sequence lengths."""

    gates: ClassVar[int]
    default_activations: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
        output_sequence: int = 0,
    ) -> None:
        if direction not in _BACKWARD:
            raise InvalidGraph(f'"{direction}" is not one of the directions {list(_BACKWARD)}')
        self.backward = _BACKWARD[direction]
        self.directions, each = len(self.backward), len(self.default_activations)
        names = activations or self.default_activations * self.directions
        if len(names) not in (each * self.directions, 2 * each):
            raise InvalidGraph(f"each direction takes {each} activations: {list(names)}")
        functions = _activations(names, activation_alpha, activation_beta)
        self.activations = [functions[:each], functions[each:]]
        self.clip, self.hidden_size, self.batch_first = clip, hidden_size, bool(layout)
        self.input_forget, self.linear_before_reset = input_forget, linear_before_reset

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else ir.clip(x, -self.clip, self.clip)

    def check_weights(self, x: Tensor, w: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
        if x.rank != 3 or r.rank != 3:
            raise Fail(f"X and R must have rank 3, and they are {x} and {r}")
        hidden = self.hidden_size or r.shape[2]
        rows = (self.directions, self.gates * hidden)
        return fitted("W", w, (*rows, x.shape[2])), fitted("R", r, (*rows, hidden))

    def biases(self, b: Tensor | None, hidden: Dim) -> list[Tensor]:
        """The bias of the input's projection, and that of the state's."""
        shape = (self.directions, 2 * self.gates * hidden)
        return [] if b is None else _split(fitted("B", b, shape), 2)

    def unroll(
        self,
        x: Tensor,
        project: Projection,
        biases: Sequence[Tensor],
        cell: Cell,
        hidden: Dim,
        lengths: Tensor | None,
        initial: Sequence[Tensor | None],
    ) -> list[Tensor]:
        """Run `cell` in each direction. Return all hidden states, then each final state."""
        x = self._swap_batch(x)
        steps, batch, _ = x.shape
        shape = (self.directions, batch, hidden)
        states = [
            ir.full(shape, 0, x.dtype)
            if each is None
            else fitted("an initial state", self._swap_batch(each), shape)
            for each in initial
        ]
        if lengths is not None:
            lengths = fitted("sequence_lens", lengths, (batch,)).cast(INT64).unsqueeze(1)
            inside = (lengths >= 0) & (lengths <= steps)
            lengths = ir.require(lengths, inside, _LENGTH_IN_RANGE, steps)
        by_direction = []
        for direction, backward in enumerate(self.backward):
            inputs = project(x, direction)
            if biases:
                inputs = inputs + sum(biases[1:], biases[0]).at(0, direction)
            start = [each.at(0, direction) for each in states]
            by_direction.append(_scan(partial(cell, direction), inputs, start, lengths, backward))
        sequences, *finals = zip(*by_direction, strict=True)
        sequence = ir.stack(sequences, 1)
        return [
            sequence.move_axis(2, 0) if self.batch_first else sequence,
            *(self._swap_batch(ir.stack(each)) for each in finals),
        ]

    def _swap_batch(self, x: Tensor) -> Tensor:
        return x.move_axis(1, 0) if self.batch_first else x


def _scan(
    cell: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]],
    inputs: Tensor,
    initial: Sequence[Tensor],
    lengths: Tensor | None,
    backward: bool,
) -> list[Tensor]:
    steps = inputs.shape[0]

    def advance(number: Tensor, state: Sequence[Tensor]) -> ir.Iteration:
        time = steps - 1 - number if backward else number
        current = inputs.at(0, 0) if steps == 1 else ir.take(inputs, time, 0)
        next_state = cell(current, state)
        if lengths is None:
            return ir.Iteration(next_state, [next_state[0]])
        active = time < lengths
        kept = [ir.where(active, new, old) for new, old in zip(next_state, state, strict=True)]
        return ir.Iteration(kept, [ir.where(active, next_state[0], 0)])

    if steps < 1:
        return [initial[0].broadcast((0, *initial[0].shape)), *initial]
    if steps == 1:
        step = advance(ir.constant(0, INT64), initial)
        sequence, final = step.stacked[0].unsqueeze(0), step.state
    else:
        whole = ir.loop(steps, initial, advance)
        sequence, final = whole.stacked[0], whole.state
    if lengths is not None:
        final = [ir.where(lengths > 0, each, 0) for each in final]
    return [sequence.slice(0, steps - 1, steps, -1) if backward else sequence, *final]


@op("RNN")
class RNN(Recurrent):
    gates, default_activations = 1, ("Tanh",)

    def __call__(
        self,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        lengths: Tensor | None = None,
        initial_h: Tensor | None = None,
    ) -> list[Tensor]:
        w, r = self.check_weights(x, w, r)
        hidden = r.shape[2]

        def cell(direction: int, inputs: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            [activate] = self.activations[direction]
            return [activate(self.clipped(_times(r)(state[0], direction) + inputs))]

        return self.unroll(x, _times(w), self.biases(b, hidden), cell, hidden, lengths, [initial_h])


@op("GRU")
class GRU(Recurrent):
    gates, default_activations = 3, ("Sigmoid", "Tanh")

    def __call__(
        self,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        lengths: Tensor | None = None,
        initial_h: Tensor | None = None,
    ) -> list[Tensor]:
        w, r = self.check_weights(x, w, r)
        hidden = r.shape[2]
        biases = self.biases(b, hidden)
        # The reset gate scales the state's bias too, so that one cannot join the input's.
        state_bias = biases.pop() if biases and self.linear_before_reset else None

        def cell(direction: int, inputs: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            [h], (gate, activate) = state, self.activations[direction]
            if self.linear_before_reset:
                recurred = _times(r)(h, direction)
                if state_bias is not None:
                    recurred = recurred + state_bias.at(0, direction)
            else:
                recurred = _times(r.slice(1, 0, 2 * hidden))(h, direction)
            gates = recurred.slice(1, 0, 2 * hidden) + inputs.slice(1, 0, 2 * hidden)
            update, reset = _split(gate(self.clipped(gates)), 2)
            if self.linear_before_reset:
                memory = reset * recurred.slice(1, 2 * hidden, hidden)
            else:
                memory = _times(r.slice(1, 2 * hidden, hidden))(reset * h, direction)
            candidate = activate(self.clipped(memory + inputs.slice(1, 2 * hidden, hidden)))
            return [(1 - update) * candidate + update * h]

        return self.unroll(x, _times(w), biases, cell, hidden, lengths, [initial_h])


@op("LSTM")
class LSTM(Recurrent):
    gates, default_activations = 4, ("Sigmoid", "Tanh", "Tanh")

    def __call__(
        self,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        lengths: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        peepholes: Tensor | None = None,
    ) -> list[Tensor]:
        w, r = self.check_weights(x, w, r)
        initial = [initial_h, initial_c]
        return self.run(x, _times(w), _times(r), r.shape[2], b, lengths, initial, peepholes)

    def run(
        self,
        x: Tensor,
        project_input: Projection,
        project_state: Projection,
        hidden: Dim,
        b: Tensor | None,
        lengths: Tensor | None,
        initial: Sequence[Tensor | None],
        peepholes: Tensor | None,
    ) -> list[Tensor]:
        """The layer, with its two matmuls left to the caller."""
        if peepholes is not None:
            peepholes = fitted("P", peepholes, (self.directions, 3 * hidden))

        def cell(direction: int, inputs: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            (h, c), (squash, activate, emit) = state, self.activations[direction]
            # In ONNX's order: input, output, forget, and the candidate.
            gate_inputs = _split(project_state(h, direction) + inputs, 4)

            def gate(number: int, seen: Tensor) -> Tensor:
                total = gate_inputs[number]
                if peepholes is not None:
                    total = total + _split(peepholes.at(0, direction), 3)[number] * seen
                return squash(self.clipped(total))

            admit = gate(0, c)
            keep = 1 - admit if self.input_forget else gate(2, c)
            c = keep * c + admit * activate(self.clipped(gate_inputs[3]))
            return [gate(1, c) * emit(c), c]

        return self.unroll(x, project_input, self.biases(b, hidden), cell, hidden, lengths, initial)
