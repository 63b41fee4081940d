from vlm.cli.main import main

main()
