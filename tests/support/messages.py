"""Random messages of every type that the wire allows, and damaged ones."""

import msgspec
from msgspec import inspect

from nvres.wire import codec

_WORDS = ["", "a", "b", "key", "\x1b[2J[bold]", "=1+1", "../x", "é" * 100]
_NUMBERS = [0, 0, 1, 1, 2, 3]
_ODD_FLOATS = [float("nan"), float("inf"), -1.0, 1e308, 5e-324]


def random_packet(chance):
    return value_of(_PACKET, chance)


def value_of(kind, chance):
    match kind:
        case inspect.StructType():
            given = [f for f in kind.fields if f.required or chance.random() < 0.6]
            return kind.cls(**{f.name: value_of(f.type, chance) for f in given})
        case inspect.UnionType():
            return value_of(chance.choice(kind.types), chance)
        case inspect.LiteralType():
            return chance.choice(kind.values)
        case inspect.VarTupleType():
            length = min(max(chance.choice(_NUMBERS), kind.min_length or 0), kind.max_length or 3)
            return tuple(value_of(kind.item_type, chance) for _ in range(length))
        case inspect.TupleType():
            return tuple(value_of(each, chance) for each in kind.item_types)
        case inspect.DictType():
            return {value_of(kind.key_type, chance): value_of(kind.value_type, chance)}
        case inspect.IntType() | inspect.FloatType():
            return _number(kind, chance)
        case inspect.StrType():
            return chance.choice(_WORDS)[: kind.max_length]
        case inspect.BytesType():
            return chance.randbytes(chance.choice(_NUMBERS))
        case inspect.BoolType():
            return chance.random() < 0.5
        case inspect.NoneType():
            return None
    raise NotImplementedError(kind)


def _number(kind, chance):
    is_float = isinstance(kind, inspect.FloatType)
    least, most = kind.ge, kind.le if kind.lt is None else kind.lt - 1
    if chance.random() < 0.1:
        unbounded = _ODD_FLOATS if is_float else [2**63 - 1, -(2**63)]
        number = chance.choice(unbounded if least is None else [least, most or 2**63 - 1])
    else:
        number = max(chance.choice(_NUMBERS), least or 0)
    return float(number) if is_float else number


def describe_wire():
    """The fields of every struct that crosses the wire, in order, by its tag if it has one."""
    _, structs = msgspec.json.schema_components([codec.Packet, codec.FromCollector])
    classes = {
        cls.__name__: cls for cls in _subclasses(msgspec.Struct) if ".wire." in cls.__module__
    }
    return {
        classes[name].__struct_config__.tag or name: list(classes[name].__struct_fields__)
        for name in sorted(structs)
        if name in classes
    }


def _subclasses(cls):
    return [each for child in cls.__subclasses__() for each in (child, *_subclasses(child))]


def damaged(frame, chance):
    data = bytearray(frame)
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.randint(0, 3)] = chance.randbytes(chance.randint(0, 3))
    return bytes(data)


_PACKET = inspect.type_info(codec.Packet)
