"""Says a thing once for each object that it concerns, however often that is saved or restored."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

from absl import logging

_said: weakref.WeakKeyDictionary[object, set[Hashable]] = weakref.WeakKeyDictionary()


def is_new(owner: object, topic: Hashable) -> bool:
    """Returns True the first time that it is asked about a topic, for as long as `owner` lives."""
    topics = _said.setdefault(owner, set())
    if topic in topics:
        return False
    topics.add(topic)
    return True


def once(owner: object, message: str, *arguments: object) -> None:
    """Warns, unless `owner` has had this message already, with whatever arguments."""
    if is_new(owner, message):
        logging.warning(message, *arguments)
