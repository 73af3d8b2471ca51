"""Tests of the backward pass and dropout of Python kernels."""

import sys
from pathlib import Path

import pytest

import attncheck
from attncheck.inference.training import BACKWARD_CAPABILITIES
from attncheck.kinds import auto, py, sdpa
from attncheck.load_context import LoadContext

sys.path.append(str(Path(__file__).parent / "test_kernels"))
import training_kernels as kernels

TRAINING = ("--where", "backward=1|dropout>0")
BACKWARD = {"backward", "grad_subsets", "dout_strides"}


def get_target(name):
    return f"training_kernels.py:{name}"


def load_adapter(name, kind=auto, is_forward_only=False):
    declaration = attncheck.backend(supports="dtype!=f64", arrays="torch")
    context = LoadContext("cpu", kernels, declaration, is_forward_only=is_forward_only)
    return kind.load_adapter(getattr(kernels, name), context)


def get_training_capabilities(adapter):
    return set(adapter.takes.split()) & {*BACKWARD_CAPABILITIES, "dropout"}


@pytest.mark.parametrize(
    ("name", "expected", "note"),
    [
        ("flash", BACKWARD, ""),
        ("differentiable_extras", BACKWARD | {"dmask", "dsinks", "dlse"}, ""),
        ("detached", set(), ""),
        ("in_place_softmax", set(), "no backward pass (one of the variables"),
        ("through_numpy", set(), "no backward pass (Can't call numpy()"),
        ("ForwardOnly", set(), "no backward pass (You must implement"),
        ("fixed_dropout_rate", BACKWARD, "differentiated in evaluation mode"),
        ("dropout_with_flag", BACKWARD | {"dropout"}, ""),
        ("unused_dropout", BACKWARD, "`dropout_p` has no effect"),
    ],
)
def test_probes_offer_only_what_is_differentiable(name, expected, note):
    adapter = load_adapter(name)
    assert get_training_capabilities(adapter) == expected
    notes = " ".join(adapter.interpretations)
    assert notes.startswith(note) and bool(notes) == bool(note)


@pytest.mark.parametrize("kind", [py, sdpa])
def test_presets_offer_training_unless_the_run_is_forward_only(kind):
    assert get_training_capabilities(load_adapter("dropout_as_module", kind)) >= BACKWARD
    assert not get_training_capabilities(load_adapter("dropout_as_module", kind, True))


def test_a_forward_only_run_never_calls_the_backward_pass(check):
    options = ("--forward-only", "--property", "matches-oracle", "--cases", "3")
    run = check(get_target("limited_backward"), *options)
    assert run.status == 0 and "forward only" in run.text and "head_dim<=64" not in run.text


def test_an_assertion_in_the_backward_pass_limits_only_that_pass():
    assert load_adapter("limited_backward").interface["limits"] == "backward=0|head_dim<=64"


def test_correct_kernels_pass(check):
    names = ("flash", "differentiable_extras", "module_with_dropout", "fixed_dropout_rate")
    names += ("dropout_with_flag", "dropout_as_module", "dropout_with_seed")
    properties = ("--property", "gradients-match,gradients-repeatable,dropout-gradients")
    run = check(*map(get_target, names), *TRAINING, *properties, "--cases", "12")
    assert run.status == 0, run.text
    assert run.text.count("scope forward and backward") == len(names)
    assert run.text.count(", with dropout") == 3 and "(dk, dmask, dq, dsinks, dv)" in run.text


FAULT_MESSAGES = {
    "ignores_causal": "",
    "unscaled_dk": "dk[",
    "unwritten": "dv[",
    "changes_saved": "the backward pass wrote to saved tensor 5 of Flash",
    "no_dk": "dk[",
    "accident": "view size is not compatible",
    "global_state": "gradients-repeatable",
    "wrong_when_training": "the backward pass gave no gradient for k",
    "unscaled_dropout": "the weights that dropout keeps are multiplied by 1,",
    "dropout_shared_by_heads": "dropout is not independent between heads",
}


def test_faulty_kernels_fail(check):
    properties = "gradients-match,gradients-repeatable,dropout-matches,dropout-independent"
    options = ("--property", properties, "--cases", "16", "--no-shrink")
    run = check(*map(get_target, FAULT_MESSAGES), *TRAINING, *options)
    for name, message in FAULT_MESSAGES.items():
        failures = run.reports[get_target(name)]["failures"]
        assert failures and message in str(failures), name


def test_a_contract_requires_the_backward_pass_and_dropout(check, tmp_path):
    contract = tmp_path / "attncheck.toml"
    contract.write_text('takes = "backward dropout"\nsupports = "dtype=f32"\n')
    options = ("--property", "gradients-match", "--cases", "5", "--no-shrink")
    targets = map(get_target, ("dropout_with_flag", "detached"))
    run = check(*targets, "--contract", contract, *options)
    assert f"PASS {get_target('dropout_with_flag')}" in run.text
    assert "the contract takes dropout, for which the kernel has no parameter" in run.text

    contract.write_text('takes = "backward"\nsupports = "dtype=f32"\n')
    targets = map(get_target, ("detached", "ForwardOnly"))
    run = check(*targets, "--contract", contract, *options)
    assert run.text.count("FAIL training_kernels.py") == 2
    assert "gave no gradient for q, k, v" in run.text and "You must implement" in run.text
