"""Takes the skinny package's metadata and files from the full project, so that they stay equal."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

# A source distribution has no parent folder, so it carries the full project in this one.
IN_SDIST = "full"


def full_project(root: str) -> Path:
    return Path(root, IN_SDIST) if Path(root, IN_SDIST).is_dir() else Path(root).parent


class SkinnyMetadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        folder = full_project(self.root)
        full = tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        for key in ("version", "requires-python", "scripts", "entry-points"):
            metadata[key] = full[key]
        readme = (folder / full["readme"]).read_text(encoding="utf-8")
        metadata["readme"] = {"content-type": "text/markdown", "text": readme}

        remaining = {Requirement(line).name: line for line in full["dependencies"]}
        names = self.config["launch-dependencies"]
        if unknown := [name for name in names if name not in remaining]:
            raise ValueError(f"launch-dependencies: {unknown} must be dependencies of {folder} too")
        metadata["dependencies"] = [remaining.pop(name) for name in names]
        extras = {k: v for k, v in full["optional-dependencies"].items() if k != "dev"}
        metadata["optional-dependencies"] = extras | {"trainer": list(remaining.values())}


class SkinnyFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "sdist":
            names = ("launcher", "hydra_plugins", "conf", "pyproject.toml", "README.md")
            targets = {name: f"{IN_SDIST}/{name}" for name in names}
        elif version == "editable":
            targets = {}
        else:
            targets = {name: name for name in ("launcher", "hydra_plugins")}
            targets["conf"] = "launcher/conf"
        for name, target in targets.items():
            build_data["force_include"][str(full_project(self.root) / name)] = target
