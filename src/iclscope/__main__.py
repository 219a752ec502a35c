from iclscope.cli.app import main

main()
