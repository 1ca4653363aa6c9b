"""A project that depends on npu-testkit, as small as can be. It must pass, and type-check under strict mypy."""

import numpy as np
import torch

import npu_testkit as nt


def scaled_tanh(x: torch.Tensor) -> torch.Tensor:
    return 2 * torch.sigmoid(2 * x) - 1


class TestScaledTanh(nt.TestCase):
    def test_matches_tanh(self) -> None:
        cpu, npu = nt.create_common_tensor([np.float32, nt.Format.ND, (4, 5)], -2, 2)
        self.assertRtolEqual(cpu.tanh(), scaled_tanh(npu))

    def test_a_wrong_kernel_fails(self) -> None:
        with self.assertRaises(nt.MismatchError) as caught:
            nt.assert_parity(scaled_tanh, (torch.randn(4, 5),), reference=torch.sigmoid)
        self.assertFalse(caught.exception.comparison.passed)

    @nt.cases(dtype=[torch.float32, torch.float16])
    @nt.dual_test
    def test_on_both_sides(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        return scaled_tanh(torch.linspace(1, 2, 9).to(device, dtype))


@nt.requires_npu
def test_plain_functions() -> None:
    x = torch.randn(8)
    nt.assert_close(scaled_tanh(x.to(nt.device())), x.tanh(), standard=nt.standards.allclose(rtol=1e-4, atol=1e-6))
    report: nt.LayerReport = nt.compare_layers(torch.nn.Linear(8, 2), (x,))
    assert report.passed
