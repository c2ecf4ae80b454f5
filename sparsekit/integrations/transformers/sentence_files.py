"""The files that sentence-transformers keeps beside a model: its pooling, prompts and limits."""

import json
import shutil
from pathlib import Path, PurePosixPath

from ...errors import InvalidValueError
from ...files.archive import blaming

MODULES = "modules.json"
SETTINGS = [MODULES, "config_sentence_transformers.json", "sentence_*_config.json"]


def copy(source: str, target: Path) -> None:
    """Copy them from a folder or a hub id. Without them, it would pool by the mean in silence."""
    with blaming(source):
        folder = _with(source, SETTINGS)
        listed = json.loads(path.read_bytes()) if (path := folder / MODULES).is_file() else []
        subfolders = [module["path"] for module in listed if module.get("path")]
        if any(PurePosixPath(name).name != name or name == ".." for name in subfolders):
            raise InvalidValueError(f"its {MODULES} names a folder that is not directly inside it")
        patterns = [*SETTINGS, *(f"{name}/*" for name in subfolders)]
        folder = _with(source, patterns)
    if folder.resolve() == target.resolve():
        return
    for stale in [each for pattern in SETTINGS for each in target.glob(pattern)]:
        stale.unlink()
    for path in (each for pattern in patterns for each in folder.glob(pattern) if each.is_file()):
        (own := target / path.relative_to(folder)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, own)


def _with(source: str, patterns: list[str]) -> Path:
    """A folder that has all the source's files of these names."""
    if Path(source).is_dir():
        return Path(source)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(source, allow_patterns=patterns))
