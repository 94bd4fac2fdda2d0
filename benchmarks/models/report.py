"""Turns the rows that `python -m benchmarks.models --json` wrote into tables and a chart."""

import argparse
import json
import math
from collections import defaultdict
from html import escape
from pathlib import Path
from statistics import geometric_mean

# Other models are listed under "others". The first three kinds are the neural networks.
KINDS = {
    "float32 transformers": "minilm distilbert_sst2 distilgpt2 vit_base whisper_tiny_encoder",
    "float32 convolutions": "resnet50 mobilenetv2",
    "quantised": "minilm_int8 smollm2_q4",
    "streaming, recurrent": "silero_vad",
    "classical": "random_forest scaler_mlp",
    "element-wise": "feature_hash",
}
_KIND_OF = {model: kind for kind, models in KINDS.items() for model in models.split()}
_PEERS = {"onnxruntime": "ORT", "optimized": "ORT opt.", "openvino": "OV"}
_COLOURS = ("#1f6fb4", "#e08a1e")
_LEFT, _TOP, _LINE, _DOUBLING = 250, 44, 22, 96  # In pixels.


def speed_up(row):
    return min(row["speed_up"].values())


def by_inputs(rows):
    """The rows of each model and input set, which differ in threads, in the order of `KINDS`."""
    order, groups = {model: number for number, model in enumerate(_KIND_OF)}, defaultdict(list)
    for row in sorted(rows, key=lambda row: order.get(row["model"], len(order))):
        groups[f"{row['model']}, {row['inputs']}"].append(row)
    return groups


def summary(rows):
    kinds = defaultdict(list)
    for group in by_inputs(rows).values():
        kinds[_KIND_OF.get(group[0]["model"], "others")] += map(speed_up, group)
    kinds["the first three kinds"] = [x for kind in [*KINDS][:3] for x in kinds.get(kind, ())]
    kinds["all rows"] = [*map(speed_up, rows)]
    yield "| Kind | Geometric mean | Least |\n|---|--:|--:|"
    for kind, ratios in kinds.items():
        if ratios:
            yield f"| {kind} | {geometric_mean(ratios):.2f} | {min(ratios):.2f} |"


def table(rows):
    counts = sorted({row["threads"] for row in rows})
    titles = [f"{n} thread{'s' * (n > 1)}: ms | Speed-up | Over | Of peak" for n in counts]
    yield f"| Model, inputs | {' | '.join(titles)} |\n|---|{'--:|--:|---|--:|' * len(counts)}"
    for name, group in by_inputs(rows).items():
        yield f"| {name} | {' | '.join(map(_cells, group))} |"


def _cells(row):
    peer = _PEERS[min(row["speed_up"], key=row["speed_up"].get)]
    arithmetic, memory = row["peak_share"], row["memory_share"]
    bound = f"{memory:.0%} mem." if memory > arithmetic else f"{arithmetic:.0%}" * (arithmetic > 0)
    milliseconds = float(f"{row['seconds']['onnxjit'] * 1e3:.3g}")
    return f"{milliseconds:g} | {speed_up(row):.2f} | {peer} | {bound}"


def chart(rows):
    groups, doublings = by_inputs(rows), math.ceil(math.log2(max(map(speed_up, rows))))
    width, height = _LEFT + doublings * _DOUBLING + 50, _TOP + len(groups) * _LINE + 12
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
    yield 'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="#fff"/>'
    yield '<text x="8" y="16" font-weight="bold">Speed-up over the fastest peer</text>'
    for number, threads in enumerate(sorted({row["threads"] for row in rows})):
        place = f'x="{_LEFT + number * 80}" y="16" fill="{_COLOURS[number % 2]}"'
        yield f"<text {place}>■ {threads} thread{'s' * (threads > 1)}</text>"
    for power in range(doublings + 1):
        x = _LEFT + power * _DOUBLING
        yield f'<path d="M{x} {_TOP - 4}V{height - 10}" stroke="#ccc"/>'
        yield f'<text x="{x}" y="{_TOP - 8}" text-anchor="middle">{2**power}&#215;</text>'
    for line, (name, group) in enumerate(groups.items()):
        y = _TOP + line * _LINE
        yield f'<text x="{_LEFT - 12}" y="{y + 12}" text-anchor="end">{escape(name)}</text>'
        for number, row in enumerate(group):
            bar = f"M{_LEFT} {y + 4 + number * 8}h{math.log2(speed_up(row)) * _DOUBLING:.0f}"
            yield f'<path d="{bar}" stroke="{_COLOURS[number % 2]}" stroke-width="7"/>'
    yield "</svg>"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.report", description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--chart", type=Path, help="write an SVG file here")
    arguments = parser.parse_args()
    rows = json.loads(arguments.rows.read_text(encoding="utf-8"))
    print(*summary(rows), "", *table(rows), sep="\n")
    if arguments.chart:
        arguments.chart.write_text("\n".join(chart(rows)) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
