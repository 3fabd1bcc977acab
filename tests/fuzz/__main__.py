from tests.fuzz.cli import main

main()
