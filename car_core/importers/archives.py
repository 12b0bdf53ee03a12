"""Unpack gzip, Zstandard and zip files in memory, within the limits."""

import gzip
import io
import struct
import zipfile
import zlib
from collections.abc import Callable
from compression import zstd
from dataclasses import dataclass

from car_core.errors import InputError
from car_core.importers import limits

GZIP_MAGIC, ZSTANDARD_MAGIC, ZIP_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK"
ARCHIVE_MAGICS = (GZIP_MAGIC, ZSTANDARD_MAGIC, ZIP_MAGIC)

_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD)
_CHUNK_BYTES = 1 << 20
_CORRUPTION_ERRORS = (
    EOFError,
    OSError,
    zlib.error,
    zipfile.BadZipFile,
    zstd.ZstdError,
    struct.error,
)


@dataclass
class Unpacker:
    """Decompresses one file and tracks the total output size, including nested archives."""

    name: str
    unpacked_bytes: int = 0

    def unpack_stream(self, data: bytes) -> tuple[bytes, bool]:
        """Decompress gzip or Zstandard `data` and return `(content, is_complete)`."""
        codec = gzip if data.startswith(GZIP_MAGIC) else zstd
        return self._read_chunks(codec.open(io.BytesIO(data)).read1)

    def open_zip(self, data: bytes) -> zipfile.ZipFile:
        try:
            archive = zipfile.ZipFile(io.BytesIO(data))
        except (*_CORRUPTION_ERRORS, ValueError, NotImplementedError):
            raise InputError(
                f"{self.name} is a zip file that is cut off or damaged. Copy or export it again."
            ) from None
        if len(archive.infolist()) > limits.MAX_FILES:
            raise limits.LimitError(
                f"{self.name} holds more than {limits.MAX_FILES:,} files, which is the limit. "
                "Split it."
            )
        sizes = [member.file_size for member in archive.infolist()]
        self._check_size_limits(max(sizes, default=0), sum(sizes))
        return archive

    def read_member(self, archive: zipfile.ZipFile, data: bytes, name: str) -> bytes:
        info = archive.getinfo(name)
        name = f"{name} in {self.name}"
        if info.flag_bits & 1:
            raise InputError(f"{name} is encrypted. Unpack it first.")
        if info.compress_type not in _ZIP_METHODS:
            raise InputError(f"{name} is compressed in an unusual way. Unpack it first.")
        try:
            if info.compress_type == zipfile.ZIP_ZSTANDARD:  # zipfile stops after the first frame
                lengths = struct.unpack_from("<HH", data, info.header_offset + 26)
                start = info.header_offset + 30 + sum(lengths)
                content, is_complete = self.unpack_stream(data[start : start + info.compress_size])
            else:
                content, is_complete = self._read_chunks(archive.open(info).read)
        except InputError:
            raise
        except (*_CORRUPTION_ERRORS, ValueError, NotImplementedError):
            is_complete = False
        if not is_complete:
            raise InputError(f"{name} is damaged. Copy or export it again.")
        return content

    def _read_chunks(self, read: Callable[[int], bytes]) -> tuple[bytes, bool]:
        content, is_complete = io.BytesIO(), True
        try:
            while chunk := read(_CHUNK_BYTES):
                content.write(chunk)
                self._check_size_limits(content.tell(), content.tell())
        except _CORRUPTION_ERRORS:
            is_complete = False
        self.unpacked_bytes += content.tell()
        return content.getvalue(), is_complete

    def _check_size_limits(self, largest_file_bytes: int, total_bytes: int) -> None:
        if largest_file_bytes > limits.MAX_FILE_BYTES:
            raise limits.create_size_limit_error(
                self.name, limits.MAX_FILE_BYTES, "unpacks to a file of"
            )
        if self.unpacked_bytes + total_bytes > limits.MAX_UNPACKED_BYTES:
            raise limits.create_size_limit_error(self.name, limits.MAX_UNPACKED_BYTES, "unpacks to")
