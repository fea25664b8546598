"""The floor under any tool's time: reading an extract and decompressing it on all cores, with no decoding."""

import io
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

BLOCK = 1 << 20
UNCOMPRESSED_SIZE, COMPRESSED_SIZE = 2, 3
"""Field ids in Parquet's page header."""
THRIFT_INTEGERS, THRIFT_BINARY, THRIFT_STRUCT = (4, 5, 6), 8, 12


def _varint(stream: BinaryIO) -> int:
    byte = stream.read(1)[0]
    return byte if byte < 0x80 else (byte & 0x7F) | _varint(stream) << 7


def _header(stream: BinaryIO) -> dict[int, int]:
    """Passes a page header, which pyarrow does not expose, and returns its top-level integers."""
    integers, field = {}, 0
    while tag := stream.read(1)[0]:
        field, kind = field + (tag >> 4), tag & 0x0F
        if kind in THRIFT_INTEGERS:
            integers[field] = _varint(stream) >> 1
        elif kind == THRIFT_BINARY:
            stream.seek(_varint(stream), io.SEEK_CUR)
        elif kind == THRIFT_STRUCT:
            _header(stream)
    return integers


def _pages(path: Path) -> Iterator[tuple[Any, int, str]]:
    """Each page's mapped bytes, its size once decompressed, and its codec. The workloads write version 1 pages."""
    metadata = pq.read_metadata(path)
    with path.open("rb") as stream, pa.memory_map(str(path)) as mapping:
        content = mapping.read_buffer()
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                start = stream.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
                while stream.tell() < start + chunk.total_compressed_size:
                    sizes = _header(stream)
                    page = content.slice(stream.tell(), sizes[COMPRESSED_SIZE])
                    yield page, sizes[UNCOMPRESSED_SIZE], chunk.compression
                    stream.seek(sizes[COMPRESSED_SIZE], io.SEEK_CUR)


def _decompress(pages: list[tuple[Any, int, str]]) -> None:
    for page, size, codec in pages:
        pa.decompress(page, size, codec)


def _drain(path: Path) -> None:
    with pa.input_stream(path) as stream:
        while stream.read_buffer(BLOCK).size:
            pass


def floor_seconds(extract: Path) -> float:
    pages = [page for path in extract.glob("*.parquet") for page in _pages(path)]
    cores = os.cpu_count() or 1
    start = time.perf_counter()
    with ThreadPoolExecutor(cores) as pool:
        if pages:
            shares = cores * 16 + 1
            list(pool.map(_decompress, [pages[share::shares] for share in range(shares)]))
        else:
            list(pool.map(_drain, extract.iterdir()))
    return time.perf_counter() - start
