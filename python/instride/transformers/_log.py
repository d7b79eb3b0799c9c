"""Tells the user, through transformers' own logging, where a model takes a slow path."""

import torch
from transformers.utils import logging

_LOGGER = logging.get_logger("transformers.instride")


def say_once(message: str) -> None:
    if not torch.compiler.is_compiling():
        _LOGGER.warning_once(f"instride: {message}")
