from anygauge.cli.app import main

main()
