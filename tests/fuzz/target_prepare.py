"""Lists for `--prepare-model`. One from the grammar is read exactly, and no text is ever lost."""

import contextlib
import re

from onnxjit.serve.errors import RequestError
from onnxjit.serve.models.store import check_names
from onnxjit.serve.sessions_api.options import ModelOptions
from onnxjit.serve.sessions_api.prepare import parse_entries
from tests.fuzz.mutations import mutate

QUICK_CASES = 3000
VALUES = {"true": True, "-7": -7, "007": 7, "all": "all", "a=b(c": "a=b(c", "9" * 19: "9" * 19}
PLACES = [
    ["cuda", "device_id"],
    ["path"],
    ["input_shape", "x"],
    ["session_options", "graph_optimization_level"],
    ["session_options", "log_severity_level"],
    ["session_options", "free_dimension_overrides", "n"],
    ["session_options", "config_entries", "session.with.dots"],
]
WORDS = [
    *b"( ) , = : . / ' \" () extensions=a extensions. config_entries. session_options=1".split(),
    *(b" ", b"\n", "é".encode(), b"a." * 2000, b"a=b " * 2000),
]


def make_entry(random):
    model, version = random.choice(("m", "My_net-2")), random.choice(("1", "v2/a"))
    option, texts = {}, []
    for *parents, key in random.sample(PLACES, random.randrange(4)):
        text, holder = random.choice(list(VALUES)), option
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[key] = VALUES[text]
        texts.append(".".join([*parents, key]) + random.choice(("=", " = ")) + text)
    options = f"({random.choice((',', ', ', ' ')).join(texts)})" if texts else ""
    return f"{model}:{version}{options}", (model, version, option)


def check(random):
    made = [make_entry(random) for _ in range(random.randrange(4))]
    text = random.choice((" ", ",", "\n  ", ", ")).join(text for text, _ in made)
    assert list(parse_entries(text)) == [entry for _, entry in made], text
    text = mutate(random, text.encode(), WORDS).decode(errors="surrogateescape")
    try:
        entries = parse_entries(text)
    except ValueError as error:
        assert "expected model:version" in str(error), error
        return "refused"
    outside = re.sub(r"\([^)]*\)", " ", text).replace(",", " ").split()
    assert outside == [f"{entry.model}:{entry.version}" for entry in entries], text
    for model, version, option in entries:
        check_names(model, version)
        with contextlib.suppress(RequestError):
            ModelOptions(option)
    return "read"


def start():
    return contextlib.nullcontext(check)
