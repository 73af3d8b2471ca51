# Checks a kernel in shards, and merges their reports. Copy it to .github/workflows/ of a CMake
# project that has attncheck as the submodule third_party/attncheck, and set BACKEND and CHECK.
name: attncheck
on: [push, pull_request]
permissions:
  contents: read
env:
  BACKEND: build/my_kernel.so
  CHECK: --cases 20000 # add --known FILE if you keep a ledger
  PACKAGES: >-
    ca-certificates cmake g++ git ninja-build libcli11-dev libfmt-dev libgtest-dev libhwy-dev
    libpugixml-dev librapidcheck-dev nlohmann-json3-dev
defaults:
  run:
    shell: bash
jobs:
  build:
    runs-on: ubuntu-24.04
    container: debian:12
    steps:
      - run: apt-get update && xargs apt-get install -y --no-install-recommends <<< "$PACKAGES"
      - uses: actions/checkout@v4
        with:
          submodules: true
      - name: Build attncheck
        run: |
          cmake -S third_party/attncheck -B /tmp/attncheck -G Ninja -DATTNCHECK_TESTS=OFF \
            -DATTNCHECK_LIBRARY_BACKENDS=OFF
          cmake --build /tmp/attncheck
          cmake --install /tmp/attncheck --prefix tools
      - name: Build the backend
        run: |
          cmake -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="$PWD/tools"
          cmake --build build
          tar cf built.tar tools "$BACKEND"
      - uses: actions/upload-artifact@v4
        with:
          name: built
          path: built.tar

  check:
    needs: build
    runs-on: ubuntu-24.04
    container: debian:12
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - run: apt-get update && xargs apt-get install -y --no-install-recommends <<< "$PACKAGES"
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: built
      - name: Check one shard
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
        run: |
          tar xf built.tar
          read -ra options <<< "$CHECK"
          # The merge gives the verdict, the annotations and the summary, once.
          unset GITHUB_ACTIONS GITHUB_STEP_SUMMARY
          tools/bin/attncheck check "$BACKEND" "${options[@]}" --shard "$SHARD" \
            --json "shard-${SHARD%/*}.json" || [ $? = 1 ]
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: shard-*.json
          overwrite: true

  merge:
    needs: [build, check]
    if: ${{ !cancelled() && needs.build.result == 'success' }}
    runs-on: ubuntu-24.04
    container: debian:12
    steps:
      - run: apt-get update && xargs apt-get install -y --no-install-recommends <<< "$PACKAGES"
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Merge the shards
        run: |
          tar xf built.tar
          tools/bin/attncheck merge shard-*.json \
            --json report.json --junit report.xml --html report.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: report.*
          overwrite: true
