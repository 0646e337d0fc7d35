"""Where each of our arrays lies among a Hugging Face checkpoint's tensors."""

from dataclasses import dataclass

import numpy as np

from iptx_jax.models.families import Family
from iptx_jax.models.spec import Spec


@dataclass(frozen=True)
class Placement:
    """`tensors` has our array's leading axes (layer, then expert), and names a tensor for each index."""

    tensors: np.ndarray
    transposed: bool
    part: int = 0  # Our array is this one of `parts` equal slices of the outputs.
    parts: int = 1


def place(name: str, family: Family, spec: Spec) -> Placement:
    *path, leaf = name.split("/")
    suffix = ".weight" if leaf == "kernel" else f".{leaf}"
    if path[0] != "layers":
        return Placement(np.array(family.names["/".join(path)] + suffix), transposed=False)
    module = "/".join(path[2:])
    theirs = family.layer_names[module]
    template, layers = family.layer_prefix + theirs + suffix, spec.groups[int(path[1])]
    if spec.routing and "{expert}" in template:
        experts = range(spec.routing.experts)
        tensors = np.array([[template.format(layer=layer, expert=expert) for expert in experts] for layer in layers])
    else:
        tensors = np.array([template.format(layer=layer) for layer in layers])
    sharing = [ours for ours, other in family.layer_names.items() if other == theirs]
    return Placement(tensors, family.transposed and leaf == "kernel", sharing.index(module), len(sharing))
