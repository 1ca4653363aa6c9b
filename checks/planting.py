"""Planting a fault of 2% in one module after another, for the checks of recordings."""

from __future__ import annotations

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


def named_faults(label, model, inputs, placements, choices, **options):
    """Tell whether the clean model passes, and 19 in 20 faults are named with their phase."""
    clean = nt.compare_layers(model, inputs, **options)
    print(*clean.differences, *clean.notes, sep="\n") if clean.passed else print(clean)
    places = [(row.name, "forward") for row in clean.rows]
    places += [(row.name, "backward") for row in clean.rows if row.input_gradient or row.parameter_gradients]
    right = 0
    for _ in range(placements):
        (name, phase), factor = choices.choice(places), choices.choice([0.98, 1.02])
        with plant(model.get_submodule(name), phase, factor):
            found = nt.compare_layers(model, inputs, **options).first_divergence
        is_named = found is not None and (found.name, found.phase) == (name, phase)
        right += is_named
        print(f"  {factor} in {name!r}, {phase}: {'named' if is_named else f'MISSED; found {found}'}", flush=True)
    print(f"{label:<14} clean: {'passes' if clean.passed else 'FALSE ALARM'}   named: {right}/{placements}", flush=True)
    return clean.passed and 20 * right >= 19 * placements
