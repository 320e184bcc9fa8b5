"""Checks an array's chunks against their checksums."""

import os

import numpy as np
import xxhash

from fastimg.errors import StoreError
from fastimg.format.layout import CHECKSUMS, ArraySpec
from fastimg.store.files import LocalFiles, map_file


def damaged_chunks(files: LocalFiles, spec: ArraySpec) -> list[int]:
    content = map_file(os.path.join(files.location, spec.path, CHECKSUMS))
    if len(content) != 8 * spec.chunks or xxhash.xxh3_128_hexdigest(content.data) != spec.digest:
        raise StoreError(
            f"{files.location} is damaged: the checksums of {spec.path} don't match its metadata"
        )
    checksums, size, damaged = content.view(np.dtype("<u8")).tolist(), spec.chunk_bytes, []
    for shard in range(spec.shards):
        mapped = files.read_block(spec, shard)
        for place in range(spec.chunks_in(shard)):
            chunk = shard * spec.shard_chunks + place
            if xxhash.xxh3_64_intdigest(mapped[place * size :][:size].data) != checksums[chunk]:
                damaged.append(chunk)
    return damaged
