"""Views of Arrow string arrays as NumPy bytes, which let millions of words be cut without copying."""

import numpy as np
import pyarrow as pa


def as_strings(texts: list[str]) -> pa.Array:
    return pa.array(texts, pa.large_string())


def string_buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of a large_string or large_binary array, and where each string starts in them."""
    _, offset_buffer, data = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[strings.offset : strings.offset + len(strings) + 1]
    return np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def cut_further(strings: pa.Array, cuts: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """The strings cut at these positions of their bytes as well, and each piece's string index."""
    data, offsets = string_buffers(strings)
    starts_piece = np.zeros(len(data) + 1, bool)
    starts_piece[offsets] = starts_piece[cuts] = True
    starts = np.flatnonzero(starts_piece)
    pieces = pa.LargeStringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(data))
    return pieces, np.repeat(np.arange(len(strings)), np.diff(np.searchsorted(starts, offsets)))


def starts_character(data: np.ndarray) -> np.ndarray:
    return (data & 0xC0) != 0x80


def code_points(data: np.ndarray) -> np.ndarray:
    return np.frombuffer(data.tobytes().decode().encode("utf-32-le"), np.uint32)
