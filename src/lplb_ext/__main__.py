from lplb_ext.cli.main import main

main()
