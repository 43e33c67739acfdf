"""Stateless twins of TensorFlow's stateful random ops."""
