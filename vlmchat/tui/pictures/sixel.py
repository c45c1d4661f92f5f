"""Two corrections to textual-image's Sixel widget.

After a picture it leaves the cursor a row too low. Whatever stands right of the picture's last row is then written
into the next one, and old text stays in its place.

It draws with a colour right after defining it. xterm does not take a definition for a choice, and streaks the picture.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from rich.control import Control
from rich.segment import Segment
from rich.style import Style


@cache
def mend() -> None:
    from textual_image.widget import sixel

    with suppress(AttributeError):  # the names are private, and a later release may not need this
        theirs = sixel._ImageSixelImpl._get_sixel_segments

        def segments(self: Any, sixel_data: str) -> Iterable[Segment]:
            sixel_data = re.sub(r"(#\d+);2;\d+;\d+;\d+", r"\g<0>\1", sixel_data)
            region = self.screen.find_widget(self).visible_region
            return [*theirs(self, sixel_data), Segment(str(Control.move_to(region.right, region.bottom - 1)), Style())]

        sixel._ImageSixelImpl._get_sixel_segments = segments  # type: ignore[method-assign]
