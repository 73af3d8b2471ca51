"""Validates JUnit, HTML, GitHub Actions and safetensors output with independent parsers."""

import json
import shlex
import shutil
import struct
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np

FAULTY = "faulty:first-pad-visible"
TOKEN = "ac1:no-pad:kv_len=2,pad_right=1"


class HtmlPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.text = ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append(dict(attrs) | {"tag": tag})

    def handle_data(self, data):
        self.text += data

    def get_attribute_values(self, attribute):
        return [element[attribute] for element in self.elements if attribute in element]


def load_safetensors(path):
    data = path.read_bytes()
    (size,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + size])
    metadata = header.pop("__metadata__")
    types = {"F32": "<f4", "F64": "<f8", "I32": "<i4", "BOOL": "?"}
    return metadata, {
        name: np.frombuffer(
            data[8 + size :][slice(*entry["data_offsets"])], types[entry["dtype"]]
        ).reshape(entry["shape"])
        for name, entry in header.items()
    }


def test_junit_has_one_testcase_per_property_and_correct_totals(attncheck):
    options = ["--cases=20", "--property=no-pad,no-future", "--where=causal=0", "--junit=r.xml"]
    attncheck("check", "naive", FAULTY, "./absent.so", *options, status=2)
    root = ElementTree.parse("r.xml").getroot()
    tests = {(t.get("classname"), t.get("name")): t[0] for t in root.iter("testcase")}
    assert {name: result.tag for name, result in tests.items()} == {
        ("naive", "no-pad"): "system-out",
        ("naive", "no-future"): "skipped",
        (FAULTY, "no-pad"): "failure",
        (FAULTY, "no-future"): "skipped",
        ("./absent.so", "run"): "error",
    }
    assert [root.get(n) for n in ["tests", "failures", "errors", "skipped"]] == list("5112")
    assert f"replay {FAULTY} ac1:no-pad:" in tests[FAULTY, "no-pad"].text


def test_html_is_self_contained_and_marks_mismatched_weights(attncheck):
    options = ["--cases=20", "--property=key-weights", "--html=r.html"]
    result = attncheck.run_check("faulty:next-key-visible", *options, status=1)
    page = HtmlPage("r.html")
    assert not {"script", "link", "img"} & set(page.get_attribute_values("tag"))
    assert {link.removeprefix("#") for link in page.get_attribute_values("href")} == set(
        page.get_attribute_values("id")
    )
    wrong = sum(sum(f["weights"]["differs"]) for f in result["failures"] if f["weights"])
    assert page.get_attribute_values("class").count("cell wrong") == 2 * wrong > 0
    assert result["failures"][0]["replay"] in page.text
    assert "Features and pairs covered" in page.get_attribute_values("aria-label")


def test_github_annotations_require_the_environment_variable(attncheck, monkeypatch):
    assert "::error" not in attncheck("replay", FAULTY, TOKEN, status=1).stdout
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    Path("summary.md").write_text("An earlier step.\n")
    assert "::error" not in attncheck("replay", "naive", TOKEN, status=0).stdout
    line = attncheck("replay", FAULTY, TOKEN, status=1).stdout.splitlines()[-1]
    assert line.startswith("::error title=faulty%3Afirst-pad-visible breaks no-pad::")
    assert TOKEN in line
    summary = HtmlPage("summary.md").text
    assert summary.startswith("An earlier step.") and "PASS naive" in summary and TOKEN in summary


