"""Checks the settings of an image processor, which come from a config or from a request."""

from collections.abc import Mapping
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, SettingsError, suggestion
from vlm.core.notices import warn_once
from vlm.core.values import MAPPING, ValueType, integer

Options = dict[str, Any]
_FIELD = "mm_processor_kwargs"
# These say only in what form transformers returns the same pixels.
_NO_EFFECT = """return_tensors data_format input_data_format device disable_grouping use_fast padding padding_side
return_row_col_info return_mm_token_type_ids return_attention_mask""".split()  # noqa: SIM905
_ALWAYS_ON = ("do_resize", "do_convert_rgb")
_OF_SOME_FAMILY = """min_pixels max_pixels do_image_splitting crop_to_patches min_patches max_patches max_dynamic_patch
do_pan_and_scan max_soft_tokens max_slice_nums max_crops num_crops max_tiles""".split()  # noqa: SIM905


def per_channel(element: ValueType) -> ValueType:
    def convert(value: object) -> list[float]:
        red, green, blue = value if isinstance(value, list | tuple) else [value] * 3
        return [element.parse(level) for level in (red, green, blue)]

    return ValueType.of_function("X", f"{element.expected}, or three of them", convert)


def edges(*names: str, most: int | None = None) -> ValueType:
    def convert(value: object) -> dict[str, int]:
        given = MAPPING.parse(value)
        if not given or not set(given) <= set(names):
            raise ValueError
        return {name: integer(1, most).parse(edge) for name, edge in given.items()}

    bound = f" of at most {most}" if most else ""
    return ValueType.of_function("JSON", f"an object with a positive {' or '.join(names)}{bound}", convert)


def checked_options(
    options: Mapping[str, Any], known: Mapping[str, ValueType], fixed: Mapping[str, Any] = {}
) -> Options:
    """Parses the options, or raises an InputError. `fixed` has the processor's own settings, which may be repeated."""
    checked, nested = {}, options.get("images_kwargs")
    for name, value in ({**options, **nested, "images_kwargs": None} if isinstance(nested, dict) else options).items():
        if value is None or name in _NO_EFFECT:
            continue
        if name in known:
            try:
                checked[name] = known[name].parse(value)
            except ValueError as error:
                raise InputError(f"The processor setting {name} {error}.", _FIELD) from None
        elif name in fixed or name in _ALWAYS_ON:
            if value != (own := fixed.get(name, True)):
                raise InputError(f"For this model, the processor setting {name} can only be {own}.", _FIELD)
        elif name in _OF_SOME_FAMILY and known:  # transformers ignores these too
            warn_once(f"The processor setting {name} has no effect on this model, which takes {', '.join(known)}.")
        else:
            ending = f"{suggestion(str(name), known)} This model takes {', '.join(known) or 'none'}."
            raise InputError(f"Unknown processor setting '{name}'{ending}", _FIELD)
    return checked


def default_options(settings: Settings, known: Mapping[str, ValueType], fixed: Mapping[str, Any]) -> Options:
    """Parses the engine's own processor settings, or raises a SettingsError."""
    try:
        return checked_options(settings.mm_processor_kwargs or {}, known, fixed)
    except InputError as error:
        raise SettingsError(str(error)) from None


def pixel_range(options: Options, usual: Mapping[str, int], cap: int | None) -> Options:
    """Folds min_pixels, max_pixels and a cap into `size`, for a processor whose two "edges" count pixels."""
    options = dict(options)
    size = {**usual, **options.get("size", {})}
    least, most = options.pop("min_pixels", size["shortest_edge"]), options.pop("max_pixels", size["longest_edge"])
    most = min(most, cap or most)
    return options | {"size": {"shortest_edge": min(least, most), "longest_edge": most}}


def only(size: Mapping[str, int]) -> ValueType:
    """Returns the type of `size` for a tower that takes just one."""

    def convert(value: object) -> dict[str, int]:
        if MAPPING.parse(value) != size:
            raise ValueError
        return dict(size)

    return ValueType.of_function("JSON", f"{dict(size)}, the only one that this model's tower takes", convert)
