"""The harness as a TOML file."""

from car_core.harness_file.builder import build_harness, load_harness
from car_core.harness_file.schema import HarnessFile
from car_core.harness_file.serialization import parse_harness_file, to_toml

__all__ = ["HarnessFile", "build_harness", "load_harness", "parse_harness_file", "to_toml"]
