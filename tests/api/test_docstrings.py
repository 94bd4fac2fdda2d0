"""The reference is generated from docstrings, so everything that is exported needs one."""

import inspect

import pytest

import onnxjit

EXPORTS = [name for name in onnxjit.__all__ if callable(getattr(onnxjit, name))]


def has_docstring(value):
    """`dataclass` makes one up from the signature, which does not count."""
    made_up = f"{getattr(value, '__name__', '')}("
    return bool(value.__doc__) and not value.__doc__.startswith(made_up)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_and_its_public_methods_have_docstrings(name):
    value = getattr(onnxjit, name)
    members = {name: value}
    for owner in getattr(value, "__mro__", ()):
        for key, member in vars(owner).items() if owner.__module__.startswith("onnxjit") else ():
            if not key.startswith("_") and (
                inspect.isfunction(member) or isinstance(member, property | classmethod)
            ):
                members[key] = member
    assert [key for key, member in members.items() if not has_docstring(member)] == []
