"""Chooses evaluation text by content hash, so that a document and its duplicates fall on the same side."""

import heapq
from collections.abc import Iterable, Iterator

from iptx_jax.corpus.conversation import Conversation
from iptx_jax.corpus.sources import Source, document_hash
from iptx_jax.errors import UserError

_MAX_SHARE = 0.1
_MAX_DOCUMENTS = 200
_MAX_BYTES_READ = 2**28
_PASSAGE_BYTES = 1000


def lowest_hashes(sources: Iterable[Source], min_bytes: int) -> tuple[list[str], int]:
    """A sample of 200 distinct documents, or more if `min_bytes` needs it; and about how many there are."""
    chosen: dict[int, str] = {}
    highest_first: list[int] = []
    size = distinct = 0
    for text in (text for source in sources for text in source.documents()):
        key = document_hash(text)
        if key in chosen:
            continue
        distinct += 1  # A dropped document's duplicates count again, but by then the count hardly matters.
        chosen[key] = text
        size += len(text.encode())
        heapq.heappush(highest_first, -key)
        while len(chosen) > _MAX_DOCUMENTS and size - len(chosen[-highest_first[0]].encode()) >= min_bytes:
            size -= len(chosen.pop(-heapq.heappop(highest_first)).encode())
    return [chosen[key] for key in sorted(chosen)], distinct


def hold_out(source: Source, min_bytes: int) -> list[str]:
    """At most a tenth of the documents. A huge source is sampled from a few evenly spaced parts."""
    documents, distinct = lowest_hashes(source.parts(_MAX_BYTES_READ), min_bytes)
    if distinct < 2:
        raise UserError(
            f"{source.location} has too few distinct documents to hold any out; "
            f"split it up, or give --held-out {source.name}=PATH"
        )
    return documents[: max(1, int(distinct * _MAX_SHARE))]


def _passages(text: str) -> Iterator[str]:
    """Cuts after a line end or else before a space, so that words stay whole. A conversation is not cut."""
    if isinstance(text, Conversation):
        yield text
        return
    data, start = text.encode(), 0
    while len(data) - start > _PASSAGE_BYTES:
        low, high = start + _PASSAGE_BYTES // 2, start + _PASSAGE_BYTES
        end = data.rfind(b"\n", low, high) + 1 or data.rfind(b" ", low, high)
        passage = data[start : end if end > 0 else high].decode(errors="ignore")  # Leaves a cut character.
        yield passage
        start += len(passage.encode())
    yield data[start:].decode()


def sample_passages(documents: list[str], max_bytes: int) -> list[str]:
    """About `max_bytes` of short passages from all over the documents.

    Each fits one window under any tokenizer, so that every tokenizer is scored with the same context.
    """
    sample, size = [], 0
    for passage in sorted((passage for text in documents for passage in _passages(text)), key=document_hash):
        sample.append(passage)
        size += len(passage.encode())
        if size >= max_bytes:
            break
    return sample


def sample_text(source: Source, max_bytes: int) -> list[str]:
    """All of a source's documents, or passages of it if it has over `max_bytes`."""
    documents, _ = lowest_hashes([source], max_bytes)
    fits = sum(len(text.encode()) for text in documents) < max_bytes
    return list(source.documents()) if fits else sample_passages(documents, max_bytes)
