"""The part of `dataclasses` that the hooks use, without its cost at start-up.

The standard module imports `inspect` and compiles several methods for each class, which in a Prolog
takes longer than loading pynvml. So this is for what a hook loads before it returns, and nothing
else. The standard module's functions accept these classes too. What this one can't do, it refuses.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dataclasses import dataclass as dataclass
    from dataclasses import field as field
    from dataclasses import replace as replace
else:
    _UNSET = object()

    class field:
        def __init__(self, *, default=_UNSET, default_factory=None, compare=True):
            self.default, self.default_factory, self.compare = default, default_factory, compare

    def replace(instance, /, **changes):
        kind = type(instance)
        names = getattr(kind, "__match_args__", None) or kind.__dataclass_fields__
        return kind(**{**{name: getattr(instance, name) for name in names}, **changes})

    def dataclass(kind=None, /, *, frozen=False):
        if kind is None:
            return lambda kind: dataclass(kind, frozen=frozen)
        fields = _fields_of(kind)
        compared = [name for name, found in fields.items() if found.compare]

        def key(self):
            return tuple([getattr(self, name) for name in compared])

        def show(self):
            shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in fields)
            return f"{kind.__qualname__}({shown})"

        kind.__init__ = _initialiser(kind, fields)
        kind.__eq__ = lambda self, other: (
            key(self) == key(other) if type(other) is type(self) else NotImplemented
        )
        kind.__hash__ = (lambda self: hash(key(self))) if frozen else None
        kind.__repr__ = vars(kind).get("__repr__", show)
        if frozen:
            kind.__setattr__ = kind.__delattr__ = _refuse
        kind.__match_args__ = tuple(fields)
        kind.__dataclass_fields__ = _StandardFields(fields)
        return kind

    def _fields_of(kind):
        if any("__dataclass_fields__" in vars(base) for base in kind.__mro__[1:]):
            raise TypeError(f"{kind.__name__} inherits fields, which needs the standard dataclass")
        for name in ("__init__", "__eq__", "__hash__", "__setattr__", "__slots__"):
            if name in vars(kind):
                raise TypeError(f"{kind.__name__} has {name}, which needs the standard dataclass")
        fields = {}
        for name, annotation in kind.__annotations__.items():
            words = str(annotation).partition("[")[0].rpartition(".")[2]
            if words in ("ClassVar", "InitVar", "KW_ONLY"):
                raise TypeError(f"{kind.__name__}.{name} needs the standard dataclass: {words}")
            given = vars(kind).get(name, _UNSET)
            fields[name] = given if isinstance(given, field) else field(default=given)
            if type(fields[name].default).__hash__ is None:  # every instance would share it
                raise ValueError(f"mutable default for {kind.__name__}.{name}: use default_factory")
            if isinstance(given, field):
                delattr(kind, name)
        return fields

    def _initialiser(kind, fields):
        names = tuple(fields)
        defaults = {name: found.default for name, found in fields.items()}
        lacking = [(name, f.default_factory) for name, f in fields.items() if f.default is _UNSET]
        finish = getattr(kind, "__post_init__", None)

        def __init__(self, *args, **named):
            values = vars(self)
            values.update(defaults)  # first, so that the order is that of the fields
            values.update(zip(names, args), **named)
            if len(values) > len(names) or (args and _overlap(names, len(args), named)):
                raise TypeError(f"{kind.__name__} takes only {', '.join(names)}, each once")
            for name, factory in lacking:
                if values[name] is _UNSET:
                    if factory is None:
                        raise TypeError(f"{kind.__name__} needs {name}")
                    values[name] = factory()
            if finish:
                finish(self)

        return __init__

    def _overlap(names, count, named):
        return count > len(names) or (named and not named.keys().isdisjoint(names[:count]))

    def _refuse(self, name, *_):
        raise AttributeError(f"{type(self).__name__} is frozen, so {name} can't be changed")

    class _StandardFields:
        """Made when the standard module first asks for them."""

        def __init__(self, fields):
            self._fields = fields

        def __get__(self, instance, kind):
            import dataclasses

            specs = [
                (name, kind.__annotations__[name], dataclasses.field(compare=found.compare))
                for name, found in self._fields.items()
            ]
            twin = dataclasses.make_dataclass(kind.__name__, specs)
            kind.__dataclass_fields__ = twin.__dataclass_fields__
            return twin.__dataclass_fields__
