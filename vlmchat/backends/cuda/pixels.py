"""A tile's pixel steps, on the card. On the host they take longer than the whole vision encoder does here."""

from dataclasses import dataclass
from functools import cache

from torch import Tensor

from vlmchat.backends.cuda.device import upload
from vlmchat.backends.cuda.torch_ops import TorchOps
from vlmchat.families.base import SpecFamily
from vlmchat.families.pixels import View
from vlmchat.families.prompt import Slot
from vlmchat.families.spec import Patches


@dataclass(frozen=True, eq=False)
class Tile:
    view: View
    patches: Patches
    is_pair: bool


def _chain(view: View) -> list[View]:
    """From the view that has the pixels to this one."""
    return [*_chain(view.source), view] if isinstance(view.source, View) else [view]


def tiles_of(family: SpecFamily, ops: TorchOps, slot: Slot) -> list[Tile]:
    """The host's share of the work. It is all of the resizing only where the device lacks the filter."""
    views, patches = family.views(slot.picture, slot.layout), cache(family.patches)
    views = [
        view if all(it.resample in ops.filters for it in _chain(view)) else View.of(view.levels()) for view in views
    ]
    return [Tile(view, patches(*view.size), slot.picture.pair is not None) for view in views]


def levels(ops: TorchOps, view: View, made: dict[int, Tensor]) -> Tensor:
    """`view.levels()` on the device. `made` keeps what later tiles of the picture can use, by its `id`."""
    source, (width, height) = view.source, view.size
    if not isinstance(source, View) and id(source) not in made:
        made.clear()
        made[id(source)] = upload(source, ops.device)
    x = levels(ops, source, made) if isinstance(source, View) else made[id(source)]
    if view.corner:
        return x[view.corner[1] : view.corner[1] + height, view.corner[0] : view.corner[0] + width]
    if id(view) not in made:
        made[id(view)] = x if x.shape[:2] == (height, width) else ops.resize(x, width, height, view.resample)
    return made[id(view)]


def cut(tiles: Tensor, patches: Patches) -> Tensor:
    """`patches.cut` of each of `[tiles, height, width, 3]`, or of `[tiles, height, width, frames, 3]`."""
    side, merge, columns = patches.side, patches.merge, tiles.shape[2] // patches.side // patches.merge
    frames = tiles.shape[3] if tiles.ndim == 5 else 1
    grid = tiles.view(-1, merge, side, columns, merge, side, frames, 3).permute(0, 3, 1, 4, 7, 6, 2, 5)
    return grid.expand(*grid.shape[:5], patches.frames, side, side).reshape(
        len(tiles), -1, 3 * patches.frames * side**2
    )
