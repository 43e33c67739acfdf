"""Every private name of TensorFlow and Keras that this package uses."""

from tf_ckpt_ext._src.compat.symbols import *
