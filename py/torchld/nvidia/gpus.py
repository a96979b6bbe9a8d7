"""Reads the names of GPUs as people write them. `gpus.toml` has the models."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torchld.errors import InputError
from torchld.formats.text_files import parse_toml

_CAPABILITY = re.compile(r"(?:^|.*\W)(?:sm|compute)[_ -]?(\d{2,3})[af]?\b.*|(\d{1,2})\.(\d)[af]?")


class Architecture(NamedTuple):
    first_cuda: str | None = None
    last_cuda: int | None = None
    first_driver: int = 0
    arm_only: bool = False
    data_centre: Sequence[str] = ()
    other: Sequence[str] = ()


class Gpu(NamedTuple):
    number: int  # 90 for sm_90.
    model: str = ""
    is_data_centre: bool = False

    def __str__(self) -> str:
        return f"{self.model} (sm_{self.number})" if self.model else f"sm_{self.number}"

    @property
    def architecture(self) -> Architecture:
        return architectures().get(self.number, Architecture())


@cache
def architectures() -> dict[int, Architecture]:
    rows = parse_toml(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {int(number): Architecture(**row) for number, row in rows.items()}


def parse_all(texts: Iterable[str]) -> tuple[Gpu, ...]:
    names = (name.strip() for text in texts for name in re.split("[,;]", text))
    return tuple(dict.fromkeys(map(_parse, names)))


def _parse(text: str) -> Gpu:
    capability = _CAPABILITY.fullmatch(text.lower())
    models = _models_in(text)
    if capability:
        number = int(capability[1] or capability[2] + capability[3])
        if number >= min(architectures()):
            is_data_centre = bool(architectures().get(number, Architecture()).data_centre)
            # A model may stand before it, as in "H100 (sm_90)".
            model = text[: text.lower().rfind("(sm")].strip() if "(sm" in text.lower() else ""
            return Gpu(number, model, models[0].is_data_centre if models else is_data_centre)
    elif len({each.number for each in models}) == 1:
        return models[0]
    elif models:
        raise InputError(f"GPU {text!r}: that is more than one model; give each on its own")
    raise InputError(
        f"GPU {text!r}: not a known NVIDIA model. Give its architecture instead, such as sm_90 for"
        " compute capability 9.0; `nvidia-smi --query-gpu=compute_cap --format=csv` prints that"
    )


def _models_in(text: str) -> list[Gpu]:
    """Those whose name is not a part of a longer one's."""
    words = re.sub(r"[\W_]+", " ", text.lower())
    found = [
        (match, Gpu(number, text, is_data_centre))
        for number, row in architectures().items()
        for is_data_centre, names in ((True, row.data_centre), (False, row.other))
        if names
        for match in re.finditer(rf"\b({'|'.join(names).replace(' ', ' ?')})(ti|d)?\b", words)
    ]
    return [
        gpu
        for match, gpu in found
        if not any(
            len(other[0]) > len(match[0])
            and other.start() < match.end()
            and match.start() < other.end()
            for other, _ in found
        )
    ]
