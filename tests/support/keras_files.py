"""Writes Keras's files by hand, for what no Keras of today would write."""

import io
import json
import zipfile

import h5py
import numpy as np

ROWS = np.float32([[1, 2, 3], [-1, 0.5, 0]])
KERNEL = np.float32([[1, 2], [3, 5], [7, 11]])


def entry(kind, **config):
    return {"class_name": kind, "config": {"name": kind.lower(), **config}}


DENSE = entry("Dense", units=2, use_bias=False, batch_input_shape=[None, 3])


def sequential(*layers):
    return {"class_name": "Sequential", "config": list(layers)}


def functional(shape, *calls):
    """A chain in Keras 2's form. Each call is a layer and its keywords."""
    layers = [entry("InputLayer", name="x", batch_input_shape=shape)]
    for layer, keywords in calls:
        layers.append({**layer, "inbound_nodes": [[[layers[-1]["config"]["name"], 0, 0, keywords]]]})
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [[layers[-1]["config"]["name"], 0, 0]]}
    return entry("Model", layers=layers, **ends)


def write_h5(path, config, weights, version="2.1.6", backend="tensorflow"):
    with h5py.File(path, "w") as file:
        root = file.create_group("model_weights")
        file.attrs["model_config"] = np.bytes_(json.dumps(config))
        root.attrs.update(keras_version=np.bytes_(version), backend=np.bytes_(backend))
        root.attrs["layer_names"] = [np.bytes_(name) for name in weights]
        for layer, arrays in weights.items():
            group = root.create_group(layer)
            group.attrs["weight_names"] = [np.bytes_(f"{layer}/w{index}:0") for index in range(len(arrays))]
            group.update({f"{layer}/w{index}:0": array for index, array in enumerate(arrays)})
    return path


def write_dense(path):
    return write_h5(path, sequential(DENSE), {"dense": [KERNEL]})


def archive_members(config, weights, version="2.15.0"):
    with h5py.File(stored := io.BytesIO(), "w") as file:
        file.update({f"{place}/vars/{i}": x for place, arrays in weights.items() for i, x in enumerate(arrays)})
    metadata = json.dumps({"keras_version": version})
    return {"metadata.json": metadata, "config.json": json.dumps(config), "model.weights.h5": stored.getvalue()}


def write_archive(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path
