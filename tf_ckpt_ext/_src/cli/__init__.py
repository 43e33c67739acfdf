"""The tf-ckpt command."""
