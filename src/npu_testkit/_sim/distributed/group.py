"""ProcessGroupHCCL: one rank's end of a group, and the order of its collectives."""

from __future__ import annotations

import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from npu_testkit._base import settings
from npu_testkit._sim import environment, machine, queue
from npu_testkit._sim.distributed import leaving, loopback, rules, work
from npu_testkit._sim.distributed.wire import Call, Parts, Wire
from npu_testkit._sim.operators.support import require
from npu_testkit._sim.ordering import races, timelines
from npu_testkit._sim.ordering.timelines import Mark, Timeline
from npu_testkit._sim.transfer import Transfer

groups: dict[str, ProcessGroupHCCL] = {}
"""The live groups, by the name of their communicator. torch holds only their C++ half."""


class _Absent:
    """Hides a name that the base class has and HCCL's lacks."""

    def __get__(self, *_: object) -> NoReturn:
        raise AttributeError("ProcessGroupHCCL has no such attribute; it is gloo's")


class ProcessGroupHCCL(c10d.ProcessGroupGloo):
    """The simulated HCCL backend. Its collectives are the kernels of torch's `c10d` operators."""

    supports_splitting = False
    Device = create_default_device = create_device = _Absent()

    class Options(c10d.Backend.Options):
        """Holds torch_npu's options. Only the timeout and `hccl_config["group_name"]` have an effect."""

        def __init__(self) -> None:
            super().__init__("hccl", timedelta(minutes=30))
            self.is_high_priority_stream = False
            self.op_timeout = timedelta(minutes=30)
            self.hccl_config = {}
            self.group_id = ""

        @property
        def hccl_config(self) -> dict[str, int | str]:
            """A copy, as of any native member: assign a whole dict to change it."""
            return dict(self._config)

        @hccl_config.setter
        def hccl_config(self, config: dict[str, int | str]) -> None:
            if not all(isinstance(value, int | str) for value in config.values()):
                raise TypeError(f"the values of hccl_config must be ints or strings, but it is {config}")
            self._config = dict(config)

    def __init__(self, store: c10d.Store, rank: int, size: int, options: Options | None = None) -> None:
        self._options = options = options or self.Options()
        super().__init__(store, rank, size, loopback.gloo_options(options._timeout))
        self._ranks = list(options.global_ranks_in_group or range(size))
        self._wire = Wire(self, self._ranks)
        self._batch: list[work.Job] | None = None
        self._last_jobs: dict[object, work.Job] = {}
        self._timelines: dict[object, Timeline] = {}
        self._comm_name = str(options.hccl_config.get("group_name") or f"group_name_{options.group_id}")
        groups[self._comm_name] = self
        self._is_connected = False
        leaving.wait_at_exit()

    @property
    def options(self) -> Options:  # type: ignore[override]
        return self._options

    def name(self) -> str:
        return "hccl"

    _get_backend_name = name

    def get_hccl_comm_name(self, rankid: int, init_comm: bool = True) -> str:
        """Return the name by which operators such as `npu_mm_all_reduce_base` find this group."""
        require(rankid >= 0, f"Invalid rank {rankid}")
        if init_comm:
            self._connect()
        return self._comm_name

    def _connect(self) -> None:
        """HCCL connects on first use, and reads its settings then."""
        if not self._is_connected:
            environment.check_for_hccl()
            rules.check_config(self._options.hccl_config)
            self._is_connected = True

    def _start_coalescing(self) -> None:
        self._batch = []

    def _end_coalescing(self) -> work.Work:
        jobs, self._batch = self._batch or [], None
        return work.Work(jobs)

    def _release(self) -> None:
        groups.pop(self._comm_name, None)
        vars(self).pop("_wire", None)  # it refers to this object, which would keep the sockets open
        if not groups:
            work.forget_all()

    def _start(self, description: str, function: Callable[[], None], lane: object) -> work.Job:
        """Run a function after those of the same lane. Collectives share one; sends and receives have their own."""
        among = f"{description} in the group of ranks {self._ranks}"
        job = self._last_jobs[lane] = work.Job(among, function, self._last_jobs.get(lane))
        if self._batch is not None:
            self._batch.append(job)
        return job


def create(given: Any, options: object) -> ProcessGroupHCCL:
    chosen = options if isinstance(options, ProcessGroupHCCL.Options) else ProcessGroupHCCL.Options()
    chosen._timeout = given.timeout
    chosen.global_ranks_in_group = given.global_ranks_in_group
    chosen.group_id = given.group_id
    return ProcessGroupHCCL(given.store, given.group_rank, given.group_size, chosen)


def backend_of(group: Any) -> Any:
    """Return what serves device tensors in a process group. If nothing does, torch raises its own error."""
    backend = group._get_backend(torch.device("npu"))
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it


def _card_identity(device: torch.device) -> str:
    if torch.get_device_module("npu").device_count() == 1:
        return ""  # each process is then a machine of its own
    visible = settings.read(settings.VISIBLE_CARDS_VARIABLE).replace(" ", "").split(",")
    return f"{socket.gethostname()} {visible[device.index] if all(visible) else device.index}"


