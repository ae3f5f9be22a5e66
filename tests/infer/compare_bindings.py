"""Print as JSON each public name of the fake tensorrt, and its mismatch with `tensorrt_bindings`, if any."""

import enum
import importlib
import inspect
import json
import re
import sys
from unittest import mock

# This runs on an older Python, with no packages. The fake needs these only to execute a graph.
sys.modules.update({name: mock.NonCallableMagicMock() for name in ("numpy", "onnx", "onnxruntime")})
fake, real = map(importlib.import_module, ("tensorrt", "tensorrt_bindings"))


def parse_real_signatures(function):
    """Yield each overload in a pybind11 docstring as a list of (parameter name, has default)."""
    for parameter_list in re.findall(
        rf"^(?:\d+\. )?{function.__name__}\((self: .*)\) ->", function.__doc__, re.MULTILINE
    ):
        yield [
            (parameter.split(":")[0], " = " in parameter)
            for parameter in re.split(r", (?=\w+: )", parameter_list)
        ]


def is_compatible(function, signature):
    fake_parameters = [
        (name, parameter.default is not parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
    ]
    has_same_prefix = [name for name, _ in fake_parameters] == [
        name for name, _ in signature[: len(fake_parameters)]
    ]
    may_omit = [optional for _, optional in fake_parameters] + [True] * len(signature)
    return has_same_prefix and all(
        optional for (_, optional), omit in zip(signature, may_omit, strict=False) if omit
    )


def describe_mismatch(fake_object, real_object):
    if real_object is None:
        return "absent"
    if isinstance(fake_object, enum.IntEnum) and int(fake_object) != int(real_object):
        return f"is {int(real_object)}"
    if isinstance(fake_object, property) and not (
        isinstance(real_object, property) and (real_object.fset or not fake_object.fset)
    ):
        return "is not such a property"
    if inspect.isfunction(real_object):
        return (
            None
            if inspect.signature(fake_object) == inspect.signature(real_object)
            else str(inspect.signature(real_object))
        )
    if inspect.isfunction(fake_object) and not any(
        is_compatible(fake_object, signature) for signature in parse_real_signatures(real_object)
    ):
        return f"takes {list(parse_real_signatures(real_object))}"
    return None


def compare_members(fake_object, real_object, path):
    for name, member in (getattr(fake_object, "__members__", None) or vars(fake_object)).items():
        is_defined_in_fake = getattr(
            member, "__module__", fake.__name__
        ) == fake.__name__ and not inspect.ismodule(member)
        if is_defined_in_fake and (name == "__init__" or not name.startswith("_")):
            real_member = getattr(real_object, name, None)
            yield f"{path}.{name}", describe_mismatch(member, real_member)
            if inspect.isclass(member) and real_member:
                yield from compare_members(member, real_member, f"{path}.{name}")


assert real.__version__.startswith(fake.__version__)
print(json.dumps(dict(compare_members(fake, real, "trt"))))
