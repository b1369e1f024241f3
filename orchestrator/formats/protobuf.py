"""Protobuf classes for the few fields of a foreign format that are needed."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def message_class(messages: dict[str, dict[str, tuple[int, str]]], root: str) -> Any:
    """Make the class `root` from `{message: {field: (number, type)}}`. `[type]` is repeated."""
    file = descriptor_pb2.FileDescriptorProto(name=f"{root}.proto", syntax="proto3")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for name, (number, spelling) in fields.items():
            kind = spelling.strip("[]")
            field = message.field.add(name=name, number=number)
            field.label = _Field.LABEL_OPTIONAL if kind == spelling else _Field.LABEL_REPEATED
            if kind in messages:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(root))
