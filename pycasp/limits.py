"""The largest sizes that PyCASP takes. They lie far above real use, and catch a slip or damage."""

MAX_COMPONENTS = 1 << 20
MAX_FEATURES = 1 << 24
MAX_PARAMETERS = 1 << 31
"""The numbers in one model's means, or in its covariances."""

MAX_CHANNELS = 1024
MAX_HOURS = 200
MAX_HOURS_OF_GAPS = 6
"""Silence that is made up for gaps in a file's timestamps, which take no room in the file."""

MAX_YAML_BYTES = 1 << 20


def check_model(n_components: int, n_features: int, *, is_full: bool = False) -> None:
    sizes = {
        "components or clusters": (n_components, MAX_COMPONENTS),
        "features": (n_features, MAX_FEATURES),
        "parameters": (n_components * n_features ** (1 + is_full), MAX_PARAMETERS),
    }
    for what, (size, limit) in sizes.items():
        if size > limit:
            raise ValueError(
                f"The model would have {size:,} {what}, and the limit is {limit:,}. Use fewer, and "
                "check that the data has a row for each frame and not a column."
            )


def check_channels(name: str, n_channels: int) -> None:
    if n_channels > MAX_CHANNELS:
        raise OSError(
            f"{name} claims {n_channels:,} channels, and the limit is {MAX_CHANNELS:,}. If its "
            "header is not damaged, mix it down first."
        )


def check_track(name: str, number: int | None, n_tracks: int) -> None:
    if number is not None and number > n_tracks:
        raise ValueError(f"{name} has no sound track {number}. It has {n_tracks}, counted from 1.")
