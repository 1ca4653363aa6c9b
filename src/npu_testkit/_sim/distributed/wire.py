"""Moving host tensors between ranks. The ranks first compare their calls, since gloo aborts on a wrong size."""

from __future__ import annotations

import json
import queue
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import DistBackendError, ProcessGroupGloo

from npu_testkit._sim.distributed.work import transfers

Parts = Sequence[Tensor | None]
"""A tensor, or nothing, for each rank of a group."""

_COLLECTIVE, _POINT_TO_POINT = 0, 2  # gloo's tags: one for headers, and the next for data
_HEADER_BYTES, _BYTES_PER_RANK = 1024, 64


class Call(NamedTuple):
    """What a rank called.

    Attributes:
        kind: The collective with its dtype, reduction and root. It must be the same on every rank.
        detail: The rest, for messages.
        card: What tells this rank's card from any other; empty if that does not matter.
    """

    kind: str
    detail: str = ""
    card: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.detail}".strip()


class _Header(NamedTuple):
    call: Call
    sends: list[int]
    expects: list[int]

    def encode(self, size: int) -> Tensor:
        return torch.frombuffer(bytearray(json.dumps(self).encode().ljust(size)), dtype=torch.uint8)

    @classmethod
    def decode(cls, encoded: Tensor) -> _Header:
        call, sends, expects = json.loads(bytes(encoded.tolist()))
        return cls(Call(*call), sends, expects)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _sizes(parts: Parts) -> list[int]:
    return [0 if part is None else part.nbytes for part in parts]


def _space(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8)


def _fill(target: Tensor, data: Tensor) -> None:
    target.copy_(data.view(target.dtype).view(target.shape))


class Wire:
    """One rank's end of a group. Its methods block, and messages name the ranks by their global numbers."""

    def __init__(self, gloo: ProcessGroupGloo, ranks: Sequence[int]) -> None:
        self._gloo, self._rank, self.ranks = gloo, gloo.rank(), ranks
        self._to_self: queue.SimpleQueue[tuple[_Header, Tensor]] = queue.SimpleQueue()

    def exchange(self, call: Call, sends: Parts, receives: Parts) -> None:
        """Send `sends[r]` to each rank r, and fill `receives[r]` from it."""
        own, size = _Header(call, _sizes(sends), _sizes(receives)), _HEADER_BYTES + _BYTES_PER_RANK * len(self.ranks)
        peers = [peer for peer in range(len(self.ranks)) if peer != self._rank]
        encoded = {peer: _space(size) for peer in peers}
        self._swap(call, _COLLECTIVE, dict.fromkeys(peers, own.encode(size)), encoded)
        self._require_agreement([_Header.decode(encoded[r]) if r in encoded else own for r in range(len(self.ranks))])
        outgoing = {peer: _bytes_of(part) for peer, part in enumerate(sends) if part is not None and part.numel()}
        incoming = {peer: _space(own.expects[peer]) for peer in peers if own.expects[peer]}
        to_self = {self._rank: outgoing.pop(self._rank).clone()} if self._rank in outgoing else {}
        self._move(call, _COLLECTIVE, outgoing, incoming)
        for peer, data in (incoming | to_self).items():
            if (target := receives[peer]) is not None:
                _fill(target, data)

    def send(self, call: Call, tensor: Tensor, peer: int) -> None:
        header, data = _Header(call, [tensor.nbytes], []), _bytes_of(tensor)
        if peer == self._rank:
            self._to_self.put((header, data.clone()))
            return
        self._swap(call, _POINT_TO_POINT, {peer: header.encode(_HEADER_BYTES)}, {})
        self._move(call, _POINT_TO_POINT, {peer: data} if tensor.numel() else {}, {})

    def receive(self, call: Call, tensor: Tensor, peer: int) -> None:
        if peer == self._rank:
            header, data = self._to_self.get()
        else:
            encoded = _space(_HEADER_BYTES)
            self._swap(call, _POINT_TO_POINT, {}, {peer: encoded})
            header = _Header.decode(encoded)
            data = _space(header.sends[0])
            self._move(call, _POINT_TO_POINT, {}, {peer: data} if data.numel() else {})
        if header.call.kind.partition("(")[2] != call.kind.partition("(")[2] or data.numel() != tensor.nbytes:
            raise DistBackendError(
                f"HCCL: rank {self.ranks[peer]} called {header.call}, but rank {self.ranks[self._rank]} called {call}. "
                "The dtype and the number of elements must be the same. Tags are ignored: messages arrive in order."
            )
        if data.numel():
            _fill(tensor, data)

    def _require_agreement(self, headers: Sequence[_Header]) -> None:
        ranks = range(len(headers))
        cards = [header.call.card for header in headers if header.call.card]
        if len({header.call.kind for header in headers}) > 1:
            problem = "the ranks called different collectives"
        elif any(headers[a].sends[b] != headers[b].expects[a] for a in ranks for b in ranks):
            problem = "the ranks disagree about the sizes of the tensors"
        elif len(set(cards)) < len(cards):
            problem = "two ranks use the same card; call torch.npu.set_device(local_rank), and do not name npu:0"
        else:
            return
        calls = (f"\n  rank {rank} waits in {header.call}" for rank, header in zip(self.ranks, headers, strict=True))
        raise DistBackendError(f"HCCL: {problem}.{''.join(calls)}")

    def _move(self, call: Call, tag: int, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        transfers.add(token := object())
        try:
            self._swap(call, tag + 1, outgoing, incoming)
        finally:
            transfers.remove(token)

    def _swap(self, call: Call, tag: int, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        gloo: Any = self._gloo
        started, peer = [], self._rank
        try:
            for start, tensors in ((gloo.recv, incoming), (gloo.send, outgoing)):
                for peer, tensor in tensors.items():
                    started.append((peer, start([tensor], peer, tag)))
            for peer, work in started:  # noqa: B007  (the message names the peer)
                work.wait()
        except RuntimeError as error:
            raise DistBackendError(
                f"HCCL: rank {self.ranks[self._rank]} waited in {call} for rank {self.ranks[peer]}, which has left "
                f"the group or did not come in time. gloo reported: {error}"
            ) from None
