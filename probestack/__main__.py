from probestack.cli import main

main()
