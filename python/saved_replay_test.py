"""attncheck replay TARGET FILE."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

KERNELS = Path(__file__).parent / "test_kernels/data_dependent_kernels.py"


def generate_inputs(shape=(2, 3, 200, 16)):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name in "qkv"}


@pytest.fixture
def replay(tmp_path):
    def run_replay(target, contents, *options):
        """Saves a dict as call.npz. Any other `contents` is the name of a file."""
        if isinstance(contents, dict):
            np.savez(tmp_path / "call.npz", **{name: np.asarray(v) for name, v in contents.items()})
        path = "call.npz" if isinstance(contents, dict) else contents
        command = [os.environ["ATTNCHECK"], "replay", target, path, "--python", sys.executable]
        process = subprocess.run(
            [*command, "--json", "report.json", *options],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        return process.returncode, " ".join((process.stdout + process.stderr).split())

    return run_replay


def read_shrunk_case(directory):
    return json.loads((directory / "report.json").read_text())["backends"][0]["failures"][0]["case"]


def run_script(path):
    return subprocess.run([sys.executable, path], capture_output=True, text=True)


def test_correct_plugin_passes_both_passes_under_common_names(replay):
    q, k, v = (x.transpose(1, 2) for x in generate_inputs((2, 4, 300, 16)).values())
    contents = {
        "query": q,
        "Key": k[:, :, :2],
        "layer.0.value": v[:, :, :2],
        "grad_output": q,
        "is_causal": True,
        "step": 7,
    }
    status, text = replay("tiled", contents)
    assert status == 0 and "each output and gradient" in text
    assert "axes blhd" in text and "causal" in text and "not used: step" in text


def test_packed_and_paged_calls_are_unpacked(replay):
    q, k, v = generate_inputs((12, 2, 8)).values()
    status, text = replay("tiled", {"q": q, "k": k, "v": v, "cu_seqlens": [0, 5, 12]})
    assert status == 0 and "packed" in text
    pages = {"k_cache": k.view(3, 4, 2, 8), "v_cache": v.view(3, 4, 2, 8), "cache_seqlens": [7, 2]}
    status, text = replay("tiled", {"q": q[:2], **pages, "block_table": [[2, 0], [1, -1]]})
    assert status == 0 and "pages of 4" in text
    status, text = replay("tiled", {"q": q[:2], **pages, "block_table": [[2, 3], [1, -1]]})
    assert status == 2 and "page_table[0, 1] is 3" in text


def test_threshold_fault_shrinks_to_its_threshold_and_has_a_script(replay, tmp_path):
    torch.save(generate_inputs(), tmp_path / "call.pt")
    status, text = replay(f"sdpa:{KERNELS}:drop_keys_past_128", "call.pt")
    case = read_shrunk_case(tmp_path)
    assert status == 1 and "the keys from 128 on are dropped" in text and "k128" in text
    assert [case[name] for name in ("batch", "heads", "q_len", "kv_len")] == [1, 1, 1, 129]
    assert "attncheck" not in (tmp_path / "call-small.py").read_text().replace(
        str(KERNELS.parent), ""
    )
    assert "AssertionError: out is" in run_script(tmp_path / "call-small.py").stderr
    assert replay("tiled", "call-small.safetensors")[0] == 0


def test_overflow_shrinks_to_the_one_large_score(replay, tmp_path):
    inputs = generate_inputs()
    inputs["q"][1, 2, 77] = inputs["k"][1, 2, 131] = 6
    status, text = replay(f"sdpa:{KERNELS}:exponentiate_without_maximum", inputs)
    case = read_shrunk_case(tmp_path)
    assert (status, case["q_len"], case["kv_len"]) == (1, 1, 1)
    assert "maximum is not subtracted" in text and "depends on the values" in text


def test_crash_is_shrunk_and_reported(replay, tmp_path):
    inputs = generate_inputs((1, 2, 50, 2))
    inputs["k"][0, 1, 9, 0] = 77
    status, text = replay(f"sdpa:{KERNELS}:crash_on_marked_key", inputs)
    assert status == 1 and "signal 6" in text
    assert read_shrunk_case(tmp_path)["kv_len"] == 41


def test_file_from_the_tensors_option_keeps_its_paging(replay, tmp_path):
    token = "ac1:matches-oracle:batch=2,q_len=3,kv_len=9,page_size=4,pad_right=9,k_layout=blhd"
    # The kernel gives zeros for the sequence without keys, so it fails under this declaration.
    assert replay("tiled", token, "--tensors", "calls", "--declare", "empty_rows=nan")[0] == 1
    path = next((tmp_path / "calls").rglob("*.safetensors"))
    status, text = replay("tiled", path)
    assert status == 0 and "pages of 4" in text and "blhd" in text and "own result" not in text
    assert replay("tiled", path, "--declare", "empty_rows=nan")[0] == 1


def test_non_finite_input_and_empty_rows_are_named(replay):
    inputs = generate_inputs((1, 1, 6, 4))
    status, text = replay("tiled", inputs | {"attn_mask": torch.arange(6)[:, None] > 0})
    assert status == 0 and "some rows see no key: 1 of 6 rows" in text
    inputs["k"][0, 0, 3, 1] = torch.nan
    status, text = replay("tiled", inputs)
    assert status == 2 and "k[0, 0, 3, 1] is not finite" in text


class DirectoryMaker:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_uninterpretable_files_give_status_2(replay, tmp_path):
    q, k, v = generate_inputs((1, 1, 6, 4)).values()
    status, text = replay("tiled", {"a": q, "k": k, "v": v})
    assert status == 2 and "for q: q, query" in text and "The file has: a, k, v" in text
    assert replay("tiled", "call.npz", "--set", "q=a")[0] == 0
    (tmp_path / "cut.safetensors").write_bytes((1000).to_bytes(8, "little") + b"{}")
    status, text = replay("tiled", "cut.safetensors")
    assert status == 2 and "truncated" in text
    torch.save({"q": q, "k": k, "v": v, "extra": DirectoryMaker()}, tmp_path / "code.pt")
    status, text = replay("tiled", "code.pt")
    assert status == 2 and "never loaded" in text and not (tmp_path / "unpickled").exists()


def test_wrong_gradient_has_a_cause_and_a_script(replay, tmp_path):
    inputs = generate_inputs((1, 2, 40, 16))
    status, text = replay(f"sdpa:{KERNELS}:omit_scale_from_dq", inputs | {"dout": inputs["v"]})
    assert status == 1 and "in the backward pass (dq)" in text and "scale" in text
    assert "AssertionError: dq is" in run_script(tmp_path / "call-small.py").stderr
