"""Tells a video by its first bytes."""

SIGNATURE_BYTES = 400
_STILL_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"mif2", b"msf1", b"avif", b"avis")
_QUICKTIME_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_OPENINGS = {b"\x1aE\xdf\xa3": "matroska", b"FLV\x01": "flv", b"OggS": "ogg", b"0&\xb2u": "asf", b"\0\0\1\xba": "mpeg"}
_PACKET_BYTES = 188


def video_format(opening: bytes) -> str | None:
    """FFmpeg's name for the container."""
    if opening[4:8] in _QUICKTIME_BOXES and opening[8:12] not in (*_STILL_BRANDS, b"crx "):
        return "mov"
    if opening.startswith(b"RIFF") and opening[8:12] == b"AVI ":
        return "avi"
    if opening[: 3 * _PACKET_BYTES : _PACKET_BYTES] == b"GGG" and not opening.startswith(b"GIF8"):
        return "mpegts"
    return _OPENINGS.get(opening[:4])
