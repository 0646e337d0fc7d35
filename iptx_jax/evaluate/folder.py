"""A model folder, loaded on this process's devices."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from iptx_jax.adapt.rows import add_rows
from iptx_jax.hub import Location, model_folder
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.layout import Layout, choose_layout
from iptx_jax.models.loading import Checkpoint
from iptx_jax.settings import Hardware
from iptx_jax.tokenizer.folder import Tokenizer


@contextmanager
def open_model(name: Location) -> Iterator[tuple[Decoder, Tokenizer, Layout]]:
    checkpoint = Checkpoint(model_folder(name, weights=True))
    tokenizer, layout = Tokenizer(checkpoint.folder), choose_layout(Hardware(), checkpoint.spec)
    with jax.set_mesh(layout.mesh):
        yield add_rows(checkpoint.load(layout.mesh), tokenizer.size, {}), tokenizer, layout
