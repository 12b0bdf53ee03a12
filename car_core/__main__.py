"""Entry point of `python -m car_core`."""

from car_core.cli import main

main()
