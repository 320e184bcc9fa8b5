"""The command line's commands and flags. Each command imports its code only when it runs, to start quickly."""

import json
import re
import warnings
from typing import Any

import click

import fastimg
from fastimg.errors import printable
from fastimg.options import BOX_FORMATS, INTERPOLATIONS, MODES, ON_ERROR, PIXEL_FORMS


class _Commands(click.Group):
    """Shows fastimg's errors as messages, without a traceback."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except fastimg.Error as error:
            raise click.ClickException(
                "\n".join(map(printable, [error, *getattr(error, "__notes__", ())]))
            ) from error
        except KeyboardInterrupt as error:
            for note in getattr(error, "__notes__", ()):
                click.echo(f"\n{printable(note)}", err=True)
            raise


def _parse_names(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return [name for value in values for name in value.split(",")] or None


def _parse_size(_: click.Context, __: click.Parameter, text: str | None) -> int | list[int] | None:
    if text is not None and not re.fullmatch(r"[0-9]+([x,][0-9]+)?", text):
        raise click.BadParameter(f"expected a number or HEIGHTxWIDTH, and got {text!r}")
    sides = list(map(int, re.split("[x,]", text))) if text else None
    return sides[0] if sides and len(sides) == 1 else sides


def _parse_layout(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    """A pattern may hold a = itself, as in `class={label}/*.jpg`, and then needs `image=` before it."""
    matches = [re.fullmatch(r"([\w.]+\??)=(.+)", value) for value in values]
    patterns = {
        match[1] if match else "image": match[2] if match else value
        for match, value in zip(matches, values, strict=True)
    }
    if len(patterns) < len(values):
        raise click.BadParameter("give each column one pattern, as in --layout 'mask=masks/{id}.png'")
    return patterns or None


def _parse_annotations(
    _: click.Context, __: click.Parameter, values: tuple[str, ...]
) -> dict[str | None, list[str]] | None:
    """A path that starts like `year=2017/` needs `./` before it."""
    paths: dict[str | None, list[str]] = {}
    for value in values:
        named = re.fullmatch(r"(\w+)=(.+)", value)
        paths.setdefault(named[1] if named else None, []).append(named[2] if named else value)
    return paths or None


def _parse_json(_: click.Context, __: click.Parameter, text: str | None) -> object:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"""expected JSON such as '{{"anon": true}}': {error}""") from error


def _split_or_first(path: str, split: str | None) -> "fastimg.Store":
    from fastimg.store.opening import connect

    return fastimg.open(path, split or connect(path)[1].splits[0].name)


_json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_progress_flag = click.option(
    "--progress/--no-progress", default=True, help="Show progress on stderr (the default)."
)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(fastimg.__version__, prog_name="fastimg")
def main() -> None:
    """Decode an image dataset once, then train from it at the speed of memory."""


@main.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.option(
    "--check", is_flag=True, help="Compare each loader's first batches and speed with plain Python's."
)
@click.argument(
    "arguments", nargs=-1, required=True, type=click.UNPROCESSED, metavar="(SCRIPT | -m MODULE) [ARGS]..."
)
def run(arguments: tuple[str, ...], check: bool) -> None:
    """Run a training script as python would, and give it the same batches sooner.

    Each image file is decoded once, into a cache, and the steps of torchvision and timm run fused.
    """
    from fastimg.launch import run

    run(list(arguments), check)


@main.command()
@click.argument("paths", nargs=-1, required=True, metavar="SOURCE... DEST")
@click.option("--dry-run", is_flag=True, help="Say what would be written, and write nothing.")
@click.option("--limit", type=int, metavar="N", help="Convert only N rows, spread over each split.")
@click.option("--split", help="Only this split or slice, such as train[:10%]; or a name for the rows.")
@click.option(
    "--columns", multiple=True, callback=_parse_names, metavar="A,B", help="Keep only these columns."
)
@click.option(
    "--pixels",
    type=click.Choice(PIXEL_FORMS),
    help="Store decoded pixels (the default), the source's files, or new JPEGs.",
)
@click.option("--quality", type=int, help="For --pixels jpeg; by default 95.")
@click.option("--keep-encoded", is_flag=True, help="Also keep the original files, byte for byte.")
@click.option("--mode", type=click.Choice(MODES), help="Convert every image to this Pillow mode.")
@click.option(
    "--resize", callback=_parse_size, metavar="N|HxW", help="The shorter side, or height and width."
)
@click.option("--enlarge/--no-enlarge", default=None, help="Let --resize enlarge small images (the default).")
@click.option("--max-size", type=int, metavar="N", help="The most that the longer side may be.")
@click.option("--interpolation", type=click.Choice(INTERPOLATIONS), help="For resizing; by default bilinear.")
@click.option(
    "--classes", multiple=True, callback=_parse_names, metavar="A,B", help="Class names, in label order."
)
@click.option("--metadata", metavar="FILE", help="A list or table that selects, orders and labels the files.")
@click.option(
    "--layout",
    multiple=True,
    callback=_parse_layout,
    metavar="[COLUMN=]PATTERN",
    help="What the paths mean, such as '{split}/{label}/*.jpg'. Repeat it for each column.",
)
@click.option(
    "--annotations",
    multiple=True,
    callback=_parse_annotations,
    metavar="[SPLIT=]PATH",
    help="COCO JSON, or a folder of Pascal VOC XML or YOLO text. Repeat it for each split.",
)
@click.option(
    "--boxes", metavar="COLUMNS", help="Where a table's boxes are: objects.bbox, or xmin,ymin,xmax,ymax."
)
@click.option("--box-format", type=click.Choice(BOX_FORMATS, False), help="What those four numbers mean.")
@click.option("--encoding", help="Of lists, and of names that aren't UTF-8, such as shift_jis.")
@click.option(
    "--masks", multiple=True, callback=_parse_names, metavar="A,B", help="Columns that hold class ids."
)
@click.option("--exif/--no-exif", default=None, help="Apply EXIF orientation (the default).")
@click.option("--on-error", type=click.Choice(ON_ERROR), help="Stop at a broken image, or skip its row.")
@click.option("--shuffle", type=int, metavar="SEED", help="Store the rows in a random order.")
@click.option("--config", help="Config of a Hub dataset.")
@click.option("--revision", help="Branch, tag or commit of a Hub dataset.")
@click.option("--token", help="Hub token; by default HF_TOKEN or your saved login.")
@click.option(
    "--storage-options", callback=_parse_json, metavar="JSON", help="For fsspec, for DEST if it is a URL."
)
@click.option(
    "--source-storage-options", callback=_parse_json, metavar="JSON", help="For fsspec, for SOURCE."
)
@click.option("--max-pixels", type=int, help="Most pixels in one image.")
@click.option("--max-member-bytes", type=int, help="Most bytes in one file of a folder or archive.")
@click.option("--max-metadata-bytes", type=int, help="Most bytes in a list or table of labels.")
@click.option("--workers", type=int, help="Threads; by default one for each core.")
@click.option("--overwrite", is_flag=True, help="Replace the store at DEST, once the new one is complete.")
@click.option("--append", is_flag=True, help="Add the rows, or a new split, to the store at DEST.")
@click.option("--scheduler", "executor", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
@_progress_flag
def convert(paths: tuple[str, ...], **options: Any) -> None:
    """Decode SOURCE (files, archives, a folder, a URL or a Hub id) into a store at DEST.

    DEST is a path, or a fresh prefix of an object store. After a crash, the same command resumes.
    With --dry-run and one SOURCE, DEST may be left out.
    """
    if len(paths) == 1 and not options["dry_run"]:
        raise click.UsageError("Missing argument 'DEST'.")
    source, dest = (paths[:-1], paths[-1]) if len(paths) > 1 else (paths, None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fastimg.DataWarning)  # the report has them
        click.echo(fastimg.convert(list(source), dest, **options))


@main.command()
@click.argument("store")
@_json_flag
@click.option(
    "--stats/--no-stats", default=None, help="Measure the channels. By default, where that is quick."
)
def info(store: str, as_json: bool, stats: bool | None) -> None:
    """Show the splits, columns and size of STORE, and each channel's mean and standard deviation."""
    from fastimg.cli.info import describe_store, format_description

    description = describe_store(store, stats)
    click.echo(json.dumps(description, indent=2) if as_json else format_description(description))


