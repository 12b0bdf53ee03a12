"""The demo's restrictions, without a server."""

from car_core.demo import build_demo_grants, restrict_process


def enter_sandbox(directory):
    """Restrict the process. Only the subdirectory `scratch` of `directory` is writable."""
    return restrict_process(build_demo_grants(directory / "scratch", None))
