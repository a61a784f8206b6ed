import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from batchwire._core import checks as check
from batchwire.transforms._base import Transform


@dataclass(frozen=True)
class Spectrogram(Transform):
    """Turn `audio` and `text` into `spectrogram`, `percentage`, `target` and `target_size`.

    Windows are in seconds. The alphabet's first symbol is CTC's blank. Text is put in the
    alphabet's case, and other characters are dropped, with a warning.
    """

    variant: Literal["deepspeech.pytorch", "lantern"] = "deepspeech.pytorch"
    window_size: float = 0.02
    window_stride: float = 0.01
    alphabet: Sequence[str] = f"_'{string.ascii_uppercase} "

    def _checked(self) -> dict[str, Any]:
        given = self.alphabet
        symbols = check.names("alphabet", list(given) if isinstance(given, str) else given)
        if set(map(len, symbols)) != {1} or len(set(symbols)) < len(symbols):
            raise check.wrong("alphabet", "different single characters", given)
        return {
            "variant": check.choice("variant", self.variant, ["deepspeech.pytorch", "lantern"]),
            "window_size": check.number("window_size", self.window_size, 0, 1),
            "window_stride": check.number("window_stride", self.window_stride, 0, 1),
            "alphabet": "".join(symbols),
        }
