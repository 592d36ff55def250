# The same targets as .ci/run, each on a machine of its own.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-parallel, test-browser, test-slurm, test-install, test-hub]
    env:
      TARGET: ${{ matrix.target }}
      # The default build of torch brings CUDA's libraries, which these machines have little room for.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.target == 'test-hub'
        uses: mamba-org/setup-micromamba@v2
      - run: make install
      - if: matrix.target != 'test-slurm'
        run: make "$TARGET"
      - if: matrix.target == 'test-slurm'
        run: sudo make "$TARGET"
