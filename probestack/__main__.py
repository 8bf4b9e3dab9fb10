"""Run the command line as `python -m probestack`."""

from probestack.cli import main

main()
