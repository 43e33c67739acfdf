from tests import util  # noqa: F401  It sets up the devices.
