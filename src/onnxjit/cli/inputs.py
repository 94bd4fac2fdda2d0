"""The arguments that give a model its inputs."""

from __future__ import annotations

import argparse
import os
from typing import Any

import numpy as np

from onnxjit import InferenceSession, InvalidArgument, NodeArg
from onnxjit.cli import files, literals, terminal
from onnxjit.cli.errors import CommandError
from onnxjit.tools import samples


def add_arguments(parser: argparse.ArgumentParser, *, always_random: bool) -> None:
    """With `always_random`, inputs that are not given are made up without being asked for."""
    group = parser.add_argument_group("inputs")
    group.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy, .npz, .json or .pb file, or NAME=JSON; NAME may come from the file",
    )
    group.add_argument(
        "--random",
        action="store_true",
        default=always_random,
        help="make up the inputs that are not given" + " (the default)" * always_random,
    )
    group.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_named_sizes,
        metavar="NAME=N[,N...]",
        help="the shape of a random input, or the size of a named dimension (default: 1)",
    )
    group.add_argument("--seed", type=_seed, default=0, help="of random inputs (default: 0)")


def _seed(text: str) -> int:
    return abs(int(text))


def _named_sizes(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    parts = sizes.replace("x", ",").split(",")
    if not name or not all(part.isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not like batch=8 or image=1,3,224,224")
    return name, [int(part) for part in parts]


def read_feed(arguments: argparse.Namespace, session: InferenceSession) -> dict[str, Any]:
    inputs = session.get_inputs()
    feed: dict[str, Any] = {}
    for text in arguments.input:
        for name, value in _read_argument(text, [each.name for each in inputs]).items():
            if name in feed:
                raise CommandError(f'the input "{name}" is given twice')
            feed[name] = value
    declared = {each.name: each for each in [*inputs, *session.get_overridable_initializers()]}
    for name, value in feed.items():
        if name not in declared:
            raise CommandError(f'the model has no input "{name}"; it has {list(declared)}')
        feed[name] = _typed(value, declared[name])
    absent = [x for x in inputs if x.name not in feed and x.value_type.kind != "optional"]
    if absent and not arguments.random:
        listed = ", ".join(f"{each.name} ({each.type} {each.shape})" for each in absent)
        raise CommandError(f"no value for {listed}: give --input NAME=FILE, or --random")
    return feed | _random_feed(absent, dict(arguments.shape), arguments.seed)


def paths(arguments: argparse.Namespace) -> list[str]:
    """The files that --input names."""
    return [source for _, source in map(_split, arguments.input) if os.path.exists(source)]


def _split(text: str) -> tuple[str | None, str]:
    name, equals, source = text.partition("=")
    return (None, text) if not equals or os.path.exists(text) else (name, source)


def _read_argument(text: str, names: list[str]) -> dict[str, Any]:
    name, source = _split(text)
    if name is None:
        return files.read_named(source, names)
    if os.path.exists(source) or files.suffix(source) in files.SUFFIXES:
        content = files.read(source)
        if isinstance(content, files.NamedContent):
            if name not in content and len(content) != 1:
                raise CommandError(f'{source} has no "{name}"; it has {list(content)}')
            content = content[name] if name in content else content.popitem()[1]
        elif isinstance(content, dict) and name in content:
            content = content[name]
        return {name: content}
    try:
        return {name: files.from_json(source)}
    except ValueError as error:
        raise CommandError(f"{source!r} is neither a file nor a JSON value: {error}") from None


def _typed(value: Any, declared: NodeArg) -> Any:
    try:
        return literals.typed(value, declared.value_type)
    except (ValueError, OverflowError) as error:
        raise CommandError(f'the input "{declared.name}" is no {declared.type}: {error}') from None


def _random_feed(inputs: list[NodeArg], asked: dict[str, list[int]], seed: int) -> dict[str, Any]:
    dimensions = {size for each in inputs for size in each.shape if isinstance(size, str)}
    for name, sizes in asked.items():
        is_dimension = name in dimensions and len(sizes) == 1
        if not is_dimension and all(name != each.name for each in inputs):
            raise CommandError(
                f"--shape {name}: the random inputs are {[each.name for each in inputs]}, and "
                f"their named dimensions, which take one size each, are {sorted(dimensions)}"
            )
    named = {name: sizes[0] for name, sizes in asked.items()}
    random, feed = np.random.default_rng(seed), {}
    for each in inputs:
        shape = asked.get(each.name) or samples.sample_shape(each.value_type, named)
        try:
            feed[each.name] = samples.sample(each.value_type, shape, random)
        except InvalidArgument as error:
            raise error.within(f'input "{each.name}"') from None
    if feed:
        listed = ", ".join(f"{name}{list(np.shape(value))}" for name, value in feed.items())
        terminal.note(f"Random inputs: {listed}")
    return feed
