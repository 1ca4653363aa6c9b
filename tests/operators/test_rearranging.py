import pytest
import torch

from tests.operators.harness import close, on_cpu, on_device, ops, same

pytestmark = pytest.mark.simulator
GRID = torch.arange(6.0).view(2, 3)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("npu_transpose", [[1, 0]], [[0, 3], [1, 4], [2, 5]]),
        ("npu_transpose", [[0, 1]], [[0, 1, 2], [3, 4, 5]]),
        ("npu_broadcast", [[2, 2, 3]], [[[0, 1, 2], [3, 4, 5]]] * 2),
        ("npu_reshape", [[3, 2]], [[0, 1], [2, 3], [4, 5]]),
        ("npu_slice", [[1, 1], [1, 2]], [[4, 5]]),
        ("npu_indexing", [[0, 0], [2, 3], [1, 2]], [[0, 2], [3, 5]]),
        ("npu_pad", [[1, 0, 0, 1]], [[0, 0, 0, 0], [0, 1, 2, 0], [3, 4, 5, 0]]),
        ("npu_sort_v2", [0, True], [[3, 4, 5], [0, 1, 2]]),
        ("npu_scatter_nd_update", [torch.tensor([[1, 2], [0, 1]]), torch.tensor([8.0, 9])], [[0, 9, 2], [3, 4, 8]]),
        ("scatter_update", [torch.tensor([1, 0]), torch.tensor([[6.0, 7], [8, 9]]), -1], [[0, 6, 7], [8, 9, 5]]),
        (
            "npu_masked_fill_range",
            [torch.tensor([[0, 1]]), torch.tensor([[1, 3]]), GRID[1, 2:]],
            [[5, 1, 2], [3, 5, 5]],
        ),
        ("npu_masked_fill_range", [torch.tensor([[1]]), torch.tensor([[2]]), GRID[0, :1], 0], [[0, 1, 2], [0, 0, 0]]),
        ("npu_alloc_float_status", [], [0] * 8),
    ],
)
def test_results_are_fresh_and_contiguous(name, arguments, expected):
    x = on_device(GRID)
    result = getattr(torch.ops.npu, name)(x, *on_device(arguments))
    assert result.tolist() == expected and result.is_contiguous()
    result.fill_(-1)
    same(x.cpu(), GRID)


def test_out_and_in_place_forms():
    x, out, npu = on_device(GRID), torch.empty(3, 2, device="npu"), torch.ops.npu
    assert npu.npu_transpose(x, [1, 0], out=out) is out
    same(out.cpu(), GRID.T)
    assert npu.copy_memory_(out, x.view(3, 2)) is out
    same(npu.npu_dtype_cast_(out.int(), out + 0.5).cpu(), GRID.view(3, 2).int())
    assert npu.npu_scatter_nd_update_(x, torch.tensor([[0]]).npu(), x[1:]) is x
    assert x.tolist() == [[3, 4, 5]] * 2


def test_one_hot():
    same(ops.npu_one_hot(torch.tensor([2, 7]), -1, 3, 5, -1), torch.tensor([[-1.0, -1, 5], [-1, -1, -1]]))
    with pytest.raises(NotImplementedError, match="num_classes"):
        ops.npu_one_hot(torch.tensor([2, 7]), 0, 3)


def test_prefetch_checks_its_size():
    assert ops.npu_prefetch(GRID, None, 64) is None
    with pytest.raises(RuntimeError, match="max_size"):
        ops.npu_prefetch(GRID, None, 0)


def three_steps(optimizer, step):
    """Return a parameter after a torch optimiser's steps and after a fused operator's."""
    parameter = torch.randn(5)
    state = on_device((parameter, torch.zeros(5), torch.zeros(5)))
    optimizer = optimizer([parameter])
    for number in (1, 2, 3):
        parameter.grad = torch.randn(5)
        assert step(number, on_device(parameter.grad), state)[0] is state[0]
        optimizer.step()
    return state[0].cpu(), parameter


def test_adam_steps():
    def adam(number, grad, out):
        return torch.ops.npu.npu_apply_adam(0.9**number, 0.5**number, 0.1, 0.9, 0.5, 0, grad, False, False, out=out)

    def adam_w(number, grad, out):
        powers = 0.9 ** (number - 1), 0.5 ** (number - 1)
        return torch.ops.npu.npu_apply_adam_w(*powers, 0.1, 0.2, 0.9, 0.5, 0.01, grad, None, False, True, out=out)

    close(*three_steps(lambda group: torch.optim.Adam(group, 0.1, (0.9, 0.5), 0), adam))
    close(*three_steps(lambda group: torch.optim.AdamW(group, 0.1, (0.9, 0.5), 0.01, 0.2, maximize=True), adam_w))


def test_bert_adam_clips_and_does_not_correct_its_bias():
    state, grad = on_device(((torch.ones(1), torch.zeros(1), torch.zeros(1)), torch.tensor([8.0])))
    torch.ops.npu.npu_bert_apply_adam(0.1, 0.75, 0.75, 0.0, grad, 1.0, 2.0, 0.25, out=state)
    close(torch.cat(on_cpu(state)), torch.tensor([1 - 0.1 * (0.5 + 0.25), 1, 4]))
