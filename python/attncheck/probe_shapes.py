"""Chooses the shapes of probe calls, within a kernel's `supports`."""

import itertools
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from attncheck.tables import DtypeInfo, list_float_dtypes

SIZE_FIELDS = ("batch", "heads", "q_len", "kv_len", "head_dim")
# Values of SIZE_FIELDS, best first: full tiles, a larger head_dim, a minimal call, decoding.
PREFERRED_SIZES = ((2, 2, 128, 128, 64), (1, 1, 128, 128, 128), (1, 1, 8, 8, 8), (1, 1, 1, 128, 64))
MAX_SIZE = 1024
MAX_ATTEMPTS = 2000
_ATOM = re.compile(r"(\w+)(?:%(\w+))?(!=|<=|>=|=|<|>)(.+)")
_ORDERINGS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}

Fields = dict[str, int | str]


@dataclass(frozen=True)
class ProbeShape:
    batch: int
    heads: int
    q_len: int
    kv_len: int
    head_dim: int
    dtype: str
    causal: bool


def list_probe_dtypes() -> list[DtypeInfo]:
    """Returns float32 first. Below 16 bits, rounding would exceed the tolerance of a probe."""
    dtypes = [info for info in list_float_dtypes() if info.bit_count >= 16]
    return sorted(dtypes, key=lambda info: (info.bit_count != 32, info.bit_count))


@cache
def _get_dtype_aliases() -> dict[str, str]:
    return {alias: info.name for info in list_float_dtypes() for alias in info.aliases}


def _evaluate_atom(atom: str, fields: Fields) -> bool:
    """The engine validates `supports`, so an atom on any other field counts as satisfied."""
    match = _ATOM.fullmatch(atom.lower())
    if not match or match[1] not in fields:
        return True
    name, modulus, relation, operand_list = match.groups()

    def resolve_operand(token: str) -> int | str:
        aliases = {"true": 1, "false": 0, **_get_dtype_aliases(), **fields}
        return int(token) if token.isdecimal() else aliases.get(token, token)

    value = fields[name]
    operands = [resolve_operand(token) for token in operand_list.split(",")]
    if modulus and isinstance(value, int) and isinstance(divisor := resolve_operand(modulus), int):
        value %= divisor or 1
    if relation in _ORDERINGS:
        is_numeric = isinstance(value, int) and isinstance(operands[0], int)
        return not is_numeric or _ORDERINGS[relation](value, operands[0])
    return (value in operands) == (relation == "=")


def satisfies_constraints(supports: str, fields: Fields) -> bool:
    derived: Fields = {"v_dim": fields["head_dim"], "kv_heads": fields["heads"]}
    derived |= {"with_causal": fields["causal"], **fields}
    return all(
        any(_evaluate_atom(atom, derived) for atom in clause.split("|"))
        for clause in supports.split()
    )


def _generate_sizes(preferred: tuple[int, ...], supports: str) -> Iterator[tuple[int, ...]]:
    """Yields `preferred`, and then variations that use the numbers in `supports`."""
    choices = []
    for field, size in zip(SIZE_FIELDS, preferred, strict=True):
        related = "_len" if field.endswith("_len") else "_dim" if field == "head_dim" else field
        clauses = " ".join(clause for clause in supports.split() if related in clause)
        numbers = [int(n) + step for step in (0, -1, 1) for n in re.findall(r"\b\d+\b", clauses)]
        choices.append(dict.fromkeys(n for n in (size, *numbers) if 0 < n <= MAX_SIZE))
    return itertools.islice(itertools.product(*choices), MAX_ATTEMPTS)


def generate_probe_shapes(supports: str) -> list[ProbeShape]:
    """Returns candidates in order of preference, since a kernel may reject supported shapes."""
    shapes = []
    for causal, preferred, dtype in itertools.product((0, 1), PREFERRED_SIZES, list_probe_dtypes()):
        for sizes in _generate_sizes(preferred, supports):
            fields: Fields = dict(zip(SIZE_FIELDS, sizes, strict=True))
            if satisfies_constraints(supports, fields | {"dtype": dtype.name, "causal": causal}):
                batch, heads, q_len, kv_len, head_dim = sizes
                shapes.append(
                    ProbeShape(
                        batch,
                        heads,
                        q_len,
                        kv_len,
                        head_dim,
                        dtype.array_library_name,
                        bool(causal),
                    )
                )
                break
    return list(dict.fromkeys(shapes))
