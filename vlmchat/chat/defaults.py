"""What is used when the user names nothing: a flag beats a variable, which beats the config file."""

import os
from dataclasses import replace
from typing import Any

from vlmchat import settings
from vlmchat.errors import InputError
from vlmchat.request import ModelOptions, Sampling


def _named(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}


def default_choice(**given: Any) -> ModelOptions:
    """A `ModelOptions` with these fields, and the user's settings for those left out or `None`."""
    choice = named_choice(**given)
    if choice.model or choice.is_remote or given.get("model") is not None:
        return choice
    return replace(choice, model=first_model())


def named_choice(**given: Any) -> ModelOptions:
    """As `default_choice`, but quicker: its model is empty unless the user has named one."""
    configured, given = settings.load(), _named(given)
    if given.get("url") and given.setdefault("backend", "remote") != "remote":
        raise InputError("--url is for the remote back end.", "Leave out --backend, or use --backend remote.")
    choice = replace(configured.choice(configured.model), **given)
    if choice.is_remote:
        # The name of a local default means nothing to a server.
        meant = "model" in given or configured.backend == "remote" or os.environ.get("VLMCHAT_MODEL")
        return choice if meant else replace(choice, model="")
    return choice


def first_model() -> str:
    """The one that is used when none is named."""
    from vlmchat.models import catalogue, store

    return next((model.name for model in store.installed()), catalogue.STARTER)


def default_sampling(**given: Any) -> Sampling:
    """A `Sampling` with these fields, and the user's settings for those left out or `None`."""
    return replace(settings.load().sampling, **_named(given))
