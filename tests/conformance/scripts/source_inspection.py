import dataclasses
import inspect
import typing


@dataclasses.dataclass
class Settings:
    rate: "float" = 0.1


print(inspect.getsource(Settings), typing.get_type_hints(Settings), Settings.__module__)
