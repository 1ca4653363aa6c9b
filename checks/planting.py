"""Planting a fault of 2% in one module after another, for the checks of recordings."""

from __future__ import annotations

import contextlib

import torch

import npu_testkit as nt


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, forward_factor, backward_factor):
        ctx.factor = backward_factor
        return values * forward_factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None, None


def plant(module, phase, factor):
    """Scale the module's float outputs, or only the gradients that enter them, on the device alone."""
    factors = (factor, 1.0) if phase == "forward" else (1.0, factor)

    def spoil(_module, _args, output):
        if isinstance(output, torch.Tensor):
            return Scale.apply(output, *factors) if output.is_floating_point() and not output.is_cpu else output
        if isinstance(output, tuple):
            return tuple(spoil(_module, _args, item) for item in output)
        for key in list(output) if isinstance(output, dict) else ():
            output[key] = spoil(_module, _args, output[key])
        return output

    return module.register_forward_hook(spoil)


def named_faults(label, model, inputs, placements, choices, *, together=1, **options):
    """Tell whether the clean model passes, and 19 in 20 faults are named with their phase.

    To save time, `together` faults of one phase share a run. None of them counts if a sound module is blamed there.
    """
    clean = nt.compare_layers(model, inputs, **options)
    print(*clean.differences, *clean.notes, sep="\n") if clean.passed else print(clean)
    differentiable = (row for row in clean.rows if row.input_gradient or row.parameter_gradients)
    places = {"forward": {row.name for row in clean.rows}, "backward": {row.name for row in differentiable}}
    right = 0
    for run, done in enumerate(range(0, placements, together)):
        phase = ("forward", "backward")[run % 2]
        names = choices.sample(sorted(places[phase]), min(together, placements - done))
        with contextlib.ExitStack() as faults:
            for name in names:
                faults.enter_context(plant(model.get_submodule(name), phase, choices.choice([0.98, 1.02])))
            report = nt.compare_layers(model, inputs, **options)
        found = {each.name for each in report.divergences if each.phase == report.first_divergence.phase == phase}
        named = len(found) if found <= set(names) else 0
        right += named
        print(f"  {phase} in {names}: {'named' if named == len(names) else f'MISSED; found {found}'}", flush=True)
    print(f"{label:<14} clean: {'passes' if clean.passed else 'FALSE ALARM'}   named: {right}/{placements}", flush=True)
    return clean.passed and 20 * right >= 19 * placements
