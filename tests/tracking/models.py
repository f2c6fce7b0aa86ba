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


def save_yolo(path, table, names=None, batch=1, size=(64, 64), **metadata):
    """A file that gives `table` for any image."""
    from onnx import TensorProto, helper, numpy_helper, save

    table = np.array(table, np.float32)[None]
    constants = {"table": table, "zero": np.float32(0), "shape": np.array([-1, 1, 1])}
    graph = helper.make_graph(
        [
            helper.make_node("ReduceMean", ["images"], ["mean"], axes=[1, 2, 3]),
            helper.make_node("Reshape", ["mean", "shape"], ["column"]),
            helper.make_node("Mul", ["column", "zero"], ["zeros"]),
            helper.make_node("Add", ["zeros", "table"], ["output0"]),
        ],
        "yolo",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [batch, 3, *size])],
        [helper.make_tensor_value_info("output0", TensorProto.FLOAT, [batch, *table.shape[1:]])],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, metadata | ({"names": repr(names)} if names else {}))
    save(model, path)
    return str(path)


def export_in_process(folder, int8=False):
    """Fills the cache without the seconds that a child takes to import torch."""
    from streamproc_tracking import _checkpoint, _export

    path = _export._cache_path(_checkpoint.find(str(folder)), int8)
    path.parent.mkdir(parents=True, exist_ok=True)
    assert _export._main(str(folder), "0", "int8" if int8 else "float", str(path)) == 0
    return path
