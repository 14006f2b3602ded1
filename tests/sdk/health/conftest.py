from tests.support.fake_gpus import make_host, no_driver

__all__ = ["make_host", "no_driver"]
