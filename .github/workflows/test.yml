name: test
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    env:
      CCACHE_DIR: /tmp/ccache
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: /tmp/ccache
          key: ccache-${{ hashFiles('environment.yml') }}-${{ github.sha }}
          restore-keys: ccache-${{ hashFiles('environment.yml') }}-
      # The tests fail kernels on purpose, and those failures must not become annotations.
      - run: env -u GITHUB_ACTIONS -u GITHUB_STEP_SUMMARY ci/test
