"""A parameter that reads memory which is not its own."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, Self, SupportsIndex

import torch
from torch import Tensor, nn

_DATA: Any = inspect.getattr_static(Tensor, "data")
_OPERATORS = ["iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "setitem"]
_KEEP_THE_VALUES = {"requires_grad_", "detach_", "share_memory_"}
_EDITED = "_is_edited_from_outside"


class CopyOnWrite(nn.Parameter):
    """Takes a copy of its values, and turns into a plain parameter, before anything writes to it.

    It has no `__torch_function__`, so reading it costs nothing and torch's fast paths accept it. A write through a
    function of `torch`, or a view such as `.T`, therefore gets past it, but moves its version counter.
    """

    @classmethod
    def of(cls, parameter: Tensor) -> Self:
        """One that reads the memory of `parameter`, and takes no gradient."""
        result = cls(parameter.data, requires_grad=False)
        vars(result).update(vars(parameter))
        return result

    @classmethod
    def share(cls, parameter: Tensor, source: Tensor) -> None:
        """Make `parameter`, which is or was of this class, read the memory of `source` from now on."""
        parameter.__class__ = cls
        vars(parameter).pop(_EDITED, None)
        _DATA.__set__(parameter, source.data)

    @property
    def data(self) -> Tensor:
        """The usual way to write to a parameter, and so a reason to copy."""
        return self._own().data

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:  # `Module.to` assigns a parameter to itself when nothing changes.
            self.__class__ = nn.Parameter  # type: ignore[assignment]
            self.data, vars(self)[_EDITED] = values, not _is_inside_a_layer()

    def detach(self) -> Tensor:
        return Tensor.detach(self._own() if _is_inside_a_layer() else self)

    def __getitem__(self, index: Any) -> Tensor:
        return Tensor.__getitem__(self._own() if _is_inside_a_layer() else self, index)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def _plain(self) -> nn.Parameter:
        return nn.Parameter(_DATA.__get__(self), self.requires_grad)

    def _own(self) -> nn.Parameter:
        with torch.inference_mode(False):
            self.data = _DATA.__get__(self).clone()
        return self


def is_edited(parameter: Tensor) -> bool:
    """Whether a `CopyOnWrite` took its copy for the user, and not for a layer that was running."""
    return bool(vars(parameter).get(_EDITED))


def _is_inside_a_layer() -> bool:
    """There a view may lead to a write, as for `max_norm`. Elsewhere, as in `state_dict`, it is for reading."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name in ("forward", "train", "eval") and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
        frame = frame.f_back
    return False


def _copying_first(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._own(), name)(*args, **kwargs)


_IN_PLACE = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")} - _KEEP_THE_VALUES
for _name in (*_IN_PLACE, *(f"__{name}__" for name in _OPERATORS)):
    setattr(CopyOnWrite, _name, _copying_first(_name))
