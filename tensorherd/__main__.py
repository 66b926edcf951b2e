from tensorherd.cli.main import main

main()
