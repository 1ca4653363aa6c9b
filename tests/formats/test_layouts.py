import itertools
import math
import pickle

import numpy as np
import pytest
import torch

import npu_testkit as nt
from npu_testkit import Format
from npu_testkit._sim import state

# format, dtype, shape, storage shape, bytes
LAYOUTS = [
    ("ND", torch.float32, [2, 3], [2, 3], 24),
    ("NCHW", torch.float32, [2, 3, 4, 5], [2, 3, 4, 5], 480),
    ("NHWC", torch.float32, [2, 3, 4, 5], [2, 3, 4, 5], 480),
    ("NCDHW", torch.float16, [2, 3, 4, 5, 6], [2, 3, 4, 5, 6], 1440),
    ("NDHWC", torch.float16, [2, 3, 4, 5, 6], [2, 4, 5, 6, 3], 1440),
    ("NC1HWC0", torch.float16, [2, 3, 4, 5], [2, 1, 4, 5, 16], 1280),
    ("NC1HWC0", torch.float32, [2, 17, 4, 5], [2, 2, 4, 5, 16], 5120),
    ("NC1HWC0", torch.int8, [2, 33, 4, 5], [2, 3, 4, 5, 16], 1920),
    ("NC1HWC0", torch.float32, [1], [1, 1, 1, 1, 16], 64),
    ("NC1HWC0", torch.float32, [20], [1, 2, 1, 1, 16], 128),
    ("NC1HWC0", torch.float32, [10, 4], [1, 1, 4, 1, 16], 256),
    ("NC1HWC0", torch.float16, [3, 4, 5], [1, 1, 4, 5, 16], 640),
    ("FRACTAL_Z", torch.float16, [64, 3, 7, 7], [49, 4, 16, 16], 100352),
    ("FRACTAL_Z", torch.float32, [17, 33, 3, 3], [27, 2, 16, 16], 55296),
    ("FRACTAL_Z", torch.float16, [20], [2, 1, 16, 16], 1024),
    ("FRACTAL_Z", torch.float16, [10, 4], [4, 1, 16, 16], 2048),
    ("FRACTAL_Z", torch.float16, [3, 4, 5], [20, 1, 16, 16], 10240),
    ("FRACTAL_NZ", torch.float16, [15, 17], [2, 1, 16, 16], 1024),
    ("FRACTAL_NZ", torch.int32, [15, 17], [2, 1, 16, 16], 2048),
    ("FRACTAL_NZ", torch.int8, [15, 33], [2, 1, 16, 32], 1024),
    ("FRACTAL_NZ", torch.int8, [3, 15, 33], [3, 2, 1, 16, 32], 3072),
    ("FRACTAL_NZ", torch.bfloat16, [32, 64], [4, 2, 16, 16], 4096),
    ("FRACTAL_NZ", torch.float32, [2, 3, 4, 5], [2, 3, 1, 1, 16, 16], 6144),
    ("FRACTAL_NZ", torch.int64, [17, 1], [1, 2, 16, 16], 4096),
    ("FRACTAL_NZ_C0_32", torch.float16, [17, 33], [2, 2, 16, 32], 4096),
    ("FRACTAL_NZ_C0_4", torch.float32, [17, 9], [3, 2, 16, 4], 1536),
    ("NDC1HWC0", torch.float16, [2, 3, 4, 5, 6], [2, 4, 1, 5, 6, 16], 7680),
    ("NDC1HWC0", torch.float32, [1, 17, 2, 3, 3], [1, 2, 2, 3, 3, 16], 2304),
    ("FRACTAL_Z_3D", torch.float16, [2, 3, 4, 5, 6], [120, 1, 16, 16], 61440),
    ("FRACTAL_Z_3D", torch.float16, [32, 17, 3, 3, 3], [54, 2, 16, 16], 55296),
]


def counting(shape, dtype=torch.float32):
    return (torch.arange(math.prod(shape)) % 101 + 1).to(dtype).reshape(shape)


@pytest.mark.parametrize(("name", "dtype", "shape", "stored", "size"), LAYOUTS)
def test_storage_shape_and_round_trip(name, dtype, shape, stored, size):
    assert list(nt.formats.storage_shape(shape, name, dtype)) == stored
    values = counting(shape, dtype)
    packed = nt.formats.pack(values, Format[name])
    assert (list(packed.shape), packed.nbytes) == (stored, size)
    assert packed.count_nonzero() == values.numel()
    assert torch.equal(nt.formats.unpack(packed, name, shape), values)
    assert torch.equal(nt.formats.unpack(packed.flatten(), int(Format[name]), shape), values)


