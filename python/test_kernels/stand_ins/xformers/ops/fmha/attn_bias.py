"""Stand-ins for xformers' masks."""

from dataclasses import dataclass, replace


class LowerTriangularMask:
    causal, top_left = True, True


class LowerTriangularFromBottomRightMask:
    causal, top_left = True, False


@dataclass
class BlockDiagonalMask:
    q_seqlen: list
    kv_seqlen: list
    causal: bool = False
    top_left: bool = True

    @classmethod
    def from_seqlens(cls, q_seqlen, kv_seqlen=None):
        return cls(q_seqlen, kv_seqlen or q_seqlen)

    def make_causal(self):
        return replace(self, causal=True)

    def make_causal_from_bottomright(self):
        if any(q > k for q, k in zip(self.q_seqlen, self.kv_seqlen, strict=True)):
            raise ValueError("each block needs at least as many keys as queries")
        return replace(self, causal=True, top_left=False)
