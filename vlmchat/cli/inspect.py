"""`vlmchat inspect`: what the model receives of a file. It downloads and loads no model."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from vlmchat import files
from vlmchat.cli.options import check_png_name, choice_options, detail_option, from_option, is_given, to_option
from vlmchat.cli.output import notice, print_json
from vlmchat.errors import InputError
from vlmchat.events import PictureCost
from vlmchat.pictures import limits
from vlmchat.pictures.selection import format_time, parse_crop, parse_stretch
from vlmchat.request import Clip, Detail, ModelOptions, Picture
from vlmchat.text import counted, one_line


@click.command()
@click.argument("file", type=click.Path(readable=False))
@click.option("-o", "--out", metavar="SEEN.png", type=click.Path(path_type=Path), help="Write the picture here.")
@click.option("--json", "as_json", is_flag=True, help="Print its size, tiles and tokens as one JSON object.")
@click.option("--pages", metavar="N", help="The page of a PDF or TIFF, or the frame of an animation (default 1).")
@click.option("--crop", metavar="X,Y,W,H", help="A region, in the upright picture's pixels.")
@from_option
@to_option
@detail_option
@choice_options
def inspect(
    file: str,
    out: Path | None,
    as_json: bool,
    pages: str | None,
    crop: str | None,
    start: str | None,
    end: str | None,
    detail: Detail,
    choice: ModelOptions,
) -> None:
    """Show a picture as the model receives it, before resizing: upright, opaque and in sRGB. - reads stdin.

    \b
      vlmchat inspect photo.heic --out seen.png
      vlmchat inspect scan.pdf --pages 2 --detail high --json
      vlmchat inspect clip.mp4 --out frames.png
    """
    from vlmchat.pictures.edit import to_png
    from vlmchat.pictures.load import load, load_bytes

    if out:
        check_png_name("--out", out, [file])
    region = None if crop is None else parse_crop(crop)
    stretch = parse_stretch(start, end)
    if file == "-":
        data = limits.read_stream(sys.stdin.buffer, "stdin")
        loaded = load_bytes(data, "stdin", pages=pages, crop=region, first_only=True, any_length=True, stretch=stretch)
    else:
        loaded = load(file, pages=pages, crop=region, first_only=True, any_length=True, stretch=stretch)
    for text in loaded.notices:
        notice(text)
    (picture,) = loaded.pictures
    if isinstance(picture.origin, Clip):
        _inspect_video(picture, out, as_json, detail, choice)
        return
    if stretch:
        raise InputError(f"--from and --to need a video, and {picture.name} is none.", "Leave them out.")
    cost = _cost(choice, picture, detail) if as_json or not out else None
    if out:
        files.write_atomic(out, to_png(picture))
    if as_json:
        place = {"page": loaded.pages[0], "page_count": loaded.page_count}
        print_json(_as_json(picture, cost) | place | {"model": choice.model, "detail": detail})
        return
    print(f"{picture.name}: {picture.width}x{picture.height} pixels" + ", a document" * picture.document)
    if picture.region:
        print("Shows {2}x{3} pixels of the original, from {0},{1}.".format(*picture.region))
    if cost:
        tiles = counted(cost.tiles, "tile")
        print(
            f"{one_line(choice.model)} at --detail {detail}: {cost.width}x{cost.height}, {tiles}, {cost.tokens} tokens"
        )


def _inspect_video(cover: Picture, out: Path | None, as_json: bool, detail: Detail, choice: ModelOptions) -> None:
    from vlmchat.documents import clips
    from vlmchat.documents.model import Budget
    from vlmchat.families import open_family
    from vlmchat.models import store
    from vlmchat.pictures.edit import to_image
    from vlmchat.pictures.video_frames import contact_sheet
    from vlmchat.provision.plan import plan

    budget = Budget()
    if model := None if choice.is_remote else (store.require if is_given("model") else store.find)(choice.model):
        family, target = open_family(model.folder), plan(choice, model).target
        budget = Budget(family, target.device, family.context_tokens, target.backend)
    else:
        notice("The frames depend on the model. These are for one that is not known here.")
    sampled = clips.sample(cover, budget, detail)
    frames, pictures = sampled.frames, [part for part in sampled.parts if isinstance(part, Picture)]
    if out:
        size = cover.width, cover.height
        sheet = contact_sheet([(format_time(time_s), to_image(frame)) for time_s, frame in frames], size)
        with files.replacing(out) as file:
            sheet.save(file, "PNG")
    first, times = frames[0][1], [round(time_s, 3) for time_s, _ in frames]
    if as_json:
        cost = budget.family.cost(pictures[0], "auto", budget.device) if budget.family else None
        cost = cost and replace(cost, tiles=cost.tiles * len(pictures), tokens=cost.tokens * len(pictures))
        print_json(_as_json(cover, cost) | {"times_s": times, "model": choice.model, "detail": detail})
        return
    print(f"{cover.name}: {cover.width}x{cover.height} pixels")
    print(f"{counted(len(frames), 'frame')} of {first.width}x{first.height}, at {', '.join(map(format_time, times))}")


def _cost(choice: ModelOptions, picture: Picture, detail: Detail) -> PictureCost | None:
    from vlmchat.backends import strips
    from vlmchat.families import open_family
    from vlmchat.models import store
    from vlmchat.provision.plan import plan

    if choice.is_remote:
        notice("Only the server knows the tiles and tokens.")
        return None
    model = store.require(choice.model) if is_given("model") else store.find(choice.model)
    if model is None:
        notice(f"Tiles and tokens depend on the model. `vlmchat pull {choice.model}` installs it.")
        return None
    cost, parts = strips.cost(open_family(model.folder), picture, detail, plan(choice, model).target.device)
    if parts > 1:
        notice(f"The model sees {picture.name} in {parts} overlapping parts, as it is very long.")
    if cost is None:
        notice(f"The tiles and tokens of {choice.model} are known only once it is loaded: see `ask --json`.")
    return cost


def _as_json(picture: Picture, cost: PictureCost | None) -> dict[str, Any]:
    return {
        "name": picture.name,
        "width": picture.width,
        "height": picture.height,
        "sha256": picture.sha256,
        "document": picture.document,
        "region": picture.region and dict(zip(("x", "y", "width", "height"), picture.region, strict=True)),
        "resized": cost and {"width": cost.width, "height": cost.height},
        "tiles": cost and cost.tiles,
        "tokens": cost and cost.tokens,
    }
