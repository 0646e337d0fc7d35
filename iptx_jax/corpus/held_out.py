"""Chooses evaluation text by content hash, so that a document and its duplicates fall on the same side."""

import heapq
from collections.abc import Iterable

from iptx_jax.corpus.passages import cut_passages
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


def sample_passages(documents: list[str], max_bytes: int) -> list[str]:
    """About `max_bytes` of short passages from all over the documents.

    Each fits one window under any tokenizer, so that every tokenizer is scored with the same context.
    """
    passages = (passage for text in documents for passage in cut_passages(text, _PASSAGE_BYTES))
    sample, size = [], 0
    for passage in sorted(passages, key=document_hash):
        sample.append(passage)
        size += len(passage.encode())
        if size >= max_bytes:
            break
    return sample


def _fit(documents: list[str], max_bytes: int) -> bool:
    return sum(len(text.encode()) for text in documents) < max_bytes


def within(documents: list[str], max_bytes: int) -> list[str]:
    """The documents, or passages of them if they have `max_bytes` or more."""
    return documents if _fit(documents, max_bytes) else sample_passages(documents, max_bytes)


def sample_text(source: Source, max_bytes: int) -> list[str]:
    """All of a source's documents, copies included, or passages of it if it is too long."""
    distinct, _ = lowest_hashes([source], max_bytes)
    return list(source.documents()) if _fit(distinct, max_bytes) else sample_passages(distinct, max_bytes)
