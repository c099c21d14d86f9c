"""From whichever file a user has to the scan in it."""

from petlens.core.errors import InputError
from petlens.core.scan import Scan
from petlens.io.interfile import Header, header_of, is_interfile
from petlens.io.mmr import Payload, read_mmr
from petlens.io.mmr_header import check_list_mode
from petlens.io.text import PathLike, existing_file


def read_scan(source: PathLike) -> Scan:
    """Open a list-mode scan by its header or its data file."""
    path = existing_file(source)
    header = Header.read(path) if is_interfile(path) else header_of(path)
    if header is None:
        raise InputError(f"{path} is not an mMR list-mode header, and no header such as {path.name}.hdr is beside it")
    check_list_mode(header)
    data = existing_file(header.data_file()) if header.path == path else path
    return read_mmr(header, Payload(data, header.data_offset(), data.stat().st_size - header.data_offset()))
