from tidemill.cli.app import main

main()
