"""SpeedPerturbation and AddNoise, which augment recordings before their features are computed."""

from dataclasses import replace
from typing import cast

import numpy as np

from batchwire import transforms as T
from batchwire._shared.draws import Draws
from batchwire._shared.fields import Schema
from batchwire_server.fields.kinds import Audio
from batchwire_server.runtime.arrays import Samples
from batchwire_server.transforms.audio.waveform import recordings, resampled
from batchwire_server.transforms.base import Step, Values, implements
from batchwire_server.transforms.noise import normal_noise
from batchwire_server.transforms.stage import Stage


@implements(T.SpeedPerturbation, values=Values.KEPT)
def speed_perturbation(spec: T.SpeedPerturbation, before: Stage) -> Step:
    """Plan SpeedPerturbation. All of a sample's audio fields get the same factor."""
    found = recordings(before)

    def apply(samples: Samples, draws: Draws) -> Samples:
        factor = spec.factors[int(draws.uniform(1)[0, 0] * len(spec.factors))]
        return {
            each.name: resampled(each.checked(samples), each.rate * factor, each.rate)[None]
            for each in found
            if each.name in samples
        }

    fields: Schema = {
        name: Audio("float32", (None,), "audio", sample_rate=rate).lasting(
            longest / min(spec.factors)
        )
        for name, rate, _, longest in found
    }
    needs = {each.name: each.needs for each in found}
    return Step(apply, before.with_fields(fields), fields, needs, one_at_a_time=True)


@implements(T.AddNoise, values=Values.KEPT)
def add_noise(spec: T.AddNoise, before: Stage) -> Step:
    """Plan AddNoise. Its draws decide whether to add noise, how much, and which."""
    names, (low, high) = [each.name for each in recordings(before)], cast(list[float], spec.snr)
    if spec.field is not None:
        names = [name for name in names if name == spec.field]
    if len(names) != 1:
        audio = ", ".join(before.of_kind("audio"))
        raise ValueError(
            f"say which of the recordings gets the noise with field=. They are {audio}"
        )
    (name,) = names

    def apply(samples: Samples, draws: Draws) -> Samples:
        audio = np.asarray(samples[name][0], np.float32)
        chance, level, seed = draws.uniform(3)[0].tolist()
        if chance >= spec.p or not audio.size:
            return {name: audio[None]}
        noise, decibels = normal_noise(seed, name, audio.shape), low + (high - low) * level
        signal, power = (np.square(each).sum(dtype=np.float64) for each in (audio, noise))
        gain = np.float32((signal / power) ** 0.5 / 10 ** (decibels / 20))
        return {name: (audio + noise * gain)[None]}

    field = replace(before.schema[name], dtype="float32", range=None)
    return Step(apply, before.with_fields({name: field}), [name], one_at_a_time=True)
