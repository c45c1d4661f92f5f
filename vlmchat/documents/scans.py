"""Reading pages that have no text layer: with the OCR model, or else with the model that answers."""

from math import sqrt

from PIL import Image, ImageOps

from vlmchat import machine
from vlmchat.documents.model import Model
from vlmchat.documents.model_process import ModelProcess
from vlmchat.families.transcription import prompts
from vlmchat.models import search_models
from vlmchat.pictures import edit
from vlmchat.pictures.source import TextBox
from vlmchat.request import Picture, Request, Sampling, Turn

LEGIBLE = 0.5
"""The least confidence of a line that is more than a guess."""
_OCR_CORE_S, _MODEL_CORE_S, _OTHER_MODEL_S = 6, 90, 4
"""For a page, roughly: on one core, and on a GPU or a server. The progress line then has the real rate."""
_MOST_PIXELS = 9_000_000


class Ocr(ModelProcess):
    def __init__(self, offline: bool) -> None:
        super().__init__("The OCR model", "vlmchat.backends.ocr", search_models.OCR, offline)

    async def lines(self, page: Image.Image) -> list[TextBox]:
        grey = page.convert("L")
        if (pixels := grey.width * grey.height) > _MOST_PIXELS:
            grey = ImageOps.scale(grey, sqrt(_MOST_PIXELS / pixels))
        return [TextBox(**line) for line in await self.ask(b"%d %d\n" % grey.size + grey.tobytes())]


class Reader:
    def __init__(self, model: Model, ocr: Ocr) -> None:
        self._model, self.ocr = model, ocr

    @property
    def page_s(self) -> float:
        if self.ocr.available or self._model.device == "cpu":
            return (_OCR_CORE_S if self.ocr.available else _MODEL_CORE_S) / min(machine.cores(), 8)
        return _OTHER_MODEL_S

    async def read(self, page: Picture) -> str:
        if self.ocr.available:
            lines = await self.ocr.lines(edit.to_image(page))
            return "\n".join(line.text for line in lines if line.confidence >= LEGIBLE)
        turn = Turn.of("user", prompts(self._model.family)[0], [page])
        text, _ = await self._model.whole_answer(Request((turn,), sampling=Sampling(temperature=0)))
        return text
