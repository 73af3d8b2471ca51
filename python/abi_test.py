"""The generated ctypes modules are current, and have the layout that the C compiler computes."""

import ctypes
import importlib
import re
import subprocess

import pytest

import generate_abi

pytestmark = pytest.mark.parametrize("binding", generate_abi.BINDINGS, ids=lambda b: b.path.stem)


def test_generated_module_matches_the_headers(binding):
    is_current = binding.path.read_text() == generate_abi.generate_module(binding)
    assert is_current, f"{binding.path.name} is stale; run python/generate_abi.py"


def list_expected_values(module, c_names):
    """Maps C expressions to the values that `module` implies for them."""
    expected = {}
    for c_name in c_names:
        value = getattr(module, generate_abi.convert_name(c_name), None)
        if isinstance(value, int):
            expected[c_name] = value
        elif value is not None:
            expected[f"sizeof({c_name})"] = ctypes.sizeof(value)
            expected[f"_Alignof({c_name})"] = ctypes.alignment(value)
            for member, _ in value._fields_:
                descriptor = getattr(value, member)
                expected[f"offsetof({c_name}, {member})"] = descriptor.offset
                expected[f"sizeof((({c_name}*)0)->{member})"] = descriptor.size
    return expected


def test_sizes_offsets_and_constants_match_the_compiler(binding):
    module = importlib.import_module(f"attncheck.{binding.path.stem}")
    identifiers = set(re.findall(r"\w+", generate_abi.preprocess_headers(binding, "-dD")))
    c_names = sorted(name for name in identifiers if re.fullmatch(binding.name_pattern, name))
    definitions = {
        name
        for name, value in vars(module).items()
        if isinstance(value, int | type(ctypes.Structure))
    }
    assert definitions and definitions <= set(map(generate_abi.convert_name, c_names))

    lines = [f"#include <{header}>" for header in ("stddef.h", *binding.headers)]
    for expression, value in list_expected_values(module, c_names).items():
        lines.append(f'_Static_assert({expression} == {value}, "differs from ctypes");')
    command = [generate_abi.COMPILER, "-fsyntax-only", "-xc", "-std=c11", "-"]
    command += [f"-I{directory}" for directory in generate_abi.INCLUDE_DIRECTORIES]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
