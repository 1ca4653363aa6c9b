"""What would kill a process with a Python backend. Run as a script, it tries each in a fork and prints the outcomes."""

import copy
import io
import json
import os
import pickle
import sys
import threading
import traceback
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import npu_testkit as nt

HAZARDS = {}


def hazard(function):
    HAZARDS[function.__name__] = function
    return function


def values():
    return torch.arange(4.0).npu()


class PlantedError(Exception):
    pass


def fail(*arguments):
    raise PlantedError("from the hook")


def assert_arrives_as_itself(output):
    with pytest.raises(PlantedError, match="from the hook") as caught:
        output.sum().backward()
    assert caught.traceback[-1].name == "fail"
    leaf = values().requires_grad_()
    leaf.sum().backward()
    assert leaf.grad.tolist() == [1] * 4


@hazard
def deepcopy_load_and_pickle():
    file = io.BytesIO()
    torch.save(values(), file)
    copies = copy.deepcopy(values()), torch.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(values()))
    assert [(tensor.device.type, tensor.tolist()) for tensor in copies] == [("npu", [0, 1, 2, 3])] * 3


@hazard
def storage_constructors():
    storage = values().untyped_storage()
    made = [storage.clone(), storage.new(), torch.UntypedStorage(3, device="npu"), storage.cpu().to(device=nt.device())]
    made += [torch.UntypedStorage([1, 2], device="npu"), storage[4:8], torch.UntypedStorage(device="npu")]
    assert [(each.device.type, each.nbytes()) for each in made] == [("npu", size) for size in (16, 0, 3, 16, 2, 4, 0)]
    assert torch.empty(0, device="npu").set_(made[5]).tolist() == [1]
    assert values().storage().clone().tolist() == values().new(values().storage()).tolist() == [0, 1, 2, 3]


@hazard
def every_storage_method():
    tried = 0
    for storage in (values().untyped_storage(), values().storage()):
        for name in dir(storage):
            for arguments in ((), (8,), (values().untyped_storage(),)) if name[0] != "_" else ():
                try:
                    getattr(storage, name)(*arguments)
                    tried += 1
                except Exception:
                    continue
    assert tried > 20


@hazard
def freed_storage():
    tensor = values()
    if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        tensor.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="does not fit its storage"):
            tensor + 1
        tensor.untyped_storage().resize_(16)
        assert tensor.fill_(2).tolist() == [2] * 4
    else:
        with pytest.raises(NotImplementedError, match="cannot resize"):
            tensor.untyped_storage().resize_(0)


@hazard
def view_of_a_moved_storage():
    tensor = torch.ones(1 << 20).npu()
    view = tensor[:4]
    tensor.resize_(1 << 22)
    assert pickle.loads(pickle.dumps(view)).tolist() == view.tolist() == [1] * 4


@hazard
def share_memory_and_dlpack():
    assert values().share_memory_().tolist() == [0, 1, 2, 3]
    assert (torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(values())) + 1).tolist() == [1, 2, 3, 4]


@hazard
def tensor_hook_raises():
    output = values().requires_grad_() * 2
    output.register_hook(fail)
    assert_arrives_as_itself(output)


@hazard
def accumulation_hook_raises():
    leaf = values().requires_grad_()
    leaf.register_post_accumulate_grad_hook(fail)
    assert_arrives_as_itself(leaf * 2)


@hazard
def node_hook_raises():
    output = values().requires_grad_() * 2
    output.grad_fn.register_hook(fail)
    assert_arrives_as_itself(output)


@hazard
def module_hook_raises():
    module = torch.nn.Linear(4, 1).npu()
    module.register_full_backward_hook(fail)
    assert_arrives_as_itself(module(values().requires_grad_()))


@hazard
def unpack_hook_raises():
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, fail):
        output = values().requires_grad_().sin()
    assert_arrives_as_itself(output)


@hazard
def hook_raises_in_a_nested_backward():
    def block(tensor):
        output = tensor * 2
        if output.requires_grad:
            output.register_hook(fail)
        return output + 1

    assert_arrives_as_itself(checkpoint(block, values().requires_grad_(), use_reentrant=True))


@hazard
def hook_raises_in_another_thread_under_a_tracer():
    finished = []

    def work():
        sys.settrace(lambda *event: None)
        tensor_hook_raises()
        finished.append(True)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert finished


@hazard
def backward_after_a_late_start_and_a_fork():
    leaf = values().requires_grad_()
    (leaf * 2).sum().backward()
    assert leaf.grad.tolist() == [2] * 4


def main():
    warnings.simplefilter("ignore")
    torch.ones(1, requires_grad=True).backward()
    nt.device()
    values().requires_grad_().sum().backward()
    outcomes = {}
    for name, function in HAZARDS.items():
        if (child := os.fork()) == 0:
            try:
                function()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        outcomes[name] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
