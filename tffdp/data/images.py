"""Reads a folder of images, laid out as CLIENT/CLASS/image or as CLASS/image."""

import dataclasses
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from tffdp.data import arrays, files
from tffdp.data.pool import Pool, check_client_names, check_size
from tffdp.data.schema import Schema
from tffdp.errors import UsageError, listing
from tffdp.paths import typed_path

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Pillow's names for them
_LAYOUT = "Lay the images out as CLIENT/CLASS/image, or all as CLASS/image."
_DEPTH = 3


def are_in(folder: Path) -> bool:
    return any(map(_is_image, _leaves(folder, _DEPTH)))


def read(folder: Path, *, test: object = None, schema: Schema | None = None) -> Pool:
    if not isinstance(test, str | os.PathLike | None):
        raise UsageError("The test set of a folder of images must be such a folder too.")
    folders = [folder] if test is None else [folder, typed_path(test)]
    listed = [_listed(each) for each in folders]
    paths = [path for part in listed for path in part]
    pixels = np.split(_pixels(paths), [len(listed[0])])
    parts = []
    for root, part, x in zip(folders, listed, pixels, strict=False):
        y, ids = [path.parent.name for path in part], [path.parts[-3] for path in part]
        parts.append((x, y) if part[0].parent.parent == root else (x, y, ids))
    pool = arrays.read(parts[0], test=parts[1] if test else None, schema=schema)
    return dataclasses.replace(pool, default_clients=None)


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def _leaves(folder: Path, depth: int) -> Iterator[Path]:
    """Files, and the folders that are empty or lie too deep."""
    for path in files.visible_in(folder):
        if depth > 1 and files.visible_in(path):
            yield from _leaves(path, depth - 1)
        else:
            yield path


def _listed(folder: Path) -> list[Path]:
    leaves = list(_leaves(folder, _DEPTH))
    paths = [path for path in leaves if _is_image(path)]
    by_depth = {len(path.relative_to(folder).parts): path for path in paths}
    if by_depth.keys() not in ({2}, {3}):
        found = " and ".join(str(path.relative_to(folder)) for path in by_depth.values())
        raise UsageError(f"{folder.name} holds {found or 'no images'}. {_LAYOUT}")
    check_client_names(folder.name, sorted({path.relative_to(folder).parts[0] for path in paths}))
    if others := [str(path.relative_to(folder)) for path in leaves if not _is_image(path)]:
        warnings.warn(
            f"Not read, since they are not images: {listing(others)} in {folder.name}.",
            stacklevel=2,
        )
    return paths


def _pixels(paths: list[Path]) -> np.ndarray:
    """Bytes, with three channels unless every image is grey."""
    images: list[np.ndarray] = []
    for path in tqdm(paths, desc="Reading images", delay=2, leave=False):
        image = _read_image(path)
        if images and image.shape[:2] != images[0].shape[:2]:
            sizes = [f"{each.shape[1]} x {each.shape[0]}" for each in (image, images[0])]
            raise UsageError(
                f"{path} has {sizes[0]} pixels, but {paths[0]} has {sizes[1]}. Resize them alike."
            )
        check_size("The folder of images", (len(paths), *image.shape))
        images.append(image)
    if any(image.ndim == 3 for image in images):
        images = [image if image.ndim == 3 else np.dstack([image] * 3) for image in images]
    return np.stack(images)


def _read_image(path: Path) -> np.ndarray:
    from PIL import Image, ImageOps

    with files.reading(path, "an image"), Image.open(path, formats=_FORMATS) as stored:
        # A phone's JPEG, which Pillow calls MPO, may carry a preview as a second frame.
        has_frames = getattr(stored, "n_frames", 1) > 1 and stored.format != "MPO"
        if has_frames or stored.mode.startswith(("I", "F")):
            raise UsageError(
                f"{path} has several frames, or over 8 bits a channel. Give such images as arrays."
            )
        image = ImageOps.exif_transpose(stored)
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(image.convert(mode))
