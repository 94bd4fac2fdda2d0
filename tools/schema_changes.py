"""Shows how ONNX's schemas have changed since the reviewed opsets, or since a given one."""

import argparse
import difflib
from collections import defaultdict

import onnx.defs

from onnxjit.frontend.load.schemas import REVIEWED


def describe(schema):
    """Lines that hold all that a definition must agree with."""
    lines = [line.strip() for line in (schema.doc or "").strip().splitlines()]
    for role, formals in (("input", schema.inputs), ("output", schema.outputs)):
        lines += [
            f"{role} {x.name} ({x.type_str}, {x.option.name}): {x.description}" for x in formals
        ]
    for name, each in sorted(schema.attributes.items()):
        default = onnx.helper.get_attribute_value(each.default_value)
        need = "required" if each.required else f"default {default!r}"
        lines.append(f"attribute {name} ({each.type.name}, {need}): {each.description}")
    for each in schema.type_constraints:
        lines += [f"type {each.type_param_str}: {name}" for name in sorted(each.allowed_type_strs)]
    return lines


def changes(reviewed, schemas):
    histories = defaultdict(list)
    for schema in sorted(schemas, key=lambda each: each.since_version):
        histories[schema.domain, schema.name].append(schema)
    for (domain, name), history in sorted(histories.items()):
        for old, new in zip([None, *history], history, strict=False):
            if new.since_version > reviewed.get(domain, 0):
                origin = f"from version {old.since_version}" if old else "new"
                yield f"== {domain or 'ai.onnx'} {name}-{new.since_version} ({origin})"
                lines = difflib.unified_diff(describe(old) if old else [], describe(new), n=0)
                yield from (line for line in list(lines)[2:] if not line.startswith("@@"))


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.schema_changes", description=__doc__)
    parser.add_argument("--since", type=int, default=REVIEWED[""], help="an opset of ai.onnx")
    reviewed = REVIEWED | {"": parser.parse_args().since}
    lines = list(changes(reviewed, onnx.defs.get_all_schemas_with_history()))
    print(*lines or ["Every schema has been reviewed."], sep="\n")


if __name__ == "__main__":
    main()
