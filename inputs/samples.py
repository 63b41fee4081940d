"""The bundled photos. photos/CREDITS.md says who made them."""

from pathlib import Path

SAMPLE_PHOTOS = {path.stem: path for path in sorted((Path(__file__).parent / "photos").glob("*.jpg"))}
