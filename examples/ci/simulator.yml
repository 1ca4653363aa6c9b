# Runs a project's tests on the simulated NPU. Copy this file to .github/workflows/.
name: NPU tests (simulated)

on: [push, pull_request]

permissions:
  contents: read

jobs:
  simulator:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        chip: [910B, 310P] # the chips that your project supports
    env:
      NPU_TESTKIT_URL: ${{ vars.NPU_TESTKIT_URL }}
      NPU_TESTKIT_DEVICE: sim
      NPU_TESTKIT_CHIP: ${{ matrix.chip }}
      NPU_TESTKIT_GOLDEN: replay
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        # Do not install torch_npu here: without CANN it breaks `import torch`. For Triton kernels, add the extra `triton`.
        run: |
          pip install torch==2.13.0
          pip install "npu-testkit[pytest,golden,report] @ git+${NPU_TESTKIT_URL:?set this repository variable}"
          pip install -e .
      - name: Test
        # --npu-strict fails on weak checks, and on calls that a card refuses or runs on the CPU.
        run: pytest --npu-compat --npu-strict --npu-audit --npu-report=npu/report.html --npu-reproducers=npu/reproducers
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: simulated-${{ matrix.chip }}
          path: npu/
