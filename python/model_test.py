import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples" / "models"

# A decoder in the style of nanoGPT: no pads, and logits for the last position only.
LAST_POSITION_MODEL = """
import torch
from torch import nn

class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(20, 8), nn.Embedding(64, 8)

    def forward(self, idx, targets=None):
        return self.step(idx, None, 0)[0], None

    def step(self, idx, cache, past):
        x = self.tokens(idx) + self.positions(past + torch.arange(idx.shape[1]))
        seen = x if cache is None else torch.cat([cache, x], 1)
        return nn.functional.scaled_dot_product_attention(x[:, -1:], seen, seen)[:, 0], seen
"""


def run_check(directory, target, *options):
    report = directory / "report.json"
    command = [os.environ["ATTNCHECK"], "check", f"model:{target}", "--jobs", "1", "--cases", "8"]
    command += ["--fail-fast", "--python", sys.executable, "--json", report, *options]
    status = subprocess.run(command, capture_output=True).returncode
    backend = json.loads(report.read_text())["backends"][0]
    return status, {p["name"] for p in backend["properties"] if p["passed"]}, backend


def test_multihead_attention_with_a_cache_passes(tmp_path):
    status, passed, report = run_check(tmp_path, EXAMPLES / "multihead_attention.py:decoder")
    assert (status, report["supports"]) == (0, "dtype=f64 q_len<=64 kv_len<=64")
    assert passed >= {"no-pad", "no-future", "rows-normalized", "cache-equals-full"}


def test_nn_transformer_passes(tmp_path):
    status, passed, _ = run_check(tmp_path, EXAMPLES / "nn_transformer.py:translator")
    assert status == 0
    assert passed >= {"no-pad", "no-future", "sees-source", "sees-both-ways"}


def test_nn_transformer_without_memory_mask_fails_no_pad(tmp_path):
    status, _, report = run_check(
        tmp_path, EXAMPLES / "nn_transformer.py:make_translator_without_memory_mask"
    )
    assert (status, report["failures"][0]["property"]) == (1, "no-pad")
    assert "the source's pads" in report["failures"][0]["cause"]


def test_active_dropout_is_diagnosed_as_nondeterminism(tmp_path):
    status, _, report = run_check(
        tmp_path, EXAMPLES / "multihead_attention.py:make_training_decoder"
    )
    assert (status, report["failures"][0]["property"]) == (1, "repeatable")
    assert "dropout is left on" in report["failures"][0]["cause"]


def test_model_with_last_position_output_passes(tmp_path):
    (tmp_path / "gpt.py").write_text(LAST_POSITION_MODEL)
    status, passed, _ = run_check(tmp_path, tmp_path / "gpt.py:Gpt")
    assert status == 0
    assert passed == {
        "cache-equals-full",
        "sees-past",
        "batch-independent",
        "repeatable",
        "matches-oracle",
    }


def test_cache_of_fixed_size_limits_the_length(tmp_path):
    limited = "\n        assert cache is None or past < 40\n        x = "
    (tmp_path / "gpt.py").write_text(LAST_POSITION_MODEL.replace("\n        x = ", limited))
    status, _, report = run_check(
        tmp_path, tmp_path / "gpt.py:Gpt", "--property", "cache-equals-full"
    )
    assert status == 0 and "kv_len<=40" in report["supports"]
    assert "targets" in report["unpassed_parameters"]


@pytest.mark.parametrize(
    ("name", "status"), [("make_normalized_decoder", 0), ("make_doubled_decoder", 1)]
)
def test_weights_are_read_from_the_registered_attention(tmp_path, name, status):
    target = Path(__file__).parent / f"test_kernels/registered_attention.py:{name}"
    actual_status, passed, report = run_check(tmp_path, target, "--property", "rows-normalized")
    assert actual_status == status
    assert "sum to 2" in report["failures"][0]["message"] if status else "rows-normalized" in passed


def test_weights_from_an_eager_fallback_are_ignored(tmp_path):
    target = (
        Path(__file__).parent / "test_kernels/registered_attention.py:make_eager_fallback_decoder"
    )
    _, passed, _ = run_check(tmp_path, target, "--property", "no-future,rows-normalized")
    assert "no-future" in passed and "rows-normalized" not in passed
    status, _, report = run_check(tmp_path, target, "--property", "matches-oracle")
    assert status == 1 and "(doubled)" in report["failures"][0]["message"]


def check_windowed_model(tmp_path, name, properties):
    target = Path(__file__).parent / f"test_kernels/windowed_models.py:{name}"
    return run_check(tmp_path, target, "--expect", "decoder", "--property", properties)


def test_model_that_follows_its_configuration_passes(tmp_path):
    properties = {"follows-configuration", "matches-oracle", "no-pad"}
    status, passed, _ = check_windowed_model(tmp_path, "make_correct_decoder", ",".join(properties))
    assert (status, passed) == (0, properties)


@pytest.mark.parametrize(
    ("name", "property_name", "message", "cause"),
    [
        ("make_decoder_without_window", "follows-configuration", "layer 1", "ignores its sliding"),
        ("make_decoder_with_swapped_layers", "follows-configuration", "layer 0", "layer pattern"),
        ("make_decoder_without_chunks", "follows-configuration", "chunks of 4", "its chunks"),
        ("make_decoder_with_faulty_attention", "matches-oracle", "call 0", "scale is missing"),
    ],
)
def test_model_that_departs_from_its_configuration_fails(
    tmp_path, name, property_name, message, cause
):
    status, _, report = check_windowed_model(tmp_path, name, property_name)
    failure = report["failures"][0]
    assert status == 1 and message in failure["message"] and cause in failure["cause"]
