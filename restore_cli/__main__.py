from restore_cli.cli.app import main

main()
