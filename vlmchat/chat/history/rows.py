"""Chats to table rows and back. The pictures in a chat that is read here have no pixels yet."""

import json
import re
from contextlib import suppress
from dataclasses import asdict
from sqlite3 import Connection
from typing import Any

from vlmchat.chat.records import Chat, SavedTurn, Summary
from vlmchat.errors import InputError, VlmchatError
from vlmchat.events import Box
from vlmchat.request import Clip, File, Pages, Part, Picture, ToolCall, ToolResult, Turn

_UNSPACED = "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af])"
"""Scripts that put no spaces around words. The index takes each character for a word, and a search for a phrase."""
_GAP, _MARK = "\u200b", "\x01"
_PART_TYPES: dict[str, type] = {"picture": Picture, "tool_call": ToolCall, "tool_result": ToolResult}
"""Besides text, by their stored `type`. A new kind of part, or a new field, needs a new version of the store."""
_DAMAGED = (ValueError, KeyError, TypeError, AttributeError)


def storable(text: str) -> str:
    """SQLite refuses the lone surrogates that stand for undecodable bytes in arguments and file names."""
    return text.encode(errors="replace").decode().replace("\0", " ")


def pictures_of(chat: Chat) -> dict[str, Picture]:
    return {picture.sha256: picture for picture in chat.pictures}


def _turn_json(saved: SavedTurn) -> str:
    about = {"model": saved.model, "reasoning": saved.reasoning, "ending": saved.ending, "notices": saved.notices}
    parts = [_part_json(part) for part in saved.turn.parts]
    return json.dumps({"role": saved.turn.role, "parts": parts, **about, "boxes": [asdict(box) for box in saved.boxes]})


def _part_json(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    name = next(name for name, kind in _PART_TYPES.items() if isinstance(part, kind))
    row = {"type": name} | {key: value for key, value in vars(part).items() if key not in ("rgb", "origin", "pair")}
    if isinstance(part, Picture) and (origin := part.origin):
        file = {key: value for key, value in vars(origin.file).items() if key != "data"}
        row["pages" if isinstance(origin, Pages) else "clip"] = vars(origin) | {"file": file}
    return row


def _part(row: dict[str, Any]) -> Part:
    name = row.pop("type")
    for key, kind in ("pages", Pages), ("clip", Clip):
        if origin := row.pop(key, None):
            row["origin"] = kind(**origin | {"file": File(**origin["file"])})
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in row.items()}
    part: Part = (
        row["text"] if name == "text" else _PART_TYPES[name](**fields, **{"rgb": b""} if name == "picture" else {})
    )
    return part


def _turn(text: str) -> SavedTurn:
    row = json.loads(text)
    if "parts" not in row:  # as version 1 wrote it
        pictures = [each | {"type": "picture"} for each in row["pictures"]]
        row |= {"parts": [*pictures, {"type": "text", "text": row["text"]}], "notices": []}
    turn, boxes = Turn(row["role"], tuple(map(_part, row["parts"]))), tuple(Box(**box) for box in row["boxes"])
    return SavedTurn(turn, row["model"], row["reasoning"], row["ending"], boxes, tuple(row["notices"]))


def is_stored_as(text: str, saved: SavedTurn) -> bool:
    try:
        return _turn(text) == saved
    except _DAMAGED:
        return False


def stored_turns(connection: Connection, chat_id: int | None) -> list[str]:
    query = "SELECT json FROM turns WHERE chat = ? ORDER BY position"
    return [text for (text,) in connection.execute(query, (chat_id,))]


def header(connection: Connection, chat_id: int | None) -> Chat | None:
    """A chat without its turns."""
    cursor = connection.execute("SELECT * FROM chats WHERE id = ?", (chat_id,))  # An older store has fewer columns.
    if (values := cursor.fetchone()) is None:
        return None
    row = {column[0]: value for column, value in zip(cursor.description, values, strict=True)}
    settings, chat = row.pop("settings", "{}"), Chat(**row)
    with suppress(*_DAMAGED):
        chat.settings = dict(json.loads(settings))
    return chat


def existing(connection: Connection, chat_id: int) -> Chat:
    if chat := header(connection, chat_id):
        return chat
    raise InputError(f"There is no chat {chat_id}.", "`vlmchat history ls` lists the chats.")


def read_chat(connection: Connection, chat_id: int) -> Chat:
    chat = existing(connection, chat_id)
    try:
        chat.saved = [_turn(text) for text in stored_turns(connection, chat_id)]
    except _DAMAGED as error:
        raise VlmchatError(
            f"Chat {chat_id} is damaged.", f"The others are not affected. `vlmchat history rm {chat_id}` removes it."
        ) from error
    return chat


