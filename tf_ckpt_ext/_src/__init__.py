"""The implementation. Importing any of it registers the RNN cells with Keras."""

from tf_ckpt_ext._src.rnn import dropout, multi, wrappers  # noqa: F401
