"""The file: a zip archive of `model.json` and NumPy arrays."""

import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxcox import __version__
from jaxcox.errors import LoadError
from jaxcox.saving import FilePath, Savable
from jaxcox.saving.migrations import from_version_1
from jaxcox.saving.objects import Reader, Writer

FORMAT_VERSION = 2

_MANIFEST = "model.json"
_COMPRESSED_BYTES = 1 << 18  # small arrays are mostly padding; large ones would only be slow


def _fill(file: BinaryIO, manifest: Mapping[str, Any], arrays: list[np.ndarray]) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest))
        for number, array in enumerate(arrays):
            entry = zipfile.ZipInfo(f"{number}.npy")
            if array.nbytes < _COMPRESSED_BYTES:
                entry.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(entry, "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array, allow_pickle=False)
    file.flush()
    os.fsync(file.fileno())


def write(result: Savable, path: FilePath, include_data: bool) -> None:
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {target.parent} to save in. Make it first.")
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Name a file in it.")
    writer = Writer(include_data)
    manifest = {"format": "jaxcox", "version": FORMAT_VERSION, "written_by": __version__}
    manifest |= {"include_data": include_data, "model": writer.plain(result)}
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            _fill(file, manifest, writer.arrays)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _model(archive: zipfile.ZipFile, functions: Mapping[str, Any], given: dict[str, Any]) -> Any:
    manifest = json.loads(archive.read(_MANIFEST)) if _MANIFEST in archive.namelist() else None
    if not isinstance(manifest, dict) or manifest.get("format") != "jaxcox":
        raise LoadError("It is a zip archive, but not a jaxcox model.")
    if manifest["version"] > FORMAT_VERSION:
        raise LoadError(
            f"It has format version {manifest['version']}, which is newer than the "
            f"{FORMAT_VERSION} of jaxcox {__version__}. Upgrade jaxcox."
        )
    if manifest["version"] == 1 and not manifest["include_data"]:
        from_version_1(manifest["model"])

    def array(number: int) -> np.ndarray:
        with archive.open(f"{number}.npy") as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    result = Reader(array, functions, given).value(manifest["model"])
    if not isinstance(result, Savable):
        raise LoadError("It holds no jaxcox model.")
    if given:
        raise LoadError(f"This {type(result).__name__} takes no `{next(iter(given))}=`.")
    return result


def read(path: FilePath, functions: Mapping[str, Any], given: dict[str, Any]) -> Any:
    with Path(path).expanduser().open("rb") as file:
        try:
            if not b"PK".startswith(file.read(2)):
                raise LoadError("It is not a jaxcox model, as `save` writes them.")
            with zipfile.ZipFile(file) as archive:
                return _model(archive, functions, given)
        except LoadError as error:
            raise LoadError(f"Cannot load {path}. {error}") from None
        except Exception as error:  # damage may show as any error of zipfile, json or NumPy
            raise LoadError(
                f"Cannot load {path}. It is truncated or damaged ({error}). Copy or save it again."
            ) from error
