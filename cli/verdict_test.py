"""Verdicts, their reported scope, and the coverage of generated cases."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

ORACLE_ONLY = "--property=matches-oracle"
# Generation scans the mask of each such case for an empty row.
EXPENSIVE_CASES = "--where=q_len=8192 kv_len=8192 head_dim=1 empty_rows=0"


def read_report(path="report.json"):
    return json.loads(Path(path).read_text())


def get_pass_counts(result):
    return {counts["name"]: counts["passed"] for counts in result["properties"]}


def test_pass_verdict_reports_its_scope(attncheck):
    options = ["--cases=20", "--where=dtype=bf16 with_mixed_dtypes=0", "--declare=pad_rows=any"]
    result = attncheck.run_check("naive", *options, status=0)
    closing_lines = result["text"].split("PASS naive")[1]
    assert result["verdict"] == "pass" and result["scope"]["dtypes"] == ["bf16"]
    assert (
        "forward and backward (dk, dmask, dq, dsinks, dv), with dropout, in bf16\n" in closing_lines
    )
    assert f"kv_len={result['scope']['largest_shape']['kv_len']} " in closing_lines
    assert "conventions: pad_rows=any" in closing_lines


def test_forward_only_run_says_so_and_skips_a_faulty_backward_pass(attncheck):
    kernel = "faulty:backward-causal-ignored"
    attncheck.run_check(kernel, "--cases=20", "--fail-fast", status=1)
    result = attncheck.run_check(kernel, "--cases=20", "--forward-only", status=0)
    assert "forward only, in" in result["text"].split("PASS ")[1]


def test_per_call_precision_class_is_reported(attncheck):
    result = attncheck.run_check(f"{attncheck.odd}:states-tf32", "--cases=3", ORACLE_ONLY, status=0)
    assert result["stated_precision"] == {"precision=tf32": 3}
    assert "conventions: precision=tf32, stated by the backend in 3 cases" in result["text"]
    assert "the spec holds as it is" not in result["text"]


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [("refuses-most", "no simple limit explains"), ("refuses-long-rows", "over 128 keys")],
)
def test_refusals_make_a_run_incomplete_in_every_format(attncheck, kernel, reason):
    options = ["--cases=400", ORACLE_ONLY, "--where=packed=0", "--junit=r.xml", "--html=r.html"]
    result = attncheck.run_check(f"{attncheck.misbehaving}:{kernel}", *options, status=2)
    assert result["verdict"] == "incomplete" and reason in result["verdict_reason"]
    assert "INCOMPLETE" in result["text"] and "PASS" not in result["text"]
    assert reason in ElementTree.parse("r.xml").find(".//error").get("message")
    assert "INCOMPLETE" in Path("r.html").read_text()
    assert reason in attncheck("merge", "report.json", status=2).stderr


def test_cases_that_make_no_call_do_not_count_as_accepted(attncheck):
    result = attncheck.run_check(
        f"{attncheck.misbehaving}:refuses-long-rows", "--where=packed=0", status=2
    )
    assert result["refusals"]["long_accepted"] == 0


def test_merged_shards_get_the_verdict_of_the_whole_run(attncheck):
    run = ["check", f"{attncheck.misbehaving}:refuses-long-rows", "--cases=300", ORACLE_ONLY]
    for index in (1, 2):
        attncheck(*run, "--where=packed=0", f"--shard={index}/2", f"--json={index}.json")
    assert "over 128 keys" in attncheck("merge", "1.json", "2.json", status=2).stderr


def test_run_is_incomplete_if_time_limit_allows_too_few_cases(attncheck):
    result = attncheck.run_check("naive", "--time=0.0001", status=2)
    assert (result["verdict"], result["stopped_by"]) == ("incomplete", "time")


def test_fail_fast_records_the_backends_that_it_did_not_run(attncheck):
    run = ["check", "faulty:scale-missing", "naive", "--fail-fast", "--json=report.json"]
    assert "NOT RUN naive: --fail-fast" in attncheck(*run, status=1).stdout
    assert [b["verdict"] for b in read_report()["backends"]] == ["fail", "incomplete"]


@pytest.mark.parametrize("where", ["kv_heads=32", "past>=4096", "real_keys=777 kv_heads%5=3"])
def test_constraint_on_a_derived_field_is_solved(attncheck, where):
    result = attncheck.run_check("naive", "--cases=4", "--where", where, status=0)
    assert get_pass_counts(result)["cache-equals-full"] > 0


@pytest.mark.parametrize("kernel", ["wrong-in-large-groups", "wrong-in-large-pages"])
def test_default_run_covers_production_group_and_page_sizes(attncheck, kernel):
    attncheck.run_check(f"{attncheck.misbehaving}:{kernel}", "--fail-fast", status=1)


@pytest.mark.parametrize(
    ("where", "kernel"),
    [
        ("q_len=1", "first-pad-visible"),
        ("q_len=1 causal=0 spelling=flags", "first-pad-visible"),
        ("q_len=1 causal=0 page_size=16", "full-last-page-dropped"),
    ],
)
@pytest.mark.parametrize("name", ["no-future", "cache-equals-full"])
def test_decoding_properties_apply_to_a_single_query_kernel(attncheck, name, where, kernel):
    options = ["--cases=200", "--property", name, "--where", where]
    assert get_pass_counts(attncheck.run_check("naive", *options, status=0))[name] > 150
    attncheck.run_check(f"faulty:{kernel}", *options, "--fail-fast", status=1)


def test_fixed_query_length_is_decoded_in_equal_steps(attncheck):
    options = ["--cases=20", "--property=cache-equals-full", "--where=q_len=4 kv_len=64"]
    assert attncheck.run_check("naive", *options, status=0)["properties"][0]["passed"] > 10
    attncheck.run_check("faulty:top-left", *options, "--fail-fast", status=1)


def test_property_is_skipped_if_constraints_exclude_its_calls(attncheck):
    result = attncheck.run_check("naive", "--cases=4", "--where=q_len=kv_len", status=0)
    assert "cache-equals-full: --where leaves no case" in result["text"]


def test_check_that_would_test_only_the_adapter_is_not_counted(attncheck):
    options = ["--cases=4", "--property=matches-oracle,memory"]
    result = attncheck.run_check("cuda-host", *options, status=0)
    assert get_pass_counts(result)["memory"] == 0 and "no guard pages" in result["text"]
    result = attncheck.run_check(f"{attncheck.odd}:copies-output", "--cases=40", status=0)
    cases = dict(zip(result["coverage"]["features"], result["coverage"]["cases"], strict=True))
    assert cases["out_layout!=bhld"] == 0 < cases["q_layout!=bhld"]


def test_suggested_workaround_avoids_every_error(attncheck):
    run = [f"{attncheck.misbehaving}:asserts-limits", "--cases=200", ORACLE_ONLY]
    failure = attncheck.run_check(*run, "--fail-fast", status=1)["failures"][0]
    attncheck.run_check(*run, "--where", failure["avoid"], status=0)


def test_expensive_case_generation_stops_at_the_time_limit(attncheck):
    result = attncheck.run_check(f"{attncheck.odd}:declines", EXPENSIVE_CASES, "--time=1", status=2)
    assert result["stopped_by"] == "time"


def test_expensive_case_generation_stops_on_a_signal(attncheck):
    arguments = [attncheck.path, "check", f"{attncheck.odd}:declines", EXPENSIVE_CASES, "--jobs=1"]
    arguments += ["--json=report.json", "--html=r.html"]
    environment = os.environ | {"GITHUB_ACTIONS": "true"}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, env=environment) as run:
        try:
            time.sleep(1)
            run.send_signal(signal.SIGINT)
            printed = run.communicate(timeout=30)[0].decode()
        finally:
            run.kill()
    assert run.returncode == 130 and read_report()["backends"][0]["verdict"] == "incomplete"
    assert "::interrupted" in printed and "INTERRUPTED" in Path("r.html").read_text()


@pytest.mark.parametrize(("merge_command", "status"), [("exit 1", 1), ("kill -KILL $PPID", 2)])
def test_slurm_reports_a_violation_only_if_the_merge_found_one(attncheck, merge_command, status):
    # Like Slurm's sbatch, this stub exits with 1 for a job that a signal terminated.
    scripts = {
        "sbatch": '[ "$1" = --parsable ] && exec echo 7\n'
        'touch out/report.txt\n"${@: -4}" || exit 1',
        "attncheck": merge_command,
    }
    for name, body in scripts.items():
        Path(name).write_text(f"#!/bin/bash\n{body}\n")
        Path(name).chmod(0o755)
    environment = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    script = Path(__file__).parents[1] / "ci/slurm-array"
    assert subprocess.run([script, "2", "out", "naive"], env=environment).returncode == status
