"""Keeping what a command writes apart from somebody's own files."""

from pathlib import Path


def is_foreign(folder: Path, marker: Path | None = None) -> bool:
    """Whether `folder` is a file, or holds visible files with no `marker` to show them ours."""
    occupied = folder.is_file() or any(folder.glob("[!.]*"))
    return occupied and not (marker and marker.exists())
