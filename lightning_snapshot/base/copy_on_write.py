"""Copy-on-write tensors: they share another tensor's memory until they are written."""

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Self, SupportsIndex

import torch
from torch import Tensor, nn

from lightning_snapshot.base import private

_DATA: Any = inspect.getattr_static(Tensor, "data")
_OPERATORS = ["iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "setitem"]
_KEEP_THE_VALUES = {"requires_grad_", "detach_", "share_memory_"}
_EDITED, _COMPANIONS = "_is_edited_from_outside", "_copied_along"


class Alias(Tensor):
    """Shares memory until a method or `.data` writes to it. Then it copies its values and becomes a plain tensor.

    It has no `__torch_function__`, so reading it costs nothing and torch's fast paths accept it. A write through a
    function of `torch`, or a view such as `.T`, therefore gets past it, but moves its version counter.
    """

    __torch_function__ = private.no_torch_function  # type: ignore[assignment]
    _PLAIN: type[Tensor] = Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """An alias that shares the memory of `tensor`, and takes no gradient."""
        result = _DATA.__get__(tensor)
        result.__class__ = cls
        if attributes := vars(tensor):
            vars(result).update({key: value for key, value in attributes.items() if key not in (_EDITED, _COMPANIONS)})
        return result  # type: ignore[no-any-return]

    @classmethod
    def share(cls, tensor: Tensor, source: Tensor, *, was_edited: bool = False) -> None:
        """Make `tensor`, which is or was of this class, read the memory of `source` from now on."""
        tensor.__class__ = cls
        vars(tensor)[_EDITED] = was_edited
        _DATA.__set__(tensor, _DATA.__get__(source))

    @property
    def data(self) -> Tensor:
        """Copy first, since `.data` is the usual way to write to a parameter. torch's compiler only reads it."""
        caller: Any = inspect.currentframe()
        is_the_compiler = caller.f_back.f_globals.get("__name__", "").startswith("torch._")
        return _DATA.__get__(self if is_the_compiler else self.own())  # type: ignore[no-any-return]

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:  # `Module.to` assigns a parameter to itself when nothing changes.
            self.__class__ = self._PLAIN  # type: ignore[assignment]
            self.data, vars(self)[_EDITED] = values, is_edited(self) or not _is_inside_a_layer()

    def own(self, *, for_a_layer: bool = False) -> Tensor:
        """Copy the values now, and stop sharing them."""
        was_edited = is_edited(self)
        with torch.inference_mode(False):
            self.data = _DATA.__get__(self).clone()
        if for_a_layer:
            vars(self)[_EDITED] = was_edited
        for companion in vars(self).get(_COMPANIONS, ()):
            if isinstance(companion, Alias):
                companion.own()
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.as_plain(), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.as_plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_plain())

    def as_plain(self) -> Tensor:
        """A plain tensor that reads the same memory."""
        plain: Tensor = _DATA.__get__(self)
        return nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain


class ParameterAlias(Alias, nn.Parameter):
    """An `Alias` that is a parameter."""

    _PLAIN = nn.Parameter


class CopyOnWrite(ParameterAlias):
    """An alias that also copies its values when a layer detaches or indexes it, as `max_norm` does to write."""

    def detach(self) -> Tensor:
        return Tensor.detach(self.own() if _is_inside_a_layer() else self)

    def __getitem__(self, index: Any) -> Tensor:
        return Tensor.__getitem__(self.own() if _is_inside_a_layer() else self, index)


def alias_class(tensor: Tensor) -> type[Alias]:
    """The class of an alias that can stand for `tensor`."""
    return ParameterAlias if isinstance(tensor, nn.Parameter) else Alias


def copy_along_with(tensor: Tensor, companions: Iterable[Tensor]) -> None:
    """When the alias `tensor` copies its values, have `companions` copy theirs too."""
    vars(tensor)[_COMPANIONS] = list(companions)


def is_edited(tensor: Tensor, *, unless_known: bool = False) -> bool:
    """Whether the user has written to an alias. A write by a running layer does not count.

    `unless_known` is the answer for a tensor with no record of this, such as one that never was an alias.
    """
    return bool(vars(tensor).get(_EDITED, unless_known))


def _is_inside_a_layer() -> bool:
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name in ("forward", "train", "eval") and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
        frame = frame.f_back
    return False


def _method_that_copies_first(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.own(), name)(*args, **kwargs)


_IN_PLACE = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")} - _KEEP_THE_VALUES
for _name in (*_IN_PLACE, *(f"__{name}__" for name in _OPERATORS)):
    setattr(Alias, _name, _method_that_copies_first(_name))
