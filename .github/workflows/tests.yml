# This workflow has never yet run. It has only been checked with actionlint.
name: tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  tests:
    if: github.event_name != 'schedule'
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install torch without CUDA
        if: runner.os == 'Linux'
        run: pip install "$(grep '^torch==' constraints.txt)" --index-url https://download.pytorch.org/whl/cpu
      - name: Install
        run: pip install -c constraints.txt -e '.[test,dev]'
      - name: Lint and check types
        if: matrix.os == 'ubuntu-24.04'
        run: ruff check . && ruff format --check . && mypy
      - name: Convert, call, save, load and bench
        run: python .ci/smoke.py
      - name: Run all the tests
        if: runner.os == 'Linux'
        run: pytest -n auto
      - name: Run the tests that do not assume Linux
        if: runner.os != 'Linux'
        run: pytest -p no:cacheprovider @.ci/portable_tests.txt

  newest:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x"
      - run: .ci/newest
