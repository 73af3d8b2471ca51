from pathlib import Path

import pytest
from check_layout import find_violations


@pytest.mark.parametrize(
    ("source", "include", "violation_count"),
    [
        ("engine/a.cc", "spec/b.h", 0),
        ("engine/a.cc", "engine/b.h", 0),
        ("engine/a.cc", "cli/b.h", 1),
        ("engine/a.cc", "../cli/b.h", 1),
        ("report/a.cc", "fuzz/b.h", 1),
        ("impl/naive/a.cc", "oracles/b.h", 1),
        ("unlisted/a.cc", "base/b.h", 1),
    ],
)
def test_only_includes_of_earlier_layers_are_allowed(tmp_path, source, include, violation_count):
    for name, contents in ((source, f'#include "{include}"\n'), (include.removeprefix("../"), "")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(contents)
    assert len(find_violations(tmp_path, [Path(source)])) == violation_count
