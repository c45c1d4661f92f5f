"""Driving the app as a user would, and reading what is on its screen."""

import asyncio
import re
import time
from contextlib import asynccontextmanager

from textual import events

from tests.scripted.fixtures import PATIENCE_S
from vlmchat import settings
from vlmchat.chat.defaults import named_choice
from vlmchat.tui.app import VlmchatApp

LONG_WORK = ("job", "answer", "actions", "commands", "remedy")
"""Groups of workers that wait for a model or for the user."""


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app
        self.chat_screen = self.app.screen_stack[0]
        self.prompt = self.chat_screen.composer.prompt

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def words(self):
        """The screen without its line breaks and rules, so that wrapped sentences can be found."""
        return " ".join(self.screen.translate(dict.fromkeys(map(ord, "▌│▎"), " ")).split())

    @property
    def attached(self):
        return [picture.name for picture in self.chat_screen.composer.tray.pictures]

    @property
    def turns(self):
        return [turn.text for turn in self.chat_screen.conversation.chat.turns]

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline and not self.app.crash, f"waited in vain:\n{self.screen}"
            await asyncio.sleep(0.02)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.words for text in texts))

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def type(self, text):
        """All at once, as a very fast typist would. A newline is Enter."""
        for character in text:
            self.app.post_message(events.Key("enter", "\r") if character == "\n" else events.Key(character, character))
        await self.pilot.pause()

    async def paste(self, text):
        self.app.post_message(events.Paste(str(text)))
        await self.pilot.pause()

    async def attach(self, path):
        count = len(self.attached)
        await self.paste(path)
        await self.until(lambda: len(self.attached) > count)

    async def ask(self, question):
        """Send it, and wait for the whole answer."""
        count = len(self.turns)
        await self.type(question + "\n")
        await self.until(lambda: len(self.turns) > count)
        return self.turns[-1]

    async def loaded(self):
        await self.until(lambda: self.app.session.ready)

    async def saved(self):
        await self.app.session.all_saved()

    async def settled(self):
        """Until nothing is loading or drawing."""
        for _ in range(2):
            await self.pilot.pause()
            await self.until(lambda: all(worker.group.startswith(LONG_WORK) for worker in self.app.workers))
        await self.pilot.pause()

    async def screenshot(self):
        """An SVG of the screen once it is still, without the web fonts that it would fetch."""
        await self.settled()
        for box in self.app.screen.query("Input, TextArea"):
            box.cursor_blink = False
        await self.pilot.pause()
        return re.sub(r"(?s)@font-face \{.*?\}\s*", "", self.app.export_screenshot(simplify=True))


@asynccontextmanager
async def running(*files, size=(80, 24), choice=None, **options):
    app = VlmchatApp(choice or named_choice(), settings.load(), [str(file) for file in files], **options)
    async with app.run_test(size=size, notifications=True) as pilot:
        yield User(pilot)
