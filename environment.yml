name: attncheck
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Toolchain
  - clangxx=23.1.3
  - compiler-rt=23.1.3
  - clang-tools=22.1
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  # The core's libraries
  - rapidcheck=2023.4.13
  - gtest=1.17
  - gmock=1.17
  - cli11=2.7
  - nlohmann_json=3.12
  - libhwy=1.4
  - pugixml=1.15
  - fmt=12.1
  - benchmark=1.9
  # Libraries under test
  - libtorch=2.14.1=cpu*
  - pytorch-cpu=2.14.1
  - onednn=3.13.4=omp*
  - llama.cpp=9222=cpu*
  # Python adapters, tests and linters
  - python=3.13
  - numpy=2.5
  - pytest=9.1
  - ruff=0.16
  - mypy=1.20
  # For python/generate_abi.py
  - pycparser=3.11
  - dlpack=1.3
