import pytest

from tests.processes import run_code

pytestmark = pytest.mark.simulator


def test_a_start_from_another_thread_with_two_cards():
    """One process checks all that needs a fresh start: the list of patches, the settings, and signals."""
    run_code(
        """
        import fnmatch, functools, signal, sys, threading, types
        import torch, npu_testkit as nt

        def snapshot():
            roots = {name: sys.modules[name] for name in sys.modules if name.split(".")[0] in ("torch", "_signal")}
            for path in ("Tensor", "UntypedStorage", "nn.Module", "autograd.Variable"):
                roots[f"torch.{path}"] = functools.reduce(getattr, path.split("."), torch)
            return {f"{root}.{name}": value for root, owner in roots.items() for name, value in vars(owner).items()}

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        nt.device
        before = snapshot()
        starter = threading.Thread(target=nt.device)
        starter.start()
        starter.join()
        after = snapshot()

        from npu_testkit._sim.patches import index

        listed = [pattern for patch in index.PATCHES for pattern in patch.replaces.split()]
        is_code = lambda value: callable(value) or isinstance(value, property | types.ModuleType)
        changed = [name for name in before if after.get(name) is not before[name] and is_code(before[name])]
        unlisted = [name for name in changed if not any(fnmatch.fnmatchcase(name, pattern) for pattern in listed)]
        assert "torch.Generator" in changed and not unlisted, unlisted

        assert (torch.npu.device_count(), len(torch.npu.default_generators), str(nt.device())) == (2, 2, "npu:1")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert type(sys.modules["npu_testkit._sim.unsafe.signals"]._get_handler(signal.SIGINT)).__name__ == "_Handler"

        # A signal that is pending when torch looks the guard up would abort the process there.
        def interrupt(*unused):
            raise TimeoutError
        assert signal.signal(signal.SIGALRM, interrupt) is signal.SIG_DFL
        torch.npu.set_device(nt.device())
        weight, arrived = torch.ones(4, 4, device="npu", requires_grad=True), 0
        for attempt in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002 + attempt * 1e-5)
                for _ in range(10_000):
                    (weight @ weight).sin().sum().backward()
            except TimeoutError:
                arrived += 1
        assert arrived == 100 and signal.signal(signal.SIGALRM, signal.SIG_DFL) is interrupt
        """,
        NPU_TESTKIT_DEVICE_COUNT=4,
        ASCEND_RT_VISIBLE_DEVICES="2,3",
        SET_NPU_DEVICE=1,
    )
