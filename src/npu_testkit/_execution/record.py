"""What one run did, as plain data: CPU tensors, names and flags."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

Values = dict[str, torch.Tensor]

GRADIENT = "gradient of {}"
STORED_GRADIENT = ".grad of {}"
AFTER = "{} after the call"


@dataclass(frozen=True)
class Output:
    """What a returned tensor is, apart from its values.

    Attributes:
        aliases: The inputs whose storage it shares.
        storage: The first output that has the same storage; None if it has none.
        offset: Where it starts in that storage, in bytes.
    """

    device: torch.device
    layout: torch.layout
    differentiable: bool
    aliases: tuple[str, ...]
    storage: str | None
    offset: int


@dataclass
class Record:
    """One run of one side. Outputs go by their paths, and inputs by their names.

    Attributes:
        types: The name of each output's type.
        results: The values of the tensors, arrays and numbers among the outputs.
        tensors: The form of those that are tensors.
        others: The other outputs, as they are.
        after: The inputs that the call changed or replaced, as they were at its end.
        replaced: The inputs in whose place it put another tensor, and whether it also wrote to the old one.
        state_changes: What else it stored in its arguments and modules, by place.
        stored_gradients: What the inputs hold in `.grad`, as a function that runs its own backward pass leaves it.
        gradients: None for an input that no gradient reached.
        upstream: The outputs that were sent a gradient, and whether the backward pass wrote to it.
        outside_leaves: By id, the tensors behind the outputs that require grad and are no inputs.
        undefined: By label, masks of what the function marked as undefined.
        placed: The inputs that a probe laid out, and whether the memory round each is intact.
        widened: The dtypes of the tensors that a test made, and that were widened.
        not_placed: Why the upstream gradient is not among them.
    """

    types: dict[str, str] = field(default_factory=dict)
    results: Values = field(default_factory=dict)
    tensors: dict[str, Output] = field(default_factory=dict)
    others: dict[str, object] = field(default_factory=dict)
    after: Values = field(default_factory=dict)
    replaced: dict[str, bool] = field(default_factory=dict)
    state_changes: Values = field(default_factory=dict)
    stored_gradients: Values = field(default_factory=dict)
    gradients: dict[str, torch.Tensor | None] = field(default_factory=dict)
    upstream: dict[str, bool] = field(default_factory=dict)
    outside_leaves: dict[int, torch.Tensor] = field(default_factory=dict)
    undefined: Values = field(default_factory=dict)
    placed: dict[str, bool] = field(default_factory=dict)
    widened: set[torch.dtype] = field(default_factory=set)
    not_placed: str = "no gradient was sent"

    def values(self, before: Values) -> Values:
        """Return all that is compared by value, by the label that messages use.

        `before` holds the inputs that count, as they were before the call.
        """
        return {
            **self.results,
            **{AFTER.format(name): self.after.get(name, unchanged) for name, unchanged in before.items()},
            **{AFTER.format(place): value for place, value in self.state_changes.items()},
            **{STORED_GRADIENT.format(name): gradient for name, gradient in self.stored_gradients.items()},
            **{GRADIENT.format(name): gradient for name, gradient in self.gradients.items() if gradient is not None},
        }