def test_special_characters_are_escaped_in_every_format(attncheck, monkeypatch):
    name = '<script>&"'
    message = '<script>&"]]> 100% ?[31m? \ufffd\ufffd ? caf\u00e9 */ \\?'
    shutil.copy(attncheck.odd, name)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    outputs = ["--junit=r.xml", "--html=r.html", "--tensors=saved", "--print-test"]
    run = [name, "--cases=2", "--property=matches-oracle"]
    result = attncheck.run_check(*run, *outputs, status=1)

    assert result["name"] == name and "\x1b" in result["failures"][0]["message"]
    assert message in result["text"] and "\x1b" not in result["text"]
    attncheck(*shlex.split(result["failures"][0]["replay"])[1:], status=1)
    (annotation,) = [line for line in result["text"].splitlines() if line.startswith("::")]
    assert name in unquote(annotation) and message in unquote(annotation)
    test = ElementTree.parse("r.xml").find(".//testcase")
    assert (test.get("classname"), test[0].get("message")) == (name, message)
    for page in [HtmlPage("r.html"), HtmlPage("summary.md")]:
        assert name in page.text and message in page.text
        assert not {"script", "i"} & set(page.get_attribute_values("tag"))
    assert all(line[:5] in ("", "<div>") for line in Path("summary.md").read_text().splitlines())
    assert len(list(Path("saved").glob("_script___.matches_oracle_*/call-001.safetensors"))) == 1
    # Every case fails, so the ledger excludes all cases and the verdict is incomplete.
    attncheck.run_check(*run, "--write-known=known.json", status=2)
    assert attncheck.run_check(*run, "--known=known.json", status=2)["failures"][0]["known"]


def test_saved_tensors_reproduce_the_failure_without_the_suite(attncheck):
    token = "ac1:matches-oracle:batch=2,heads=2,q_len=3,kv_len=5,head_dim=4,causal=1,pad_right=2"
    token += ",q_layout=transposed,k_layout=far,out_layout=blhd"
    attncheck("replay", "faulty:next-key-visible", token, "--tensors=saved", status=1)
    (path,) = Path("saved").glob("*/*.safetensors")
    metadata, t = load_safetensors(path)
    scores = t["q"].astype(float) @ t["k"].astype(float).swapaxes(2, 3) * float(metadata["scale"])
    weights = np.exp(scores + t["spec_mask"])
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    np.testing.assert_allclose(weights @ t["v"], t["expected"], atol=1e-12)
    assert metadata["causal"] == "1" and t["kv_end"][-1] == 3
    is_within_bound = abs(t["out"] - t["expected"]) <= t["bound"]
    assert not is_within_bound[-1, :, 0].any() and is_within_bound[-1, :, 2].all()


def test_saved_tensors_reproduce_a_gradient_failure_with_dropout(attncheck):
    token = "ac1:dropout-gradients:q_len=3,kv_len=5,head_dim=4,backward=1,dropout=0.5"
    attncheck("replay", "faulty:dropout-dv-not-rescaled", token, "--tensors=saved", status=1)
    _, t = load_safetensors(max(Path("saved").glob("*/*.safetensors")))
    weights = np.exp(t["q"].astype(float) @ t["k"].astype(float).swapaxes(2, 3) / 2)
    weights *= 2 * t["dropout_keep"] / weights.sum(-1, keepdims=True)
    np.testing.assert_allclose(weights.swapaxes(2, 3) @ t["dout"], t["expected_dv"], atol=1e-12)
    assert (abs(t["dv"] - t["expected_dv"]) > t["dv_bound"]).any()


def test_printed_test_contains_kernel_token_and_declarations(attncheck):
    options = ["--print-test", "--declare=pad_rows=any"]
    code = " ".join(attncheck("replay", FAULTY, TOKEN, *options, status=1).stdout.split())
    arguments = f'*attncheck_get_backend("first-pad-visible"), "{TOKEN}", "pad_rows=any"'
    assert code.endswith(f"{{ ATTNCHECK_EXPECT_PASSES({arguments}); }}")
    assert "TEST(" not in attncheck("replay", "naive", TOKEN, *options, status=0).stdout


def test_input_tensors_are_saved_before_a_crash(attncheck):
    attncheck("replay", "faulty:crash", "ac1:memory:q_len=2,kv_len=3", "--tensors=t", status=1)
    _, tensors = load_safetensors(max(Path("t").glob("*/*.safetensors")))
    assert tensors["k"].shape == (1, 1, 3, 1) and "out" not in tensors
