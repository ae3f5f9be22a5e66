from rtfuse.cli import main

main()
