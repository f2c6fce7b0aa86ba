"""Taking the fixed shapes out of an ONNX file, so that a convolutional model runs at any size."""

from google.protobuf import descriptor_pb2, message_factory

# The messages between a model and its shapes, with the field numbers of onnx.proto. Protobuf keeps
# unknown fields, so this needs no onnx package.
_MESSAGES = {
    "Model": [("graph", 7, "Graph")],
    "Graph": [("input", 11, "Value"), ("output", 12, "Value"), ("value_info", 13, "Value")],
    "Value": [("type", 2, "Type")],
    "Type": [("tensor_type", 1, "Tensor")],
    "Tensor": [("shape", 2, "Shape")],
    "Shape": [],
}


def without_shapes(file: bytes) -> bytes:
    schema = descriptor_pb2.FileDescriptorProto(name="shapes.proto")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = schema.message_type.add(name=name)
        for field, number, kind in fields:
            label = kinds.LABEL_REPEATED if name == "Graph" else kinds.LABEL_OPTIONAL
            message.field.add(name=field, number=number, label=label, type=kinds.TYPE_MESSAGE, type_name=kind)
    model = message_factory.GetMessages([schema])["Model"].FromString(file)
    model.graph.ClearField("value_info")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    return bytes(model.SerializeToString())
