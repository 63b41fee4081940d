"""TIFFs, BMPs and PDFs written byte by byte, in forms that Pillow cannot save."""

import struct

import numpy as np

HELVETICA = "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"


def tiff(*frames, order="<"):
    """Each frame is (height and width, raw pixels, further tags by number)."""
    file, link = bytearray(b"II*\0\0\0\0\0" if order == "<" else b"MM\0*\0\0\0\0"), 4
    for (height, width), pixels, more in frames:
        tags = {256: width, 257: height, 258: 8, 259: 1, 262: 1, 273: len(file), 278: height, 279: len(pixels)} | more
        file += pixels
        struct.pack_into(f"{order}I", file, link, len(file))
        file += struct.pack(f"{order}H", len(tags))
        file += b"".join(struct.pack(f"{order}HHII", tag, 4, 1, tags[tag]) for tag in sorted(tags))
        link, file = len(file), file + bytes(4)
    return bytes(file)


def deep_grey(grey, bits, order, white_is_zero, stored_bits=None):
    """A TIFF of these 8-bit values in more bits."""
    values = np.rint(grey * ((2**bits - 1) / 255)).astype(np.uint16)
    values, tags = 2**bits - 1 - values if white_is_zero else values, {258: bits, 262: int(not white_is_zero)}
    if bits == 16 or stored_bits:
        return tiff(
            (grey.shape, values.astype(f"{order}u2").tobytes(), tags | {258: 16, 281: 2**bits - 1}), order=order
        )
    each = np.unpackbits(values.astype(">u2")[..., None].view(np.uint8), axis=-1)[..., -bits:]
    return tiff((grey.shape, np.packbits(each.reshape(len(grey), -1), axis=1).tobytes(), tags), order=order)


def bmp(rgb, bits, masks, is_top_down=False):
    height, width, _ = rgb.shape
    pixels = sum(
        np.rint(rgb[..., i] / 255 * (m // (m & -m))).astype(np.int64) * (m & -m) for i, m in enumerate(masks[:3])
    )
    rows = np.pad(pixels, ((0, 0), (0, width % 2 * (bits == 16))))[:: 1 if is_top_down else -1].astype(f"<u{bits // 8}")
    header = struct.pack("<IiiHHI20x4I", 56, width, -height if is_top_down else height, 1, bits, 3, *[*masks, 0][:4])
    return b"BM" + struct.pack("<I4xI", 70 + rows.nbytes, 70) + header + rows.tobytes()


def stream(content, entries=""):
    return f"<<{entries}/Length {len(content)}>>\nstream\n{content}\nendstream"


def one_page(content, entries="/MediaBox[0 0 216 72]", *objects, catalogue=""):
    """A PDF whose further objects are numbered from 5. The first of them is the font F."""
    page = f"<</Type/Page/Parent 2 0 R/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>{entries}>>"
    bodies = [f"<</Type/Catalog/Pages 2 0 R{catalogue}>>", "<</Type/Pages/Count 1/Kids[3 0 R]>>", page, stream(content)]
    text, places = "%PDF-1.7\n", ["0000000000 65535 f \n"]
    for number, body in enumerate([*bodies, *(objects or [HELVETICA])], start=1):
        places.append(f"{len(text):010} 00000 n \n")
        text += f"{number} 0 obj\n{body}\nendobj\n"
    ending = f"trailer<</Root 1 0 R/Size {len(places)}>>\nstartxref\n{len(text)}\n%%EOF\n"
    return f"{text}xref\n0 {len(places)}\n{''.join(places)}{ending}".encode()
