"""The part of TensorBoard's `Event` message that holds scalars.

TensorBoard's and tensorboardX's own classes cannot be imported without their packages, and the
second imports PyTorch where that is installed, which would cost each worker seconds.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field has its number in TensorBoard's .proto files, and its type. A list is repeated.
MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Event": {
        "wall_time": (1, "double"),
        "step": (2, "int64"),
        "file_version": (3, "string"),
        "summary": (5, "Summary"),
        "session_log": (7, "SessionLog"),
    },
    "SessionLog": {"status": (1, "int32")},
    "Summary": {"value": (1, ["Value"])},
    "Value": {
        "tag": (1, "string"),
        "simple_value": (2, "float"),
        "tensor": (8, "Tensor"),
        "metadata": (9, "Metadata"),
    },
    "Metadata": {"plugin_data": (1, "PluginData")},
    "PluginData": {"plugin_name": (1, "string")},
    "Tensor": {
        "dtype": (1, "int32"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, ["float"]),
        "double_val": (6, ["double"]),
        "int_val": (7, ["int32"]),
        "int64_val": (10, ["int64"]),
    },
}
SESSION_START = 1


def _event_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="event.proto")
    for message, fields in MESSAGES.items():
        add_field = file.message_type.add(name=message).field.add
        for name, (number, kind) in fields.items():
            label, kind = ("REPEATED", kind[0]) if isinstance(kind, list) else ("OPTIONAL", kind)
            typed = (
                {"type_name": f".{kind}"} if kind in MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            )
            add_field(name=name, number=number, label=f"LABEL_{label}", **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Event"))


Event = _event_class()
