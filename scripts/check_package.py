"""Builds fastimg, installs it in clean environments with no compiler, and uses it as a new user would.

It needs git and a package index, and takes minutes. The git install takes what is committed.
"""

import argparse
import email
import os
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]
SHIPPED_DATA = {"fastimg/py.typed", "fastimg/sample/NOTICE", "fastimg/sample/fashion-mnist.parquet"}
# Each raises until its extra is installed. Nothing listens on port 1.
NEEDS_EXTRA = {
    "hub": ["fastimg.convert('owner/name', 'no.zarr')"],
    "remote": [
        "fastimg.open('http://127.0.0.1:1/a.zarr')",
        "fastimg.convert('http://127.0.0.1:1/a.parquet', 'no.zarr')",
    ],
    "dask": ["fastimg.convert({'n': [1]}, 'no.zarr', executor='tcp://127.0.0.1:1')"],
    "torch": ["fastimg.FastImageDataset"],
}
WORKS_WITH_EXTRA = {
    "hub": "import huggingface_hub",
    "remote": "import aiohttp, s3fs",
    "dask": "import distributed",
    "torch": "from torchvision.transforms import ToTensor; "
    "fastimg.FastImageDataset('sample.zarr', transform=ToTensor())[0]",
}
MAKE_PHOTOS = """
import os
from PIL import Image
for n in range(6):
    os.makedirs(f"photos/class{n % 2}", exist_ok=True)
    Image.effect_noise((90 + n, 70), 40).convert("RGB").save(f"photos/class{n % 2}/{n}.jpg")
"""
READ_PHOTOS = """
from fastimg import augment
loader = fastimg.Loader(fastimg.open("photos.zarr"), 6, transform=[augment.CenterCrop(32)])
assert next(iter(loader))["image"].shape == (6, 32, 32, 3)
"""


def require(condition: object, message: object) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {message}")


def package_files() -> set[str]:
    return {path.relative_to(REPO).as_posix() for path in (REPO / "fastimg").rglob("*.py")} | SHIPPED_DATA


def check_wheel(path: Path) -> None:
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
        info = next(name for name in names if name.endswith("/METADATA")).removesuffix("METADATA")
        metadata = email.message_from_bytes(wheel.read(f"{info}METADATA"))
    about = "METADATA RECORD WHEEL entry_points.txt licenses/LICENSE licenses/fastimg/sample/NOTICE"
    wrong = names ^ (package_files() | {info + name for name in about.split()})
    require(not wrong, f"missing from the wheel, or stray in it: {sorted(wrong)}")
    require(path.name.endswith("-py3-none-any.whl"), f"{path.name} is not pure Python")
    require(metadata["License-Expression"] == "MIT", "the wheel names no licence")


def check_sdist(path: Path) -> None:
    with tarfile.open(path) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    needed = package_files() | {"LICENSE", "README.md", "pyproject.toml", "Makefile", "tests/conftest.py"}
    require(needed <= names, f"missing from the sdist: {sorted(needed - names)}")
    known = needed | {"PKG-INFO", "CHANGELOG.md", ".gitignore", "constraints.txt", "docs/recipes.svg"}
    sources = r"(benchmarks|docs|examples|notebooks|scripts|tests)/[^.]+\.(py|md|ipynb)|tests/data/[^.]+\.(zip|json)"
    stray = [name for name in names - known if not re.fullmatch(sources, name)]
    require(not stray, f"stray in the sdist: {sorted(stray)}")


class User:
    """A new environment in a folder of its own, with nothing else on PATH."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self.bin = folder / "venv" / "bin"
        own = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC", "CXX")}
        self.environment = own | {
            "PATH": str(self.bin),
            "PIP_ONLY_BINARY": ":all:",
            "FASTIMG_CACHE": str(folder / "cache"),
            "HF_ENDPOINT": "http://127.0.0.1:1",
        }

    def lend(self, program: str) -> None:
        found = next(path for folder in os.get_exec_path() if (path := Path(folder, program)).is_file())
        (self.bin / program).symlink_to(found)

    def run(self, *command: str | Path) -> str:
        done = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        require(done.returncode == 0, f"{shlex.join(map(str, command))}\n{done.stdout}{done.stderr}")
        return done.stdout

    def python(self, code: str) -> str:
        return self.run("python", "-c", f"import fastimg\n{code}")

    def use(self) -> None:
        package = Path(self.python("print(fastimg.__path__[0])").strip())
        require(self.folder in package.parents, f"fastimg came from {package}")
        require("torch" not in self.run("pip", "freeze"), "torch was installed")
        require("read back equal" in self.run("fastimg", "demo"), "the demo")
        self.python(MAKE_PHOTOS)
        self.run("fastimg", "convert", package / "sample" / "fashion-mnist.parquet", "sample.zarr")
        self.run("fastimg", "convert", "photos", "photos.zarr", "--resize", "32")
        require("2,000" in self.run("fastimg", "info", "sample.zarr"), "info")
        for store in ("sample.zarr", "photos.zarr"):
            self.run("fastimg", "verify", store)
        self.python(READ_PHOTOS)

    def install_command(self, extra: str) -> list[str]:
        commands = set()
        for use in NEEDS_EXTRA[extra]:
            message = self.python(f"try: {use}\nexcept fastimg.Error as error: print(error)")
            commands.add(command := message.partition("Run: ")[2].strip())
            require(command.startswith("pip install ") and "[" not in command, f"{use} said: {message}")
        require(len(commands) == 1, f"{extra} has several commands: {commands}")
        print(f"  {extra}: {command}", flush=True)
        return shlex.split(command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", action="store_true", help="also install torch, which is several GB")
    with_torch = parser.parse_args().torch
    with tempfile.TemporaryDirectory(prefix="fastimg-package-") as name:
        root = Path(name).resolve()
        builder = User(root / "builder")
        builder.run("pip", "install", "build")
        builder.run("python", "-m", "build", "--outdir", root, REPO)  # builds the wheel from the sdist
        check_sdist(next(root.glob("*.tar.gz")))
        check_wheel(wheel := next(root.glob("*.whl")))
        print("The sdist and the wheel hold what they should.", flush=True)

        for kind, source in (("git", f"git+{REPO.as_uri()}"), ("wheel", str(wheel))):
            user = User(root / kind)
            user.lend("git")
            user.run("pip", "install", "--no-compile", source)
            user.use()
            print(f"The {kind} install works. For its extras it says:", flush=True)
            commands = {extra: user.install_command(extra) for extra in NEEDS_EXTRA}

        for extra, command in commands.items():
            if extra == "torch" and not with_torch:
                continue
            user.run(*command, "--no-compile")
            user.python(WORKS_WITH_EXTRA[extra])
            print(f"The command for {extra} works.", flush=True)
        user.run("pip", "check")


if __name__ == "__main__":
    main()
