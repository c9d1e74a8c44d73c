"""Batch prediction over a Ray Dataset. It needs the extra `ray`."""

from tensorkiln.ray.planning import predict

__all__ = ["predict"]