@main.command()
@click.argument("store")
@_json_flag
@_progress_flag
def verify(store: str, as_json: bool, progress: bool) -> None:
    """Check every chunk of STORE, and name the damaged rows. The status is 1 if there is any damage."""
    from fastimg.cli.verify import run_verify

    if not run_verify(store, as_json, progress):
        raise SystemExit(1)


@main.command()
@click.argument("store")
@click.option("-o", "--output", default="sheet.png", show_default=True, help="The picture to write.")
@click.option("--split", help="By default the first.")
@click.option("--column", help="The image column, where there are several.")
@click.option("--count", type=click.IntRange(1, 4096), default=32, show_default=True, help="Rows to draw.")
def preview(store: str, output: str, split: str | None, column: str | None, count: int) -> None:
    """Draw a labelled contact sheet of STORE."""
    from fastimg.store.preview import contact_sheet

    sheet = contact_sheet(_split_or_first(store, split), count, column)
    try:
        sheet.save(output)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"can't write {output}: {error}") from error
    click.echo(f"Wrote {output}")


@main.command()
@click.argument("store")
@click.argument("dest")
@click.option("--split", help="Export only this split.")
def export(store: str, dest: str, split: str | None) -> None:
    """Write STORE as Hugging Face parquet, into the new folder DEST."""
    from fastimg.conversion.export import export

    splits = export(store, dest, split)
    click.echo(printable(f"Wrote {dest}: {', '.join(f'{name} {rows:,}' for name, rows in splits.items())}"))


@main.command()
@click.option("--older-than", metavar="AGE", help="Remove entries not used for this long, such as 30d.")
@click.option(
    "--max-size", metavar="SIZE", help="Remove the least recently used down to this, such as 50GiB."
)
@_json_flag
def cache(older_than: str | None, max_size: str | None, as_json: bool) -> None:
    """List the cache, or prune it. A store that is in use always stays."""
    from fastimg.cli.cache import run_cache

    run_cache(older_than, max_size, as_json)


@main.command()
@click.argument("store")
@click.option("--split", help="By default the first.")
@click.option("--column", help="The image column, where there are several.")
@click.option(
    "--recipe", metavar="NAME", help="timm, deit, reference, moco, dino, evaluation or cifar. Needs torch."
)
@click.option("--batch-size", type=click.IntRange(1), help="By default 256, or 64 for photos.")
@click.option("--seconds", type=click.FloatRange(0), default=2, show_default=True, help="For each case.")
@_json_flag
def bench(store: str, split: str | None, **options: Any) -> None:
    """Time STORE on this machine, beside decoding its originals."""
    from fastimg.cli.bench import run_bench

    run_bench(_split_or_first(store, split), **options)


@main.command()
def demo() -> None:
    """Convert a small real dataset, and time reading and augmenting it, beside Pillow."""
    from fastimg.cli.demo import run_demo

    run_demo()