def write_chat(connection: Connection, chat: Chat, unchanged: int = 0) -> int:
    """Insert or update `chat`, whose first `unchanged` turns are stored already. Returns its id."""
    title, model, system = map(storable, (chat.title, chat.model, chat.system))
    inserted = connection.execute(
        """INSERT INTO chats VALUES (:id, :title, :model, :system, :detail, :updated, :server, :settings)
        ON CONFLICT (id) DO UPDATE SET model = :model, system = :system, detail = :detail, updated = :updated,
            server = :server, settings = :settings""",
        vars(chat) | {"title": title, "model": model, "system": system, "settings": json.dumps(chat.settings)},
    )
    chat_id = chat.id or inserted.lastrowid
    assert chat_id
    connection.execute("DELETE FROM turns WHERE chat = ? AND position >= ?", (chat_id, unchanged))
    connection.executemany(
        "INSERT INTO turns VALUES (?, ?, ?)",
        [(chat_id, position, _turn_json(saved)) for position, saved in enumerate(chat.saved[unchanged:], unchanged)],
    )
    connection.execute("DELETE FROM uses WHERE chat = ?", (chat_id,))
    connection.executemany("INSERT INTO uses VALUES (?, ?)", [(chat_id, sha256) for sha256 in pictures_of(chat)])
    body = " ".join(text for turn in chat.turns for text in (*(each.name for each in turn.pictures), turn.text))
    connection.execute(
        "REPLACE INTO words (rowid, title, body) VALUES (?, ?, ?)", (chat_id, _spaced(title), _spaced(body))
    )
    return chat_id


def write_title(connection: Connection, chat_id: int, title: str) -> None:
    existing(connection, chat_id)
    connection.execute("UPDATE chats SET title = ? WHERE id = ?", (storable(title), chat_id))
    connection.execute("UPDATE words SET title = ? WHERE rowid = ?", (_spaced(title), chat_id))


def delete_chats(connection: Connection, chat_ids: list[int]) -> None:
    connection.executemany("DELETE FROM chats WHERE id = ?", [(chat_id,) for chat_id in chat_ids])
    connection.executemany("DELETE FROM words WHERE rowid = ?", [(chat_id,) for chat_id in chat_ids])
    delete_unused_pictures(connection)
    # Until it is merged, the index still holds the words of deleted rows.
    connection.execute("INSERT INTO words (words) VALUES ('optimize')")


def read_png(connection: Connection, sha256: str) -> bytes:
    """Empty when there is none."""
    row = connection.execute("SELECT png FROM pictures WHERE sha256 = ?", (sha256,)).fetchone()
    return row[0] if row else b""


def write_png(connection: Connection, sha256: str, png: bytes) -> None:
    connection.execute("REPLACE INTO pictures VALUES (?, ?)", (sha256, png))


def delete_unused_pictures(connection: Connection) -> None:
    connection.execute(
        "DELETE FROM pictures WHERE sha256 IN (SELECT sha256 FROM pictures EXCEPT SELECT picture FROM uses)"
    )


def summaries(connection: Connection, limit: int | None, search: str = "") -> list[Summary]:
    """Newest first. Each word of `search` must begin a word of the chat; none of it is read as query syntax."""
    match = " ".join('"{}"*'.format(_spaced(word).replace('"', '""')) for word in search.split())
    found = connection.execute(
        f"""SELECT id, title, model, updated,
            (SELECT count(*) FROM turns WHERE chat = id), (SELECT count(*) FROM uses WHERE chat = id)
        FROM chats {"WHERE +id IN (SELECT rowid FROM words WHERE words MATCH :match)" if match else ""}
        ORDER BY updated DESC, id DESC LIMIT :limit""",
        {"match": match, "limit": -1 if limit is None else limit},
    ).fetchall()
    bodies = {}
    if match:
        query = """SELECT rowid, highlight(words, 1, :mark, '') FROM words
            WHERE words MATCH :match AND +rowid IN (SELECT value FROM json_each(:ids))"""
        ids = json.dumps([row[0] for row in found])
        bodies = dict(connection.execute(query, {"mark": _MARK, "match": match, "ids": ids}))
    return [Summary(*row, *[_snippet(bodies.get(row[0], ""))]) for row in found]


def _snippet(body: str) -> str:
    """Around the first match. SQLite's own takes time in the square of the matches, and a search may be one letter."""
    before, _, after = body.replace(_GAP, "").partition(_MARK)
    if not after:
        before, after = "", before
    before = before if len(before) <= 24 else "…" + before[-24:].split(" ", 1)[-1]
    after = after.replace(_MARK, "")
    after = after if len(after) <= 60 else after[:60].rsplit(" ", 1)[0] + "…"
    return " ".join((before + after).split())


def _spaced(text: str) -> str:
    return re.sub(_UNSPACED, rf"{_GAP}\1{_GAP}", storable(text))
