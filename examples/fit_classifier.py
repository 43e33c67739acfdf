"""Trains a text classifier with tce.fit. Kill it at any time, and run it again.

It learns to tell lines of Python's documentation from lines of its source.

python examples/fit_classifier.py RUN_DIR
"""

import argparse
import inspect
import pathlib
from pydoc_data import topics

import keras
import numpy as np

import tf_ckpt_ext as tce

LENGTH, LINES = 40, 1500

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=pathlib.Path)
parser.add_argument("--epochs", type=int, default=8)
args = parser.parse_args()


def lines_of(text):
    lines = [line.strip().encode()[:LENGTH] for line in text.splitlines()]
    return [list(line.ljust(LENGTH)) for line in lines if len(line) > 15][:LINES]


prose = lines_of("".join(topics.topics.values()))
code = lines_of(inspect.getsource(argparse))
pairs = list(zip(prose, code, strict=False))  # In turns, so that validation gets both kinds.
x = np.reshape(pairs, [-1, LENGTH])
y = np.array([0, 1] * len(pairs))

model = keras.Sequential(
    [
        keras.layers.Embedding(256, 16),
        keras.layers.Conv1D(32, 5, activation="relu"),
        keras.layers.GlobalMaxPooling1D(),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(0.005), "binary_crossentropy", metrics=["accuracy"])

history = tce.fit(
    model,
    x,
    y,
    directory=args.directory,
    save_freq=50,
    manager_options={"best_metric": "val_loss"},
    epochs=args.epochs,
    validation_split=0.2,
    callbacks=[
        keras.callbacks.ReduceLROnPlateau(patience=1),
        keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
    ],
)
print(f"best validation accuracy {max(history.history['val_accuracy']):.3f}")
