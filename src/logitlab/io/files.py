"""Open an input file, decompress it if necessary, and identify its format by its suffix."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from logitlab.errors import UserError, format_list

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# The name of the pyreadstat function that reads each suffix.
PYREADSTAT_READERS = {
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".dta": "read_dta",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
ARROW_SUFFIXES = (".feather", ".arrow", ".ipc", ".orc")
SQLITE_SUFFIXES = (".sqlite", ".sqlite3", ".db")
LIBSVM_SUFFIXES = (".libsvm", ".svmlight", ".svm")
SUPPORTED_SUFFIXES = (
    *TEXT_SUFFIXES,
    *WORKBOOK_SUFFIXES,
    *PARQUET_SUFFIXES,
    *ARROW_SUFFIXES,
    *SQLITE_SUFFIXES,
    *LIBSVM_SUFFIXES,
    *JSON_SUFFIXES,
    *PYREADSTAT_READERS,
    ".arff",
)
_UNSUPPORTED_FORMATS = {
    "a Python pickle": (".pkl", ".pickle", ".joblib"),
    "an R data file": (".rds", ".rda", ".rdata"),
    "an HDF5 file": (".h5", ".hdf5", ".hdf"),
    "a NumPy array": (".npy", ".npz"),
    "a MATLAB file": (".mat",),
    "an Avro file": (".avro",),
    "a DuckDB database": (".duckdb",),
    "an Access or dBase database": (".mdb", ".accdb", ".dbf"),
    "a SQL script": (".sql",),
    "an XML or HTML document": (".xml", ".html", ".htm"),
    "a document": (".pdf", ".doc", ".docx", ".numbers"),
    "an archive": (".tar", ".tgz", ".7z", ".rar"),
}

DECOMPRESSORS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}
DECOMPRESSION_ERRORS = zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile

MAX_CELLS = 1_000_000_000  # rows x columns of a table that is loaded into memory
_MAX_COMPRESSION_RATIOS = {".gz": 1032}  # the other formats have no useful bound
_SCAN_BUFFER_SIZE = 2**22  # bytes per read while cells are counted
_ZIP_ENCRYPTED_FLAG = 0x1


@dataclass(frozen=True)
class InputFile:
    """An open input file, after decompression.

    Attributes:
        suffix: The lowercase suffix of the decompressed file.
        binary_stream: The decompressed content.
        max_byte_count: An upper bound on the decompressed size.
        path: The file's path, or None if it is compressed.
    """

    suffix: str
    binary_stream: IO[bytes]
    max_byte_count: int
    path: Path | None

    def get_seekable_stream(self) -> IO[bytes]:
        """Return a stream for random access.

        Compressed content is buffered in memory, since a seek would decompress it again.
        """
        return self.binary_stream if self.path else io.BytesIO(self.binary_stream.read())

    @contextmanager
    def open_text(self, encoding: str | None) -> Iterator[io.TextIOWrapper]:
        """Decode the content from its start, as UTF-8 by default. `binary_stream` stays open."""
        self.binary_stream.seek(0)
        text = io.TextIOWrapper(self.binary_stream, encoding or "utf-8-sig")
        try:
            yield text
        finally:
            text.detach()


@contextmanager
def open_input_file(path: Path, member_name: str | None) -> Iterator[InputFile]:
    """Open `path`. `member_name` selects one of several files in a zip archive."""
    if not path.is_file():
        problem = "is a directory, not a file" if path.is_dir() else "does not exist"
        raise UserError(f"It {problem}. Check the path: {path.absolute()}")
    with _open_by_suffix(path, member_name) as file:
        for format_name, suffixes in _UNSUPPORTED_FORMATS.items():
            if file.suffix in suffixes:
                raise UserError(
                    f"The file is {format_name} ({file.suffix}), which is not supported. "
                    "Save the table as CSV or Parquet."
                )
        yield file


@contextmanager
def _open_by_suffix(path: Path, member_name: str | None) -> Iterator[InputFile]:
    suffix = path.suffix.lower()
    byte_count = path.stat().st_size
    stream: Any
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            member = _select_zip_member(archive, member_name)
            if member.flag_bits & _ZIP_ENCRYPTED_FLAG:
                raise UserError("The archive needs a password. Extract it first.")
            with archive.open(member) as stream:
                yield InputFile(_get_suffix(member.filename), stream, member.file_size, None)
    elif suffix in DECOMPRESSORS:
        # With no bound on the ratio, assume one that makes `check_text_cell_count` scan the file.
        max_ratio = _MAX_COMPRESSION_RATIOS.get(suffix, MAX_CELLS)
        with DECOMPRESSORS[suffix].open(path) as stream:
            yield InputFile(_get_suffix(path.stem), stream, byte_count * max_ratio, None)
    else:
        with path.open("rb") as stream:
            yield InputFile(suffix, stream, byte_count, path)


def _get_suffix(file_name: str) -> str:
    return PurePosixPath(file_name).suffix.lower()


def _is_visible_file(member: zipfile.ZipInfo) -> bool:
    components = PurePosixPath(member.filename).parts
    is_hidden = any(component.startswith((".", "__MACOSX")) for component in components)
    return not member.is_dir() and not is_hidden


def _select_zip_member(archive: zipfile.ZipFile, member_name: str | None) -> zipfile.ZipInfo:
    """Return the member named `member_name`, or else the only file, or else the only table."""
    members = list(filter(_is_visible_file, archive.infolist()))
    if not members:
        raise UserError("The archive contains no file.")
    named_members = [
        member
        for member in members
        if member_name in (member.filename, PurePosixPath(member.filename).name)
    ]
    if len(named_members) == 1:
        return named_members[0]
    if len(members) == 1:
        return members[0]

    tables = [member for member in members if _get_suffix(member.filename) in SUPPORTED_SUFFIXES]
    if len(tables) > 1:  # a .txt file beside another table is usually a README
        tables = [member for member in tables if _get_suffix(member.filename) != ".txt"]
    if len(tables) == 1:
        # A `member_name` that matches no member may still name a sheet of a workbook.
        if not member_name or _get_suffix(tables[0].filename) in WORKBOOK_SUFFIXES:
            return tables[0]
    file_names = format_list(member.filename for member in members)
    raise UserError(
        f"The archive contains several files: {file_names}. Choose one with dataset.sheet=NAME."
    )


def check_cell_count(cell_count: int) -> None:
    if cell_count > MAX_CELLS:
        raise UserError(
            f"The table has more than {MAX_CELLS:,} cells, which is the limit. "
            "Train on a sample of the rows, or on fewer columns."
        )


def check_text_cell_count(file: InputFile) -> None:
    """Reject a text file of more than `MAX_CELLS` cells without loading it.

    Each cell ends in a delimiter or a newline, so a file has at most as many cells as bytes.
    """
    if file.max_byte_count <= MAX_CELLS:
        return
    buffer = file.binary_stream.read(_SCAN_BUFFER_SIZE)
    delimiter = max((b",", b";", b"\t", b"|"), key=buffer.count)
    if delimiter not in buffer:
        delimiter = b" "
    cell_count = 0
    while buffer:
        cell_count += buffer.count(delimiter) + buffer.count(b"\n")
        check_cell_count(cell_count)
        buffer = file.binary_stream.read(_SCAN_BUFFER_SIZE)
