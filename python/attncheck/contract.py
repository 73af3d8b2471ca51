"""A contract, which replaces inference and the target's decorator."""

import json
from dataclasses import dataclass, field

from attncheck.adapter import LoadError
from attncheck.declaration import Declaration


@dataclass(frozen=True)
class Contract:
    takes: str = ""
    supports: str = ""
    declares: str = ""
    interface: dict[str, str] = field(default_factory=dict)

    def make_declaration(self) -> Declaration:
        """Returns the declaration that keeps a kind's own probes within this contract."""
        library = self.interface.get("library")
        return Declaration(
            self.supports, self.declares, self.takes, "torch" if library == "torch" else None
        )


def parse_contract(text: str) -> Contract:
    """`text` is the JSON object that the command passes to a worker."""
    try:
        return Contract(**json.loads(text))
    except (TypeError, ValueError) as error:
        raise LoadError(f"invalid contract: {error}") from None