@pytest.mark.simulator
@pytest.mark.parametrize(("name", "dtype", "shape", "stored", "size"), LAYOUTS)
def test_simulated_storage_holds_the_packed_bytes(monkeypatch, name, dtype, shape, stored, size):
    monkeypatch.setattr(state.switches, "allow_internal_format", True)
    values = counting(shape, dtype)
    cast = nt.formats.cast(values.to(nt.device()), name)
    assert nt.formats.format_of(cast) == Format[name]
    assert cast.untyped_storage().nbytes() == size
    raw = cast.new_empty(0).set_(cast.untyped_storage()).cpu()
    assert torch.equal(raw, nt.formats.pack(values, name).flatten())
    assert torch.equal(cast.cpu(), values)


@pytest.mark.parametrize(
    ("name", "shape", "position"),
    [
        ("FRACTAL_NZ", (2, 17, 18), lambda b, m, k: (b, k // 16, m // 16, m % 16, k % 16)),
        ("NC1HWC0", (2, 17, 2, 3), lambda n, c, h, w: (n, c // 16, h, w, c % 16)),
        ("FRACTAL_Z", (17, 18, 2, 3), lambda n, c, h, w: ((c // 16 * 2 + h) * 3 + w, n // 16, n % 16, c % 16)),
        ("NDHWC", (2, 3, 4, 2, 3), lambda n, c, d, h, w: (n, d, h, w, c)),
        ("NDC1HWC0", (2, 17, 4, 2, 3), lambda n, c, d, h, w: (n, d, c // 16, h, w, c % 16)),
        (
            "FRACTAL_Z_3D",
            (17, 18, 3, 2, 2),
            lambda n, c, d, h, w: (((d * 2 + c // 16) * 2 + h) * 2 + w, n // 16, n % 16, c % 16),
        ),
        ("NHWC", (2, 3, 4, 5), lambda *index: index),
    ],
)
def test_element_order(name, shape, position):
    values = torch.arange(1, math.prod(shape) + 1).reshape(shape)
    packed = nt.formats.pack(values, name).numpy()
    for number, index in enumerate(itertools.product(*map(range, shape)), 1):
        assert packed[position(*index)] == number


@pytest.mark.parametrize("name", ["ND", "NCHW", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (5,)])
def test_degenerate_shapes_survive_and_share_no_memory(name, shape):
    values = counting(shape)
    packed = nt.formats.pack(values, name)
    restored = nt.formats.unpack(packed, name, shape)
    packed.zero_()
    assert torch.equal(restored, values)
    assert torch.equal(values, counting(shape))


@pytest.mark.parametrize(
    "spelling", [29, np.int64(29), Format.FRACTAL_NZ, " fractal_nz", "NZ", "ACL_FORMAT_FRACTAL_NZ"]
)
def test_format_spellings(spelling):
    assert nt.formats.storage_shape((15, 17), spelling) == (2, 1, 16, 16)


def test_format_is_an_int_that_prints_its_name():
    assert (str(Format.ND), f"{Format.ND:>3}", f"{Format.ND:d}", Format.ND) == ("ND", " ND", "2", 2)
    assert pickle.loads(pickle.dumps(Format.NC1HWC0)) is Format.NC1HWC0


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: nt.formats.storage_shape((2, 3), 5), ValueError, "unknown format 5.*FRACTAL_NZ"),
        (lambda: nt.formats.storage_shape((2, 3), "NZZ"), ValueError, "unknown format 'NZZ'"),
        (lambda: nt.formats.storage_shape((2, 3), True), TypeError, "not bool"),
        (lambda: nt.formats.storage_shape((2, 3), "HWCN"), ValueError, "no storage layout"),
        (lambda: nt.formats.storage_shape((2, 3), "NHWC"), ValueError, "needs 4 dimensions"),
        (lambda: nt.formats.storage_shape((2, 3), "NDC1HWC0"), ValueError, "needs 5 dimensions"),
        (lambda: nt.formats.storage_shape((1,) * 5, "NC1HWC0"), ValueError, "at most 4"),
        (lambda: nt.formats.storage_shape((2, -3), "ND"), ValueError, "negative"),
        (lambda: nt.formats.storage_shape((2, 3), "ND", np.float16), TypeError, "torch.dtype"),
        (lambda: nt.formats.pack([1.0], "ND"), TypeError, "not list"),
        (lambda: nt.formats.unpack(torch.ones(6), "NZ", (2, 3)), ValueError, r"as \[1, 1, 16, 16\]"),
        (lambda: nt.formats.format_of([1.0]), TypeError, "not list"),
        (lambda: nt.formats.cast([1.0], "ND"), TypeError, "not list"),
        (lambda: nt.formats.cast(torch.ones(2, device="meta"), "ND"), ValueError, "this one is on meta"),
    ],
)
def test_bad_input_is_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_host_tensors_are_plain_and_undefined_means_no_cast():
    assert nt.formats.format_of(torch.ones(2, 2, 2, 2)) == Format.ND
    tensor = torch.ones(2, device=nt.device())
    assert nt.formats.cast(tensor, -1) is tensor
