"""A checkpoint on disk: a `torch.distributed.checkpoint` folder, with checksums.

It holds a flat dict. Beside ``format_version``, ``extra`` and ``optimizer.<i>.groups``, that has
``model.<key>`` and ``optimizer.<i>.<parameter>/<state>``, named as in the unsharded model without
DDP. An entry that belongs to one rank's shard ends in ``@<rank>of<world>``.

Format 1 is no more than that. Format 2 adds two lines after the pickle in ``.metadata``, where
torch does not look:

    <JSON: for each rank that saved, the [file, offset, CRC-32] of each piece that it wrote>
    fused_pool crc32 <8 hex digits: the CRC-32 of all before this line>

A piece is the bytes of one entry, or of one rank's part of a DTensor. A later format must keep
these lines and ``format_version``, so that this release can tell it from damage.
"""

import contextlib
import dataclasses
import json
import os
import pickle
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION
from torch.distributed.tensor import DTensor

from ..._core import ranks
from ..._core.layout import Place
from .._names import suffix

FORMAT_VERSION = 2
_SEAL = b"fused_pool crc32 "
_BLOCK = 1 << 18  # bytes that stay in the cache between the read and the sum


def _checksum(folder: Path, piece: Any) -> int:
    checksum, left = 0, piece.length
    block = memoryview(bytearray(min(left, _BLOCK)))
    with open(folder / piece.relative_path, "rb", buffering=0) as file:
        file.seek(piece.offset)
        while left:
            if not (size := file.readinto(block[:left])):
                raise OSError(f"{piece.relative_path} is cut short")
            checksum, left = zlib.crc32(block[:size], checksum), left - size
    return checksum


def _table_seal(data: bytes) -> bytes:
    return b"%s%08x\n" % (_SEAL, zlib.crc32(data))


def _listed_checksums(metadata: bytes) -> list[Any] | None:
    """The JSON of a ``.metadata`` that has been checked, or None if it is a bare pickle."""
    if metadata.endswith(pickle.STOP) and b"\n" + _SEAL not in metadata:
        return None
    data = metadata[: -len(_table_seal(b""))]
    if metadata != data + _table_seal(data):
        raise OSError(".metadata is damaged or cut short")
    return json.loads(data.rsplit(b"\n", 2)[1])


def _sync_names(folder: Path) -> None:
    """So that after a power cut the folder cannot list ``.metadata`` without the other files."""
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _Writer(dcp.FileSystemWriter):
    """torch's writer, whose ``.metadata`` has the checksums from the moment that it exists."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        results, summed = super().write_data(plan, planner).wait(), torch.futures.Future[Any]()
        pairs = [(x.storage_data, _checksum(Path(self.path), x.storage_data)) for x in results]
        summed.set_result(
            [dataclasses.replace(x, storage_data=p) for x, p in zip(results, pairs, strict=True)]
        )
        return summed

    def finish(self, metadata: Any, results: Any) -> None:
        folder, pairs = Path(self.path), [[x.storage_data for x in own] for own in results]
        for own in filter(None, pairs):
            # A rank's folder of the same name may be on another disk.
            piece, checksum = min(own, key=lambda pair: pair[0].length)
            if not (folder / piece.relative_path).exists() or _checksum(folder, piece) != checksum:
                raise OSError(f"the first rank cannot see {piece.relative_path}; share the folder")
        metadata.storage_data = {x.index: x.storage_data[0] for own in results for x in own}
        metadata.storage_meta, metadata.version = self.storage_meta(), CURRENT_DCP_VERSION
        listed = [[(x.relative_path, x.offset, checksum) for x, checksum in own] for own in pairs]
        data = b"%s\n%s\n" % (pickle.dumps(metadata), json.dumps(listed).encode())
        _sync_names(folder)
        with open(draft := folder / ".metadata.tmp", "wb") as file:
            file.write(data + _table_seal(data))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / ".metadata")


def write(path: Path, entries: dict[str, Any], group: ranks.Group) -> None:
    """Write each rank's entries. Of one that several have, the lowest rank's is kept."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*single process")
        try:
            dcp.save(
                {"format_version": FORMAT_VERSION, **entries},
                storage_writer=_Writer(path),
                planner=dcp.DefaultSavePlanner(False, False, dedup_save_to_lowest_rank=True),
                process_group=group,
                no_dist=not dist.is_initialized(),
            )
        except dcp.CheckpointException as error:  # which is no Exception
            cause = next(iter(error.failures.values()))[0]
            raise OSError(f"could not save the checkpoint {path}: {cause!r}") from error


