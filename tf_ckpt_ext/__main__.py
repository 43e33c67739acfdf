"""`python -m tf_ckpt_ext`, the same as `tf-ckpt`."""

import sys

from tf_ckpt_ext._src.cli.arguments import main

if __name__ == "__main__":
    sys.exit(main())
