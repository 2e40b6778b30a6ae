"""Models that are hard to copy. Each takes a batch of four features."""

import functools
import threading
import weakref
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.support import Merging, SelfEditing, layers


@dataclass(slots=True)
class Helper:
    layer: nn.Module


class Reaching(nn.Module):
    """Reaches its layer through something other than the attribute that torch knows of."""

    WAYS = frozendict(
        {
            "closure": lambda layer: lambda x: layer(x),
            "default": lambda layer: lambda x, layer=layer: layer(x),
            "method": lambda layer: layer.forward,
            "partial": lambda layer: functools.partial(nn.functional.linear, weight=layer.weight),
            "list": lambda layer: (lambda held: lambda x: held[0]["layer"](x))([{"layer": layer}]),
            "helper": lambda layer: (lambda helper: lambda x: helper.layer(x))(Helper(layer)),
            "weak": lambda layer: (lambda reference: lambda x: reference()(x))(weakref.ref(layer)),
            "view": lambda layer: (lambda rows: lambda x: x @ rows.T)(layer.weight.detach()[1:]),
            "cache": lambda layer: (lambda weight: lambda x: x @ weight().T)(functools.cache(lambda: layer.weight)),
            "compiled": lambda layer: torch.compile(layer.forward, backend="eager"),
        }
    )

    def __init__(self, way):
        super().__init__()
        self.layer, self.lock = nn.Linear(4, 3), threading.Lock()
        self.call = self.WAYS[way](self.layer)

    def forward(self, x):
        with self.lock:
            return self.call(x)


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.features = layers(), {}
        self.net[0].register_forward_hook(lambda _, __, output: self.features.update(first=output))

    def forward(self, x):
        return self.net(x) + self.features["first"][:, :3]


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def tied():
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    net[2].weight = net[0].weight
    return net


def compiled_in_place():
    net = layers()
    net.compile(backend="eager")
    return net


MODELS = {
    **{way: functools.partial(Reaching, way) for way in Reaching.WAYS},
    **{f"writes by {way}": functools.partial(SelfEditing, way) for way in SelfEditing.WAYS},
    "hook": Hooked,
    "merging": Merging,
    "tied": tied,
    "lstm": lambda: Recurrent(4, 3, 2),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 3)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 3)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(4, 3), "weight", 0.5),
    "compiled wrapper": lambda: nn.Sequential(torch.compile(layers(), backend="eager")),
    "compiled in place": compiled_in_place,
}
