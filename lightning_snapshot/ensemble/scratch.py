"""What `forward` leaves on its modules, such as caches and hidden states, kept apart for each member."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import is_
from typing import Any

from torch import Tensor, nn

from lightning_snapshot.base import private
from lightning_snapshot.base.structure import leaves, map_tensors, tensors_in
from lightning_snapshot.base.tensors import same
from lightning_snapshot.ensemble.guard import Guard

_ABSENT = sentinel("_ABSENT")


def _own_copy(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor if isinstance(tensor, nn.Parameter | Guard) else tensor.clone(), value)


def _is_blank(value: Any) -> bool:
    return value is None or (type(value) in (dict, list) and len(value) == 0)


def _contents(value: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(value)]


def _holds_the_same(value: Any, contents: list[Any]) -> bool:
    now = _contents(value)
    return len(now) == len(contents) and all(map(is_, now, contents, strict=True))


def _assign(holder: dict[str, Any], key: str, value: Any) -> None:
    if value is _ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value


@dataclass
class _Slot:
    """An attribute that `forward` writes."""

    holder: dict[str, Any]
    key: str
    label: str
    original: Any  # The model's own value, to put back.
    start: Any  # What a member starts from.
    own: dict[int, Any] = field(default_factory=dict)
    shown: tuple[Any, list[Any]] | None = None  # What the model's other code was last shown, and its contents.


class Scratch:
    """Finds such attributes by watching one member's run, then gives each member its own."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._modules = modules
        self.slots: list[_Slot] = []
        self._blanks = [
            (module, key)
            for module in modules.values()
            for key, value in {**vars(type(module)), **vars(module)}.items()
            if _is_blank(value) and key not in private.MODULE_ATTRIBUTES and not key.startswith("__")
        ]

    def watch(self, member: int, skipped: Iterable[tuple[dict[str, Any], str]]) -> Callable[[], None]:
        """Note the modules' state. The returned function, called after the member has run, takes over what changed."""
        ignored = {(id(holder), key) for holder, key in (*skipped, *((slot.holder, slot.key) for slot in self.slots))}

        def attributes(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
            holders = [holder for holder in (vars(module), private.own_buffers(module)) if isinstance(holder, dict)]
            pairs = [(holder, key) for holder in holders for key in holder if key not in private.MODULE_ATTRIBUTES]
            return [(holder, key) for holder, key in pairs if (id(holder), key) not in ignored]

        before = {
            (id(holder), key): _Before(holder[key])
            for module in self._modules.values()
            for holder, key in attributes(module)
        }

        def take_over() -> None:
            for name, module in self._modules.items():
                pairs = [
                    (holder, key, before.get((id(holder), key)) or _Before(_ABSENT))
                    for holder, key in attributes(module)
                ]
                changed = [(holder, key, was) for holder, key, was in pairs if was.differs_from(holder[key])]
                # A counter may stay shared, unless it describes a tensor beside it.
                if any(tensors_in(holder[key]) for holder, key, _ in changed):
                    for holder, key, was in changed:
                        own = _own_copy(holder[key])
                        original = was.restored()
                        self.slots.append(_Slot(holder, key, f"{name}.{key}".lstrip("."), original, original))
                        holder[key] = own
            self.take_back(member)

        return take_over

    def note_blanks(self) -> Callable[[], None]:
        """A cruder `watch` that can be traced. The returned function raises if an empty attribute has got tensors."""
        blanks = [(module, key, getattr(module, key)) for module, key in self._blanks]
        empty = [(module, key, value) for module, key, value in blanks if _is_blank(value)]

        def refuse() -> None:
            filled = [(module, key, value) for module, key, value in empty if tensors_in(getattr(module, key))]
            for module, key, value in filled:
                setattr(module, key, None if value is None else type(value)())
            if filled:
                raise RuntimeError(
                    f"`forward` keeps tensors in `{filled[0][1]}`, which the members must not share. Call the "
                    "ensemble once on real inputs before exporting or compiling it."
                )

        return refuse

    def enter(self, *, afresh: bool) -> None:
        """Note the model's own values. Unless `afresh`, the members go on from where they were."""
        for slot in self.slots:
            original = slot.holder.get(slot.key, _ABSENT)
            if afresh or original is not slot.original:
                slot.start, slot.own, slot.shown = original, {}, None
            slot.original = original
            _assign(slot.holder, slot.key, slot.shown[0] if slot.shown else slot.start)

    def leave(self) -> None:
        """Give the model its own values back."""
        for slot in self.slots:
            _assign(slot.holder, slot.key, slot.original)

    def notice_resets(self) -> None:
        """Pass on to every member what the model's other code has assigned or cleared."""
        for slot in self.slots:
            value = slot.holder.get(slot.key, _ABSENT)
            if not (_holds_the_same(value, slot.shown[1]) if slot.shown else value is slot.start):
                slot.start, slot.own, slot.shown = value, {}, None

    def lend(self, member: int) -> None:
        """Put in a member's values."""
        for slot in self.slots:
            _assign(slot.holder, slot.key, slot.own[member] if member in slot.own else _own_copy(slot.start))

    def take_back(self, member: int) -> None:
        """Keep what a member has left."""
        for slot in self.slots:
            slot.own[member] = slot.holder.get(slot.key, _ABSENT)

    def show(self, stand_in: Callable[[Tensor, str], Tensor]) -> None:
        """Between calls, let the model's other code see a stand-in for the newest member's values."""
        for slot in self.slots:
            if slot.own:
                value = map_tensors(lambda tensor: stand_in(tensor, slot.label), slot.own[max(slot.own)])  # noqa: B023
                slot.shown = value, _contents(value)
                _assign(slot.holder, slot.key, value)


class _Before:
    """An attribute's value, remembered well enough to notice and undo changes made in place."""

    def __init__(self, value: Any) -> None:
        self._value, self._contents = value, _contents(value)
        self._copy = _own_copy(value) if isinstance(value, Tensor | list | dict) else value

    def differs_from(self, value: Any) -> bool:
        return value is not self._value or self._changed_in_place()

    def restored(self) -> Any:
        value = self._value
        if self._changed_in_place():
            if isinstance(value, Tensor):
                value.data = self._copy
            elif isinstance(value, list | dict):
                value.clear()
                (value.extend if isinstance(value, list) else value.update)(self._copy)
        return value

    def _changed_in_place(self) -> bool:
        if not _holds_the_same(self._value, self._contents):
            return True
        pairs = zip(tensors_in(self._value).values(), tensors_in(self._copy).values(), strict=True)
        return not all(now is then or same(now, then) for now, then in pairs)