class Collective:
    """One call: it takes device tensors, collects the steps on their host aliases, and starts them."""

    def __init__(self, group: ProcessGroupHCCL, name: str, *, root: int | None = None) -> None:
        require(root is None or 0 <= root < group.size(), f"HCCL {name}: invalid root rank: {root}")
        group._connect()
        self.group, self.size, self.rank = group, group.size(), group.rank()
        self._name, self._root = name, root
        self._transfer = Transfer()
        self._tensors: list[Tensor] = []
        self._results: list[Tensor] = []
        self._steps: list[Callable[[], None]] = []
        self._calls: list[Call] = []

    def read(self, tensor: Tensor, *, contiguous: bool = True) -> Tensor:
        self._accept(tensor, contiguous)
        return self._transfer.read(tensor)

    def write(self, tensor: Tensor, *, contiguous: bool = True) -> Tensor:
        self._accept(tensor, contiguous)
        self._results.append(tensor)
        return self._transfer.write(tensor)

    def only(self, rank: int, part: Tensor) -> list[Tensor | None]:
        return [part if other == rank else None for other in range(self.size)]

    def move(self, sends: Parts, receives: Parts) -> None:
        """Add a step that sends a part to each rank, and fills a part from each."""
        call, wire = self._describe(), self.group._wire
        self._steps.append(lambda: wire.exchange(call, sends, receives))

    def reduce(self, reduction: rules.Reduction, sends: Parts | Callable[[], Parts], output: Tensor | None) -> None:
        """Add a step that sends a part to each rank, and reduces those that arrive into `output`.

        Parts that are copies must be given as a function, since an earlier collective may still change their source.
        """
        reduction.check(self._name, self._tensors[-1].dtype)
        call, wire, size = self._describe(reduction.name), self.group._wire, self.size

        def step() -> None:
            parts: Any = [None if output is None else output.new_empty(output.shape) for _ in range(size)]
            own = sends() if callable(sends) else sends
            wire.exchange(call, [None if part is None else reduction.contribution(part) for part in own], parts)
            if output is not None:
                output.copy_(reduction.combine(parts))

        self._steps.append(step)

    def point_to_point(self, tensor: Tensor, peer: int) -> Any:
        require(0 <= peer < self.size, f"HCCL {self._name}: invalid rank: {peer}")
        sending, wire = self._name == "send", self.group._wire
        host = self.read(tensor) if sending else self.write(tensor)
        call = self._describe(peer=f"{'to' if sending else 'from'} rank {self.group._ranks[peer]}")
        self._steps.append(lambda: (wire.send if sending else wire.receive)(call, host, peer))
        return self.start(is_async=True, lane=(self._name, peer))

    def start(self, is_async: bool, lane: object = None) -> Any:
        """Start the steps, and return their Work."""
        steps, transfer = self._steps, self._transfer

        def run() -> None:
            for step in steps:
                step()
            if transfer.met_internal_format:
                transfer.finish()

        # An internal format has been unpacked into a copy, which a later collective would not see.
        runs_beside = is_async and (lane is not None or not transfer.met_internal_format)
        mark = self._note_accesses(lane, is_async)
        job = self.group._start(str(self._calls[0]) if self._calls else self._name, run, lane)
        job.mark = mark
        if runs_beside:
            return work.Work([job], self._results)
        job.wait()
        return work.Work([job], self._results) if is_async else work.finished(self._results)

    def _note_accesses(self, lane: object, is_async: bool) -> Mark | None:
        """An asynchronous call runs on a stream of the group's own, behind the current stream's work so far."""
        own = None
        if not queue.running.is_inside:  # torch_npu's own collectives come here without an operator
            timeline = timelines.chosen.timelines[machine.chosen.card].clocked
            return queue.perform(timeline, races.stamp(self._name), lambda: self._note_accesses(lane, is_async))
        if is_async and (current := queue.running.timeline):
            new = Timeline("the stream of its group", current.card, is_collective=True)
            own = self.group._timelines.setdefault((lane, current.card), new)
            own.learn(current.times())
            queue.running.at = timelines.clock.now, self._name, *queue.running.at[2:]
            own.begin_work(queue.running.at)
        for tensor in self._tensors:
            queue.touch(tensor, any(tensor is each for each in self._results), timeline=own)
        return own.mark() if own else None

    def _accept(self, tensor: Tensor, contiguous: bool) -> None:
        rules.check_tensor(tensor, contiguous=contiguous)
        first = self._tensors[0] if self._tensors else tensor
        require(tensor.device == first.device, "Tensors must be on same NPU device")
        self._tensors.append(tensor)

    def _describe(self, reduction: str = "", peer: str = "") -> Call:
        if not self._tensors:
            call = Call(self._name)
        else:
            tensor = self._tensors[-1]
            root = "" if self._root is None else f"root {self.group._ranks[self._root]}"
            terms = ", ".join(filter(None, (str(tensor.dtype).removeprefix("torch."), reduction, root)))
            detail = f"{peer} of shape {list(tensor.shape)} on {tensor.device}".strip()
            call = Call(f"{self._name}({terms})", detail, _card_identity(tensor.device))
        self._calls.append(call)
        return call
