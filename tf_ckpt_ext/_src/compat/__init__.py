"""Every private name of TensorFlow and Keras that this package uses.

A name that a new release has removed raises an error here. Nothing falls back to a default,
because that could leave state out of a checkpoint in silence. Where only some objects have a name,
as with `MARKS` and the state of callbacks, a test fails instead.
"""

from tf_ckpt_ext._src.compat.attributes import *
from tf_ckpt_ext._src.compat.inherited import *
from tf_ckpt_ext._src.compat.keras_classes import *
from tf_ckpt_ext._src.compat.keras_objects import *
from tf_ckpt_ext._src.compat.keras_training import *
from tf_ckpt_ext._src.compat.stages import *
from tf_ckpt_ext._src.compat.symbols import *
