from tms_wheelkit.cli.main import main

main()