class Stored:
    """A checkpoint to read from, one entry at a time and with no collective."""

    def __init__(self, path: Path) -> None:
        if not (path / ".metadata").exists():
            raise FileNotFoundError(f"{path} holds no complete checkpoint")
        self._path, self._reader = path, dcp.FileSystemReader(path)
        self.worlds: dict[str, int] = {}  # by entry: among how many ranks it was divided
        with self._reading():
            listed = _listed_checksums(data := (path / ".metadata").read_bytes())
            try:
                self._metadata = pickle.loads(data)
            except MemoryError as error:  # as a damaged length gives
                raise OSError(".metadata is unreadable") from error
            self._reader.set_up_storage_reader(self._metadata, True)
            self._entries = self._metadata.state_dict_metadata
            self._pieces = self._metadata.storage_data
            self._unchecked = {
                (file, offset): (rank, checksum)
                for rank, own in enumerate(listed or [])
                for file, offset, checksum in own
            }
            for key in self._entries:
                name, _, place = key.rpartition("@")
                if name and place.replace("of", "", 1).isdecimal():
                    self.worlds[name] = int(place.split("of")[1])
                else:
                    self.worlds[key] = 1
        if "format_version" not in self.worlds:
            raise ValueError(f"{path} was not written by fused_pool.distributed.save")
        version = self.read("format_version")
        with self._reading():
            if version <= FORMAT_VERSION and version != (1 if listed is None else FORMAT_VERSION):
                raise OSError(".metadata is cut short, or is from another save")
        if version > FORMAT_VERSION:
            raise ValueError(f"the checkpoint has format version {version}: upgrade fused_pool")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # what has no checksum can fail in any way
            raise OSError(
                f"could not load the checkpoint {self._path}: {error!r}; use another copy of it, "
                "or an earlier one"
            ) from error

    def _check(self, index: Any) -> None:
        piece = self._pieces[index]
        due = self._unchecked.pop((piece.relative_path, piece.offset), None)
        if due is not None and _checksum(self._path, piece) != due[1]:
            raise OSError(
                f"{index.fqn} in {piece.relative_path} is damaged, or is from another save"
            )

    def check_rest(self, prefixes: tuple[str, ...], place: Place) -> None:
        """Check this rank's share of the pieces under the prefixes that no read has checked."""
        with self._reading():
            for index, piece in self._pieces.items():
                due = self._unchecked.get((piece.relative_path, piece.offset))
                if due and due[0] % place.world == place.rank and index.fqn.startswith(prefixes):
                    self._check(index)

    def _key(self, name: str, rank: int) -> str:
        if name not in self.worlds:
            raise ValueError(f"the checkpoint has no {name!r}")
        return name + suffix(Place(rank, self.worlds[name]))

    def shape(self, name: str, rank: int = 0) -> tuple[int, ...]:
        key = self._key(name, rank)
        with self._reading():
            return tuple(getattr(self._entries[key], "size", ()))

    def read(self, name: str, rank: int = 0, like: Any = None) -> Any:
        """An entry of a rank that saved; only this rank's part, if it is ``like`` a DTensor."""
        key, planner = self._key(name, rank), dcp.DefaultLoadPlanner(False, False)
        with self._reading():
            entry, state = self._entries[key], dict[str, Any]({key: None})
            if hasattr(entry, "size"):
                if isinstance(like, DTensor) and like.shape == entry.size:
                    state[key] = torch.empty_like(like, dtype=entry.properties.dtype)
                else:
                    state[key] = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
            # Not dcp.load, which would read the metadata again for each entry.
            planner.set_up_planner(state, self._metadata)
            plan = planner.create_local_plan()
            for item in plan.items:
                self._check(item.storage_index)
            self._reader.read_data(plan, planner).wait()
        return state[key]
