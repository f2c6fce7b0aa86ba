"""Tiny detectors with random weights, saved as real checkpoints."""

import numpy as np

LABELS = {0: "person", 1: "car", 2: "dog"}


def save_checkpoint(kind, folder):
    import torch
    import transformers as hf

    torch.manual_seed(0)
    resnet = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 16], "depths": [1, 1, 1, 1]}
    shared = {"id2label": LABELS, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 10}
    shared |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    shared |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    real_time = {"encoder_in_channels": [16, 16, 16], "encoder_hidden_dim": 32, **shared}
    real_time |= {"decoder_in_channels": [32, 32, 32]}
    keeps_shape = {"size": {"shortest_edge": 64, "longest_edge": 106}}
    square = {"size": {"height": 96, "width": 96}}
    if kind == "detr":
        config = hf.DetrConfig(backbone_config=hf.ResNetConfig(**resnet), **shared)
        processor = hf.DetrImageProcessorPil(**keeps_shape)
    elif kind == "yolos":
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
        config = hf.YolosConfig(id2label=LABELS, image_size=[64, 96], num_detection_tokens=10, **sizes)
        processor = hf.YolosImageProcessorPil(**keeps_shape)
    elif kind == "rt_detr":
        backbone = hf.RTDetrResNetConfig(**resnet, out_indices=[2, 3, 4])
        config = hf.RTDetrConfig(backbone_config=backbone, **real_time)
        processor = hf.RTDetrImageProcessorPil(**square)
    else:
        backbone = hf.HGNetV2Config(
            stem_channels=[3, 8, 8],
            stage_in_channels=[8, 8, 16, 16],
            stage_mid_channels=[8, 8, 8, 8],
            stage_out_channels=[8, 16, 16, 16],
            hidden_sizes=[8, 16, 16, 16],
            stage_num_blocks=[1, 1, 1, 1],
            stage_numb_of_layers=[1, 1, 1, 1],
            out_indices=[2, 3, 4],
        )
        config = hf.DFineConfig(backbone_config=backbone, **real_time)
        processor = hf.RTDetrImageProcessorPil(**square)
    model = hf.AutoModelForObjectDetection.from_config(config)
    # The usual small weights give every image nearly the same boxes, and then any preprocessing would pass.
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
                module.weight.normal_(0, module.weight[0].numel() ** -0.5)
            elif isinstance(module, torch.nn.Embedding):
                module.weight.normal_(0, 3)
            elif hasattr(module, "running_var"):
                module.weight.uniform_(1, 2)
                module.running_var.uniform_(0.5, 1.5)
                module.running_mean.normal_(0, 0.1)
            if isinstance(getattr(module, "detection_tokens", None), torch.Tensor):
                module.detection_tokens.normal_()
        if kind == "detr":
            # Sure of its boxes, as a trained one is, so that they start tracks.
            model.class_labels_classifier.bias[0] += 5
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor


def save_yolo(path, table, names=None, batch=1, size=(64, 64), second=None, **metadata):
    """A file that gives `table` for any image, and then an output of the shape `second`, if there is one."""
    from onnx import helper

    table = np.array(table, np.float32)[None]
    nodes = [
        helper.make_node("ReduceMean", ["images"], ["mean"], axes=[1, 2, 3]),
        helper.make_node("Reshape", ["mean", "shape"], ["column"]),
        helper.make_node("Mul", ["column", "zero"], ["zeros"]),
        helper.make_node("Add", ["zeros", "table"], ["output0"]),
    ]
    constants = {"table": table, "zero": np.float32(0), "shape": np.array([-1, *[1] * (table.ndim - 1)])}
    outputs = {"output0": [batch, *table.shape[1:]]}
    if second:
        constants["output1"], outputs["output1"] = np.zeros(second, np.float32), second
    metadata |= {"names": repr(names)} if names else {}
    return _save_graph(path, nodes, constants, [batch, 3, *size], outputs, metadata)


def save_yolox(path, side=128):
    """A convolutional model in the form of YOLOX's export, which finds blue squares.

    Each cell of the coarsest grid that is pure blue gives its own box, of class 2.
    """
    from onnx import helper

    nodes, constants = [], {"shape": np.array([1, 85, -1])}
    for stride in 8, 16, 32:
        weights, bias = np.zeros((85, 3, 1, 1), np.float32), np.zeros(85, np.float32)
        bias[:2], bias[5 + 2] = 0.5, 1
        # Objectness is 1 for (255, 0, 0), which is blue in BGR, and under 0 for grey and for half a square.
        weights[4, :, 0, 0], bias[4] = np.array([1, -1, -1]) * 4 / 255 * (stride == 32), -3
        constants |= {f"weights{stride}": weights, f"bias{stride}": bias}
        cell = {"kernel_shape": [stride] * 2, "strides": [stride] * 2}
        nodes += [
            helper.make_node("AveragePool", ["images"], [f"cells{stride}"], **cell),
            helper.make_node(
                "Conv", [f"{name}{stride}" for name in ("cells", "weights", "bias")], [f"a{stride}"]
            ),
            helper.make_node("Relu", [f"a{stride}"], [f"b{stride}"]),
            helper.make_node("Reshape", [f"b{stride}", "shape"], [f"rows{stride}"]),
        ]
    nodes += [
        helper.make_node("Concat", ["rows8", "rows16", "rows32"], ["columns"], axis=2),
        helper.make_node("Transpose", ["columns"], ["output"], perm=[0, 2, 1]),
    ]
    cells = sum((side // stride) ** 2 for stride in (8, 16, 32))
    return _save_graph(path, nodes, constants, [1, 3, side, side], {"output": [1, cells, 85]}, {})


def _save_graph(path, nodes, constants, takes, gives, metadata):
    from onnx import TensorProto, helper, numpy_helper, save

    graph = helper.make_graph(
        nodes,
        "yolo",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, takes)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in gives.items()],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, metadata)
    save(model, path)
    return str(path)


def export_in_process(folder, int8=False):
    """Fills the cache without the seconds that a child takes to import torch."""
    from streamproc_tracking._detectors import checkpoint, export

    path = export._cache_path(checkpoint.find(str(folder)), int8)
    path.parent.mkdir(parents=True, exist_ok=True)
    assert export._main(str(folder), "0", "int8" if int8 else "float", str(path)) == 0
    return path
