"""Generates the package's ctypes modules from C headers. Usage: python python/generate_abi.py

The modules are committed, so that building and running need neither pycparser nor dlpack.h.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast, c_generator

ROOT = Path(__file__).resolve().parents[1]
INCLUDE_DIRECTORIES = (ROOT / "spec/include", Path(sys.prefix) / "include")
COMPILER = "clang"
INTEGER_TYPES = [f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SCALAR_TYPES = {
    **{name: f"c.c_{name.removesuffix('_t')}" for name in INTEGER_TYPES},
    **{name: f"c.c_{name}" for name in ("size_t", "char", "int", "float", "double")},
    "void": "None",
}


@dataclass(frozen=True)
class Binding:
    """One generated module."""

    path: Path
    headers: tuple[str, ...]
    # Regular expression for the structs, enumerators and macros to include.
    name_pattern: str


BINDINGS = (
    Binding(
        ROOT / "python/attncheck/abi.py",
        ("attncheck/backend.h", "attncheck/model.h"),
        r"attncheck_\w+|ATTNCHECK_\w+",
    ),
    Binding(
        ROOT / "python/attncheck/dlpack_abi.py",
        ("dlpack/dlpack.h",),
        r"DL(PackVersion|Device|DataType|Tensor|ManagedTensor\w*)|kDLCPU|DLPACK_MAJOR_VERSION",
    ),
)


def convert_name(c_name: str) -> str:
    """Maps attncheck_mask_call to MaskCall, and ATTNCHECK_OK to OK."""
    if c_name.startswith("attncheck_"):
        return "".join(word.title() for word in c_name.split("_")[1:])
    return c_name.removeprefix("ATTNCHECK_")


def preprocess_headers(binding: Binding, *flags: str) -> str:
    with tempfile.TemporaryDirectory() as stub_directory:
        # pycparser cannot parse the system's headers, and needs only the names of their types.
        Path(stub_directory, "stddef.h").write_text("typedef int size_t;")
        Path(stub_directory, "stdint.h").write_text(f"typedef int {', '.join(INTEGER_TYPES)};")
        command = [COMPILER, "-E", "-P", "-xc", "-nostdinc", "-D__attribute__(x)=", *flags]
        command += [f"-I{directory}" for directory in (stub_directory, *INCLUDE_DIRECTORIES)]
        source = "".join(f"#include <{header}>\n" for header in binding.headers)
        return subprocess.check_output([*command, "-"], input=source, text=True)


def parse_declarations(binding: Binding) -> list[tuple[str, Any]]:
    """Returns the name and the syntax tree of each enum and struct, in source order."""
    definitions = []
    for node in CParser().parse(preprocess_headers(binding)).ext:
        definition = node.type.type if isinstance(node, c_ast.Typedef) else node.type
        if getattr(definition, "decls", None) or getattr(definition, "values", None):
            definitions.append((node.name or definition.name or "", definition))
    return definitions


class ModuleWriter:
    """Translates declarations. An unsupported construct raises, rather than being skipped."""

    def __init__(self, binding: Binding) -> None:
        self.is_selected = re.compile(binding.name_pattern).fullmatch
        self.lines: list[str] = []
        self._types = dict(SCALAR_TYPES)

    def format_expression(self, node: Any) -> str:
        expression: str = c_generator.CGenerator().visit(node)
        return expression.replace("ATTNCHECK_", "")

    def format_type(self, node: Any) -> str:
        if isinstance(node, c_ast.ArrayDecl):
            return f"{self.format_type(node.type)} * {self.format_expression(node.dim)}"
        if not isinstance(node, c_ast.PtrDecl):
            return self._types[" ".join(node.type.names)]
        pointee = node.type
        if isinstance(pointee, c_ast.FuncDecl):
            nodes = [pointee.type, *(parameter.type for parameter in pointee.args.params)]
            return f"c.CFUNCTYPE({', '.join(map(self.format_type, nodes))})"
        is_string = getattr(pointee.type, "names", None) == ["char"]
        return "c.c_char_p" if is_string else "c.c_void_p"

    def add_enum(self, name: str, enum: Any) -> None:
        self._types[name] = "c.c_int"
        self.lines.append("")
        for item in enum.values.enumerators:
            if self.is_selected(item.name):
                self.lines.append(
                    f"{convert_name(item.name)} = {self.format_expression(item.value)}"
                )

    def add_struct(self, name: str, struct: Any) -> None:
        class_name = self._types[name] = convert_name(name)
        members = []
        for member in struct.decls:
            if member.bitsize:
                raise ValueError(f"{name}.{member.name} is a bit field, which is unsupported")
            member_type = self.format_type(member.type)
            if member_type.startswith("c.CFUNCTYPE"):
                alias = class_name + member.name.title().replace("_", "")
                self.lines.append(f"{alias} = {member_type}")
                member_type = alias
            members.append(f'("{member.name}", {member_type}),')
        self.lines += [f"class {class_name}(c.Structure):", "    _fields_ = (", *members, ")"]


def generate_module(binding: Binding) -> str:
    writer = ModuleWriter(binding)
    writer.lines += [
        f'"""The structs and constants of {" and ".join(binding.headers)}.\n',
        "Generated by python/generate_abi.py; do not edit.",
        'A data pointer reads as an address, or as None if it is NULL.\n"""',
        "import ctypes as c\n",
    ]
    macros = re.findall(r"^#define (\w+) (.+)$", preprocess_headers(binding, "-dM"), re.MULTILINE)
    writer.lines += [f"{convert_name(n)} = {v}" for n, v in sorted(macros) if writer.is_selected(n)]
    for name, definition in parse_declarations(binding):
        if isinstance(definition, c_ast.Enum):
            writer.add_enum(name, definition)
        elif writer.is_selected(name):
            writer.add_struct(name, definition)
    command = ["ruff", "format", "--stdin-filename", str(binding.path)]
    return subprocess.check_output(command, input="\n".join(writer.lines), text=True, cwd=ROOT)


def main() -> None:
    for binding in BINDINGS:
        binding.path.write_text(generate_module(binding))


if __name__ == "__main__":
    main()
