"""Running files written for `torch_npu.testing`: `install()`, and that package's remaining names."""

from npu_testkit._device.loading import import_torch as _import_torch

_import_torch()

from npu_testkit._compat.common_distributed import (  # noqa: E402
    TEST_SKIPS,
    TestSkip,
    init_pg,
    skipIfUnsupportMultiNPU,
    with_comms,
)
from npu_testkit._compat.common_utils import (  # noqa: E402
    SkipIfNoLapack,
    SkipIfNotGteCANNVersion,
    SupportedDevices,
    check_operators_in_prof,
    create_dtype_tensor,
    freeze_rng_state,
    get_cycles_per_ms,
    get_npu_device,
    is_iterable,
    iter_indices,
    set_npu_device,
    test_2args_broadcast,
)
from npu_testkit._compat.decorator import (  # noqa: E402
    Dtypes,
    Formats,
    feed_data,
    instantiate_ops_tests,
    instantiate_tests,
)
from npu_testkit._compat.importer import install  # noqa: E402

__all__ = [
    "TEST_SKIPS",
    "Dtypes",
    "Formats",
    "SkipIfNoLapack",
    "SkipIfNotGteCANNVersion",
    "SupportedDevices",
    "TestSkip",
    "check_operators_in_prof",
    "create_dtype_tensor",
    "feed_data",
    "freeze_rng_state",
    "get_cycles_per_ms",
    "get_npu_device",
    "init_pg",
    "install",
    "instantiate_ops_tests",
    "instantiate_tests",
    "is_iterable",
    "iter_indices",
    "set_npu_device",
    "skipIfUnsupportMultiNPU",
    "test_2args_broadcast",
    "with_comms",
]
