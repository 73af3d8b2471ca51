"""The benchmarks that ci/benchmark runs."""
