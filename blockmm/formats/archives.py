"""Look into zip archives, which is what .npz files and the files of torch.save are."""

import struct
import zipfile
from pathlib import Path

from blockmm.errors import DamagedFileError, InputError, quoted

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")  # the start of a member, and the start of an empty archive
# The header before each member's data: its signature, and the lengths of its name and its extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")


def member_names(path: Path, head: bytes) -> list[str]:
    """List the archive's members, or none if `head`, the start of the file, shows that it is no archive."""
    if not head.startswith(MAGICS):
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile as error:
        raise DamagedFileError(
            f"{quoted(path)} is a truncated or damaged zip archive (.npz or .pt); copy or write it again"
        ) from error


def data_offset(path: Path, member: zipfile.ZipInfo) -> int:
    """Return where a member's data begins in the file.

    The member's own header must be read, since its copy in the central directory leaves out padding.
    """
    with path.open("rb") as file:
        file.seek(member.header_offset)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    if magic != MAGICS[0]:
        raise InputError(f"{quoted(path)} is a damaged zip archive; copy or write it again")
    return int(member.header_offset + _LOCAL_HEADER.size + name_length + extra_length)
