"""`fastimg run` starts a script as `python` would, and reaches the processes that the script starts."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from helpers import encode, pack, pixels

RUN = ["-m", "fastimg", "run"]
PLAIN_SCRIPT = """
import os, signal, sys
import __main__
print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path, sys.flags, __main__.__dict__ is globals())
print(sorted({"numpy", "torch", "PIL", "cv2"} & sys.modules.keys()), os.environ.get("OWN_SITE"), input())
print(signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGPIPE), flush=True)
exec(sys.argv[1])
"""
DATA_CODE = """
import hashlib, json, pathlib, sys
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T

class Photos(torch.utils.data.Dataset):
    steps = T.Compose([T.RandomResizedCrop(16), T.ToTensor()])
    paths = sorted(pathlib.Path("photos").glob("*/*"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return {"images": self.steps(Image.open(self.paths[index]).convert("RGB")), "labels": index % 2}

def record(name, values):
    pathlib.Path(f"{sys.argv[1]}-{name}.json").write_text(json.dumps(values))

def digest(loader):
    return hashlib.sha256(b"".join(batch["images"].numpy().tobytes() for batch in loader)).hexdigest()

class Model(torch.nn.Linear):
    def forward(self, images, labels):
        return {"loss": torch.nn.functional.cross_entropy(super().forward(images.flatten(1)), labels)}

torch.manual_seed(0)
"""
# Each goes through all 16 photos twice, or through its rank's half of them.
LAUNCHES = {
    **{
        way: f"""
    loader = DataLoader(Photos(), 4, num_workers=1, multiprocessing_context="{way}", persistent_workers=True)
    record(0, [digest(loader), digest(loader)])
    """
        for way in ("spawn", "forkserver")
    },
    "torchrun": """
    torch.distributed.init_process_group("gloo")
    loader = DataLoader(Photos(), 4, sampler=torch.utils.data.DistributedSampler(Photos()), num_workers=1)
    record(torch.distributed.get_rank(), [digest(loader), digest(loader)])
    torch.distributed.destroy_process_group()
    """,
    "Accelerate": """
    from accelerate import Accelerator
    loader = Accelerator(cpu=True).prepare(DataLoader(Photos(), 4, shuffle=True, num_workers=1))
    record(0, [digest(loader), digest(loader)])
    """,
    "Trainer": """
    from transformers import Trainer, TrainingArguments
    options = TrainingArguments("out", num_train_epochs=2, dataloader_num_workers=1, use_cpu=True, logging_steps=1,
        save_strategy="no", report_to="none")
    (trainer := Trainer(Model(768, 2), options, train_dataset=Photos())).train()
    record(0, [entry.get("loss") for entry in trainer.state.log_history])
    """,
    "Lightning": """
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            losses.append((loss := self.model(**batch)["loss"]).item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    losses, module = [], Module()
    module.model = Model(768, 2)
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", devices=2, strategy="ddp", barebones=True)
    trainer.fit(module, DataLoader(Photos(), 4, num_workers=1))
    from_cache = sys.modules.get("fastimg.system.this_run", sys).__dict__.get("images", {}).get("hit")
    assert sys.argv[1] == "plain" or from_cache, "a relaunched rank was not reached"
    record(trainer.global_rank, losses)
    """,
}


def started(folder, *arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    return subprocess.run(
        command, cwd=folder, env=environment, input="typed", capture_output=True, text=True, timeout=300
    )


@pytest.mark.parametrize(
    ("flags", "script", "ending", "status"),
    [
        ([], ["own/train.py"], "sys.exit(3)", 3),
        (["-u", "-O"], ["-m", "own.train"], "1 / 0", 1),
        ([], ["own/train.py"], "os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM),
        ([], ["missing.py"], "", 2),
    ],
)
def test_a_script_behaves_as_under_python(tmp_path, flags, script, ending, status):
    site = "import os; os.environ['OWN_SITE'] = 'ran'"
    pack(tmp_path, {"own/train.py": PLAIN_SCRIPT, "site/sitecustomize.py": site}, "folder")
    arguments, variables = [*script, ending, "--check", "--help", "-m", "--", "a b"], {"PYTHONPATH": "site"}
    plain, ours = (started(tmp_path, *flags, *run, *arguments, **variables) for run in ([], RUN))
    assert (ours.returncode, ours.stdout, ours.stderr) == (status, plain.stdout, plain.stderr)
    assert "[] ran typed" in ours.stdout or status == 2


def test_libraries_are_patched_as_they_are_imported_in_any_python_that_it_starts(tmp_path):
    import cv2  # noqa: F401, so that --skip-absent sees what is missing

    child = "from cv2 import imread; imread('a.png')"
    script = f"""
import importlib.util, subprocess, sys
assert importlib.util.find_spec("cv2") and "cv2" not in sys.modules
subprocess.run([sys.executable, "-c", {child!r}], check=True)
{child}
from PIL.Image import open
open("a.png").load(), open("a.png").load()
"""
    pack(
        tmp_path,
        {"a.png": 7, "run.py": script, "own.py": f"import fastimg; fastimg.accelerate()\n{script}"},
        "folder",
    )
    assert started(tmp_path, *RUN, "run.py").stderr == (
        "fastimg: 67% of 3 images came from the cache, and 1 had to be decoded for it.\n"
    )
    assert started(tmp_path, "own.py").stderr.startswith("fastimg: 100% of 3 images")


@pytest.mark.parametrize("kind", ["Tiff", "WebP", "Jpeg", "Png"])
def test_a_script_may_start_by_importing_any_of_pillows_plugins(tmp_path, kind):
    options = (
        {"compression": "tiff_lzw"} if kind == "Tiff" else {}
    )  # Pillow maps a raw TIFF, and decodes nothing
    (tmp_path / "a").write_bytes(encode(pixels(0, (9, 8, 3)), kind, **options))
    (tmp_path / "a.py").write_text(
        f"from PIL import {kind}ImagePlugin, Image\nfor _ in 'ab': Image.open('a').load()"
    )
    assert "50% of 2 images came from the cache" in started(tmp_path, *RUN, "a.py").stderr


def test_a_bad_limit_is_refused_before_the_script_starts(tmp_path):
    done = started(tmp_path, *RUN, "missing.py", FASTIMG_CACHE_LIMIT="lots")
    assert done.returncode == 1 and "FASTIMG_CACHE_LIMIT must be" in done.stderr


@pytest.mark.parametrize("name", LAUNCHES)
def test_launchers_and_trainers(tmp_path, name):
    files = {f"photos/a/{number}.jpg": encode(pixels(number, (30, 40, 3)), "JPEG") for number in range(16)}
    pack(
        tmp_path, {**files, "train.py": f"{DATA_CODE}\nif __name__ == '__main__':{LAUNCHES[name]}"}, "folder"
    )
    ranks = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"] * (
        name == "torchrun"
    )
    for side, run in (("plain", []), ("ours", RUN)):
        done = started(tmp_path, *ranks, *run, "train.py", side)
        assert done.returncode == 0, done.stderr
    plain, ours = (
        [json.loads(path.read_text()) for path in sorted(tmp_path.glob(f"{side}-*"))]
        for side in ("plain", "ours")
    )
    assert plain == ours != []
    (share,) = re.findall(r"fastimg: (\d+)% of \d+ images came from the cache", done.stderr)
    assert int(share) >= 50 and "Waiting for data took" in done.stderr and "Not fused" not in done.stderr


def test_a_script_may_import_fastimg_before_its_libraries(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode(pixels(0), "JPEG"))
    (tmp_path / "a.py").write_text(
        "import fastimg.hooks.pillow_files, PIL.Image\nfor _ in 'ab': PIL.Image.open('a.jpg').load()"
    )
    assert "50% of 2 images came from the cache" in started(tmp_path, *RUN, "a.py").stderr
