# Runs a project's tests on Ascend cards. Copy this file to .github/workflows/.
# The runner needs CANN, and a `python` that has torch and the matching torch_npu.
name: NPU tests (cards)

# Not on pull requests: they would run anyone's code on your machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: npu-cards # one run at a time

jobs:
  cards:
    runs-on: [self-hosted, linux] # add your runner's label
    timeout-minutes: 60
    env:
      NPU_TESTKIT_URL: ${{ vars.NPU_TESTKIT_URL }}
      NPU_TESTKIT_DEVICE: npu
      NPU_TESTKIT_GOLDEN: replay
      ASCEND_RT_VISIBLE_DEVICES: 0,1 # one card for each worker of `pytest -n`
      CANN_HOME: /usr/local/Ascend/ascend-toolkit
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install
        run: |
          source "$CANN_HOME/set_env.sh"
          python -m venv --system-site-packages "$RUNNER_TEMP/venv"
          source "$RUNNER_TEMP/venv/bin/activate"
          pip install pytest-xdist "npu-testkit[pytest,golden,report] @ git+${NPU_TESTKIT_URL:?set this repository variable}"
          pip install -e .
      - name: Test
        run: |
          source "$CANN_HOME/set_env.sh"
          source "$RUNNER_TEMP/venv/bin/activate"
          python -m npu_testkit doctor
          python -m pytest -n 2 --npu-compat --npu-audit --npu-report=npu/report.html --npu-reproducers=npu/reproducers
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: cards
          path: npu/
