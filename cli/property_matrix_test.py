"""Each kernel property detects a faulty kernel when it is the only property selected."""

import json
from pathlib import Path

import pytest

KERNELS_BY_PROPERTY = {
    "matches-oracle": ["faulty:scale-missing", "faulty:alibi-signed"],
    "no-pad": ["faulty:first-pad-visible"],
    "no-future": ["faulty:next-key-visible"],
    "rows-normalized": ["faulty:phantom-key"],
    "cache-equals-full": ["faulty:top-left"],
    "key-weights": ["faulty:next-key-visible"],
    "no-leak": ["faulty:window-too-wide"],
    "empty-rows": ["faulty:empty-row-nan", "faulty:empty-lse-zero"],
    "batch-independent": ["faulty:heads-interleaved"],
    "layout-independent": ["faulty:inner-stride-one", "faulty:values-use-key-strides"],
    "spelling-independent": ["faulty:mask-inverted"],
    "repeatable": ["faulty:strides-cached", "faulty:undeclared-unrepeatable"],
    "memory": ["faulty:reads-past-keys"],
    "precision": ["faulty:truncated-output"],
    "nan-propagates": ["faulty:nan-row-zeroed"],
    "halves-merge": ["faulty:lse-of-last-split", "faulty:lse-in-base-2"],
    "gradients-match": ["faulty:backward-causal-ignored"],
    "gradients-many-tiles": ["faulty:backward-future-key-at-tile-edge"],
    "gradients-no-leak": ["faulty:backward-loads-unused-slots"],
    "backward-weights": ["faulty:backward-top-left"],
    "gradients-repeatable": ["faulty:backward-lse-in-shared-workspace"],
    "gradients-memory": ["faulty:backward-reads-past-saved-lse"],
    "gradients-precision": ["faulty:backward-narrow-dq"],
    "dmask-matches": ["faulty:backward-dmask-of-last-sequence"],
    "dmask-precision": ["faulty:backward-narrow-dmask"],
    "dropout-matches": ["faulty:dropout-in-denominator"],
    "dropout-gradients": ["faulty:dropout-offset-not-saved"],
    "dropout-independent": ["faulty:dropout-fixed-seed", "faulty:dropout-rows-overlap"],
    "production-shapes": ["faulty:scale-missing"],
    "production-gradients": ["faulty:backward-causal-ignored"],
    # These variants conform to the spec, but violate the optional properties.
    "batch-invariant": ["variant:splits-by-batch"],
    "prefill-equals-decode": ["variant:lazy-rescaling", "faulty:top-left"],
    "refuses-bad-arguments": ["variant:trusting", "faulty:mask-shape-unchecked"],
}


def test_matrix_covers_every_property(attncheck):
    attncheck("list", "--json=list.json", status=0)
    listed = json.loads(Path("list.json").read_text())["properties"]
    assert {entry["name"] for entry in listed} == KERNELS_BY_PROPERTY.keys()


@pytest.mark.parametrize(("name", "kernels"), KERNELS_BY_PROPERTY.items())
def test_property_fails_faulty_kernels_and_passes_a_correct_kernel(attncheck, name, kernels):
    for kernel in kernels:
        result = attncheck.run_check(kernel, "--property", name, "--fail-fast", status=1)
        assert [failure["property"] for failure in result["failures"]] == [name], kernel
    attncheck.run_check("tiled", "--property", name, "--cases=8", status=0)
