name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 4 * * 1"
  workflow_call:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  every-change:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        session: [lint, docs, coverage, triton_ascend, real_wheel, example, downstream]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python tasks.py ${{ matrix.session }}

  weekly:
    if: github.event_name != 'pull_request' && github.event_name != 'push'
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        session:
          - oldest
          - torch_oldest
          - torch_2_10
          - torch_newest
          - formats_off
          - wheels
          - real_wheel_suite
          - differential
          - card_tables
          - no_runtime
          - calibration
          - probe_calibration
          - opinfo
          - probes
          - recordings
          - models
          - layers
          - distributed
          - interrupts
          - serving
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: startsWith(matrix.session, 'torch_')
      - run: python tasks.py ${{ matrix.session }}
