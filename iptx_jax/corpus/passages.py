"""Cuts long documents and gathers short ones, so that no step handles much text at once."""

from collections.abc import Iterable, Iterator

from iptx_jax.corpus.conversation import Conversation


def cut_passages(text: str, max_bytes: int) -> Iterator[str]:
    """Cuts after a line end or else before a space, so that words stay whole. A conversation is not cut."""
    if isinstance(text, Conversation):
        yield text
        return
    data, start = text.encode(), 0
    while len(data) - start > max_bytes:
        low, high = start + max_bytes // 2, start + max_bytes
        end = data.rfind(b"\n", low, high) + 1 or data.rfind(b" ", low, high)
        passage = data[start : end if end > 0 else high].decode(errors="ignore")  # Leaves a cut character.
        yield passage
        start += len(passage.encode())
    yield data[start:].decode()


def in_batches(texts: Iterable[str], characters: int) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
