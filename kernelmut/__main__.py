from kernelmut.cli.main import main

main()
