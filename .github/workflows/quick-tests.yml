# The tests of `make test-quick`, with the commands that docs/installing.md gives for a machine without make.
name: Quick tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  quick:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.11", "3.14"] # the oldest and the newest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install OpenGL, with which MuJoCo draws
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq libosmesa6 libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri
      - name: Install rightnet and the test tools
        run: python -m pip install --no-cache-dir -r requirements-dev.txt -e .
      - name: Test
        run: python -m pytest -q -n 2 --dist loadfile -m "not slow" -rfEs
