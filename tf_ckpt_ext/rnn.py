"""RNN cell wrappers that can be added, removed and nested without breaking a checkpoint."""

from tf_ckpt_ext._src.rnn.dropout import DropoutWrapper
from tf_ckpt_ext._src.rnn.multi import MultiRNNCell
from tf_ckpt_ext._src.rnn.wrappers import DeviceWrapper, ResidualWrapper

__all__ = ["DeviceWrapper", "DropoutWrapper", "MultiRNNCell", "ResidualWrapper"]
