"""Read a model's files, and say which is at fault where transformers does not."""

import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import errors, utils
from safetensors import SafetensorError, safe_open
from transformers.utils import logging

from mha_lab import _checks
from mha_lab._static import is_static

Loaded = TypeVar("Loaded")
LFS_POINTER = b"version https://git-lfs"


def fetch(source: object, read: Callable[[str, bool], Loaded]) -> Loaded:
    """Call `read(name, local_files_only)`, using the network only if we must."""
    name = _read_name(source)
    if os.path.isdir(name):
        with _no_weights_bar():
            return read(name, True)
    # An OSError here means that it was never downloaded, or only in part.
    with suppress(OSError), _no_weights_bar():
        return read(name, True)
    with _no_weights_bar(), ExitStack() as stack:
        if is_static():  # a bar would be frozen into the page
            stack.enter_context(utils.disable_progress_bars())
        return read(name, False)


def _read_name(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            'Expected a Hub name such as "openai-community/gpt2" or a folder, '
            f"got {type(source).__name__}."
        )
    name = os.path.expanduser(source)
    if not name:
        raise ValueError('The name is empty. Try "openai-community/gpt2".')
    if os.path.isdir(name):
        if not Path(name, "config.json").is_file():
            raise FileNotFoundError(
                f"The folder {name!r} has no config.json, so it holds no model. Pass "
                "the folder that model.save_pretrained() wrote."
            )
        return name
    if isinstance(source, str):
        with suppress(errors.HFValidationError):
            utils.validate_repo_id(name)
            return name
    raise FileNotFoundError(
        f"There is no folder {name!r}, and it is not a Hub name such as "
        '"openai-community/gpt2". Pass the folder that holds config.json.'
    )


@contextmanager
def _no_weights_bar() -> Iterator[None]:
    """Hide transformers' bar for reading weights, but not the Hub's for downloads."""
    before = logging.set_tqdm_hook(
        lambda make, args, kwargs: make(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


def check_flags(config: Mapping[str, Any]) -> None:
    """Refuse a flag in quotes: Python reads the string "false" as true."""
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, Mapping):
            check_flags(value)
        elif isinstance(value, str) and value.lower() in ("true", "false"):
            _checks.flag(key, value, "In config.json, write it with no quotes.")


@contextmanager
def naming_damage(source: str | os.PathLike[str]) -> Iterator[None]:
    """If loading fails, look for a damaged file to blame."""
    try:
        yield
    except NotImplementedError:
        raise
    except Exception as error:  # each format's reader has a type of its own
        for file in _files(source):
            if problem := _damage(file):
                raise OSError(f"{str(file)!r} {problem} ({error})") from error
        raise


def _files(source: str | os.PathLike[str]) -> list[Path]:
    """Those that loading reads, in the folder or in the download cache."""
    with suppress(TypeError, ValueError):  # a bad name has its own error
        folder = Path(source).expanduser()
        if not folder.is_dir():
            config = huggingface_hub.try_to_load_from_cache(str(source), "config.json")
            if not isinstance(config, str):
                return []
            folder = Path(config).parent
        weights = [*folder.glob("model*.safetensors")]
        weights = weights or [*folder.glob("pytorch_model*.bin")]
        others = ("config.json", "*.index.json", "tokenizer*", "vocab.*", "*.model")
        return sorted(weights) + [file for x in others for file in folder.glob(x)]
    return []


def _damage(file: Path) -> str | None:
    if not file.is_file():
        return None
    with file.open("rb") as stream:
        start = stream.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        return "is a Git LFS pointer, not the file. Run `git lfs pull` in its folder."
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".bin" and not start.startswith(b"\x80"):  # an old pickle
            zipfile.ZipFile(file).close()
    except (SafetensorError, ValueError, zipfile.BadZipFile):
        # The download cache keeps links, and would link to the same bytes again.
        target = repr(str(file.resolve())) if file.is_symlink() else "it"
        return f"is cut short or damaged. Delete {target}, and download it again."
    return None
