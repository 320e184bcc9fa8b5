"""The command line: it parses and prints, and the library does the work."""

import json
import re
import warnings
from typing import Any

import click

import fastimg
from fastimg.options import MODES, ON_ERROR


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except fastimg.Error as error:
            raise click.ClickException("\n".join([str(error), *getattr(error, "__notes__", ())])) from error
        except KeyboardInterrupt as error:
            for note in getattr(error, "__notes__", ()):
                click.echo(f"\n{note}", err=True)
            raise


def _names(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return [name for value in values for name in value.split(",")] or None


def _size(_: click.Context, __: click.Parameter, text: str | None) -> int | list[int] | None:
    if text is not None and not re.fullmatch(r"[0-9]+([x,][0-9]+)?", text):
        raise click.BadParameter(f"expected a number or HEIGHTxWIDTH, and got {text!r}")
    sides = list(map(int, re.split("[x,]", text))) if text else None
    return sides[0] if sides and len(sides) == 1 else sides


def _split_or_first(path: str, split: str | None) -> "fastimg.Store":
    from fastimg.store.opening import connect

    return fastimg.open(path, split or connect(path)[1].splits[0].name)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(fastimg.__version__, prog_name="fastimg")
def main() -> None:
    """Decode an image dataset once, then train from it at the speed of memory."""


@main.command()
@click.argument("source", nargs=-1, required=True)
@click.argument("dest")
@click.option("--split", help="Convert only this split, or name a source that has none.")
@click.option("--columns", multiple=True, callback=_names, metavar="A,B", help="Keep only these columns.")
@click.option("--keep-encoded", is_flag=True, help="Also keep the original files, byte for byte.")
@click.option("--mode", type=click.Choice(MODES), help="Convert every image to this Pillow mode.")
@click.option("--resize", callback=_size, metavar="N|HxW", help="The shorter side, or height and width.")
@click.option("--classes", multiple=True, callback=_names, metavar="A,B", help="Class names, in label order.")
@click.option("--metadata", metavar="FILE", help="A list or table that selects, orders and labels the files.")
@click.option("--masks", multiple=True, callback=_names, metavar="A,B", help="Columns that hold class ids.")
@click.option("--exif/--no-exif", default=None, help="Apply EXIF orientation (the default).")
@click.option("--on-error", type=click.Choice(ON_ERROR), help="Stop at a broken image, or skip its row.")
@click.option("--shuffle", type=int, metavar="SEED", help="Store the rows in a random order.")
@click.option("--config", help="Config of a Hub dataset.")
@click.option("--revision", help="Branch, tag or commit of a Hub dataset.")
@click.option("--token", help="Hub token; by default HF_TOKEN or your saved login.")
@click.option("--max-pixels", type=int, help="Most pixels in one image.")
@click.option("--max-member-bytes", type=int, help="Most bytes in one file of a folder or archive.")
@click.option("--max-metadata-bytes", type=int, help="Most bytes in a list or table of labels.")
@click.option("--workers", type=int, help="Threads; by default one for each core.")
@click.option("--overwrite", is_flag=True, help="Replace the store at DEST, once the new one is complete.")
@click.option("--append", is_flag=True, help="Add the rows, or a new split, to the store at DEST.")
@click.option("--scheduler", "executor", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
@click.option("--progress/--no-progress", default=True, help="Show progress on stderr (the default).")
def convert(source: tuple[str, ...], dest: str, **options: Any) -> None:
    """Decode SOURCE (files, archives, a folder, a URL or a Hub id) into a store at DEST.

    DEST is a path, or a fresh prefix of an object store. After a crash, the same command resumes.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fastimg.DataWarning)  # the report has them
        click.echo(fastimg.convert(list(source), dest, **options))


@main.command()
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def info(store: str, as_json: bool) -> None:
    """Show the splits, columns and size of STORE."""
    from fastimg.cli.info import describe_store, format_description

    description = describe_store(store)
    click.echo(json.dumps(description, indent=2) if as_json else format_description(description))


@main.command()
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--progress/--no-progress", default=True, help="Show progress on stderr (the default).")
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
    click.echo(f"Wrote {dest}: {', '.join(f'{name} {rows:,}' for name, rows in splits.items())}")


@main.command()
@click.option("--older-than", metavar="AGE", help="Remove entries not used for this long, such as 30d.")
@click.option(
    "--max-size", metavar="SIZE", help="Remove the least recently used down to this, such as 50GiB."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def cache(older_than: str | None, max_size: str | None, as_json: bool) -> None:
    """List the cache, or prune it. What is in use always stays."""
    from fastimg.cli.cache import run_cache

    run_cache(older_than, max_size, as_json)


@main.command()
@click.argument("store")
@click.option("--split", help="By default the first.")
@click.option("--column", help="The image column, where there are several.")
@click.option("--batch-size", type=click.IntRange(1), help="By default 256, or 64 for photos.")
@click.option("--seconds", type=click.FloatRange(0), default=2, show_default=True, help="For each case.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def bench(store: str, split: str | None, **options: Any) -> None:
    """Time STORE on this machine, beside decoding its originals."""
    from fastimg.cli.bench import run_bench

    run_bench(_split_or_first(store, split), **options)


@main.command()
def demo() -> None:
    """Convert a small real dataset, and time reading it."""
    from fastimg.cli.demo import run_demo

    run_demo()
